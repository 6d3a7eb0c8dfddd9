"""Detectors inside NumPyro models."""
