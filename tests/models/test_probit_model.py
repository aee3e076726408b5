from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density
from scipy import optimize, stats

import choice_dists as cd
from benchmarks import data
from tests import oracles

TRAIN = cd.datasets.load_train()
THREE = data.probit(3, 150, 2, 3, random=2)
FORMULA = "choice ~ x1 + x2"
EXACT = {"rtol": 2e-5, "atol": 1e-5}


def gap(name):
    return TRAIN[f"{name}_B"] - TRAIN[f"{name}_A"]


def plain_loglik(frame, values, sigma, omega=None):
    """FORMULA's log-likelihood for three alternatives, with a random x1 given ``omega``."""
    x = np.stack([frame[[f"{v}_{a}" for a in "ABC"]] for v in ("x1", "x2")], axis=-1)
    utility = x @ [values["x1"], values["x2"]] + [0, values["asc[B]"], values["asc[C]"]]
    chosen, omega = frame["choice"].map("ABC".index), np.zeros((1, 1)) if omega is None else omega
    probabilities = [
        oracles.panel_probability(u[None], z[None, :, :1], omega, sigma, [y])
        for u, z, y in zip(utility, x, chosen, strict=True)
    ]
    return np.log(probabilities).sum()


def differenced(values):
    labels = [["Sigma[B,B]", "Sigma[B,C]"], ["Sigma[B,C]", "Sigma[C,C]"]]
    return np.pad([[values[label] for label in row] for row in labels], [(1, 0), (1, 0)])


def everything(fit):
    return pd.concat([fit.params, fit.fixed])


def test_a_binary_model_with_all_three_parts_matches_statsmodels():
    frame = TRAIN.assign(kind=np.array(["p", "q", "r"])[TRAIN["id"] % 3], income=TRAIN["id"] / 100)
    fit = cd.fit_mle(
        cd.ProbitModel("choice ~ log(price) + time:income | kind | comfort", frame, id="id")
    )
    columns = {
        "log(price)": np.log(TRAIN["price_B"] / TRAIN["price_A"]),
        "time:income": gap("time") * frame["income"],
        "asc[B]": 1.0,
        "kind[T.q][B]": frame["kind"] == "q",
        "kind[T.r][B]": frame["kind"] == "r",
        "comfort[A]": -TRAIN["comfort_A"],
        "comfort[B]": TRAIN["comfort_B"],
    }
    peer = sm.Probit(TRAIN["choice"] == "B", pd.DataFrame(columns).astype(float)).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": TRAIN["id"], "use_correction": False}
    )
    assert list(fit.params.index) == list(columns)
    assert_allclose(fit.params, peer.params, **EXACT)
    assert_allclose(fit.with_covariance("cr0").se, peer.bse, rtol=1e-4)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [peer.llf, peer.aic, peer.bic])
    assert_allclose(fit.adjusted_rho2, 1 - (peer.llf - 7) / (2929 * np.log(0.5)))
    assert_allclose(fit.predict()["B"], peer.predict(), atol=1e-5)
    assert_allclose(fit.residuals()["B"], peer.resid_response, atol=1e-5)
    assert_allclose(fit.with_covariance(cluster="id").se, fit.se)


def test_a_cross_section_with_a_random_coefficient_is_at_the_plain_maximum():
    fit = cd.fit_mle(cd.ProbitModel(FORMULA, THREE, random="x1"))

    def loglik(x):
        values = {**fit.fixed, **dict(zip(fit.params.index, x, strict=True))}
        return plain_loglik(
            THREE, values, differenced(values), np.array([[values["sd(x1|id)"] ** 2]])
        )

    assert_allclose(fit.loglik, loglik(fit.params), rtol=1e-9)
    assert_allclose(
        oracles.central_difference(loglik, fit.params.to_numpy(), 1e-4) * fit.se, 0, atol=1e-3
    )


