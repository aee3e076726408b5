import errno
import json
import os
import pickle
import subprocess
import sys
import uuid
from collections import namedtuple
from dataclasses import fields
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import choice_dists as cd
from choice_dists.core import codec
from choice_dists.storage import file
from tests import families, gamma
from tests.families import FAMILIES
from tests.saved_models import HalvedUtilityRule

SAVED, WINE = Path(__file__).with_name("saved"), cd.datasets.load_wine()


@pytest.fixture(scope="module")
def wine_fit():
    return cd.fit_mle(cd.OrderedModel("rating ~ temp", WINE))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit é.nc"


def assert_whole(loaded, fit):
    assert repr(loaded) == repr(fit)
    for field in fields(fit):
        if field.name not in ("model", "args", "kwargs"):
            values = [
                codec.encode(getattr(x, field.name), arrays := [], cd.storage.records.KINDS)
                for x in (loaded, fit)
            ]
            assert json.dumps(values[0]) == json.dumps(values[1]), (field.name, arrays)
    # This one is computed anew, and a GPU adds in no fixed order.
    robust = [x.with_covariance("robust").cov for x in (loaded, fit)]
    pd.testing.assert_frame_equal(*robust, rtol=0, atol=1e-13 * robust[1].abs().max(axis=None))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_formula_fit_comes_back_whole(family, path):
    build, data = FAMILIES[family]
    frame = data().assign(secret="do not share", region=lambda x: x["id"] % 15).convert_dtypes()
    frame["kind"] = pd.cut(frame["x"].astype(float) ** 2, [0, 0.2, 1, 99])
    prior = {"probit": "cost", "ordered": "flag", "learner": "tau.flag"}[family]
    model = build(
        frame, "center(x) + kind + flag", priors={prior: dist.TruncatedNormal(0, 2, high=3)}
    )
    cd.save(fit := cd.fit_map(model), path, columns="region")
    assert_whole(loaded := cd.load(path), fit)
    assert repr(loaded.model) == repr(model)
    new = frame[frame["id"] == 3].eval("x = x + 1")
    pd.testing.assert_frame_equal(
        *(x.predict(new, conditional=True) for x in (loaded, fit)), check_column_type=False
    )
    assert_allclose(*(x.with_covariance(cluster="region").se for x in (loaded, fit)))
    assert b"do not share" not in path.read_bytes()
    with xr.open_datatree(path) as tree:
        assert_allclose(tree["posterior"][prior].std(), fit.se[prior], rtol=0.1)
    assert pickle.loads(pickle.dumps(fit)).predict().equals(fit.predict())


def test_a_new_process_predicts_and_diagnoses(wine_fit, path):
    cd.save(wine_fit, path)
    code = f"""
import choice_dists as cd, pandas as pd
fit = cd.load({str(path)!r})
print(fit.predict(pd.DataFrame({{"temp": ["warm"]}})).iloc[0, 0])
print(cd.diagnostics.profile(fit).iloc[-1, -1])
"""
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    expected = (
        wine_fit.predict(WINE[WINE["temp"] == "warm"]).iloc[0, 0],
        cd.diagnostics.profile(wine_fit).iloc[-1, -1],
    )
    assert_allclose(np.array(found.stdout.split(), float), expected)


def test_format_one_still_opens():
    fit, post = (cd.load(SAVED / f"format1_{name}.nc") for name in ("fit", "posterior"))
    assert fit.loglik == pytest.approx(-81.532, abs=2e-3)
    again = cd.fit_mle(fit.model)
    assert_allclose(fit.summary().table, again.summary().table, atol=5e-3)
    assert_allclose(fit.random_effects(), again.random_effects(), atol=5e-3)
    assert cd.diagnostics.heldout_loglik(fit, WINE) == pytest.approx(fit.loglik, abs=1e-3)
    with xr.open_datatree(SAVED / "format1_posterior.nc") as tree:
        for name, x in tree["posterior"].items():
            assert_allclose(post.idata["posterior"][name], x)
    for name in ("probit", "learner"):
        fit = cd.load(SAVED / f"format1_{name}.nc")
        assert_allclose(cd.fit_map(fit.model).params, fit.params, atol=2e-3)


def test_a_fit_by_ghk_keeps_its_diagnostics_where_the_default_is_exact():
    fit = cd.load(SAVED / "format1_iid.nc")
    exact = cd.fit_mle(fit.model)
    assert (fit.approximation, exact.approximation) == ("GHK on 32 points", "exact")
    profiles = (cd.diagnostics.profile(x, "x1")[["lower", "upper"]] for x in (fit, exact))
    assert_allclose(*profiles, atol=0.1 * fit.se["x1"])


