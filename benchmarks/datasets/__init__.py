"""Public data sets for benchmarks. Commit neither their images nor weights trained on them."""
