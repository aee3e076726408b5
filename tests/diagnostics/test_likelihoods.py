import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import choice_dists as cd
from choice_dists.diagnostics import log_evidence, log_likelihoods

WINE, TRAIN = cd.datasets.load_wine(), cd.datasets.load_train()


def plain_terms(conditional, sd):
    """One unit's terms, by a scalar search, a second difference and a grid."""

    def joint(u):
        return conditional(u) + stats.norm.logpdf(u, 0, sd)

    mode = optimize.minimize_scalar(lambda u: -joint(u), (-sd, sd), tol=1e-12).x
    step, grid = 1e-3 * sd, np.linspace(-8 * sd, 8 * sd, 801)
    curvature = (
        np.log(2 * np.pi * step**2 / (2 * joint(mode) - joint(mode - step) - joint(mode + step)))
        / 2
    )
    marginal = special.logsumexp([joint(u) for u in grid], b=grid[1] - grid[0])
    return [
        conditional(mode),
        joint(mode) - conditional(mode),
        curvature,
        marginal - joint(mode) - curvature,
        marginal,
    ]


def test_an_ordered_models_terms():
    fit = cd.fit_mle(cd.OrderedModel("rating ~ temp + (1 | judge)", WINE))
    *cuts, slope, sd = fit.params
    cuts, rows = np.r_[-np.inf, cuts, np.inf], WINE[WINE["judge"] == 7]

    def conditional(u):
        limits = (
            cuts[[rows["rating"] - 1, rows["rating"]],]
            - slope * (rows["temp"] == "warm").to_numpy()
            - u
        )
        return np.log(np.diff(special.expit(limits), axis=0)).sum()

    assert_allclose(
        log_likelihoods(fit, by_unit=True).loc[7], plain_terms(conditional, sd), atol=1e-5
    )
    totals = log_likelihoods(fit)
    assert_allclose([totals["marginal"], totals.iloc[:4].sum()], fit.loglik)
    observed = fit.predict(conditional=True).to_numpy()[np.arange(72), WINE["rating"] - 1]
    assert_allclose(np.log(observed).sum(), totals["conditional"])


def test_a_mixed_probit_is_conditioned_on_each_deciders_coefficients():
    fit = cd.fit_mle(cd.ProbitModel("choice ~ price + time | 0", TRAIN, id="id", random="time"))
    price, time, sd = fit.params
    rows = TRAIN[TRAIN["id"] == 3]
    sign = np.where(rows["choice"] == "B", 1, -1)
    gaps = [sign * (rows[f"{x}_B"] - rows[f"{x}_A"]).to_numpy() for x in ("price", "time")]
    expected = plain_terms(
        lambda u: special.log_ndtr(price * gaps[0] + (time + u) * gaps[1]).sum(), sd
    )
    terms = log_likelihoods(fit, by_unit=True).loc[3]
    assert_allclose(terms.iloc[:3], expected[:3], atol=1e-5)
    assert_allclose(terms.iloc[3:], expected[3:], atol=5e-3)
    observed = fit.predict(conditional=True).to_numpy()[
        np.arange(2929), (TRAIN["choice"] == "B").astype(int)
    ]
    assert_allclose(np.log(observed).sum(), log_likelihoods(fit)["conditional"])
    strangers = TRAIN.head(3).assign(id=-1)
    assert_allclose(fit.predict(strangers, conditional=True), fit.predict(strangers))


def test_without_random_effects_the_two_agree():
    fit = cd.fit_mle(cd.OrderedModel("rating ~ temp", WINE, weights="judge"))
    assert_allclose(log_likelihoods(fit), [fit.loglik, 0, 0, 0, fit.loglik], rtol=1e-14)


def test_the_evidence_of_a_gaussian_model_is_exact():
    y = np.random.default_rng(0).normal(2, 2, (3, 8))

    def model():
        mean = numpyro.sample("mean", dist.Normal(1, 3))
        with numpyro.plate("subject", 8):
            numpyro.sample("y", dist.Normal(numpyro.sample("u", dist.Normal(mean, 2)), 0.5), obs=y)

    exact = stats.multivariate_normal.logpdf(
        y.ravel() - 1, cov=9 + 4 * np.tile(np.eye(8), (3, 3)) + np.eye(24) / 4
    )
    for integrate in ("subject", ()):
        assert_allclose(log_evidence(cd.fit_map(model, integrate=integrate)), exact, atol=1e-5)


@pytest.mark.parametrize("size", [10, 1000])
def test_the_evidence_of_a_gamma_poisson_model_has_its_jacobian(size):
    y = np.random.default_rng(0).poisson(6, size)

    def model():
        numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 0.5))), obs=y)

    shape = 2 + y.sum()
    exact = (
        2 * np.log(0.5)
        + special.gammaln(shape)
        - shape * np.log(0.5 + size)
        - special.gammaln(y + 1).sum()
    )
    # Stirling's series gives the error.
    assert_allclose(exact - log_evidence(cd.fit_map(model)), 1 / (12 * shape), rtol=0.02)


def test_the_evidence_of_an_ordered_model_matches_its_prior_average():
    rows = WINE[WINE["rating"].between(2, 4)]
    fit = cd.fit_map(cd.OrderedModel("rating ~ 1", rows, priors={"threshold": dist.Normal(0, 2)}))
    cuts = special.expit(np.sort(np.random.default_rng(0).normal(0, 2, (400_000, 2))))
    logliks = (
        np.log(np.diff(cuts, prepend=0, append=1)) @ rows["rating"].value_counts().sort_index()
    )
    assert_allclose(log_evidence(fit), special.logsumexp(logliks) - np.log(400_000), atol=0.05)


def test_the_evidence_needs_proper_priors():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=np.ones(3))

    with pytest.raises(cd.ModelError, match="proper prior for 'mean'"):
        log_evidence(cd.fit_map(model))
    with pytest.raises(cd.ModelError, match="free thresholds"):
        log_evidence(cd.fit_map(cd.OrderedModel("rating ~ 1", WINE, fixed={"threshold[2|3]": 0})))
    with pytest.raises(cd.ModelError, match="fit_map"):
        log_evidence(cd.fit_mle(model))
