"""Compile once, and run on every core."""

import gc
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import lax

from choice_dists.core.concurrency import GLOBAL_STATE_LOCK, get_core_count
from choice_dists.core.precision import use_standard_config
from choice_dists.estimators.deadline import check_deadline

#: How many compiled kernels, and how many compiled closures, stay in memory.
_KEPT = 64
#: The methods of these packages' classes depend on nothing but their instances.
_STATELESS_PACKAGES = ("builtins", "choice_dists", "jax", "numpyro")


def get_platform() -> str:
    """Return the platform of the default device, which ``jax.default_backend`` may not be."""
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def _options(quickly: bool, barriers: bool = True) -> dict[str, Any]:
    """Tune XLA for a likelihood, or ``quickly`` for code that takes longer to compile than run."""
    if get_platform() != "cpu":
        return {}
    return {
        "xla_cpu_prefer_vector_width": 512,
        # YNNPACK is slower than plain loops on a likelihood's many small sums.
        "xla_cpu_experimental_ynn_fusion_type": "",
        # LLVM's higher levels only add compile time.
        "xla_backend_optimization_level": 0 if quickly else 1,
        "xla_llvm_disable_expensive_passes": True,
        # XLA drops the barriers of `arrays.stored`, and cannot hoist a loop that has one.
        "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"
        if barriers
        else "",
    }


class Workers(ThreadPoolExecutor):
    """Threads that compute in float64. Compiling and compiled calls both release the GIL."""

    def __init__(self) -> None:
        super().__init__(get_core_count())

    def submit[Result](
        self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Future[Result]:
        """Schedule a call, with the caller's context variables and default device."""
        device = jax.config.jax_default_device

        def run_task() -> Result:
            with use_standard_config(), jax.default_device(device):
                return fn(*args, **kwargs)

        return super().submit(copy_context().run, run_task)

    def stream[Result](
        self, function: Callable[..., Result], items: Iterable[Any]
    ) -> Iterator[Result]:
        """Map in order, taking items only a little ahead of the results that have been used."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(function, item))
            if len(pending) > self._max_workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def __exit__(self, *_: object) -> None:
        """Drop what has not started, so that an interrupt takes effect promptly."""
        self.shutdown(wait=False, cancel_futures=True)


@contextmanager
def tracing() -> Iterator[None]:
    """Trace in one thread at a time, and without the garbage collections that it would set off."""
    with GLOBAL_STATE_LOCK:
        enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if enabled:
                gc.enable()


def _has_user_types(structure: Any) -> bool:
    """Return whether a pytree structure has a node of a user's class, such as a prior."""
    node = structure.node_data()
    if node is not None and node[0].__module__.partition(".")[0] not in _STATELESS_PACKAGES:
        return True
    return any(map(_has_user_types, structure.children()))


def _make_jit(kernel: Kernel, constants: tuple) -> Any:
    return jax.jit(partial(kernel.function, *constants), compiler_options=_options(kernel.quickly))


@lru_cache(maxsize=_KEPT)
def _get_cached_jit(kernel: Kernel, constants: tuple, structure: Any, *_: Any) -> Any:
    """Return None if the key cannot hold all that the code depends on."""
    return None if _has_user_types(structure) else _make_jit(kernel, constants)


@dataclass(frozen=True, eq=False)
class Kernel:
    """A jitted function whose first ``static`` arguments are constants.

    ``jax.jit`` keeps code for as long as its function lives. Here each signature has a function
    of its own, so that the code of models long unused is dropped. Arguments of a user's class are
    traced anew on each call, since their methods may read anything.
    """

    function: Callable
    static: int
    quickly: bool

    def bound(self, *args: Any) -> Any:
        """Return ``jax.jit`` of the function of the other arguments, for their shapes."""
        constants = args[: self.static]
        leaves, structure = jax.tree.flatten(args[self.static :])
        shapes = tuple(getattr(x, "shape", ()) for x in leaves)
        cached = _get_cached_jit(self, constants, structure, shapes, get_platform())
        return cached or _make_jit(self, constants)

    def lower(self, *args: Any) -> Any:
        """Trace the function, ready to compile."""
        with tracing():
            return self.bound(*args).lower(*args[self.static :])

    def __call__(self, *args: Any) -> Any:
        """Run the function."""
        return self.bound(*args)(*args[self.static :])


def kernel(static: int = 0, quickly: bool = False) -> Callable[..., Kernel]:
    """Make a function a `Kernel`."""
    return partial(Kernel, static=static, quickly=quickly)


@dataclass(frozen=True)
class _Program:
    digest: bytes
    lowered: Any = field(compare=False)


@lru_cache(maxsize=_KEPT)
def _compile(program: _Program, quickly: bool, barriers: bool) -> Any:
    return program.lowered.compile(_options(quickly, barriers))._executable


def _compile_lowered(lowered: Any, quickly: bool) -> Callable:
    """Compile a lowered program, reusing the executable of any program with the same text.

    The text omits the devices, and two more things that results depend on. Constants above 1,024
    bytes in a nested ``jax.jit`` become hidden arguments, so each caller binds its own. A Python
    callback appears only as an index, so a program with one is never cached.
    """
    text, lowering = lowered.as_text(), lowered._lowering
    barriers = "optimization_barrier" in text
    if lowering.compile_args["host_callbacks"]:
        return lowered.compile(_options(quickly, barriers))
    key = f"{lowering._device_list} {len(lowering.const_args)} {text}"
    digest = hashlib.sha256(key.encode()).digest()
    executable = _compile(_Program(digest, lowered), quickly, barriers)
    return jax.stages.Compiled(executable, lowering.const_args, lowered.args_info, lowered.out_tree)


def compile_closure(
    function: Callable, *example: Any, quickly: bool = False, workers: Workers | None = None
) -> Callable:
    """Compile a function, with the arrays that it closes over lifted out as arguments.

    The cache is keyed by the program's text and not by the function. So new data of the same
    shape compile nothing, and a model that reads a changed global is never stale.
    Given ``workers``, it returns at once and they compile meanwhile.
    """
    with tracing():
        closed, result = jax.make_jaxpr(function, return_shape=True)(*example)

    # The text does not show how arguments nest, so code that it keys must take them flat.
    def opened(constants: list[Any], leaves: list[Any]) -> Any:
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves)

    constants = jax.device_put(list(closed.consts))
    lowered = jax.jit(opened, keep_unused=True).lower(constants, jax.tree.leaves(example))
    build = partial(_compile_lowered, lowered, quickly)
    code = cache(build) if workers is None else workers.submit(build).result
    structure = jax.tree.structure(result)

    def call(*arguments: Any) -> Any:
        check_deadline()
        results = code()(constants, jax.tree.leaves(arguments))
        return jax.tree.unflatten(structure, map(np.asarray, results))

    return call


def map_compiled(function: Callable, rows: Any, *, quickly: bool = False) -> Any:
    """Apply a function to each row of a pytree of arrays, in one compiled loop."""
    return compile_closure(partial(lax.map, function), rows, quickly=quickly)(rows)
