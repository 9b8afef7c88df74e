"""The genetic algorithm, without torch."""
