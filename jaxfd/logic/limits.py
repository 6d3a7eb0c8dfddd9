"""How large a requirement may be. Past any of these comes a ValueError."""

MAX_LENGTH = 10_000  # characters in one formula or guard
MAX_NESTING = 100  # operators inside one another
MAX_BOUND = 100_000  # steps, as in F[0..100000]
MAX_PREDICATES = 256
MAX_LETTERS = 2**16  # combinations of conditions that one step can tell apart
MAX_LOCATIONS = 250_000
MAX_TABLE = 2**22  # locations times letters
MAX_CAUSES = 64
MAX_FILE_BYTES = 2**27  # of a saved monitor
MAX_HOA_BYTES = 2**20
MAX_BREADTH = 40_000  # states of counters or memories
BREADTH_PER_STEP = 16  # more of them, for each step from the start
MAX_WORK = 6_000_000  # operations on counters or on sets of states
WORK_PER_STATE = 60  # more of them, for each state of counters
MAX_REFINING = 20_000_000  # rounds of minimising, times states
SPOT_BOUND = 5_000
SPOT_STATES = 20_000
SPOT_BYTES = 2**27
SPOT_SECONDS = 5  # of processor time, and up to ten more for the longest bounds

SPLIT = 'give the filter a dict of separate requirements, {"name": fd.ltl(...), ...}'


class Budget:
    """Counts the operations of one task, so that a refusal does not depend on the machine."""

    def __init__(self) -> None:
        self.left = MAX_WORK

    def earn(self) -> None:
        """Allow for one more state."""
        self.left += WORK_PER_STATE

    def spend(self, work: int) -> None:
        """Refuse work past the limit."""
        self.left -= work
        if self.left < 0:
            raise too_large()


def check_size(locations: int, letters: int) -> None:
    """Refuse a monitor whose table would be too large."""
    if locations > MAX_LOCATIONS or locations * letters > MAX_TABLE:
        raise too_large()


def too_large() -> ValueError:
    """The refusal of a monitor that is too large, or too much work to build."""
    return ValueError(
        f"the monitor is too large to build (the limits are {MAX_LOCATIONS:,} locations, "
        f"{MAX_TABLE:,} table entries and a few seconds). Parts joined by & multiply: {SPLIT}. "
        "G(a -> X[n] b), G(b -> Y[n] a), G(a -> F[n..m] b) and G(a -> F[0..m] G[0..n] b) take "
        "about 2^n locations, one for each pattern of triggers: shorten n, or say that triggers "
        'keep apart, as in assume="G(a -> G[1..n] !a)"'
    )
