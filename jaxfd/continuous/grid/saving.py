"""A grid's belief as named arrays, for a saved state.

`states`, `mass` and the fields of `Doubt` are all that a reader needs. The rest are hints, which
let this version of jaxfd find the very grid again.
"""

import json
from collections.abc import Callable
from dataclasses import fields, replace

import jax
import numpy as np

from jaxfd.continuous.grid.belief import GridBelief
from jaxfd.continuous.grid.estimate import Doubt
from jaxfd.continuous.grid.placing import Edges
from jaxfd.continuous.grid.plan import Effort, Plan
from jaxfd.continuous.grid.portable import Portable, as_portable, on_plan
from jaxfd.continuous.grid.quadrature import TWINS
from jaxfd.continuous.grid.refining import MAX_LEVELS, MAX_ROUGH
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.core.arrays import default_float, in_floats, repeat_leading, reshape_leading


def export(belief: GridBelief) -> dict[str, np.ndarray]:
    """The arrays of one run's belief."""
    states, mass, doubt = reshape_leading(as_portable(repeat_leading(belief, (1,))), (1,), ())
    effort = belief.plan.effort
    plain = {
        each.name: getattr(effort, each.name) for each in fields(effort) if each.name != "inputs"
    } | {"box": None if effort.box is None else effort.box.tolist()}
    edges = jax.tree.leaves(belief.where) if isinstance(belief.where, Edges) else []
    arrays = {"states": states, "mass": mass, **doubt._asdict(), "hint_effort": json.dumps(plain)}
    arrays |= {f"hint_input_{i}": u for i, u in enumerate(jax.tree.leaves(effort.inputs))}
    arrays |= {f"hint_edges_{i}": own for i, own in enumerate(edges)}
    return {name: np.asarray(value) for name, value in arrays.items()}


def restore(
    arrays: dict[str, np.ndarray],
    model: MonitoredPlant,
    first: Plan,
    plan_for: Callable[[Effort], Plan],
) -> GridBelief:
    """The belief that `export` gave these arrays for.

    Args:
        arrays: those.
        model, first: the filter's model and its own grid.
        plan_for: makes a grid for an effort.
    """
    doubt = Doubt._make(arrays[name] for name in Doubt._fields)
    portable = repeat_leading(Portable(arrays["states"], arrays["mass"], doubt), (1,))
    _check(portable, model)
    effort = _effort(arrays, model) or first.effort
    wide = portable.mass.dtype.itemsize > default_float().itemsize
    effort = replace(effort, wide=wide)
    plan = first if effort == first.effort else plan_for(effort)
    with in_floats(np.float64 if wide else default_float()):
        belief = _on_its_own_grid(portable, plan, _numbered(arrays, "hint_edges_"))
        belief = belief or on_plan(portable, plan_for(replace(effort, room=portable.shape)))
    return reshape_leading(belief, (1,), ())


def _check(portable: Portable, model: MonitoredPlant) -> None:
    flows = {(branch.transition, branch.target) for branch in model.plant.branches}
    shape, monitors = portable.shape, Doubt.none(model)
    expected = [
        (TWINS, *shape, model.plant.dimensions),
        (TWINS, len(flows), model.rows + 1, *shape),
    ]
    expected += map(np.shape, monitors)
    if [leaf.shape[1:] for leaf in jax.tree.leaves(portable)] != expected:
        raise KeyError("mass")


def _on_its_own_grid(portable: Portable, plan: Plan, edges: list[np.ndarray]) -> GridBelief | None:
    """The belief just as it was, if the plan gives the same nodes again."""
    layout = plan.layout
    if layout.shape != portable.shape or layout.by_run != (not edges):
        return None
    if layout.by_run:
        return on_plan(portable, plan)
    count = len(layout.axes)
    if [len(own) for own in edges[:count]] != [len(axis.orders) + 1 for axis in layout.axes]:
        return None
    if (len(edges) > count) != bool(layout.cuts):
        return None
    where = Edges._make([edges[:count], edges[count] if layout.cuts else None])
    belief = on_plan(
        portable,
        plan,
        repeat_leading(jax.tree.map(lambda a: a.astype(default_float()), where), (1,)),
    )
    again = as_portable(belief)
    same = np.allclose(again.states, portable.states, 4 * np.finfo(np.float32).eps, 0)
    return belief if same and np.array_equal(again.mass, portable.mass, True) else None


def _effort(arrays: dict[str, np.ndarray], model: MonitoredPlant) -> Effort | None:
    if "hint_effort" not in arrays:
        return None
    hints, inputs = json.loads(arrays["hint_effort"].item()), _numbered(arrays, "hint_input_")
    return Effort(
        level=min(int(hints["level"]), MAX_LEVELS[0]),
        inputs=jax.tree.unflatten(jax.tree.structure(model.input_template), inputs)
        if inputs
        else None,
        rough=tuple(min(int(count), MAX_ROUGH[0]) for count in hints["rough"]),
        rough_cuts=min(int(hints["rough_cuts"]), MAX_ROUGH[0]),
        thorough=bool(hints["thorough"]),
        box=None if hints["box"] is None else np.array(hints["box"], float).reshape(-1, 2),
        follows=bool(hints["follows"]),
        lets_go=bool(hints["lets_go"]),
        room=hints["room"] and tuple(np.minimum(hints["room"], arrays["mass"].shape[3:]).tolist()),
    )


def _numbered(arrays: dict[str, np.ndarray], prefix: str) -> list[np.ndarray]:
    return [arrays[f"{prefix}{i}"] for i in range(sum(name.startswith(prefix) for name in arrays))]
