"""What the grid's lean loop for samplers gains over the driver's scan of its full step."""

from benchmarks import gradient
from jaxfd.continuous.grid.engine import GridEngine
from jaxfd.detect.engine import Engine

TITLE, PEER = "The grid's lean loop for a likelihood's gradient", "its full step"
ours, reference = gradient.ours, gradient.reference


def peer():
    GridEngine.quick_likelihood = Engine.quick_likelihood  # Each side has a process of its own.
    return ours()
