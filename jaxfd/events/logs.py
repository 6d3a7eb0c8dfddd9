"""Logs of symbols, from the forms that users have them in to an array of indices."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxfd.core.arrays import is_traced, namespace, unmasked
from jaxfd.core.names import suggest
from jaxfd.core.types import Array, GivenInputs, Shape
from jaxfd.detect.logs import NO_REPORT
from jaxfd.events.platform import Platform


class SymbolLogs:
    """An event plant as the driver's `Model`: its logs are the sensors' symbols, with no inputs.

    An event of the plant that none of them reports has the index `len(symbols)`, which the model
    rules out. So has any other name, unless `strict` refuses it as a mistake in the log.
    """

    input_template = period = None
    reading_shape = ()

    def __init__(
        self, platform: Platform, events: tuple[str, ...], names: tuple[str, ...] | None = None
    ):
        self.symbols, self.names = platform.symbols, names
        joined = [platform.sensors[i] for i in sorted(platform.joined)]
        self._alone = {y: f"{sensor.name}:{y}" for sensor in joined for y in sensor.symbols}
        silent = (name for name in events if name not in self._alone)
        self.index = dict.fromkeys(silent, len(self.symbols)) | platform.index
        self._unordered = {_parts(y): i for y, i in platform.index.items() if "&" in y}
        self.numbered = any(name.lstrip("-").isdigit() for name in self.index)

    def read_readings(self, observations: object, strict: bool = True) -> tuple[Array, Shape]:
        """The indices of one symbol, a log or a batch of logs."""
        if isinstance(observations, str) or not np.iterable(observations):
            index = self.encode_one(observations, strict)
            return namespace(index).asarray(index, np.int32), ()
        indices = self.encode(observations, strict=strict)
        return indices, indices.shape

    def read_inputs(self, us: GivenInputs | None) -> tuple[None, Shape]:
        """Refuse any."""
        if us is not None:
            raise ValueError("an event plant has no inputs. Give a log's length as `steps`")
        return None, ()

    def check_detects(self) -> None:
        """Nothing: a diagnoser with no special event refuses to run."""

    def describe(self, reading: Array) -> str:
        """The symbol's name."""
        names = [*map(repr, self.symbols), "an event that no sensor in use reports", ""]
        return names[int(reading)]

    def find(self, name: str) -> int | None:
        """The index of a name. The parts of a joint symbol may come in any order."""
        return self.index[name] if name in self.index else self._unordered.get(_parts(name))

    def is_part(self, name: str) -> bool:
        """Whether a name is the own symbol of a sensor that reports together with others."""
        return name in self._alone

    def why_unknown(self, name: str) -> str:
        """The cause and the remedy, for a name that is not found."""
        if own := self._alone.get(name):
            joint = next((y for y in self.symbols if "&" in y and own in _parts(y)), own)
            return (
                f"{name!r} comes from sensors that share events. Write all that one event set off "
                f"as one symbol, with their names, such as {own!r} or {joint!r}"
            )
        hint = suggest(name, self.symbols)
        return f"{name!r} is neither a symbol of the sensors nor an event of the plant. {hint}"

    def encode(self, logs: object, strict: bool = True) -> Array:
        """Indices of shape ([runs,] time), with `NO_REPORT` past the end of a shorter log."""
        indices = self._indices(logs, strict)
        if indices.ndim not in (1, 2):
            raise ValueError("give a log of symbols or a batch of logs. For one symbol, use step")
        if indices.ndim == 2 and not len(indices):
            raise ValueError("the batch is empty: give at least one log")
        return indices

    def encode_one(self, symbol: object, strict: bool) -> int | Array:
        """The index of one symbol."""
        if isinstance(symbol, str) and symbol in self.index:
            return self.index[symbol]
        numbers = 0 if self.numbered else len(self.symbols)
        if isinstance(symbol, int | np.integer) and 0 <= symbol < numbers:
            return int(symbol)
        if np.ndim(symbol):  # type: ignore[arg-type]
            raise ValueError("step takes one symbol. For a log, use run")
        log = symbol[None] if isinstance(symbol, jax.Array) else [symbol]
        index = self._indices(log, strict)[0]
        return index if is_traced(index) else int(index)

    def _indices(self, logs: object, strict: bool, run: int | None = None) -> Array:
        logs = unmasked(list(logs) if isinstance(logs, Iterator) else logs)
        if is_traced(logs):
            indices = jnp.nan_to_num(jnp.asarray(logs), nan=NO_REPORT).astype(jnp.int32)
            return jnp.where(
                indices < NO_REPORT, len(self.symbols), jnp.minimum(indices, len(self.symbols))
            )
        if isinstance(logs, pd.DataFrame):
            if "symbol" not in logs and logs.shape[1] != 1:
                raise ValueError("this frame has no column 'symbol'. Pass the column of symbols")
            logs = logs["symbol"] if "symbol" in logs else logs.iloc[:, 0]
        if not _is_sequence(logs):
            raise ValueError("give a log of symbols or a batch of logs. For one symbol, use step")
        values = np.asarray(logs) if hasattr(logs, "dtype") else None
        ragged = values is None or (values.dtype == object and values.ndim == 1)
        if ragged and run is None and _is_sequence(next(iter(logs), None)):
            return _pad([self._indices(log, strict, i) for i, log in enumerate(logs)])
        values = np.array(list(logs), object) if values is None else values
        if values.dtype.kind in "iuf":
            return self._numbers(values, trusted=isinstance(logs, jax.Array))
        return self._names(values, strict, run)

    def _numbers(self, values: np.ndarray, trusted: bool) -> np.ndarray:
        given = values == values
        if self.numbered and not trusted and given.any():
            raise ValueError(
                "some symbols are named like numbers, so a number in the log could be a name or "
                "an index. Give names as text, or indices as a JAX array"
            )
        values = np.where(given, values, NO_REPORT) if values.dtype.kind == "f" else values
        wrong = (values < NO_REPORT) | (values > len(self.symbols)) | (values != values.round())
        if wrong.any():
            raise ValueError(
                f"{values[wrong][0]} is not the index of a symbol. Give names, indices below "
                f"{len(self.symbols)}, or -1 for no report"
            )
        return values.astype(np.int32)

    def _names(self, values: np.ndarray, strict: bool, run: int | None) -> np.ndarray:
        try:
            place, distinct = pd.factorize(values.ravel())
        except TypeError:
            raise ValueError(
                "a log holds symbols, and a batch holds logs. Do not mix them"
            ) from None
        indices = np.full(len(distinct) + 1, NO_REPORT, np.int32)
        for i, name in enumerate(distinct):
            if not isinstance(name, str) and np.asarray(name).dtype.kind in "iuf":
                indices[i] = self._numbers(np.array([name]), trusted=False)[0]
            elif (found := self.find(name := str(name))) is not None:
                indices[i] = found
            elif name and not strict:
                indices[i] = len(self.symbols)
            elif name:
                *batch, step = np.unravel_index(np.argmax(place == i), values.shape)
                run = int(batch[0]) if batch else run
                raise ValueError(
                    f"{'' if run is None else f'run {run}, '}step {step}: {self.why_unknown(name)}"
                )
        return indices[place].reshape(values.shape)


def _parts(symbol: str) -> tuple[str, ...]:
    return tuple(sorted(part.strip() for part in symbol.split("&")))


def _is_sequence(value: object) -> TypeGuard[Iterable[object]]:
    return np.iterable(value) and not isinstance(value, str | set | dict)


def _pad(logs: list[Array]) -> np.ndarray:
    if any(log.ndim != 1 for log in logs):
        raise ValueError("a batch is a list of logs, each a flat list of symbols")
    padded = np.full((len(logs), max(map(len, logs))), NO_REPORT, np.int32)
    for row, log in zip(padded, logs, strict=True):
        row[: len(log)] = log
    return padded
