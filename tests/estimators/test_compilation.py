import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from choice_dists.estimators.compilation import compile_closure, kernel
from choice_dists.numerics.arrays import stored


def test_a_tiny_loop_may_hold_a_barrier(float64):
    def iterated(x):
        return jax.lax.fori_loop(0, 5, lambda _, y: stored(jnp.cos(y)), x)

    expected = np.cos(np.cos(np.cos(np.cos(np.cos(0.3)))))
    assert_allclose(compile_closure(iterated, 0.3)(0.3), expected)
    assert_allclose(kernel()(iterated)(0.3), expected)


def test_equal_programs_may_nest_their_arguments_differently():
    x = np.float32(2)
    assert compile_closure(lambda y: 3 * y, x)(x) == 6
    assert compile_closure(lambda y: 3 * y["a"], {"a": x})({"a": x}) == 6
    assert compile_closure(lambda y, z: y * z, x, x)(x, x) == 4
    constant = np.full(2, x)
    assert_allclose(compile_closure(lambda y, z: y * z, constant, x)(constant, x), 4)
    assert_allclose(compile_closure(lambda z: constant * z, x)(x), 4)


def test_threads_that_factorise_large_batches_do_not_deadlock():
    code = """
import jax, numpy as np
from choice_dists.estimators.compilation import Workers, compile_closure
matrices = np.eye(11) * np.full((3000, 1, 1), 4.0)
with jax.enable_x64(True), Workers() as workers:
    root = compile_closure(lambda x: jax.numpy.linalg.cholesky(x * matrices).sum(), 1.0)
    assert np.allclose(list(workers.map(root, [1.0] * 200)), 66000)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=120).returncode == 0


def test_equal_programs_use_their_own_nested_constants(float64, compilations):
    def compile_sum(offsets):
        return compile_closure(jax.jit(lambda y: (y + offsets).sum()), 1.0)

    first = compile_sum(np.zeros(500))
    assert first(1.0) == 500
    with compilations() as names:
        assert compile_sum(np.ones(500))(1.0) == 1000
    assert names == []
    assert first(1.0) == 500


def test_equal_programs_use_their_own_callbacks(float64):
    for offset in (1.0, 2.0):

        def add_offset(x, offset=offset):
            return jax.pure_callback(lambda y: np.float64(offset) + np.asarray(y), x, x)

        assert compile_closure(add_offset, np.zeros(2))(np.zeros(2)).tolist() == [offset] * 2
