"""The shortcuts on the way to a checked fit give what the long way does."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from benchmarks import data
from benchmarks.cases import bandit_model, cross_model
from choice_dists.estimators.preparation import prepared


@pytest.fixture(scope="module")
def probit():
    return cd.fit_mle(cross_model(data.probit(0, 400, 1, 4, random=0), errors=np.eye(4)))


def test_finer_levels_are_the_same_from_remembered_points_and_without_slopes(probit):
    position, name = probit.point.position, "GHK on 2048 points"
    with prepared(*probit.setting) as problem:
        fresh = problem.objective(name).evaluate(position)
    with prepared(*probit.setting) as problem:
        problem.objective("GHK on 256 points").evaluate(position)
        bare = problem.objective(name).without_slopes().evaluate(position)
        problem.objective("GHK on 1024 points").without_slopes().evaluate(position)
        again = problem.objective(name).evaluate(position)
    for other in (bare, again):
        assert_allclose(np.r_[other.by_unit, other.error], np.r_[fresh.by_unit, fresh.error], 1e-8)
    assert_allclose(again.gradient, fresh.gradient, atol=1e-9)


def test_a_fit_that_solow_joe_made_keeps_its_diagnostics(probit):
    assert probit.approximation.startswith("GHK")
    earlier = replace(probit, approximation="Solow-Joe")
    hessian = cd.diagnostics.derivatives(earlier, order=2)
    assert_allclose(np.diag(hessian), -np.diag(probit.information), rtol=0.05)


@pytest.mark.parametrize("trials", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_the_hessian_of_quadrature_is_that_of_a_much_finer_rule(trials):
    fit = cd.fit_map(bandit_model(data.bandit(3, 12, trials)), nodes=27)
    step = 1e-3 * np.linalg.cholesky(fit.position_cov) @ np.random.default_rng(0).normal(size=5)
    with prepared(*fit.setting.asking(nodes=61)) as problem:
        behind, ahead = (
            problem.objectives[0].evaluate(fit.point.position + x) for x in (-step, step)
        )
    expected = step @ (behind.gradient - ahead.gradient) / 2
    assert step @ fit.curvature.hessian @ step == pytest.approx(expected, rel=1e-3)


def small_sample(seed):
    rng, frame, utilities = np.random.default_rng(seed), {}, []
    frame["z"] = rng.normal(size=120)
    for name in "ABCD":
        frame[f"p_{name}"] = rng.normal(size=120)
        utilities.append(rng.normal(size=120) * 0.7 - frame[f"p_{name}"])
    return pd.DataFrame(frame).assign(choice=np.array(list("ABCD"))[np.argmax(utilities, 0)])


@pytest.mark.parametrize("seed", [1, 13])
def test_a_small_sample_gets_the_errors_of_many_points(seed):
    fit = cd.fit_mle(cd.ProbitModel("choice ~ p", frame := small_sample(seed)))
    precise = cd.fit_mle(cd.ProbitModel("choice ~ p", frame, points=8192), start=fit.params)
    assert_allclose(fit.se, precise.se, rtol=0.1)


def test_a_separated_term_leaves_the_others_their_errors():
    frame = small_sample(0).eval("s = choice == 'D' and z > 0")
    with pytest.warns(cd.FitWarning, match="perfectly separated"):
        fit = cd.fit_mle(cd.ProbitModel("choice ~ p | s", frame.astype({"s": float}), errors="iid"))
    rest = cd.fit_mle(cd.ProbitModel("choice ~ p", frame.query("not s"), errors="iid"))
    assert_allclose(fit.se[rest.se.index], rest.se, rtol=0.03)