GIVEN = np.array([[1.0, 0.3, 0], [0.3, 2, 0.5], [0, 0.5, 1]])
SPECIFICATIONS = {
    "iid": ({"errors": "iid"}, 4, {"Sigma[B,B]": 1}),
    "diagonal": ({"errors": "diagonal"}, 6, {"Sigma[B,B]": 1}),
    "given": ({"errors": GIVEN}, 4, {"Sigma[B,B]": 2.4, "Sigma[B,C]": 1.2, "Sigma[C,C]": 2}),
    "scale by coefficient": ({"fixed": {"x1": -2}}, 6, {"x1": -2}),
    "iid by coefficient": ({"fixed": {"x1": -2}, "errors": "iid"}, 4, {"x1": -2}),
    "zero keeps the scale": ({"fixed": {"asc[C]": 0}}, 5, {"asc[C]": 0, "Sigma[B,B]": 1}),
    "both scales": ({"fixed": {"x1": -1, "Sigma[B,B]": 2}}, 5, {"x1": -1, "Sigma[B,B]": 2}),
    "covariance": ({"fixed": {"Sigma[B,C]": 0.2}}, 5, {"Sigma[B,C]": 0.2, "Sigma[B,B]": 1}),
    "cholesky": (
        {"restrictions": {"Sigma": ([[0], [0], [1]], [1, 0, 0])}},
        5,
        {"Sigma[B,B]": 1, "Sigma[B,C]": 0},
    ),
}


@pytest.mark.parametrize(
    ("options", "free", "constants"), SPECIFICATIONS.values(), ids=SPECIFICATIONS
)
def test_error_structures_and_normalisations(options, free, constants):
    fit = cd.fit_mle(cd.ProbitModel(FORMULA, THREE, **options))
    values = everything(fit)
    iid = isinstance(options.get("errors"), str) and options["errors"] == "iid"
    sigma = np.eye(3) * values["Sigma[B,B]"] / 2 if iid else differenced(values)
    assert fit.converged
    assert fit.n_params == free
    assert fit.fixed.to_dict() == pytest.approx(constants)
    assert_allclose(fit.loglik, plain_loglik(THREE, values, sigma), rtol=1e-9)
    chosen = fit.predict().to_numpy()[np.arange(300), THREE["choice"].map("ABC".index)]
    assert_allclose(np.log(chosen).sum(), fit.loglik)


@pytest.mark.parametrize("errors", ["full", "diagonal", "iid"])
def test_the_base_and_the_scale_change_nothing(errors):
    first, other = (
        cd.fit_mle(cd.ProbitModel(FORMULA, THREE, errors=errors, **options))
        for options in ({}, {"base": "C", "fixed": {"x2": 3}})
    )
    assert_allclose(other.loglik, first.loglik)
    assert_allclose(other.predict(), first.predict(), atol=1e-5)


def test_equalities_and_affine_restrictions_equal_merged_columns():
    merged = cd.fit_mle(cd.ProbitModel("choice ~ I(price + 20 * time) + comfort | 0", TRAIN))
    matrix = [[1, 0, 0], [20, 0, 0], [0, 1, 0], [0, 0, 1]]
    model = cd.ProbitModel(
        "choice ~ price + time | 0 | comfort",
        TRAIN,
        restrictions={"coefficients": (matrix, 0)},
        equal=[("comfort[A]", "comfort[B]")],
    )
    fit = cd.fit_mle(model)
    assert_allclose([fit.loglik, fit.aic], [merged.loglik, merged.aic])
    assert_allclose(fit.params, merged.params.iloc[[0, 0, 1, 1]] * [1, 20, 1, 1], rtol=1e-5)
    assert_allclose(fit.se, merged.se.iloc[[0, 0, 1, 1]] * [1, 20, 1, 1], rtol=1e-4)


def test_random_coefficient_structures_agree_where_they_coincide():
    def fit(**options):
        random = ["time", "change", "comfort"]
        formula = "choice ~ price + time + change + comfort | 0"
        return cd.fit_mle(
            cd.ProbitModel(formula, TRAIN, id="id", random=random, criterion="AC", **options)
        )

    subset = fit(correlated=["time", "change"])
    zeros = fit(correlated=True, fixed={"corr(time,comfort|id)": 0, "corr(change,comfort|id)": 0})
    cholesky = fit(restrictions={"Omega": (np.eye(6)[:, [0, 1, 2, 5]], 0)})
    for other in (zeros, cholesky):
        assert list(other.params.index) == list(subset.params.index)
        assert_allclose((other.params - subset.params) / subset.se, 0, atol=1e-3)
        assert_allclose(other.se, subset.se, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["full", "AP"])
