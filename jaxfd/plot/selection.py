"""The front of cost against performance."""

from textwrap import shorten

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
    for i, target in enumerate(targets):
        scores = [each.scores[i] for each in front.platforms]
        errors = [
            each.errors[i] if each.errors[i] < float("inf") else 0 for each in front.platforms
        ]
        style: dict = {"color": colours[i % len(colours)], "markersize": 3, "linewidth": 0.8}
        scores = [score if score < float("inf") else float("nan") for score in scores]
        panel.errorbar(costs, scores, errors, fmt="o", label=plain(target), **style)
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
