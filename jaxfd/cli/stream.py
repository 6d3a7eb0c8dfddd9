"""Following standard input."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType


class StandardInput(io.BufferedIOBase):
    """Standard input, which calls `catch_up` whenever it may have to wait for more.

    So no answer waits for a later row, and yet rows that come together are answered together,
    which is far faster than one by one.

    Attributes:
        stopped: whether a signal has ended the stream.
    """

    name = "standard input"

    def __init__(self, catch_up: Callable[[], None]):
        self._catch_up = catch_up
        self.stopped = self._waiting = False

    def readable(self) -> bool:
        """It is."""
        return True

    def read1(self, size: int = io.DEFAULT_BUFFER_SIZE, /) -> bytes:
        """What has come, up to `size` bytes."""
        self._catch_up()
        self._waiting = True
        try:
            if self.stopped:
                raise _Stop
            if isinstance(sys.stdin, io.TextIOWrapper):
                return sys.stdin.buffer.read1(size)  # type: ignore[attr-defined]
            return sys.stdin.readline(size).encode()
        finally:
            self._waiting = False

    @contextmanager
    def until_signal(self) -> Iterator[None]:
        """Let SIGINT or SIGTERM end the block, at the next wait. A second one does not wait."""

        def stop(*_: object) -> None:
            again, self.stopped = self.stopped, True
            if self._waiting:
                raise _Stop
            if again:
                raise KeyboardInterrupt

        with on_signals(stop), suppress(_Stop):
            yield


@contextmanager
def on_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Handle SIGINT and SIGTERM during the block, which only the main thread can."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


class _Stop(BaseException):
    pass
