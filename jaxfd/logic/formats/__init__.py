"""Monitors in files: jaxfd's own JSON, and HOA."""