def test_random_constants_and_per_alternative_terms_equal_a_hand_written_model(criterion):
    frame = data.probit(5, 120, 4, 3, random=2)
    x1, x2 = (
        frame[[f"{v}_{a}" for a in "ABC"]].to_numpy().reshape(120, 4, 3) for v in ("x1", "x2")
    )
    y = frame["choice"].map("ABC".index).to_numpy().reshape(120, 4)
    design = np.stack([x2, *np.broadcast_arrays(*np.eye(3)[1:], *(x1 * e for e in np.eye(3)))], -1)

    def by_hand():
        beta = numpyro.sample("beta", dist.Normal(0, 1).expand([6]))
        sd = numpyro.sample("sd", dist.Gamma(2, 2).expand([2]))
        panel = cd.PanelProbit(
            design @ beta, design[..., [1, 5]], np.eye(2) * sd**2, approximation="sj"
        )
        with numpyro.plate("deciders", 120):
            if criterion == "full":
                numpyro.sample("y", panel, obs=y)
            else:
                cd.pairwise_factor("y", partial(panel.pair_log_prob, y), y >= 0, criterion)

    labels = ["x2", "asc[B]", "asc[C]", "x1[A]", "x1[B]", "x1[C]"]
    priors = dict.fromkeys(labels, dist.Normal(0, 1))
    priors |= dict.fromkeys(["sd(asc[B]|id)", "sd(x1[C]|id)"], dist.Gamma(2, 2))
    options = {"errors": "iid", "approximation": "sj", "criterion": criterion, "priors": priors}
    model = cd.ProbitModel(
        "choice ~ x2 | 1 | x1", frame, id="id", random=["asc[B]", "x1[C]"], **options
    )
    fit, expected = cd.fit_map(model), cd.fit_map(by_hand)
    assert list(fit.params.index) == list(priors)
    assert (
        fit.covariance == expected.covariance == ("hessian" if criterion == "full" else "sandwich")
    )
    assert_allclose(fit.params, expected.params, **EXACT)
    assert_allclose(fit.se, expected.se, rtol=1e-3)
    with jax.enable_x64(True):
        joint = jax.jit(lambda: log_density(model, (), {}, dict(fit.sites))[0])()
    assert_allclose(joint, expected.point.value)


def test_without_random_coefficients_fp_and_ac_are_the_full_likelihood():
    fits = {
        name: cd.fit_mle(
            cd.ProbitModel("choice ~ price + time | 0", TRAIN, id="id", criterion=name)
        )
        for name in ("full", "FP", "AC", "AP")
    }
    for name in ("FP", "AC"):
        assert_allclose(fits[name].loglik, fits["full"].loglik)
        # The small-sample correction estimates leverages from occasions or from deciders.
        uncorrected = [fits[x].with_covariance("cr0").se for x in (name, "full")]
        assert_allclose(*uncorrected, rtol=1e-5)
    position = TRAIN.groupby("id").cumcount()
    size = TRAIN.groupby("id")["id"].transform("size")
    weights = size / (size - 1) * np.where((position == 0) | (position == size - 1), 0.5, 1)
    chosen = fits["AP"].predict().to_numpy()[np.arange(2929), (TRAIN["choice"] == "B").astype(int)]
    assert_allclose(fits["AP"].loglik, weights @ np.log(chosen))


def test_default_priors_are_those_printed():
    model = cd.ProbitModel("choice ~ price | 0", TRAIN.head(12))
    gain = (np.where(TRAIN["choice"] == "B", 1, -1) * gap("price"))[:12].to_numpy()
    scale = 2.5 / np.sqrt(np.mean(gain**2))
    assert f"Normal(0, {scale:.3g})" in repr(model)
    best = optimize.minimize_scalar(lambda z: z**2 / 2 - stats.norm.logcdf(z * scale * gain).sum())
    assert_allclose(cd.fit_map(model).params["price"], best.x * scale, rtol=1e-4)


