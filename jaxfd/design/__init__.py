"""Judging and designing detectors: error rates, sensor search and tuning."""
