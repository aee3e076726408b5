import inspect
import subprocess
import sys

import choice_dists as cd


def test_importing_has_no_side_effects():
    code = """
import sys, jax
before = dict(jax.config.values)
import choice_dists
assert all(jax.config.values[name] == value for name, value in before.items())
assert not [name for name in sys.modules if name.startswith(("arviz", "matplotlib"))]
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert not jax.live_arrays()
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_numpyro_stays_whole_if_arviz_is_imported_first():
    code = "import arviz, numpyro.distributions, choice_dists; numpyro.factor('f', 0.0)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_signatures_can_be_read_though_xarray_is_imported_late():
    public = [getattr(module, name) for module in (cd, cd.diagnostics) for name in module.__all__]
    public += [x for kind in public if inspect.isclass(kind) for x in vars(kind).values()]
    signatures = {x: inspect.signature(x) for x in public if inspect.isfunction(x)}
    assert signatures[cd.Posterior.to_idata].return_annotation == "xr.DataTree"
