"""Offer what a study's own topology builder imports. docs/guides/builders.md describes it."""

from fabrepro.testbed.graph import network
from fabrepro.testbed.settings import Shaping

__all__ = ["Shaping", "network"]
