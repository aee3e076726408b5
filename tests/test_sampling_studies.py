"""Asymptotic corrections and tests against their simulated sampling distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri
from scipy.stats import chi2

import choice_dists as cd
from choice_dists import diagnostics
from tests.simulated import trips

pytestmark = [
    pytest.mark.monte_carlo,
    pytest.mark.filterwarnings("ignore::choice_dists.FitWarning"),
]


def ordered_probit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"x": rng.normal(size=200), "z": np.arange(200) % 2, "y": np.arange(200) % 3}
    )
    truth = {"threshold[0|1]": -0.3, "threshold[1|2]": 1.2, "x": 1.0, "z": 0.5}
    return cd.OrderedModel("y ~ x + z", data, link="probit"), truth


def multinomial_probit():
    model = cd.ProbitModel("choice ~ cost + time | 0", trips(1000, 1))
    return model, {"cost": -0.8, "time": -0.5, "Sigma[car,rail]": 0.5, "Sigma[rail,rail]": 1.2}


def learner():
    formulas, task = {"alpha": "1", "tau": "1"}, cd.tasks.reversal(6, 100)
    model = cd.LearningModel("delta", task, reward=["pay1", "pay2"], formulas=formulas)
    return model, {"alpha.Intercept": 0.5, "tau.Intercept": 1.0}


def mixed_probit():
    data = pd.DataFrame(
        {"g": np.arange(400) // 10, "x": np.arange(400) % 2, "y": np.arange(400) % 3}
    )
    truth = {"threshold[0|1]": -0.3, "threshold[1|2]": 1.0, "x": 1.0, "sd(Intercept|g)": 1.0}
    return cd.OrderedModel("y ~ x + (1 | g)", data, link="probit"), truth


@pytest.mark.parametrize(
    ("case", "replicates"),
    [
        (ordered_probit, 20_000),
        (multinomial_probit, 20_000),
        (learner, 20_000),
        (mixed_probit, 3000),
    ],
)
def test_predicted_skewness_and_bias_agree_with_simulation(case, replicates):
    model, truth = case()
    refits = diagnostics.monte_carlo(model, replicates, at=truth)
    seen, predicted = refits.summary(), diagnostics.skewness(refits.fit, truth)
    print(pd.concat({"predicted": predicted, "seen": seen}, axis=1).T)
    assert refits.counts["failed"] < replicates / 1000
    # Three simulation errors, and a fifth for the terms of higher order.
    slack = 3 * np.sqrt(6 / replicates) + 3 * predicted["noise"] + abs(predicted["skewness"]) / 5
    assert (abs(seen["skewness"] - predicted["skewness"]) < slack).all()
    slack = 3 * seen["sd"] / np.sqrt(replicates) + abs(predicted["bias"]) / 5
    assert (abs(seen["bias"] - predicted["bias"]) < slack).all()


@pytest.mark.parametrize("case", [ordered_probit, multinomial_probit, learner])
def test_corrected_intervals_miss_more_evenly(case):
    model, truth = case()
    refits = diagnostics.monte_carlo(model, 40_000, at=truth, seed=1)
    estimates, errors, z = refits.draws, refits.errors.loc[refits.draws.index], ndtri(0.975)

    # A correction for every refit would take hours, so it is interpolated in the estimates.
    def shift(at):
        table = diagnostics.skewness(refits.fit, at, replicates=32)
        return (table["estimate"] - table["lower"]) / table["se"] - z

    design, known = np.c_[np.ones(len(estimates)), estimates], 30
    shifts = [shift(row) for _, row in estimates[:known].iterrows()]
    shifts = design @ np.linalg.lstsq(design[:known], np.array(shifts))[0]
    ratios = (estimates - pd.Series(truth)) / errors
    wald, corrected = (
        pd.DataFrame({"below": (x < -z).mean(), "above": (x > z).mean()})
        for x in (ratios, ratios - shifts)
    )
    print(pd.concat({"Wald": wald, "corrected": corrected}, axis=1))
    uneven = [abs(x["below"] - x["above"]) for x in (wald, corrected)]
    material = diagnostics.skewness(refits.fit, truth)["skewness"].abs() > 0.2
    assert material.any()
    assert uneven[1][material].sum() < 0.6 * uneven[0][material].sum()


def binary_panel(seed, sd):
    """400 deciders' 8 choices, which their traits ``a`` and ``b`` do not affect."""
    rng, person = np.random.default_rng(seed), np.arange(3200) // 8
    (a, b, taste), x = rng.normal(size=(3, 400))[:, person], rng.normal(size=3200)
    choice = np.where(x + sd * taste + rng.normal(size=3200) > 0, "B", "A")
    return pd.DataFrame({"id": person, "choice": choice, "x_A": 0.0, "x_B": x, "a": a, "b": b})


def rejections(sd, null, full):
    def fit(data, terms, **options):
        return cd.fit_mle(cd.ProbitModel(f"choice ~ {terms}", data, id="id", **options))

    panels = (binary_panel(seed, sd) for seed in range(1000))
    tests = pd.DataFrame(diagnostics.lr_test(fit(x, **null), fit(x, **full)) for x in panels)
    print(tests.mean(), (tests["p"] < 0.05).mean())
    return tests


def test_the_adjusted_composite_test_holds_its_size():
    shared = {"criterion": "AC", "random": "asc"}
    tests = rejections(1.0, {"terms": "x", **shared}, {"terms": "x | a + b", **shared})
    print(plain := (tests["ratio"] > chi2.ppf(0.95, 2)).mean())
    assert 0.03 < (tests["p"] < 0.05).mean() < 0.07 < 0.15 < plain


def test_the_composite_test_of_a_variance_at_zero_holds_its_size():
    shared = {"terms": "x", "criterion": "FP"}
    tests = rejections(0.0, shared, {"random": "asc", **shared})
    assert 0.03 < (tests["p"] < 0.05).mean() < 0.07
