"""`auto.yaml`: choosing a blend from the data."""
