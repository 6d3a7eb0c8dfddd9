"""How large a requirement may be. Past any of these comes a ValueError."""

MAX_LENGTH = 10_000  # characters in one formula or guard
MAX_NESTING = 100  # operators inside one another
MAX_BOUND = 2_000  # steps, as in F[0..2000]
MAX_PREDICATES = 256
MAX_LETTERS = 2**16  # combinations of conditions that one step can tell apart
MAX_LOCATIONS = 20_000
MAX_TABLE = 2**22  # locations times letters
MAX_FILE_BYTES = 2**25  # of a saved monitor
MAX_HOA_BYTES = 2**20


def spot_budget(width: int) -> dict[str, int]:
    """The memory and processor time that Spot may take. It compares all steps of a range in pairs."""
    return {"bytes": 2**27 + 200 * width**2, "seconds": 5 + width**2 // 200_000}


def check_size(locations: int, letters: int) -> None:
    """Refuse a monitor whose table would be too large."""
    if locations > MAX_LOCATIONS or locations * letters > MAX_TABLE:
        raise ValueError(
            f"the monitor has at least {locations:,} locations and {letters:,} letters, and the "
            f"limits are {MAX_LOCATIONS:,} locations and {MAX_TABLE:,} for the product: shorten "
            "the delays, or split the requirement into several"
        )
