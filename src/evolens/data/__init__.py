"""From files on disk to split, cached frames."""
