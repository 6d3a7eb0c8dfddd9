"""Judging a detector: alarms, error rates, calibration and counting errors."""
