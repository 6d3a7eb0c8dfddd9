"""Simulated runs of a plant, with the truth about its faults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous import logs
from jaxfd.continuous.monitored import MonitoredPlant, Requirement
from jaxfd.continuous.noise import Noise
from jaxfd.continuous.readings import sample_reading
from jaxfd.continuous.system import Plant
from jaxfd.core.arrays import default_float, full_precision, on_device, transforming
from jaxfd.core.devices import chunk_size
from jaxfd.core.keys import key_data, run_keys
from jaxfd.core.scan import scan_runs
from jaxfd.core.status import Status, raise_first_failure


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

    policy: Callable[[Any, jax.Array], tuple[Any, Any]]
    memory: Any = ()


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
    inputs: Any
    observations: jax.Array
    fault: Any
    locations: Any
    modes: Any


def simulate(
    key: jax.Array,
    system: Plant,
    requirement: Requirement,
    us: Any = None,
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
    monitored = MonitoredPlant(system, requirement)
    drawn = isinstance(us, Mapping) and any(isinstance(value, Noise) for value in us.values())
    policy, memory, inputs = None, (), None
    lead: tuple[Any, ...] = (steps,)
    if isinstance(us, Controller):
        policy, memory = us.policy, jax.tree.map(jnp.asarray, us.memory)
    elif drawn or isinstance(us, Noise):
        policy = _Constant(us)
    elif callable(us):
        policy = _Memoryless(us)
    elif us is None:
        monitored.check_no_inputs()
        policy = _Constant(system.input_template)
    else:
        inputs, lead = logs.as_inputs(system, us)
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

    count = math.prod(batch)
    one = (
        np.zeros(system.state_shape, default_float()),
        np.int32(0),
        monitored.initial_rows,
        np.full(system.reading_shape, np.nan, default_float()),
        memory,
    )
    start = jax.tree.map(lambda x: logs.library(x).broadcast_to(x, (count, *np.shape(x))), one)
    per_run = len(lead) == 2
    monitors = tuple(block.monitor for block in monitored.blocks)
    _, (states, used, readings, rows, modes, valid) = scan_runs(
        _Step(system, monitors, policy, monitored),
        (),
        (run_keys(key_data(key), first_run + np.arange(count)), start),
        (np.arange(lead[-1], dtype=np.int32), None if per_run else inputs),
        inputs if per_run else None,
        chunk=chunk_size(count, 512 * system.dimensions),
    )
    if not transforming():
        raise_first_failure(np.where(valid, 0, Status.INVALID_MODEL).reshape(*batch, -1))

    blocks = monitored.blocks
    result = Runs(
        states,
        used if inputs is None and us is not None else None,
        readings,
        monitored.by_name(
            [rows[..., i] == (-1 if b.fault is None else b.fault) for i, b in enumerate(blocks)]
        ),
        monitored.by_name([rows[..., i] - block.rows.start for i, block in enumerate(blocks)]),
        modes if system.mode_names else None,
    )
    result = jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)
    return on_device(result if inputs is None else result._replace(inputs=inputs))


@dataclass(frozen=True)
class _Memoryless:
    function: Callable

    def __call__(self, memory: Any, reading: jax.Array) -> tuple[Any, Any]:
        return memory, self.function(reading)


class _Constant:
    """The same input, or the same distribution of inputs, at every step."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __call__(self, memory: Any, reading: jax.Array) -> tuple[Any, Any]:
        return memory, self.source

    def __hash__(self) -> int:
        return id(self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and other.source is self.source


@dataclass(frozen=True)
class _Step:
    """One step of a chunk of runs. Equal steps share a compilation."""

    plant: Plant
    monitors: tuple
    policy: Any
    monitored: MonitoredPlant = field(compare=False)

    @full_precision
    def __call__(self, shared: Any, state: Any, common: Any, each: Any) -> Any:
        time, u = common
        return jax.vmap(self._advance, (None, 0, None if each is None else 0))(
            time, state, u if each is None else each
        )

    def _draw_input(self, key: jax.Array, source: Any) -> Any:
        leaves, structure = jax.tree.flatten(source, is_leaf=lambda leaf: isinstance(leaf, Noise))
        keys = jax.random.split(key, len(leaves))
        draws = [
            x.sample(k) if isinstance(x, Noise) else x for x, k in zip(leaves, keys, strict=True)
        ]
        u, lead = logs.as_inputs(self.plant, jax.tree.unflatten(structure, draws))
        if lead:
            raise ValueError(f"each input drawn has the extra axes {lead}: see `example_input`")
        return u

    def _advance(self, time: jax.Array, state: Any, u: Any) -> Any:
        plant, dtype = self.plant, default_float()
        key, (x, mode, rows, reading, memory) = state
        keys = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(key), time), 6)
        x = jnp.where(time == 0, jnp.asarray(plant.initial.sample(keys[0]), dtype), x)
        if self.policy is not None:
            kept, source = self.policy(memory, reading)
            memory = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), kept, memory)
            u = self._draw_input(keys[1], source)

        branch, guards = jnp.int32(0), plant.guards(x, u)
        sources, targets, outputs, sensors = jnp.array(
            [
                (b.source, b.target, b.output, plant.observations.index(b.observation))
                for b in plant.branches
            ],
            jnp.int32,
        ).T
        if plant.mode_names:
            first = jax.random.categorical(keys[2], jnp.log(jnp.asarray(plant.mode_probabilities)))
            mode = jnp.where(time == 0, first, mode)
            guards = jnp.where(sources == mode, guards, 0.0)
            branch = jax.random.categorical(keys[3], jnp.log(jnp.maximum(guards, 0)))
        reading = jnp.stack([sample_reading(keys[4], h(x, u)) for h in plant.observations])[
            sensors[branch]
        ]
        if plant.outputs:
            reading = jnp.append(reading, outputs[branch].astype(dtype))
        reading, mode = reading.reshape(plant.reading_shape), targets[branch]
        rows, defined = self.monitored.move(rows, x, u, mode)
        valid = (
            defined & ~jnp.isnan(guards).any() & jnp.isfinite(x).all() & ~jnp.isnan(reading).any()
        )
        following = self.monitored.sample_next(keys[5], x, u, branch, rows)
        return (key, (following, mode, rows, reading, memory)), (x, u, reading, rows, mode, valid)
