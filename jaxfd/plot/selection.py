"""The front of cost against performance."""

from itertools import cycle
from textwrap import shorten

import numpy as np
from matplotlib.figure import Figure

from jaxfd.plot.style import COLOURS, GREY, RED, panels, plain
from jaxfd.select.results import Candidate, Front


def cost_front(front: Front, best: Candidate | None = None) -> Figure:
    """Draw the best score that each cost can buy, and each target's score on that platform.

    Args:
        front: from `sensor_front`.
        best: a platform to mark, such as the result of `select_sensors`.

    >>> plant = fd.Automaton([("on", "work", "on", 0.9), ("on", "leak", "on", 0.1)])
    >>> sensors = [fd.Sensor("gauge", ["leak"], cost=3, miss=0.2)]
    >>> study = fd.CountingStudy(jax.random.key(0), plant, sensors, "leak", events=5000)
    >>> figure = fd.plot.cost_front(fd.sensor_front(study))
    """
    figure, (panel,) = panels(size=(6.4, 3.8))
    costs, targets = [each.cost for each in front.platforms], front.platforms[0].targets
    colours = [colour for colour in COLOURS if colour != RED]
    scores = np.nan_to_num([each.scores for each in front.platforms], nan=np.nan, posinf=np.nan)
    errors = np.nan_to_num([each.errors for each in front.platforms], posinf=0)
    for target, y, error, colour in zip(targets, scores.T, errors.T, cycle(colours)):
        panel.errorbar(costs, y, error, fmt="o", color=colour, ms=3, lw=0.8, label=plain(target))
    label = "front" if len(targets) == 1 else "front: weighted mean of the scores"
    losses = [each.loss for each in front.platforms]
    panel.step(costs, losses, where="post", color=GREY, label=label)
    if best is not None:
        weighted = front.weights > 0
        score = best.scores[weighted] @ front.weights[weighted]
        names = shorten(", ".join(best.sensors) or "no sensor", 60, placeholder=" ...")
        panel.plot(best.cost, score, "*", color=RED, markersize=13, label=plain(names), zorder=3)
    panel.set(xlabel="cost", ylabel="score, with its standard error", ylim=(0, None))
    panel.legend(title=None if front.proven else "not proven")
    return figure
