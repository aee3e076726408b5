from contextlib import contextmanager

import jax
import pytest


def pytest_configure(config):
    # Compiling is most of a quick test. The estimators set their own options, whatever this is.
    jax.config.update("jax_disable_most_optimizations", "not slow" in config.option.markexpr)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A context that lists the names of the functions compiled within it."""

    @contextmanager
    def record():
        names = []

        def listen(event, _, **details):
            if event.endswith("backend_compile_duration"):
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return record