@pytest.mark.parametrize(
    "prior", [dist.LKJCholesky(2, 500.0), dist.Wishart(500.0, np.eye(2) / 500)]
)
def test_a_block_prior_moves_map_but_not_mle(prior):
    model = cd.ProbitModel(FORMULA, THREE, priors={"Sigma": prior})
    assert abs(cd.fit_map(model).params["Sigma[B,C]"]) < 0.1
    assert_allclose(
        cd.fit_mle(model).params, cd.fit_mle(cd.ProbitModel(FORMULA, THREE)).params, **EXACT
    )


@pytest.mark.slow
def test_an_sd_at_zero_is_a_boundary_that_leaves_the_plain_fit():
    plain = cd.ProbitModel("choice ~ price + time + change | 0", TRAIN, id="id")
    truth = {"price": -0.001, "time": -0.02, "change": -0.2}
    frame = TRAIN.assign(choice=plain.simulate(truth, seed=1))
    expected = cd.fit_mle(cd.ProbitModel(plain.formula, frame))
    with pytest.warns(cd.FitWarning, match=r"boundary of 'sd\(change\|id\)'"):
        fit = cd.fit_mle(cd.ProbitModel(plain.formula, frame, id="id", random="change"))
    assert fit.converged
    assert_allclose((fit.params[:3] - expected.params) / expected.se, 0, atol=0.05)
    assert_allclose(fit.se, [*expected.se, np.nan], rtol=0.01)


@pytest.mark.parametrize("counts", [(100, 200, 300), (50, 70, 90), (300, 40, 100)])
def test_constants_alone_do_not_identify_a_covariance(counts):
    model = cd.ProbitModel(
        "choice ~ 0 | 1", pd.DataFrame({"choice": np.repeat(list("ABC"), counts)})
    )
    with pytest.warns(cd.FitWarning, match="flat in"):
        assert not cd.fit_mle(model).converged


@pytest.mark.slow
def test_a_covariance_that_turns_singular_is_named_and_map_cures_it():
    model = cd.ProbitModel(FORMULA, data.probit(0, 150, 1, 5, random=0))
    with pytest.warns(cd.FitWarning, match="boundary of 'Sigma"):
        cd.fit_mle(model)
    assert cd.fit_map(model).converged


def test_separation_is_named():
    frame = TRAIN.assign(tip_A=(TRAIN.index < 30) & (TRAIN["choice"] == "A"), tip_B=False)
    with pytest.warns(cd.FitWarning, match="'tip'.*separated"):
        fit = cd.fit_mle(cd.ProbitModel("choice ~ price + tip | 0", frame))
    assert not fit.converged
    assert np.isfinite(fit.se["price"])


def test_the_users_start_and_several_starts():
    model = cd.ProbitModel(FORMULA, THREE)
    fit = cd.fit_mle(model, start={"x1": -3.0, "Sigma[B,C]": -0.5})
    assert_allclose(fit.start[["x1", "Sigma[B,C]", "Sigma[C,C]"]], [-3, -0.5, 1])
    several = cd.fit_mle(model, starts=4)
    assert_allclose(several.params, fit.params, **EXACT)
    assert len(several.starts) == 4
    assert_allclose(several.starts["objective"].max(), fit.loglik)


