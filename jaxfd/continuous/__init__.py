"""Continuous and hybrid plants, their filters and their simulation."""
