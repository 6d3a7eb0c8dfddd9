from contextlib import contextmanager

import jax.monitoring


@contextmanager
def count_compilations():
    """Give a list that gains the name of each program that XLA compiles, in any thread."""
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
