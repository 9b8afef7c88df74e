"""Readers that turn a directory tree, a label file or IDX files into a manifest."""
