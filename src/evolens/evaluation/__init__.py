"""Scores, calibration and reports: NumPy functions of predictions."""
