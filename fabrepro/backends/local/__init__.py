"""Timed runs as processes on this machine."""
