"""Share the process's global state between fits that run in different threads."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

#: Held while a model runs or is traced: NumPyro's handler stack is one list for all threads. It
#: also guards short changes to the warning filters and to the garbage collector.
GLOBAL_STATE_LOCK = threading.RLock()


def get_core_count() -> int:
    """Return the number of cores on which this process is allowed to run."""
    return os.process_cpu_count() or 1


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _BlasLimit:
    """One limit for all overlapping users, so that the last to finish restores the setting."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                self._limiter = _get_threadpool_controller().limit(limits=1, user_api="blas")
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._limiter.restore_original_limits()


#: A context that keeps NumPy's threads from spinning on the cores that compiled code needs.
single_threaded_blas = _BlasLimit()
