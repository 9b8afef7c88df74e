"""Synthetic battery-tab frames."""
