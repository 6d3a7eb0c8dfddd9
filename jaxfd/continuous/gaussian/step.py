"""One step of one run: a Kalman filter for each history of modes, and the draws under each."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.continuous.densities import safe_log
from jaxfd.continuous.factors import safe_sqrt
from jaxfd.continuous.gaussian import kalman
from jaxfd.continuous.gaussian.kalman import Normal, Weighed
from jaxfd.continuous.gaussian.matrices import Affine
from jaxfd.continuous.gaussian.replay import Past, Replay
from jaxfd.continuous.gaussian.thinning import thin
from jaxfd.continuous.gaussian.watch import Watch
from jaxfd.continuous.monitored import MonitoredPlant
from jaxfd.continuous.outlook import Outlook
from jaxfd.continuous.rounding import MOST_ROUNDING, rounding_of_signals
from jaxfd.continuous.sampling import HUGE, error_of_draws, error_of_islands, no_derivative
from jaxfd.core.arrays import reshape_leading
from jaxfd.core.keys import as_key
from jaxfd.core.status import Status, first_of
from jaxfd.core.types import Array, Inputs, PyTree
from jaxfd.detect.engine import Update

MISSED = 2.0
"""The most histories' worth of weight that `error` allows for all islands to have dropped."""

IMPOSSIBLE = 36.0
"""With a fault to detect, a reading so many standard deviations out counts as ruled out."""


class GaussianBelief(NamedTuple):
    """That of one run. The histories of all islands lie along one axis, island by island.

    Attributes:
        normals: the Kalman filter's belief under each history.
        log_weights: their probabilities within each island: (islands, histories of one).
        branches: the branch that each took last.
        past: None if there is no fault to detect.
        key: the data of the key for the next step.
        rounding: the most that rounding has moved a mean so far, in standard deviations.
        thinned: the variance that thinning has added to the weights so far.
        ended: whether every monitor of every draw has come to its fault or its broken assumption.
    """

    normals: Normal
    log_weights: jax.Array
    branches: jax.Array
    past: Past | None
    key: jax.Array
    rounding: jax.Array
    thinned: jax.Array
    ended: jax.Array


class Prepared(NamedTuple):
    """The plant at one step.

    Attributes:
        moves, sensors: each transition and each observation.
        guards: the probability of each branch.
        input: the step's own.
        observed: the state variables that can ever show in a reading.
        lasts: whether the lasting predicates of `Watch` really do.
    """

    moves: Affine
    sensors: Affine
    guards: jax.Array
    input: Inputs
    observed: jax.Array
    lasts: Array


class Histories(NamedTuple):
    """Those that go on after a reading.

    Attributes:
        parents, branches, log_weights, step: each one's.
        evidence: each island's log-likelihood of the reading.
        thinned: as in `GaussianBelief`.
        impossible: whether all ruled the reading out, so that it counted as missing.
        outlook: the histories before the reading.
    """

    parents: jax.Array
    branches: jax.Array
    log_weights: jax.Array
    step: Weighed
    evidence: jax.Array
    thinned: jax.Array
    impossible: jax.Array
    outlook: Outlook


class Notes(NamedTuple):
    """What smoothing needs of a step: each history's parent, and those parts of its `Weighed`."""

    parents: jax.Array
    innovation: jax.Array
    rotation: jax.Array


