"""Linking the images that show the same part."""
