"""Simulated runs of a plant, with the truth about its faults."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.functions import Function, ModelFunction
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.readings import sample_reading
from jaxfd.continuous.rounding import MOST_ROUNDING, outgrows_float32, rounding
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import (
    default_float,
    full_precision,
    in_default_float,
    namespace,
    on_device,
    on_host,
    repeat_leading,
    reshape_leading,
    transforming,
    violated,
)
from jaxfd.core.devices import chunk_size
from jaxfd.core.keys import as_key, key_data, run_keys
from jaxfd.core.scan import scan_runs
from jaxfd.core.status import Status, raise_first_failure
from jaxfd.core.types import Array, ByName, GivenInputs, Inputs, PyTree, Scalar


class Controller(NamedTuple):
    """Feedback with memory, for `simulate`.

    Attributes:
        policy: takes the memory and the last reading, which is NaN at the first step, and gives
            the new memory and the input, or the input's distribution.
        memory: what it starts with, a pytree of arrays.

    Example:
        >>> def thermostat(on, y):
        ...     on = jnp.where(y < 79, True, jnp.where(y > 83, False, on))
        ...     return on, on
        >>> controller = fd.Controller(thermostat, memory=False)
    """

    policy: Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]
    memory: PyTree = ()


InputSource: TypeAlias = GivenInputs | Noise | Mapping[str, Noise] | Function | Controller | None


class Runs(NamedTuple):
    """Simulated runs, with axes (runs, time, ...).

    Attributes:
        states: the true states.
        inputs: the inputs, in a form that a filter's `run` takes.
        observations: the readings.
        fault: whether the requirement has been violated by each step, or a dict of that by name.
        locations: the monitor's location after each step, or a dict of that by name.
        modes: the mode of a hybrid plant, as an index.
    """

    states: jax.Array
    inputs: Inputs | None
    observations: jax.Array
    fault: ByName[jax.Array]
    locations: ByName[jax.Array]
    modes: jax.Array | None


def simulate(
    key: jax.Array,
    system: Plant,
    requirement: Requirement,
    us: InputSource = None,
    *,
    runs: int | None = None,
    steps: int | None = None,
    first_run: int = 0,
) -> Runs:
    """Draw runs of equations (1)-(3), and follow the requirement along each.

    The plant, the sensors and the inputs draw from separate keys, so that other sensors see the
    same runs. Run i is the same in every batch that holds it.

    Args:
        key: the source of randomness.
        system: a `System` or a `HybridSystem`.
        requirement: a `Monitor`, a dict of them by name, or None.
        us: the inputs, with axes ([runs,] time, one input). Or their source, the paper's μ: a
            distribution, a dict of them, a function of the last reading, or a `Controller`.
        runs: how many. Without it there is no axis of runs, unless the inputs have one.
        steps: how long, if the inputs do not say.
        first_run: the number of the first run.

    Example:
        >>> walk = fd.System(0.0, lambda x, u: dist.Normal(x + u), lambda x, u: dist.Normal(x))
        >>> runs = fd.simulate(jax.random.key(0), walk, None, dist.Bernoulli(0.5), runs=3, steps=10)
        >>> runs.states.shape
        (3, 10)
    """
    return simulate_model(key, MonitoredPlant(system, requirement), us, runs, steps, first_run)


def simulate_model(
    key: jax.Array,
    model: MonitoredPlant,
    us: InputSource,
    runs: int | None,
    steps: int | None,
    first_run: int = 0,
) -> Runs:
    """`simulate`, for a plant that already has its monitors."""
    plant, controller = model.plant, as_controller(us)
    inputs, lead = (None, (steps,)) if controller else model.read_inputs(cast(GivenInputs, us))
    lead = (steps,) if us is None else lead
    if (
        len(lead) not in (1, 2)
        or steps not in (None, lead[-1])
        or (len(lead) == 2 and runs not in (None, lead[0]))
    ):
        raise ValueError(f"inputs with the axes {lead} do not fit runs={runs} and steps={steps}")
    batch = lead[:-1] if runs is None else (runs,)
    if not all(isinstance(n, int | np.integer) and n > 0 for n in (*batch, lead[-1])):
        raise ValueError(
            f"`runs` and `steps` must be whole numbers from 1 up, not {runs} and {lead[-1]}"
        )

    length = cast(int, lead[-1])
    count, per_run = math.prod(batch), len(lead) == 2
    no_reading = np.full(plant.reading_shape, np.nan, default_float())
    memory = controller and jax.tree.map(jnp.asarray, controller.memory)
    policy = controller and ModelFunction(controller.policy, memory, no_reading)
    x = np.zeros(plant.state_shape, default_float())
    start = repeat_leading(_Path(x, np.int32(0), model.initial_rows, no_reading, memory), (count,))
    _, (states, used, readings, rows, modes, valid) = scan_runs(
        _step,
        (model, policy),
        (run_keys(key_data(key), first_run + np.arange(count)), start),
        (np.arange(length, dtype=np.int32), None if per_run or us is None else inputs),
        inputs if per_run else None,
        chunk=chunk_size(count, 512 * plant.dimensions),
    )
    large = inputs is not None and not transforming() and outgrows_float32(inputs)
    inputs, lost = (
        in_default_float(inputs),
        1.0 if large and default_float() != np.float64 else _rounding_along(model, states, used),
    )
    if default_float() != np.float64 and violated(lost <= MOST_ROUNDING) and not transforming():
        with jax.enable_x64(True):  # The results stay in NumPy, where JAX cannot round them.
            return on_host(simulate_model(key, model, us, runs, steps, first_run))
    if transforming():
        states, readings = (jnp.where(lost > MOST_ROUNDING, np.nan, a) for a in (states, readings))
    status = namespace(valid).where(valid, 0, int(Status.INVALID_MODEL))
    raise_first_failure(status.reshape(*batch, -1))

    own = [(rows[..., i], block) for i, block in enumerate(model.blocks)]
    result = Runs(
        states,
        used if controller else None,
        readings,
        model.by_name([row == (-1 if block.fault is None else block.fault) for row, block in own]),
        model.by_name([row - block.rows.start for row, block in own]),
        modes if plant.mode_names else None,
    )
    result = reshape_leading(result, (count,), batch)
    return on_device(result if controller or us is None else result._replace(inputs=inputs))


def _rounding_along(model: MonitoredPlant, states: Array, inputs: Inputs) -> Scalar:
    """The most `rounding` at a few steps: some spread over the runs, and the extremes."""
    xp = namespace(states, inputs)
    at = reshape_leading((states, inputs), states.shape[:2], (math.prod(states.shape[:2]),))
    sizes = [
        xp.nan_to_num(abs(a.reshape(len(a), -1) * 1.0), posinf=0).max(1)
        for a in jax.tree.leaves(at)
    ]
    chosen = [*np.linspace(0, len(at[0]) - 1, 16).astype(int), *(size.argmax() for size in sizes)]
    return _most_rounding(model, *jax.tree.map(lambda a: a[xp.asarray(chosen)], at))


_most_rounding = jax.jit(lambda *at: jax.vmap(rounding, (None, 0, 0))(*at).max())


def as_controller(us: InputSource) -> Controller | None:
    """Any source of inputs as a controller, or None if they are given as numbers or not at all."""
    if isinstance(us, Controller):
        return us
    named = us.values() if isinstance(us, Mapping) else [us]
    if any(isinstance(value, Noise) for value in named):
        return Controller(lambda memory, reading: (memory, us))
    return Controller(lambda memory, reading: (memory, us(reading))) if callable(us) else None


class _Path(NamedTuple):
    """Where one run stands: its next state, and what its last step ended with."""

    x: Array
    mode: Array | np.int32
    rows: Array
    reading: Array
    memory: PyTree


@full_precision
def _step(shared: PyTree, state: PyTree, common: PyTree, each: Inputs | None) -> PyTree:
    """One step of a chunk of runs, as `scan_runs` takes it."""
    (model, policy), (time, u), (keys, paths) = shared, common, state
    advance = jax.vmap(partial(_advance, model, policy, time), (0, 0, None if each is None else 0))
    return advance(keys, paths, u if each is None else each)


def _draw_input(key: jax.Array, model: MonitoredPlant, source: PyTree) -> Inputs:
    leaves, structure = jax.tree.flatten(source, is_leaf=lambda leaf: isinstance(leaf, Noise))
    keys = jax.random.split(key, len(leaves))
    draws = [x.sample(k) if isinstance(x, Noise) else x for x, k in zip(leaves, keys, strict=True)]
    u, lead = model.read_inputs(jax.tree.unflatten(structure, draws))
    if lead:
        raise ValueError(f"each input drawn has the extra axes {lead}: see `example_input`")
    return u


def _advance(
    model: MonitoredPlant,
    policy: ModelFunction | None,
    time: jax.Array,
    key: jax.Array,
    path: _Path,
    u: Inputs | None,
) -> PyTree:
    """One step of one run: the key and the new path, and what is recorded."""
    plant, dtype, mode, memory = model.plant, default_float(), path.mode, path.memory
    keys = jax.random.split(jax.random.fold_in(as_key(key), time), 6)
    x = jnp.where(time == 0, jnp.asarray(plant.initial.sample(keys[0]), dtype), path.x)
    if policy is not None:
        kept, source = policy(memory, path.reading)
        memory = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), kept, memory)
        u = _draw_input(keys[1], model, source)
    u = plant.input_template if u is None else u

    branch, guards = jnp.int32(0), plant.guards(x, u)
    sources, targets, _, sensors, outputs = jnp.array(plant.branches, jnp.int32).T
    if plant.mode_names:
        first = jax.random.categorical(keys[2], jnp.log(jnp.asarray(plant.mode_probabilities)))
        guards = jnp.where(sources == jnp.where(time == 0, first, mode), guards, 0.0)
        branch = jax.random.categorical(keys[3], jnp.log(jnp.maximum(guards, 0)))
    readings = jnp.stack([sample_reading(keys[4], h(x, u)) for h in plant.observations])
    reading = readings[sensors[branch]]
    if plant.outputs:
        reading = jnp.append(reading, outputs[branch].astype(dtype))
    reading, mode = reading.reshape(plant.reading_shape), targets[branch]
    rows, defined = model.move(path.rows, x, u, mode)
    valid = defined & ~jnp.isnan(guards).any() & jnp.isfinite(x).all() & ~jnp.isnan(reading).any()
    following = model.sample_next(keys[5], x, u, branch, rows)
    return (key, _Path(following, mode, rows, reading, memory)), (x, u, reading, rows, mode, valid)