def test_a_hand_written_model_is_given_again_and_checked(path):
    cd.save(fit := cd.fit_mle(gamma.model, gamma.SAMPLE), path)
    assert_whole(loaded := cd.load(path, gamma.model), fit)
    assert np.array_equal(loaded.args[0], gamma.SAMPLE)
    with pytest.raises(cd.ModelError, match=r"cd.load\(path, model\)"):
        cd.load(path)
    with pytest.raises(cd.ModelError, match="log density differs"):
        cd.load(path, lambda y: gamma.model(2 * y))
    cd.save(post := fit.to_posterior(100), path)
    assert cd.load(path, gamma.model).summary().equals(post.summary())

    def indirect(model, y):
        model(y)

    cd.save(cd.fit_mle(indirect, gamma.model, gamma.SAMPLE), path)
    with pytest.raises(cd.ModelError, match="args"):
        cd.load(path, indirect)
    assert cd.load(path, indirect, gamma.model, gamma.SAMPLE).params.equals(fit.params)


def test_arguments_keep_their_types_or_are_asked_for(path):
    def edited(y):
        gamma.model(y.at[0].set(1.0))

    cd.save(cd.fit_mle(edited, jax.numpy.asarray(gamma.SAMPLE)), path)
    assert cd.load(path, edited).args[0].dtype == np.float32

    def named(data):
        gamma.model(data.y)

    cd.save(cd.fit_mle(named, namedtuple("Data", "y")(gamma.SAMPLE)), path)
    with pytest.raises(cd.ModelError, match="args"):
        cd.load(path, named)


def test_people_who_were_filtered_out_leave_no_trace(path):
    names = pd.Categorical("person " + WINE["judge"].astype(str))
    frame = WINE.assign(judge=names, other=names, key=names).set_index(["key", "bottle"])[:64]
    cd.save(
        cd.fit_map(cd.OrderedModel("rating ~ temp + (1 | judge)", frame)), path, columns="other"
    )
    assert b"person 8" in path.read_bytes() and b"person 9" not in path.read_bytes()


def test_a_rule_of_ones_own_is_given_again(path):
    class Own(cd.rules.Delta):
        pass

    fit = cd.fit_mle(
        cd.LearningModel(
            Own(),
            families.learner_data(),
            choice="y",
            reward=families.PAYOFFS,
            formulas={"alpha": "1", "tau": "1"},
        )
    )
    cd.save(fit, path)
    with pytest.raises(cd.ModelError, match=r"cd.load\(path, rule\)"):
        cd.load(path)
    assert cd.load(path, Own()).predict().equals(fit.predict())


def test_a_fit_without_errors_and_a_term_that_is_code(path):
    model = cd.OrderedModel("rating ~ I(response.rank() > 66)", WINE)
    with pytest.warns(cd.FitWarning):
        fit = cd.fit_mle(model)
    with pytest.warns(UserWarning, match="will need it again"):
        cd.save(fit, path)
    assert repr(cd.load(path, model)) == repr(fit)


@pytest.mark.parametrize(
    "term",
    [
        "I(open('MARK', 'w').write('x') + rating)",
        "I(np.save('MARK', temp))",
        "I(temp.to_csv('MARK'))",
        "I(temp.map(open))",
        "I([open('MARK', 'w') for _ in temp])",
        "I(np.log.__class__)",
        "I('`' + open('MARK', 'w').name + '`')",
        """C(temp, Treatment('") or open(chr(77), chr(119)) or ("'))""",
    ],
)
def test_a_files_formula_cannot_run_code(wine_fit, path, term, monkeypatch):
    monkeypatch.chdir(path.parent)
    model = wine_fit.model
    monkeypatch.setattr(
        model, "arguments", model.arguments | {"scale": term.replace("rating", "temp")}
    )
    cd.save(wine_fit, path)
    with pytest.raises(cd.ChoiceDistsError, match=r"is code|no column|Cannot read"):
        cd.load(path)
    assert os.listdir() == [path.name]


