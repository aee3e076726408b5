"""Predictive checks: statistics of the data against those of replicated data."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from choice_dists.core.concurrency import GLOBAL_STATE_LOCK
from choice_dists.core.errors import ModelError, check_count, check_level, check_option
from choice_dists.core.protocol import is_conditional
from choice_dists.diagnostics.inputs import as_posterior
from choice_dists.diagnostics.splits import Split, read_split
from choice_dists.estimators.bayes import predictive, sources
from choice_dists.estimators.bayes.program import Program
from choice_dists.estimators.bayes.sample import Sample
from choice_dists.estimators.fit import Fit
from choice_dists.models.base import FormulaModel
from choice_dists.models.table import numbers_in

_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
#: The most bins of trials and of predictions, and the fewest observations worth one of the latter.
_TRIAL_BINS, _PREDICTION_BINS, _BIN_SIZE = 20, 8, 25
_PREDICTION_DRAWS = 20

Responses = Mapping[str, np.ndarray]


class _Check(NamedTuple):
    """A row of ``labels`` for each statistic, and their function of responses and groups."""

    labels: pd.DataFrame
    statistics: Callable[[Responses, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class _Data:
    """A model's observations, with their groups and the draws to predict from."""

    model: Any
    split: Split
    sample: Sample
    conditional: bool
    against: str | None
    one_step_ahead: bool

    @property
    def predicted(self) -> np.ndarray:
        """Each observation's probabilities (n, categories)."""
        each = self.sample.each(self.sample.pick(_PREDICTION_DRAWS), self.conditional)
        mean = np.mean([self.model.probabilities(x, **given) for x, given in each], 0)
        return mean[self.model.observations.rows]

    def bins(self, values: np.ndarray) -> np.ndarray:
        """Divide the observations into bins of equal size, unless there are few values."""
        size = len(values) / (self.split.observed.max() + 1)
        count = int(np.clip(size / _BIN_SIZE, 2, _PREDICTION_BINS))
        if len(edges := np.unique(values)) > count:
            edges = np.quantile(values, np.arange(1, count) / count)
        return np.searchsorted(edges, values)

    @property
    def choice(self) -> str:
        return next(iter(self.model.observations.responses))

    @property
    def categories(self) -> pd.Index:
        return self.model.observations.levels[self.choice]

    def means(self, bins: Any) -> tuple[np.ndarray, Callable[[np.ndarray, np.ndarray], np.ndarray]]:
        """Return the group of each occupied cell of groups by bins, and a way to average there.

        That function takes values (n,) and their groups (n,), which may be a replicate's own.
        """
        weights, width = self.model.observations.weights, np.max(bins) + 1
        cells = np.unique((self.split.observed * width + bins)[weights > 0])

        def compute_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
            codes = np.where(weights > 0, groups * width + bins, 0)
            sums = np.bincount(codes, weights * values, cells[-1] + 1)[cells]
            return sums / np.bincount(codes, weights, cells[-1] + 1)[cells]

        return cells // width, compute_means


def _joined(checks: list[_Check]) -> _Check:
    return _Check(
        pd.concat([x.labels for x in checks], ignore_index=True),
        lambda *replicate: np.concatenate([x.statistics(*replicate) for x in checks]),
    )


def _share(data: _Data, code: int, bins: Any, offset: Any = 0, **columns: np.ndarray) -> _Check:
    """A category's share less ``offset`` in each cell, labelled by the means of ``columns``."""
    cell_groups, mean = data.means(bins)
    labels = {"group": cell_groups, "category": data.categories[code]} | {
        k: mean(x, data.split.observed) for k, x in columns.items()
    }
    return _Check(
        pd.DataFrame(labels),
        lambda responses, groups: mean((responses[data.choice] == code) - offset, groups),
    )


def _shares(data: _Data) -> _Check:
    return _joined([_share(data, code, 0) for code in range(len(data.categories))])


def _calibration(data: _Data) -> _Check:
    each = enumerate(data.predicted.T)
    return _joined([_share(data, code, data.bins(x.round(9)), predicted=x) for code, x in each])


def _residuals(data: _Data) -> _Check:
    checks = []
    for code, own in enumerate(data.predicted.T):
        name, x = "predicted", own.round(9)
        if data.against is not None:
            column = data.model.by_observation(data.against)
            name, x = "against", numbers_in(column)[data.model.observations.rows]
        checks.append(_share(data, code, data.bins(x), own, **{name: x}))
    return _joined(checks)


def _learning(data: _Data) -> _Check:
    number, before = data.model.trials.history
    bins = (number - 1) // -(-number.max() // _TRIAL_BINS)
    checks = [_share(data, code, bins, trial=number) for code in range(len(data.categories))]
    made, observed = (
        data.model.observations.weights > 0,
        data.model.observations.responses[data.choice],
    )
    follows, mean = (before >= 0) & made[before], data.means(bins)[1]

    def repeats(responses: Responses, groups: np.ndarray) -> np.ndarray:
        choice = responses[data.choice]
        earlier = observed if data.one_step_ahead else choice
        return mean(follows & (choice == earlier[before]), groups) / mean(follows, groups)

    return _joined([*checks, _Check(checks[0].labels.assign(category="same as before"), repeats)])


