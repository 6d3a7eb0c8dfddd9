"""Fitting models to logs, and tuning by gradient."""
