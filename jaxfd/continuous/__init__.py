"""Continuous and hybrid plants, their simulation, and a folder for each engine."""
