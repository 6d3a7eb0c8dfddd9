"""The backward step of the event filter: the transpose of φ Φ(y).

Given the present state, later symbols say nothing more of the past. So each candidate keeps its own
chance of a fault and its own moments of the count, and only its probability changes.
"""

from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import default_float, einsum, namespace
from jaxfd.core.types import Array
from jaxfd.detect.smoother import CAUSES, VIOLATED, Back, Smoother, Subject, Taped
from jaxfd.events.filtering import belief as phi
from jaxfd.events.filtering.posterior import Posterior, PosteriorEngine, summary
from jaxfd.events.filtering.window import ROUNDED, each_run


class Message(NamedTuple):
    """Each candidate's probability given the whole log, and the filter's drift at its end."""

    chances: Array
    drift: Array


class EventSmoother(Smoother[PosteriorEngine]):
    """For a subject, the engine's targets are those of `watch_causes`."""

    _subject: Subject | None = eqx.field(static=True)

    @property
    def subject(self) -> Subject | None:
        """That of `watch_causes`, if any."""
        return self._subject

    def blank(self, engine: PosteriorEngine, belief: Posterior) -> Message:
        """Zeros."""
        return Message(self.spare(engine, belief), np.zeros(len(belief.drift), default_float()))

    def spare(self, engine: PosteriorEngine, belief: Posterior) -> np.ndarray:
        """For each candidate, the share of its probability that has had no occurrence."""
        return np.zeros(belief.phi.exponent.shape, default_float())

    def backward(
        self,
        engine: PosteriorEngine,
        prepared: None,
        step: Taped,
        message: Message,
        last: jax.Array,
    ) -> Back:
        """One symbol a run."""
        return each_run(engine.matrices, partial(self._backward, engine), step, message, last)

    def _backward(
        self, engine: PosteriorEngine, step: Taped, message: Message, last: jax.Array
    ) -> Back:
        before, after, symbol = step.before, step.after, jnp.maximum(step.readings, 0)
        chances = jnp.where(last, phi.candidate_probabilities(after.phi), message.chances)
        chances, drift = chances / chances.sum(), jnp.where(last, after.drift.max(), message.drift)

        def moved(mass: jax.Array) -> tuple[jax.Array, jax.Array]:
            mass, exponent = engine.matrices.advance(before.phi._replace(mass=mass), symbol)
            return mass[0, :, 0], exponent

        whole, transposed, exponent = jax.vjp(moved, before.phi.mass, has_aux=True)
        later = _over(chances, whole)
        earlier = (transposed(later)[0] * before.phi.mass)[0, :, 0]
        earlier = jnp.where(step.notes, jnp.nan_to_num(earlier), chances)

        now, then = _weighed(after, chances), _weighed(before, earlier)
        if self.subject is None:
            now["error"] = drift + ROUNDED * now["p_fault"]
            mass = jnp.broadcast_to(chances[:, None], after.phi.mass.shape)
            smoothed = phi.Belief(mass, jnp.zeros_like(exponent), after.phi.last)
            results = {name: engine.by_name(value) for name, value in now.items()}
            results["p_state"] = engine.p_state(smoothed)
        else:
            name = "expected_count" if self.subject.restarts else "p_fault"
            results = {"tally": self._tally(now[name] - then[name]), "doubt": drift[None]}
        return Back(Message(earlier, drift), results, (later, exponent))

    def follow(
        self,
        engine: PosteriorEngine,
        prepared: None,
        step: Taped,
        notes: tuple[jax.Array, jax.Array],
        spared: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array]:
        """A cause counts if it occurs between the same two symbols as the first occurrence."""

        def one(
            step: Taped, later: jax.Array, exponent: jax.Array, share: jax.Array, fresh: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            belief, symbol = step.before.phi, jnp.maximum(step.readings, 0)
            share = jnp.where(fresh, 1.0, share)
            start = belief.mass[..., :1] * share[:, None] * (np.arange(4) == 0)
            mass, own = engine.matrices.advance(belief._replace(mass=start), symbol)
            mass *= phi.power_of_two(own - exponent)[:, None]
            mass = jnp.where(later[:, None] > 0, mass, 0.0)
            whole, _ = engine.matrices.advance(belief, symbol)
            left = _over(mass[0, :, 0] - mass[0, :, 1], whole[0, :, 0]).clip(0, 1)
            occurred = einsum("ki,i->k", mass[..., 1], later) * step.notes
            return jnp.where(step.notes, left, share), self._tally(occurred)

        return each_run(engine.matrices, one, step, *notes, *spared)

    def _tally(self, by_target: jax.Array) -> jax.Array:
        assert self.subject is not None
        causes = by_target[len(by_target) - len(self.subject.causes) :]
        return jnp.pad(causes, (CAUSES, 0)).at[VIOLATED].set(by_target[0])[None]

    def estimate(self, engine: PosteriorEngine, copies: Array, doubt: Array) -> tuple[Array, Array]:
        """There is one copy, and only rounding to doubt."""
        p = namespace(copies).clip(copies[0], 0, 1)
        return p, doubt[..., 0] + ROUNDED * p


def _weighed(belief: Posterior, chances: jax.Array) -> dict[str, jax.Array]:
    return summary(belief, _over(chances, belief.phi.mass[0, :, 0]))[0]


def _over(values: jax.Array, masses: jax.Array) -> jax.Array:
    return jnp.where(masses > 0, values / masses, 0.0)
