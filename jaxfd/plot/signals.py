"""Drawing the signals that requirements name, with their limits and the readings of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outline import centre
from jaxfd.continuous.readings import parts
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import in_default_float, in_floats, on_host
from jaxfd.core.types import Array, Inputs, PyTree
from jaxfd.detect.logs import Batch
from jaxfd.plot.style import BLUE, COLOURS, GREY, RED, plain

MOST = 5
"""The most signals that get a panel."""


class Curve(NamedTuple):
    """What one panel shows.

    Attributes:
        values: the signal at the mean of the state, or None for a panel of readings alone.
        spread: its standard deviation, or None where that of each state variable cannot give it.
        limits: the constants that it is compared with.
        readings: by name, those of the sensors that read just this signal.
    """

    name: str
    values: np.ndarray | None
    spread: np.ndarray | None
    limits: Sequence[float]
    readings: dict[str, np.ndarray]


def curves_of(
    model: MonitoredPlant, batch: Batch, state: Mapping[str, Array], names: Sequence[str] | None
) -> list[Curve]:
    """Those of one log, from the "mean", "std" and "p_mode" at each step."""
    plant, readings = model.plant, np.asarray(batch.readings[0]).T
    numbered = [f"reading {i}" for i in range(len(readings))] if len(readings) > 1 else ["readings"]
    by_name, curves = dict(zip(names or numbered, readings, strict=False)), []
    if "mean" in state and "std" in state:
        (signals, read), limits = _signals(model, batch, state), _limits(model)
        shown = [name for name in signals if name in limits or "[" not in name or not limits]
        for name in sorted(shown, key=lambda name: name not in limits)[:MOST]:
            values, spread = signals[name]
            sensors = zip(by_name.items(), read, strict=False)
            own = dict(sensor for sensor, row in sensors if _same(row, values))
            curves.append(Curve(name, values, spread, limits.get(name, ()), own))
    for i in plant.fault_modes if "p_mode" in state else ():
        chance = np.asarray(state["p_mode"])[:, i]
        curves.append(Curve(f"P({plant.mode_names[i]})", chance, None, (), {}))
    rest = {key: row for key, row in by_name.items() if not any(key in c.readings for c in curves)}
    return [Curve("readings", None, None, (), rest)] * bool(rest) + curves


def _limits(model: MonitoredPlant) -> dict[str, list[float]]:
    limits: dict[str, list[float]] = {}
    for monitor in filter(None, model.monitors):
        for name, own in monitor.limits().items():
            limits[name] = sorted({*limits.get(name, ()), *own})
    return limits


def _same(read: np.ndarray, values: np.ndarray) -> bool:
    return np.allclose(read, values, equal_nan=True)


def _signals(
    model: MonitoredPlant, batch: Batch, state: Mapping[str, Array]
) -> tuple[dict[str, tuple[np.ndarray, np.ndarray | None]], np.ndarray]:
    """Each component of each signal that is named with its spread, and what each sensor reads."""
    plant, inputs = model.plant, jax.tree.map(lambda u: u[0], batch.inputs)
    named = dict.fromkeys(name for m in model.monitors if m for name in m.signals)
    with in_floats(np.float64):
        given = in_default_float((*on_host((state["mean"], state["std"])), inputs))
        values, spreads, read = on_host(_along(plant, *given))
    found: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}
    for name in named:
        if name in plant.mode_names and "p_mode" in state:
            found[f"P({name})"] = np.asarray(state["p_mode"])[:, plant.mode_names.index(name)], None
            continue
        terms = spreads[name].reshape(len(read), plant.dimensions, -1).swapaxes(1, 2)
        for i, index in enumerate(np.ndindex(values[name].shape[1:])):
            alone = np.count_nonzero(np.nan_to_num(terms[:, i]).any(0)) == 1
            own = values[name].reshape(len(read), -1)[:, i], terms[:, i].sum(1) if alone else None
            found[name + "".join(f"[{k}]" for k in index)] = own
    return found, read.T


@jax.jit
def _along(plant: Plant, means: jax.Array, stds: jax.Array, inputs: Inputs) -> PyTree:
    """The signals, how far each state variable's doubt moves them, and what the sensors read."""

    def one(step: PyTree) -> PyTree:
        x, std, u = step

        def moved(way: jax.Array) -> dict[str, jax.Array]:
            high, low = (plant.signals_at(x + side * way, u) for side in (1, -1))
            gaps = {name: jnp.abs(1.0 * high[name] - low[name]) / 2 for name in high}
            return {k: gap * (jnp.result_type(high[k]).kind != "b") for k, gap in gaps.items()}

        ways = jnp.diag(jnp.ravel(std)).reshape(-1, *plant.state_shape)
        values = {name: jnp.asarray(v, float) for name, v in plant.signals_at(x, u).items()}
        read = [jnp.ravel(centre(sensor)) for sensor in parts(plant.observations[0](x, u))]
        return values, jax.vmap(moved)(ways), jnp.hstack(read)

    return jax.lax.map(one, (means, stds, inputs), batch_size=4096)


def draw_curve(panel: Axes, x: np.ndarray, curve: Curve) -> None:
    """One panel."""
    colours = (GREY,) if len(curve.readings) == 1 else COLOURS[2:]
    for i, (name, values) in enumerate(curve.readings.items()):
        (dots,) = panel.plot(x, values, ".", ms=3.5, alpha=0.7, mew=0, label=plain(name))
        dots.set(color=colours[i % len(colours)], rasterized=len(x) > 5000)
    if curve.values is not None:
        panel.plot(x, curve.values, color=BLUE, lw=1)
    if curve.values is not None and curve.spread is not None:
        ends = curve.values - 2 * curve.spread, curve.values + 2 * curve.spread
        panel.fill_between(x, *ends, color=BLUE, alpha=0.25, lw=0, rasterized=len(x) > 5000)
    for limit in curve.limits:
        panel.axhline(limit, color=RED, lw=1, ls="--")
        edge = panel.get_yaxis_transform()
        panel.text(1.005, limit, f"{limit:g}", transform=edge, color=RED, va="center")
    alone = curve.values is None and len(curve.readings) == 1
    panel.set_ylabel(plain(next(iter(curve.readings)) if alone else curve.name))
    if len(curve.readings) > 1:
        low, high = panel.get_ylim()
        panel.set_ylim(low, high + 0.12 * (high - low))  # room for the legend
        panel.legend(fontsize="small", markerscale=2, ncols=4, loc="upper right", frameon=False)


def keys_of(curves: list[Curve]) -> list[Artist]:
    """What a legend must explain of some panels."""
    banded = any(curve.spread is not None and curve.spread.any() for curve in curves)
    keys: list[Artist] = []
    if any(len(curve.readings) == 1 for curve in curves):
        keys.append(Line2D([], [], ls="", marker=".", color=GREY, label="reading"))
    if any(curve.values is not None for curve in curves):
        keys.append(Line2D([], [], color=BLUE, lw=1, label="estimate" + " ± 2 sd" * banded))
    if any(curve.limits for curve in curves):
        keys.append(Line2D([], [], color=RED, lw=1, ls="--", label="limit"))
    return keys
