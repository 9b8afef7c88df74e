"""Offline HTML reports and their charts."""
