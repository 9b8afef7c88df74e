"""Assigning groups to the train, val and test splits."""