class GaussianStep(NamedTuple):
    """The step of one model.

    Attributes:
        looking_ahead: whether it is part of a forecast, whose steps no reading will change.
        wary: whether a reading that is `IMPOSSIBLE` is ruled out.
    """

    model: MonitoredPlant
    watch: Watch
    now: Prepared
    looking_ahead: bool
    wary: bool

    def __call__(self, belief: GaussianBelief, y: jax.Array) -> Update[GaussianBelief]:
        """Weigh the histories, keep the best, and move their draws."""
        key, thinning, drawing = jax.random.split(as_key(belief.key), 3)
        kept, missing = self._histories(thinning, belief, y), jnp.isnan(y).all()
        weights, modes = jnp.exp(kept.log_weights), self._of_branch("target", kept.branches)
        past, shares, defined = None, jnp.ones((weights.size, self.model.rows)), jnp.array(True)
        settled = jnp.array(True)
        if belief.past is not None:
            past = Past._make([*_pick(belief.past[:4], kept.parents), *belief.past[4:]])
            model, u, step = jax.lax.stop_gradient((self.model, self.now.input, kept.step))
            replay = Replay(model, self.watch, u, self.now.observed.sum())
            past, shares, defined = replay(drawing, past, step, modes, kept.log_weights > -np.inf)
            settled = past.settled | (missing & self.looking_ahead)
        normals, results = kept.step.belief, self._moments(weights, kept.step.belief, modes)
        lost, astray = self._rounding(weights, kept.step, results)
        results |= self._chances(kept, shares, past, lost)

        ended = ~(shares * self.model.undecided * (weights > 0).reshape(-1, 1)).any()
        matters = ~(missing & ended & belief.ended)
        valid = jnp.array(
            [jnp.isfinite(a).all() for a in jax.tree.leaves(self._used(belief, y))]
        ).all()
        finite = jnp.isfinite(normals.mean).all() & jnp.isfinite(normals.root).all()
        fatal = first_of(
            (~valid, Status.INVALID_MODEL),
            (~finite | matters & (lost > MOST_ROUNDING), Status.IMPRECISE),
            (matters & ~defined, Status.INVALID_MODEL),
            (~missing & ~(kept.evidence > -np.inf).all(), Status.IMPOSSIBLE_READING),
            (~(settled & self.now.lasts), Status.LAG_TOO_SHORT),
        )
        astray = jnp.where(matters, jnp.fmax(belief.rounding, astray), belief.rounding)
        key, evidence = jax.random.key_data(key), jax.nn.logsumexp(kept.evidence)
        return Update(
            GaussianBelief(
                normals, kept.log_weights, kept.branches, past, key, astray, kept.thinned, ended
            ),
            jnp.where(missing | kept.impossible, 0.0, evidence - np.log(len(weights))),
            results,
            first_of((kept.impossible, Status.IMPOSSIBLE_READING)),
            fatal,
            Notes(kept.parents, kept.step.innovation, kept.step.rotation),
            kept.outlook,
        )

    def _histories(self, key: jax.Array, belief: GaussianBelief, y: jax.Array) -> Histories:
        """Follow each branch out of each history, by a Kalman step, and thin them."""
        moves = _pick(self.now.moves, self._of_branch("transition", belief.branches))
        # What has failed stays failed: where it runs away in a forecast, it stays as it was.
        huge = (jnp.abs(belief.normals.mean) > HUGE).any() | (
            jnp.abs(belief.normals.root) > HUGE
        ).any()
        held = Affine(jnp.eye(moves.slope.shape[-1]), jnp.zeros(()), jnp.zeros(()))
        moves = jax.tree.map(
            partial(jnp.where, belief.ended & huge & jnp.isnan(y).all()), held, moves
        )
        priors = jax.vmap(kalman.predict)(belief.normals, moves)
        branches, guards = self._options(belief.branches)
        logs = belief.log_weights.reshape(-1, 1) + safe_log(guards)
        sensors = self._of_branch("observation", branches)

        surprises = jnp.take_along_axis(self._each(kalman.surprise, priors, y), sensors, 1)
        ruled_out = surprises >= (IMPOSSIBLE if self.wary else np.inf)
        ruled_out |= (logs == -np.inf) | ~self._sounds(branches, y)
        impossible = ruled_out.all() & ~jnp.isnan(y).all()
        y = jnp.where(impossible, np.nan, y)

        order = jnp.argsort(~self.now.observed, stable=True)
        steps = self._each(partial(kalman.weigh, order=order), priors, y)
        logs += jnp.take_along_axis(steps.log_likelihood, sensors, 1)
        logs = jnp.where(self._sounds(branches, y), logs, -np.inf)
        logs = logs.reshape(len(belief.log_weights), -1)
        evidence = jax.nn.logsumexp(logs, 1)

        chosen, log_weights = self._keep(key, logs - evidence[:, None], branches, belief.past)
        before, after = (
            jnp.exp(a.ravel()) for a in ((logs - evidence[:, None]).ravel()[chosen], log_weights)
        )
        thinned = belief.thinned + jax.lax.stop_gradient((after * jnp.abs(after - before)).sum())
        parents, count = chosen // branches.shape[1], steps.rounding.shape[1]
        steps = reshape_leading(steps, steps.rounding.shape, (steps.rounding.size,))
        step = _pick(steps, parents * count + sensors.ravel()[chosen])
        modes = self._of_branch("target", belief.branches)
        outlook = Outlook(jnp.exp(belief.log_weights).ravel(), modes, priors.mean, priors.root)
        taken = branches.ravel()[chosen]
        return Histories(parents, taken, log_weights, step, evidence, thinned, impossible, outlook)

    def _used(self, belief: GaussianBelief, y: jax.Array) -> PyTree:
        """The numbers of the model that a step rests on."""
        seen = ~jnp.isnan(y[: self.now.sensors.offset.shape[1]])
        sensors = jax.tree.map(
            lambda a: jnp.where(seen, jnp.moveaxis(a, 1, -1), 0.0), self.now.sensors
        )
        moves = _pick(self.now.moves, self._of_branch("transition", belief.branches))
        return moves, sensors, self.now.guards

    def _of_branch(self, field: str, branches: jax.Array) -> jax.Array:
        values = [getattr(branch, field) for branch in self.model.plant.branches]
        return jnp.array(values, jnp.int32)[branches]

    def _options(self, last: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The branches out of each history's mode and their chances, padded with ones of none."""
        plant = self.model.plant
        outs = [
            [i for i, branch in enumerate(plant.branches) if branch.source == mode]
            for mode in range(len(plant.mode_probabilities))
        ]
        table = np.array([own + [-1] * (max(map(len, outs)) - len(own)) for own in outs], np.int32)
        branches = jnp.asarray(table)[self._of_branch("target", last)]
        return jnp.maximum(branches, 0), jnp.where(branches < 0, 0.0, self.now.guards[branches])

    def _each(self, function: PyTree, priors: Normal, y: jax.Array) -> PyTree:
        """A function of (prior, sensor, reading), for each history and each observation."""
        reading = y[:-1] if self.model.plant.outputs else y
        over_sensors = jax.vmap(function, (None, 0, None))
        return jax.vmap(over_sensors, (0, None, None))(priors, self.now.sensors, reading)

    def _sounds(self, branches: jax.Array, y: jax.Array) -> jax.Array:
        """Whether each branch gives the symbolic output in a reading."""
        if not self.model.plant.outputs:
            return jnp.ones(branches.shape, bool)
        return jnp.isnan(y[-1]) | (y[-1] == self._of_branch("output", branches))

    def _keep(
        self, key: jax.Array, logs: jax.Array, branches: jax.Array, past: Past | None
    ) -> tuple[jax.Array, jax.Array]:
        """The candidates that go on, and their log weights in each island."""
        islands, places = len(logs), len(branches) // len(logs)
        if branches.shape[1] == 1:
            return jnp.arange(len(branches)), jnp.where(jnp.isnan(logs), 0.0, logs)
        strata, block = 2 * self._of_branch("target", branches), self.model.blocks[0]
        if past is not None and block.fault is not None:
            strata += (past.locations[0] == block.fault).all((1, 2))[:, None]
        choose = partial(thin, count=2 * len(self.model.plant.mode_names), places=places)
        chosen, kept = jax.vmap(choose)(
            jax.random.split(key, islands), logs, strata.reshape(logs.shape)
        )
        return (chosen + logs.shape[1] * np.arange(islands)[:, None]).ravel(), kept

    def _moments(self, weights: jax.Array, normals: Normal, modes: jax.Array) -> dict[str, PyTree]:
        plant, column = self.model.plant, weights.reshape(-1, 1) / len(weights)
        offsets = normals.mean - normals.mean[0]
        shift = (column * offsets).sum(0)
        std = safe_sqrt((column * (normals.std**2 + (offsets - shift) ** 2)).sum(0))
        found = {"mean": normals.mean[0] + shift, "std": std}
        found = {name: value.reshape(plant.state_shape) for name, value in found.items()}
        if plant.mode_names:
            own = modes[:, None] == np.arange(len(plant.mode_names))
            found["p_mode"] = jnp.minimum((column * own).sum(0), 1.0)
        return found

    def _rounding(
        self, weights: jax.Array, step: Weighed, moments: dict[str, PyTree]
    ) -> tuple[jax.Array, jax.Array]:
        """What one rounding does to the likeliest history, and what all so far could have done."""
        best, std = jax.lax.stop_gradient((_pick(step, weights.argmax()), moments["std"].ravel()))
        signals = rounding_of_signals(self.model, moments["mean"], self.now.input, moments["std"])
        lost = jnp.fmax(best.rounding, signals)
        drift = jnp.where(std > 0, jnp.abs(best.belief.drift) / std, 0.0).max()
        return lost, jnp.fmax(lost, drift / 4)

    def _chances(
        self, kept: Histories, shares: jax.Array, past: Past | None, lost: jax.Array
    ) -> dict[str, PyTree]:
        """Equation (10) of Chen and Kumar, and its error."""
        model, weights, normals = self.model, jnp.exp(kept.log_weights), kept.step.belief
        by_island = (weights[..., None] * shares.reshape(*weights.shape, -1)).sum(1)
        faults = jax.lax.stop_gradient(model.faults(by_island))
        p, rows = faults.mean(0), by_island.mean(0)
        error = p * (1 - p) * (1e-4 + 10 * jnp.minimum(lost, 0.1)) + 8 * np.finfo(p.dtype).eps * p
        if len(weights) > 1:
            # All islands may have dropped the few histories that matter.
            unseen = jnp.minimum(kept.thinned / len(weights) ** 2, MISSED / weights.size)
            error += error_of_islands(faults) + jnp.sqrt(jnp.abs(p * (1 - p)) * unseen)
        if past is not None and self.watch.reads_state:
            error = jnp.maximum(error, error_of_draws(p, len(weights) * past.whitened.shape[-1]))
            x = normals.mean[0].reshape(model.plant.state_shape)
            signals = model.plant.signals_at(x, self.now.input)
            margins = [block.monitor.margins(signals) for block in model.blocks if block.monitor]
            rows += no_derivative([normals.root, margins])
        return model.results(rows, error)


def _pick(stack: PyTree, index: jax.Array) -> PyTree:
    """Some entries of a stack. Of just one there is nothing to look up."""

    def pick(leaf: jax.Array) -> jax.Array:
        if len(leaf) > 1:
            return leaf[index]
        return jnp.broadcast_to(leaf[0], index.shape + leaf.shape[1:])

    return jax.tree.map(pick, stack)