def test_an_interrupted_save_leaves_the_earlier_file(wine_fit, path, monkeypatch):
    cd.save(wine_fit, path)
    path.chmod(0o600)
    cd.save(wine_fit, path)
    before = path.read_bytes()

    def interrupt_sync(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt_sync)
    with pytest.raises(KeyboardInterrupt):
        cd.save(wine_fit, path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_failed_write_raises_and_keeps_the_earlier_file(wine_fit, path):
    cd.save(wine_fit, path)
    before = path.read_bytes()
    # The size limit applies to a whole process, and the fault was a crash.
    code = f"""
import resource, choice_dists as cd
fit = cd.load({str(path)!r})
for limit in (1000, {len(before) // 2}, {len(before) - 100}):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        cd.save(fit, {str(path)!r})
    except OSError as error:
        print(error.errno)
"""
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert child.stdout.split() == [str(errno.EFBIG)] * 3
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_read_only_target_is_refused(wine_fit, path, monkeypatch):
    path.write_bytes(b"earlier")
    path.chmod(0o444)

    def deny_access(*args):
        raise PermissionError

    with monkeypatch.context() as patch:
        if os.access(path, os.W_OK):  # The superuser may write to any file.
            patch.setattr(os, "open", deny_access)
        with pytest.raises(cd.FileError, match="read-only"):
            cd.save(wine_fit, path)
    assert path.read_bytes() == b"earlier" and os.listdir(path.parent) == [path.name]


def test_target_that_is_no_regular_file_is_refused(wine_fit, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for target in (pipe, tmp_path, tmp_path / "missing" / "fit.nc"):
        with pytest.raises(cd.FileError, match="directory that exists"):
            cd.save(wine_fit, target)
    assert os.listdir(tmp_path) == ["pipe"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trial_order", "occasion_order", "refused_terms"])
def test_format_one_keeps_its_reading_of_columns(name, path):
    fit = cd.load(SAVED / f"format1_{name}.nc")
    expected = json.loads((SAVED / "format1_columns.json").read_text())[name]
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-9)
    for predictions in (fit.predict(), fit.predict(fit.model.data)):
        assert_allclose(np.asarray(predictions)[:12, 0], expected["predictions"], atol=1e-9)
    assert cd.fit_mle(fit.model).loglik == pytest.approx(expected["loglik"], abs=1e-5)
    cd.save(fit, path)
    assert_allclose(cd.load(path).predict(), fit.predict(), atol=1e-12)


def test_damaged_foreign_and_newer_files(wine_fit, path, monkeypatch):
    cd.save(wine_fit, path)
    whole = path.read_bytes()
    for content in (
        whole[: len(whole) // 2],
        whole[:-1],
        b"",
        b"id,choice\n",
        whole.replace(b'"Ordered logit"', b'"Ordered logic"'),
    ):
        path.write_bytes(content)
        with pytest.raises(cd.FileError, match="cut short, damaged"):
            cd.load(path)
    wine_fit.idata.to_netcdf(path, engine="h5netcdf")
    with pytest.raises(cd.FileError, match=r"not one that cd\.save wrote"):
        cd.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT", 99)
        cd.save(wine_fit, path)
    with pytest.raises(cd.FileError, match=r"format 99.*Upgrade"):
        cd.load(path)


def test_tables_of_any_types_survive():
    times = pd.date_range("2020-03-28", periods=70, tz="Europe/Paris")
    frame = pd.DataFrame(
        {
            "text": ["007", None, "a\0/é"] * 23 + [""],
            ("a", 1): np.arange(70) > 3,
            3: np.r_[np.nan, np.inf, np.arange(68) / 7],
            "when": times,
            "day": times.date,
            "month": pd.period_range("2020-01", periods=70, freq="M"),
            "span": times - times[0],
            "level": pd.Categorical(["b", "a"] * 35, ["b", "c", "a"], ordered=True),
            "large": pd.array([None, *np.arange(69) + 2**62]),
            "key": [uuid.UUID(int=k) for k in range(70)],
        }
    ).set_index(["text", "when"], drop=False)
    text = json.dumps(codec.encode(frame, arrays := []))
    pd.testing.assert_frame_equal(codec.decode(json.loads(text), arrays), frame, check_exact=True)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: dist.LKJ(3, 2.0),
        lambda: dist.Wishart(4.0, np.eye(2) + 1),
        lambda: dist.StudentT(3, 1, 2).expand([4]),
        lambda: dist.TransformedDistribution(
            dist.Gamma(2, 3), dist.transforms.AffineTransform(0, 2.0)
        ),
    ],
)
def test_priors_survive(prior, float64):
    kinds, prior = cd.storage.records.KINDS, prior()
    twin = codec.decode(json.loads(json.dumps(codec.encode(prior, [], kinds))), [], kinds)
    assert jax.tree.structure(twin) == jax.tree.structure(prior)
    assert all(map(np.allclose, jax.tree.leaves(twin), jax.tree.leaves(prior), strict=True))


def test_format_one_opens_a_rule_whose_override_its_likelihood_ignored(path):
    with pytest.warns(cd.FitWarning, match="ignored the rule's own choice probabilities"):
        fit = cd.load(SAVED / "format1_overridden_rule.nc", HalvedUtilityRule())
    assert cd.fit_mle(fit.model).loglik == pytest.approx(fit.loglik)
    options = {"reward": ["pay1", "pay2"], "formulas": {"alpha": "1", "tau": "1"}}
    refit = cd.fit_mle(cd.LearningModel(HalvedUtilityRule(), fit.model.data, **options))
    assert_allclose(refit.params - fit.params, [0, np.log(2)], atol=1e-3)
    cd.save(fit, path)
    assert_allclose(cd.load(path, fit.model.rule).params, fit.params)