def _times(data: _Data) -> _Check:
    name, scored = data.model.trials.columns.responses["rt"], data.model.observations.weights > 0
    cells = [
        (x, code) for x in np.unique(data.split.observed) for code in range(len(data.categories))
    ]

    def quantiles(responses: Responses, groups: np.ndarray) -> np.ndarray:
        times = (
            responses[name][scored & (groups == x) & (responses[data.choice] == k)]
            for x, k in cells
        )
        return np.ravel([np.quantile(x if len(x) else [np.nan], _QUANTILES) for x in times])

    labels = [(x, data.categories[code], q) for x, code in cells for q in _QUANTILES]
    return _Check(pd.DataFrame(labels, columns=["group", "category", "quantile"]), quantiles)


def _kinds(model: Any) -> dict[str, Callable[[_Data], _Check]]:
    """Return the checks that suit a model, with its default first."""
    kinds: dict[str, Callable] = {
        "shares": _shares,
        "calibration": _calibration,
        "residuals": _residuals,
    }
    if not model.sequential:
        return kinds
    return {
        "learning": _learning,
        **kinds,
        **({"times": _times} if "rt" in model.rule.responses else {}),
    }


def _is_one_step_ahead(model: Any, kind: str, split: Split) -> bool:
    """Tell whether a learner's replicates must follow the observed history."""
    # Its predictions are one step ahead, so what calibrates them has to be too.
    return model.sequential and bool(
        kind in ("calibration", "residuals")
        or split.is_lagged
        or model.trials.obstacle_to_running_freely
    )


def _draws(result: Any, draws: int, seed: int) -> Sample:
    if isinstance(result, FormulaModel):
        return sources.from_prior(result, (), {}, draws, seed)
    if isinstance(result, Fit) and result.converged and result.findings:
        # On a boundary there is no normal approximation to draw from.
        return Sample(Program(*result.setting), np.tile(result.point.position, (draws, 1)), 1)
    return as_posterior(result).sample


def predictive_check(
    result: Any,
    kind: str | None = None,
    *,
    by: str | None = None,
    against: str | None = None,
    newdata: Any = None,
    conditional: bool | None = None,
    level: float = 0.95,
    draws: int = 400,
    seed: int = 0,
) -> pd.DataFrame:
    """Compare statistics of a formula model's data with those of data replicated from it.

    Parameters
    ----------
    result : Posterior, Fit, numpyro.infer.MCMC or formula model
        A model by itself gives a prior predictive check.
    kind : {"shares", "calibration", "residuals", "learning", "times"}, optional
        Each category's share; the same in bins of its predicted probability; that less the
        prediction; a learner's shares and repetitions in bins of trials; or quantiles of the
        response times. The default is ``"learning"`` for a learner, and otherwise ``"shares"``.
    by : str, optional
        A column, each level of which is checked apart. One that follows from the response, such
        as accuracy, is derived anew for each replicate.
    against : str, optional
        A column of numbers by which to bin the residuals, in place of the prediction.
    newdata : DataFrame, optional
        Data to check in place of the fitted ones.
    conditional : bool, optional
        Keep the levels' own random effects, as is a learner's default, or draw new ones.
    level : float
    draws, seed : int

    Returns
    -------
    DataFrame with a row for each statistic
        The ``observed`` value, the replicates' ``mean``, ``lower`` and ``upper``, and ``p``, the
        share of them above it. A ``p`` near 0 or 1 shows a misfit. ``attrs["one_step_ahead"]``
        tells whether a learner's replicates follow the observed history instead of their own.
    """
    check_level(level)
    check_count("seed", seed, 0)
    check_count("draws", draws, 1)
    sample = _draws(result, draws, seed)
    if not isinstance(model := sample.program.setting.model, FormulaModel):
        raise ModelError(
            "These checks are for formula models. For any other, give ArviZ's plots the result of "
            "to_idata(predictive=True), which a posterior has, as does a fit's to_posterior()."
        )
    kinds = _kinds(model)
    check_option("kind", kind := next(iter(kinds)) if kind is None else kind, list(kinds))
    if against is not None and kind != "residuals":
        raise ModelError("against= goes with kind='residuals'.")
    model = model if newdata is None else model.with_data(newdata)
    observations = model.observations
    split = read_split(model, by)
    conditional = is_conditional(model, conditional)
    one_step_ahead = _is_one_step_ahead(model, kind, split)
    data = _Data(model, split, sample, conditional, against, one_step_ahead)
    labels, statistics = kinds[kind](data)
    options = {"ahead": True} if one_step_ahead else {}
    replicates = predictive.replicates(
        sample, sample.pick(draws), seed, conditional, model, **options
    )
    # Cells may be empty.
    with GLOBAL_STATE_LOCK, warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        observed = statistics(observations.responses, split.observed)
        drawn = pd.DataFrame([statistics(x, split.get_groups(x)) for x in replicates])
    if (next(iter(observations.responses.values())) < 0).all():
        observed = observed * np.nan
    table = pd.DataFrame(
        {
            "observed": observed,
            "mean": drawn.mean(),
            "lower": drawn.quantile((1 - level) / 2),
            "upper": drawn.quantile((1 + level) / 2),
            "p": (1 + np.sign(drawn - observed).mean()) / 2,
        }
    )
    order, group = np.argsort(labels["group"], kind="stable"), labels.pop("group")
    if split.levels is not None:
        labels.insert(0, by, split.levels[group], allow_duplicates=True)
    index = (
        pd.MultiIndex.from_frame(labels) if labels.shape[1] > 1 else pd.Index(labels["category"])
    )
    table = table.set_axis(index).iloc[order]
    table.attrs["one_step_ahead"] = one_step_ahead
    return table
