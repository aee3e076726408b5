"""The coverage of default 95% intervals with few clusters. Run with -s to see the figures."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import ndtr

import choice_dists as cd

pytestmark = [
    pytest.mark.monte_carlo,
    pytest.mark.filterwarnings("ignore::choice_dists.FitWarning"),
]

SAMPLE_COUNT = 300
#: With two parameters, the mean coverage needs more samples for the same precision.
HAND_WRITTEN_SAMPLE_COUNT = 900
ROW_COUNT = 288
#: The SD over deciders of their intercepts.
DECIDER_SD = 0.4


def simulate_panel(rng, cluster_count, *, size_ratio=1, attribute_count=2):
    """Return binary choices with a random intercept, and the population-averaged coefficients."""
    shares = np.geomspace(1, size_ratio, cluster_count)
    ids = np.repeat(
        np.arange(cluster_count), np.round(ROW_COUNT * shares / shares.sum()).astype(int)
    )
    slopes = np.resize([0.7, -0.5], attribute_count) * np.sqrt(2 / attribute_count)
    names = [f"x{index}" for index in range(attribute_count)]
    x = rng.normal(size=(len(ids), attribute_count))
    effects = rng.normal(size=cluster_count)[ids]
    errors = DECIDER_SD * effects + np.sqrt(1 - DECIDER_SD**2) * rng.normal(size=len(ids))
    latent = x @ slopes + 0.3 * (ids % 2) + errors
    data = pd.DataFrame(x, columns=names).assign(id=ids, treated=ids % 2, y=1 * (latent > 0))
    data[[f"{name}_B" for name in names]] = x
    data[[f"{name}_A" for name in names]] = 0.0
    return data.assign(choice=np.where(latent > 0, "B", "A")), dict(zip(names, slopes, strict=True))


def fit_probit(data, slopes, **options):
    formula = f"choice ~ {' + '.join(slopes)} | treated"
    model = cd.ProbitModel(formula, data.drop(columns=list(slopes)), id="id", **options)
    return cd.fit_mle(model), slopes | {"asc[B]": 0, "treated[B]": 0.3}


def fit_composite(data, slopes):
    return fit_probit(data, slopes, criterion="AP")


def fit_ordered(data, slopes):
    model = cd.OrderedModel("y ~ x0 + x1 + treated", data, link="probit")
    return cd.fit_mle(model, cluster="id"), slopes | {"threshold[0|1]": 0, "treated": 0.3}


def regression(x, y):
    means = x @ numpyro.param("beta", np.zeros(x.shape[1]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(means), obs=y)


def fit_hand_written(data, slopes):
    """Fit a linear probability model, whose error variance is misspecified."""
    x = np.c_[np.ones(len(data)), data["treated"]]
    outcomes = data["y"].to_numpy(float)
    fit = cd.fit_mle(regression, x, outcomes, cluster=data["id"].to_numpy())
    treated_share = ndtr(0.3 / np.sqrt(1 + np.sum(np.square(list(slopes.values())))))
    return fit, {"beta[0]": 0.5, "beta[1]": treated_share - 0.5}


CASES = {
    "probit": (fit_probit, {}),
    "probit_unequal": (fit_probit, {"size_ratio": 8}),
    "probit_13_parameters": (fit_probit, {"attribute_count": 11}),
    "composite": (fit_composite, {}),
    "composite_unequal": (fit_composite, {"size_ratio": 8}),
    "ordered_unequal": (fit_ordered, {"size_ratio": 8}),
    "hand_written": (fit_hand_written, {}),
}


@pytest.mark.parametrize("cluster_count", [4, 8, 12])
@pytest.mark.parametrize("case", CASES)
def test_intervals_cover_with_few_clusters(case, cluster_count):
    fit_data, options = CASES[case]
    rng = np.random.default_rng(cluster_count)
    is_covered = []
    sample_count = HAND_WRITTEN_SAMPLE_COUNT if case == "hand_written" else SAMPLE_COUNT
    for _ in range(sample_count):
        fit, truth = fit_data(*simulate_panel(rng, cluster_count, **options))
        limits = fit.confint().loc[list(truth)]
        is_covered.append(pd.Series(truth).between(limits["lower"], limits["upper"]))
    coverage = pd.DataFrame(is_covered).mean()
    print(f"\n{case} {cluster_count}: {coverage.mean():.3f}, lowest {coverage.min():.3f}")
    assert 0.92 <= coverage.mean() <= 0.99
    assert coverage.min() >= 0.92 - 2 * np.sqrt(0.92 * 0.08 / sample_count)
