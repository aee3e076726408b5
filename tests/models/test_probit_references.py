"""Fits against Rprobit and exact integration. benchmarks/reference.json gives the sources."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import choice_dists as cd
from benchmarks import data
from benchmarks.cases import CASES, REFERENCE, cross_model, panel_model, train_model


def assert_matches(fit, name, loglik, shift, errors=None):
    reference = REFERENCE[name]
    expected = pd.Series(reference["params"])
    se = pd.Series(REFERENCE[errors or name]["se"])[expected.index]
    assert fit.converged
    assert abs(fit.loglik - reference["loglik"]) < loglik
    assert_allclose((fit.params[expected.index] - expected) / se, 0, atol=shift)


def test_solow_joe_on_train_equals_rprobit():
    fit = cd.fit_mle(train_model(cd.datasets.load_train(), approximation="sj"), covariance="opg")
    assert_matches(fit, "train_sj", 1e-5, 0.002, "train_exact")
    assert fit.se.to_dict() == pytest.approx(REFERENCE["train_sj"]["se_opg"], rel=1e-3)
    assert fit.shift is None


@pytest.mark.parametrize(
    ("case", "errors"),
    [
        ("cross_sj", "probit_cross_exact"),
        ("panel_sj", "probit_panel_exact"),
        ("panel_FP_sj", "probit_panel_exact"),
    ],
)
def test_solow_joe_on_simulated_data_equals_rprobit(case, errors):
    case = CASES[case]
    assert_matches(cd.fit_mle(case.model(case.data(1))), case.reference, 1e-3, 0.01, errors)


@pytest.mark.parametrize("criterion", ["FP", "AC", "AP"])
def test_composite_fits_of_train(criterion):
    fit = cd.fit_mle(train_model(cd.datasets.load_train(), criterion=criterion))
    fit = fit.with_covariance("cr0")  # The reference has no small-sample correction.
    assert_matches(fit, f"train_{criterion}", 1e-3, 0.002)
    assert fit.se.to_dict() == pytest.approx(REFERENCE[f"train_{criterion}"]["se"], rel=1e-3)
    penalty = np.trace(fit.information @ fit.cov)
    assert_allclose([fit.claic, fit.clbic], -2 * fit.loglik + np.array([2, np.log(235)]) * penalty)
    with pytest.raises(cd.ModelError, match="claic"):
        _ = fit.aic


def test_reversed_rows_open_no_cliff():
    model = train_model(cd.datasets.load_train()[::-1], approximation="sj")
    with pytest.warns(cd.FitWarning):
        fit = cd.fit_mle(model, start=REFERENCE["train_sj"]["params"], max_iterations=0)
    # Flooring the three negative factors at 1e-9 gives -1751.4.
    assert -1715 < fit.loglik < -1695


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        (name, variant)
        if name == "train" or variant == "plain"
        else pytest.param(name, variant, marks=pytest.mark.slow)
        for name in ("train", "probit_cross", "probit_panel")
        for variant in ("plain", "reversed", "renamed", "rescaled")
    ],
)
def test_defaults_reach_the_exact_fit(name, variant):
    frame = cd.datasets.load_train() if name == "train" else getattr(data, name)(1)
    make = {"train": train_model, "probit_cross": cross_model, "probit_panel": panel_model}[name]
    reference, options = REFERENCE[f"{name}_exact"], {}
    expected, se = pd.Series(reference["params"]), pd.Series(reference["se"])
    restore = {}
    if variant == "reversed":
        frame = frame[::-1]
    elif variant == "renamed":
        # The base now sorts last, which changes Solow-Joe's and GHK's order.
        frame = frame.replace({"choice": {"A": "Z"}}).rename(
            columns=lambda x: x.replace("_A", "_Z")
        )
        options, restore = {"base": "Z"}, {"comfort[Z]": "comfort[A]"}
    elif variant == "rescaled":
        stem = "price" if name == "train" else "x3"
        frame = frame.assign(**{x: frame[x] * 1e6 for x in frame if x.startswith(stem)})
        if name == "train":
            options = {"fixed": {"price": -1e-9}}
        else:
            expected["x3"], se["x3"] = expected["x3"] / 1e6, se["x3"] / 1e6
    fit = cd.fit_mle(make(frame, **options))
    assert fit.converged
    assert fit.shift <= 0.1
    assert sorted(fit.params.rename(restore).index) == sorted(expected.index)
    assert_allclose((fit.params.rename(restore) - expected) / se, 0, atol=0.15)
    assert abs(fit.loglik - reference["loglik"]) < (0.05 if name == "train" else 1)
    if name == "train":
        assert_allclose(fit.se.rename(restore) / se, 1, atol=0.03)


def test_a_refit_compiles_nothing(compilations):
    cd.fit_mle(train_model(CASES["train"].data(1)))
    with compilations() as names:
        assert cd.fit_mle(train_model(CASES["train"].data(2), fixed={"price": -0.002})).converged
    assert names == []


@pytest.mark.slow
@pytest.mark.parametrize("case", ["six_random", "ten_alternatives"])
def test_large_models_agree_with_many_more_points(case):
    frame = CASES[case].data(1)
    fit = cd.fit_mle(CASES[case].model(frame), progress=False)
    fine = cd.fit_mle(CASES[case].model(frame, points=8192), start=fit.params, progress=False)
    assert fit.converged
    assert_allclose((fit.params - fine.params) / fine.se, 0, atol=0.15)
    assert_allclose(fit.se, fine.se, rtol=0.05)
    assert abs(fit.loglik - fine.loglik) < 1
