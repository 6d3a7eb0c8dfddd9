"""Choosing sensors: studies that score platforms, and searches among them."""