def test_predictions_and_simulations_agree_with_brute_force():
    frame = data.probit(0, 300, 1, 5, random=2)
    model = cd.ProbitModel("choice ~ x1 + x2 | 0", frame, id="id", random=["x1"], errors="iid")
    params, new = {"x1": -1, "x2": 0.5, "sd(x1|id)": 1.5}, frame.drop(columns="choice").iloc[[7]]
    rng = np.random.default_rng(0)
    utility = rng.normal(-1, 1.5, (400_000, 1)) * new.filter(like="x1").to_numpy()
    utility += 0.5 * new.filter(like="x2").to_numpy() + rng.normal(0, 0.5**0.5, (400_000, 5))
    predicted = model.predict(params, new)
    assert (list(predicted.index), list(predicted.columns)) == ([7], list("ABCDE"))
    assert_allclose(predicted.iloc[0], np.bincount(utility.argmax(1)) / 400_000, atol=3e-3)
    assert_allclose(predicted.iloc[0], model.predict(params).iloc[7], rtol=1e-12)
    crowd = new.iloc[[0] * 40_000].assign(id=np.arange(40_000) // 2)
    drawn = model.simulate(params, crowd, seed=1)
    assert_allclose(drawn.value_counts(normalize=True, sort=False), predicted.iloc[0], atol=0.012)
    # A decider keeps one coefficient, so repeats a choice more often than a stranger would.
    assert (drawn.iloc[::2].to_numpy() == drawn.iloc[1::2].to_numpy()).mean() > (predicted**2).sum(
        axis=1
    ).item() + 0.05


@pytest.mark.slow
def test_numpyro_takes_the_model_as_it_is():
    model = cd.ProbitModel("choice ~ price + time | 0", TRAIN.head(400), fixed={"price": -0.001})
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0))
    fit = cd.fit_map(model)
    assert abs(mcmc.get_samples()["time"].mean() - fit.params["time"]) < 0.3 * fit.se["time"]
    drawn = Predictive(model, mcmc.get_samples())(jax.random.key(1), observed=False)["choice"]
    assert_allclose(drawn.mean(0), fit.predict()["B"], atol=0.13)


@pytest.mark.parametrize("options", [{}, {"base": "C", "fixed": {"x2": 3}}])
def test_iid_errors_need_no_simulation(options):
    frame = data.probit(5, 200, 1, 5, random=0)
    frame["on_E"] = (frame["choice"] == "E") | (frame.index % 3 > 0)
    model = cd.ProbitModel(
        f"{FORMULA} | 0", frame, errors="iid", available={"E": "on_E"}, **options
    )
    fit = cd.fit_mle(model)
    x = np.stack([frame.filter(regex=f"^{name}_") for name in ("x1", "x2")], -1)
    available = np.c_[np.ones((200, 4), bool), frame["on_E"]]

    def logs(beta, chosen):
        return np.array(
            list(map(oracles.iid_log_probability, x @ beta, chosen, available, strict=True))
        )

    chosen, values = frame["choice"].map("ABCDE".index), {**fit.fixed, **fit.params}
    scale = values["Sigma[A,A]" if options else "Sigma[B,B]"] ** 0.5
    beta = np.array([values["x1"], values["x2"]]) / scale
    at, *around = (
        logs(beta + step, chosen).sum() for step in 1e-3 * np.r_[[[0, 0]], np.eye(2), -np.eye(2)]
    )
    assert fit.approximation == "exact" and at > max(around)
    assert_allclose([fit.loglik, cd.diagnostics.heldout_loglik(fit, frame)], at, atol=1e-5)
    assert_allclose(fit.predict()["B"], np.exp(logs(beta, [1] * 200)), rtol=1e-6)
    assert (fit.predict()["E"][~frame["on_E"]] == 0).all()


def test_known_deciders_with_iid_errors_are_exact_beside_new_ones():
    frame = data.probit(5, 6, 2, 4, random=2)
    model = cd.ProbitModel("choice ~ x1 | 0", frame, id="id", random="x1", errors="iid")
    index = pd.MultiIndex.from_product([["id"], [2, 5], ["x1"]], names=["group", "level", "effect"])
    params, effects = {"x1": -1, "sd(x1|id)": 0.7}, pd.Series([0.4, -0.3], index)
    found, known = model.predict(params, effects=effects), frame["id"].isin([2, 5])
    utility = frame.filter(regex="^x1_").mul(frame["id"].map({2: -0.6, 5: -1.3}), axis=0)
    logs = [oracles.iid_log_probability(u, 1, True) for u in utility[known].to_numpy()]
    assert_allclose(found["B"][known], np.exp(logs), rtol=1e-7)
    assert_allclose(found[~known], model.predict(params)[~known])
