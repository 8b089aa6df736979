"""Figures. Everything here needs matplotlib, so it is imported only when a report is made."""
