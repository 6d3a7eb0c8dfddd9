"""Continuous and hybrid plants, their filters and their simulation."""

from jaxfd.continuous.grid_filter import GridFilter
from jaxfd.continuous.hybrid import Edge, HybridSystem, Mode
from jaxfd.continuous.particle_filter import ParticleFilter
from jaxfd.continuous.results import FilterState, Trace
from jaxfd.continuous.simulation import Controller, Runs, simulate
from jaxfd.continuous.system import System

__all__ = [
    "Controller",
    "Edge",
    "FilterState",
    "GridFilter",
    "HybridSystem",
    "Mode",
    "ParticleFilter",
    "Runs",
    "System",
    "Trace",
    "simulate",
]
