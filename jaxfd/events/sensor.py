"""Unreliable sensors: the output function b(σ, y) of equations (2) and (3)."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from jaxfd.core.arrays import as_numbers, namespace, violated
from jaxfd.core.names import as_names
from jaxfd.core.pytrees import Frozen, _assemble
from jaxfd.core.types import Array, Scalar
from jaxfd.events.automaton import SUM_TOLERANCE, Automaton, can_happen

MAX_TABLE = 2**24
"""The most entries of b(event, symbol), for one sensor and for all on a plant."""


class Sensor(Frozen):
    """A sensor that reports some of a plant's events, but may miss or confuse them.

    It is a frozen pytree. Its leaves are `miss` and `confuse`, or else the table that it was given.

    Args:
        name: what to call it.
        events: the events that it sees. It reports them under their own names.
        cost: its price, for sensor selection.
        miss: the probability that it stays silent on one of its events.
        confuse: the probability that it reports another of its events, split evenly.

    Attributes:
        symbols: what it can report.

    Example:
        >>> fd.Sensor("level", ["low", "high"], miss=0.1, confuse=0.2).table.round(2)
        array([[0.7, 0.2],
               [0.2, 0.7]])

    Reference:
        Lin, Garcia and Yoo (2011), equations (2)-(3) and section V-E.
    """

    name: str = eqx.field(static=True)
    events: tuple[str, ...] = eqx.field(static=True)
    symbols: tuple[str, ...] = eqx.field(static=True)
    cost: float = eqx.field(static=True)
    miss: Scalar | None
    confuse: Scalar | None
    _table: Array | None

    def __init__(
        self,
        name: str,
        events: Iterable[str],
        *,
        cost: float = 0,
        miss: Scalar = 0,
        confuse: Scalar = 0,
    ):
        self.name, self.cost, self._table = str(name), float(cost), None
        self.events = self.symbols = as_names(events)
        _check_events_and_cost(self.name, self.events, cost)
        _check_size(self.events, self.symbols)
        if np.ndim(miss) or np.ndim(confuse):
            raise ValueError(
                f"sensor {self.name!r}: miss and confuse are single numbers. "
                "For one per event, use Sensor.from_table"
            )
        self.miss, self.confuse = _as_rate(miss), _as_rate(confuse)
        rates = as_numbers([self.miss, self.confuse])
        if violated(rates >= 0) or violated(rates.sum() <= 1 + 1e-7):
            raise ValueError(
                f"sensor {self.name!r} has miss={miss} and confuse={confuse}. "
                "Give probabilities that sum to at most 1"
            )
        if len(self.events) == 1 and violated(self.confuse == 0):
            raise ValueError(
                f"sensor {self.name!r} has one event and so none to confuse it with. Set confuse=0"
            )

    @classmethod
    def from_table(
        cls, name: str, table: Mapping[str, Mapping[str, Scalar]], cost: float = 0
    ) -> "Sensor":
        """A sensor from `{event: {symbol: probability}}`. The rest of each row is silence.

        >>> fd.Sensor.from_table("door", {"open": {"click": 0.9}, "shut": {"click": 0.5}}).symbols
        ('click',)
        """
        events = as_names(table)
        _check_events_and_cost(str(name), events, cost)
        if not all(isinstance(row, Mapping) for row in table.values()):
            raise ValueError(f"sensor {name!r}: give the table as {{event: {{symbol: p}}}}")
        symbols = list(dict.fromkeys(symbol for row in table.values() for symbol in row))
        if not symbols or any(symbol is None or symbol == "" for symbol in symbols):
            raise ValueError(
                f"sensor {name!r} needs named symbols. Leave silence out: it is the rest of a row"
            )
        _check_size(events, as_names(symbols))
        rows = [[row.get(symbol, 0.0) for symbol in symbols] for row in table.values()]
        values = as_numbers(rows, f"the table of sensor {name!r}").astype(float)
        usable = (values >= 0).all(1) & (1 - values.sum(1) >= -SUM_TOLERANCE)
        if violated(usable):
            row = int(usable.argmin())
            raise ValueError(
                f"sensor {name!r} has the probabilities {values[row].tolist()} for "
                f"{events[row]!r}. Give numbers from 0 to 1 that sum to at most 1"
            )
        names = {"name": str(name), "events": events, "symbols": as_names(symbols)}
        numbers = {"cost": float(cost), "miss": None, "confuse": None, "_table": values}
        return _assemble(cls, {**names, **numbers})

    @property
    def table(self) -> Array:
        """b(event, symbol), of shape (events, symbols). The rest of a row is silence."""
        if self._table is not None:
            return as_numbers(self._table).astype(float)
        miss, confuse = _as_rate(self.miss), _as_rate(self.confuse)
        others, same = len(self.events) - 1, np.eye(len(self.events))
        right = 1 - (miss + confuse) if others else 1 - miss
        right = max(right, 0.0) if isinstance(right, float) else right
        return right * same + confuse / max(others, 1) * (1 - same)

    @property
    def silence(self) -> Array:
        """b(event, ε): the probability that each event goes unreported."""
        if self._table is None:  # In float32, 1 - (1 - miss) would lose a small miss.
            return _as_rate(self.miss) * np.ones(len(self.events))
        rest = 1 - self.table.sum(1)
        rounding = 1e-15 if isinstance(rest, np.ndarray) else 0  # A traced 0 keeps its gradient.
        return namespace(rest).where(rest < rounding, 0, rest)

    def replace(self, **changes: object) -> "Sensor":
        """A copy with another `name`, `cost`, `miss` or `confuse`. The last two may be traced."""
        fields: dict[str, object] = {"name": self.name, "cost": self.cost}
        if self._table is None:
            fields |= {"events": self.events, "miss": self.miss, "confuse": self.confuse}
            return Sensor(**fields | changes)  # type: ignore[arg-type]
        if changes.keys() - fields.keys():
            raise ValueError(
                f"sensor {self.name!r} was built from a table, so only its name and cost can be "
                "replaced. Build another with Sensor.from_table"
            )
        rows = (dict(zip(self.symbols, row, strict=True)) for row in self.table)
        fields["table"] = dict(zip(self.events, rows, strict=True))
        return Sensor.from_table(**fields | changes)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<Sensor {self.name}: {', '.join(self.events)}; cost {self.cost:g}>"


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
        self.table: Array = np.zeros((len(plant.events), len(self.symbols)))
        self.silence: Array = np.ones(len(plant.events))
        self.possible = np.zeros(self.table.shape, bool)
        self.silent = np.ones(len(plant.events), bool)
        self.watched = np.zeros(len(plant.events), bool)
        for sensor in self.sensors:
            rows = plant.event_indices(sensor.events, f"sensor {sensor.name!r}: its event")
            block = rows[:, None], np.array([column[symbol] for symbol in sensor.symbols])
            table, silence = sensor.table, sensor.silence
            self.table = _put(self.table, block, table)
            self.silence = _put(self.silence, (rows,), silence)
            self.possible[block] = can_happen(table)
            self.silent[rows], self.watched[rows] = can_happen(silence), True


def on_plant(sensors: Mapping[str, Sensor], plant: Automaton) -> dict[str, Sensor]:
    """The sensors that see any of the plant's events. One table may serve several plants."""
    events = set(plant.events)
    found = {name: sensor for name, sensor in sensors.items() if events & set(sensor.events)}
    if sensors and not found:
        raise ValueError("no sensor sees an event of the plant. Check the events' names")
    return found


