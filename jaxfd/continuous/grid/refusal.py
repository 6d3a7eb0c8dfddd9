"""Why a plant cannot have a grid."""


class NoGrid(ValueError):
    """A plant that a grid cannot hold, with its `cause` apart from the remedy."""

    def __init__(self, cause: str, remedy: str = "use a ParticleFilter") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}"


class TooLarge(NoGrid):
    """A grid that would pass `max_bytes`."""
