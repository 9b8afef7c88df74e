"""One module for each user-level operation, from settings to a run directory."""
