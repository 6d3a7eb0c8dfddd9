"""Unreliable sensors: the output function b(σ, y) of equations (2) and (3)."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import is_traced
from jaxfd.core.names import as_names
from jaxfd.events.automaton import SUM_TOLERANCE, Automaton, as_floats, can_happen

MAX_TABLE = 2**24
"""The most entries of b(event, symbol), for one sensor and for all on a plant."""


class Sensor:
    """A sensor that reports some of a plant's events, but may miss or confuse them.

    Args:
        name: what to call it.
        events: the events that it sees. It reports them under their own names.
        cost: its price, for sensor selection.
        miss: the probability that it stays silent on one of its events.
        confuse: the probability that it reports another of its events, split evenly.

    Attributes:
        symbols: what it can report.
        table: b(event, symbol), of shape (events, symbols). The rest of a row is silence.

    Example:
        >>> fd.Sensor("level", ["low", "high"], miss=0.1, confuse=0.2).table.round(2)
        array([[0.7, 0.2],
               [0.2, 0.7]])

    Reference:
        Lin, Garcia and Yoo (2011), equations (2)-(3) and section V-E.
    """

    def __init__(
        self, name: str, events: Iterable[str], *, cost: float = 0, miss: Any = 0, confuse: Any = 0
    ):
        self._name(name, as_names(events), cost)
        self.symbols = self.events
        _check_size(self.events, self.symbols)
        self.miss, self.confuse = miss, confuse
        if np.ndim(miss) or np.ndim(confuse):
            raise ValueError(
                f"sensor {self.name!r}: miss and confuse are single numbers. "
                "For one per event, use Sensor.from_table"
            )
        rates = as_floats([miss, confuse])
        if not is_traced(rates) and not ((rates >= 0).all() and rates.sum() <= 1 + 1e-7):
            raise ValueError(
                f"sensor {self.name!r} has miss={miss} and confuse={confuse}. "
                "Give probabilities that sum to at most 1"
            )
        others = len(self.events) - 1
        if not others and not is_traced(confuse) and confuse:
            raise ValueError(
                f"sensor {self.name!r} has one event and so none to confuse it with. Set confuse=0"
            )
        same = np.eye(others + 1)
        right = 1 - rates.sum() if others else 1 - rates[0]
        right = right if is_traced(right) else max(right, 0.0)
        self.table = right * same + rates[1] / max(others, 1) * (1 - same)
        # Kept apart from the table: in float32, 1 - (1 - miss) loses a small miss.
        self.silence = rates[0] * np.ones(others + 1)

    @classmethod
    def from_table(
        cls, name: str, table: Mapping[str, Mapping[str, Any]], cost: float = 0
    ) -> "Sensor":
        """A sensor from `{event: {symbol: probability}}`. The rest of each row is silence.

        >>> fd.Sensor.from_table("door", {"open": {"click": 0.9}, "shut": {"click": 0.5}}).symbols
        ('click',)
        """
        sensor = cls.__new__(cls)
        sensor._name(name, as_names(table), cost)
        if not all(isinstance(row, Mapping) for row in table.values()):
            raise ValueError(f"sensor {name!r}: give the table as {{event: {{symbol: p}}}}")
        symbols = list(dict.fromkeys(symbol for row in table.values() for symbol in row))
        if not symbols or any(symbol is None or symbol == "" for symbol in symbols):
            raise ValueError(
                f"sensor {name!r} needs named symbols. Leave silence out: it is the rest of a row"
            )
        sensor.symbols, sensor.miss, sensor.confuse = as_names(symbols), None, None
        _check_size(sensor.events, sensor.symbols)
        sensor.table = as_floats([[row.get(y, 0.0) for y in symbols] for row in table.values()])
        rest = 1 - sensor.table.sum(1)
        if is_traced(rest):
            sensor.silence = jnp.where(rest < 0, 0, rest)
            return sensor
        for row in np.flatnonzero(~((sensor.table >= 0).all(1) & (rest >= -SUM_TOLERANCE)))[:1]:
            raise ValueError(
                f"sensor {name!r} has the probabilities {sensor.table[row].tolist()} for "
                f"{sensor.events[row]!r}. Give numbers from 0 to 1 that sum to at most 1"
            )
        sensor.silence = np.where(rest < 1e-15, 0, rest)
        return sensor

    def replace(self, **changes: Any) -> "Sensor":
        """A copy with another `name`, `cost`, `miss` or `confuse`. The last two may be traced."""
        fields: dict[str, Any] = {"name": self.name, "cost": self.cost}
        if self.miss is not None:
            fields |= {"events": self.events, "miss": self.miss, "confuse": self.confuse}
            return Sensor(**fields | changes)
        if changes.keys() - fields.keys():
            raise ValueError(
                f"sensor {self.name!r} was built from a table, so only its name and cost can be "
                "replaced. Build another with Sensor.from_table"
            )
        rows = (dict(zip(self.symbols, row, strict=True)) for row in self.table)
        return Sensor.from_table(
            table=dict(zip(self.events, rows, strict=True)), **fields | changes
        )

    def __repr__(self) -> str:
        return f"<Sensor {self.name}: {', '.join(self.events)}; cost {self.cost:g}>"

    def _name(self, name: str, events: tuple[str, ...], cost: float) -> None:
        self.name, self.events, self.cost = str(name), events, float(cost)
        if not events or "" in events:
            raise ValueError(f"sensor {self.name!r} needs at least one event, and a name for each")
        for event, times in Counter(events).items():
            if times > 1:
                raise ValueError(f"sensor {self.name!r} lists {event!r} twice. Remove one")
        if not 0 <= self.cost < np.inf:
            raise ValueError(f"sensor {self.name!r} has the cost {cost}. Give a number, 0 or more")


Sensors = Sensor | Iterable[Sensor] | Mapping[str, Sensor]


class Platform:
    """A set of sensors placed on a plant, as one output function b(σ, y).

    Sensors that use the same symbol cannot be told apart by it.

    Attributes:
        sensors, symbols: the sensors, and everything that they can report.
        table: b(σ, y), of shape (the plant's events, symbols).
        silence: b(σ, ε) for each of the plant's events.
        possible, silent: where `table` and `silence` may be above 0.
        watched: whether each event has a sensor.
    """

    def __init__(self, plant: Automaton, sensors: Sensors):
        if isinstance(sensors, Mapping):
            used = on_plant(sensors, plant)
            if idle := ", ".join(str(name) for name in sensors if name not in used):
                message = f"the plant has none of the events of {idle}, which are left out"
                warnings.warn(message, stacklevel=3)
            sensors = used.values()
        self.sensors = (sensors,) if isinstance(sensors, Sensor) else tuple(sensors)
        _check_placement(plant, self.sensors)
        self.symbols = tuple(dict.fromkeys(y for sensor in self.sensors for y in sensor.symbols))
        _check_size(plant.events, self.symbols)
        column = {symbol: i for i, symbol in enumerate(self.symbols)}
        self.table: Any = np.zeros((len(plant.events), len(self.symbols)))
        self.silence: Any = np.ones(len(plant.events))
        self.possible = np.zeros(self.table.shape, bool)
        self.silent = np.ones(len(plant.events), bool)
        self.watched = np.zeros(len(plant.events), bool)
        for sensor in self.sensors:
            rows = plant.event_indices(sensor.events, f"sensor {sensor.name!r}: its event")
            block = np.ix_(rows, [column[symbol] for symbol in sensor.symbols])
            self.table = _put(self.table, block, sensor.table)
            self.silence = _put(self.silence, rows, sensor.silence)
            self.possible[block] = can_happen(sensor.table)
            self.silent[rows], self.watched[rows] = can_happen(sensor.silence), True


def on_plant(sensors: Mapping[str, Sensor], plant: Automaton) -> dict[str, Sensor]:
    """The sensors that see any of the plant's events. One table may serve several plants."""
    events = set(plant.events)
    found = {name: sensor for name, sensor in sensors.items() if events & set(sensor.events)}
    if sensors and not found:
        raise ValueError("no sensor sees an event of the plant. Check the events' names")
    return found


def _check_size(events: tuple[str, ...], symbols: tuple[str, ...]) -> None:
    if len(events) * len(symbols) > MAX_TABLE:
        raise ValueError(
            f"{len(events):,} events times {len(symbols):,} symbols is past the limit of "
            f"{MAX_TABLE:,}. Give one name to events that need not be told apart"
        )


def _put(array: Any, where: Any, values: Any) -> Any:
    if is_traced(array, values):
        return jnp.asarray(array).at[where].set(values)
    array[where] = values
    return array


def _check_placement(plant: Automaton, sensors: tuple[Sensor, ...]) -> None:
    owners: dict[str, str] = {}
    for sensor in sensors:
        if not isinstance(sensor, Sensor):
            raise ValueError(f"{sensor!r} is not a Sensor. Pass the sensors, not their names")
        for event in sensor.events:
            if event in plant.unobservable:
                raise ValueError(
                    f"sensor {sensor.name!r} is on {event!r}, which the plant declares "
                    "unobservable. Take that event off the sensor"
                )
            if event in owners:
                raise ValueError(
                    f"sensors {owners[event]!r} and {sensor.name!r} both see {event!r}. Use one "
                    "of them, or give their joint readings as one Sensor.from_table"
                )
            owners[event] = sensor.name