def _as_rate(rate: Scalar | None) -> Scalar:
    """A Python float, unless the rate is traced."""
    if isinstance(rate, float):
        return rate
    number = as_numbers(rate, "miss and confuse")
    return float(number) if isinstance(number, np.ndarray) else number.astype(float)


def _check_events_and_cost(name: str, events: tuple[str, ...], cost: float) -> None:
    if not events or "" in events:
        raise ValueError(f"sensor {name!r} needs at least one event, and a name for each")
    for event, times in Counter(events).items():
        if times > 1:
            raise ValueError(f"sensor {name!r} lists {event!r} twice. Remove one")
    if not 0 <= float(cost) < np.inf:
        raise ValueError(f"sensor {name!r} has the cost {cost}. Give a number, 0 or more")


def _check_size(events: tuple[str, ...], symbols: tuple[str, ...]) -> None:
    if len(events) * len(symbols) > MAX_TABLE:
        raise ValueError(
            f"{len(events):,} events times {len(symbols):,} symbols is past the limit of "
            f"{MAX_TABLE:,}. Give one name to events that need not be told apart"
        )


def _put(array: Array, where: tuple[np.ndarray, ...], values: Array) -> Array:
    if isinstance(array, np.ndarray) and isinstance(values, np.ndarray):
        array[where] = values
        return array
    return jnp.asarray(array).at[where].set(values)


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
