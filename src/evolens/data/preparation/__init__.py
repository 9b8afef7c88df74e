"""Writing a split, oversampled copy of a data set."""
