"""Ordered logit, probit and complementary log-log as a formula model."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, check_option, listing
from choice_dists.core.precision import fresh
from choice_dists.core.protocol import (
    Conditional,
    Description,
    Group,
    Likelihood,
    Observations,
    Terms,
    Units,
)
from choice_dists.core.text import equations
from choice_dists.distributions.ordered import Ordered
from choice_dists.models import table
from choice_dists.models.base import Cells, CrossSection, Params, weighted_plate
from choice_dists.models.formula import Encoding
from choice_dists.models.groups import known_effects
from choice_dists.models.ordered import likelihood, prediction
from choice_dists.models.ordered.data import Covariates, Formulas, read_outcome
from choice_dists.models.ordered.parameters import Parameters, Values
from choice_dists.models.priors import Priors
from choice_dists.models.restrictions import read_fixed
from choice_dists.numerics.links import LINKS


class OrderedModel(CrossSection):
    """A cumulative link model, with optional normal random effects.

    P(y ≤ k) = F((threshold[k] + nominal[k] - location - effects) / exp(scale)). It is an
    ordinary NumPyro model that takes no arguments.

    Parameters
    ----------
    formula : str
        Such as ``rating ~ temp + contact + (1 | judge)``. The outcome holds numbers or is an
        ordered categorical. Random effects are written ``(1 | g)``, ``(1 + x | g)`` or
        ``(x || g)``, and ``g`` may be ``a:b`` or ``a/b``.
    data : DataFrame
    link : {"logit", "probit", "cloglog"}
    scale : str, optional
        The terms of the error's log scale, such as ``"~ temp"``.
    nominal : str, optional
        Terms that move each threshold by a coefficient of its own.
    weights, sampling_weights : str, optional
        A column of frequencies, which equal repeated rows, or of sampling weights, which must
        be constant within a group.
    fixed : mapping from label to float, optional
    priors : mapping from label to Distribution, optional

    Attributes
    ----------
    categories : pandas.Index
    labels : list of str
        Of the estimated parameters.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        link: Literal["logit", "probit", "cloglog"] = "logit",
        scale: str | None = None,
        nominal: str | None = None,
        weights: str | None = None,
        sampling_weights: str | None = None,
        fixed: Mapping[str, float] | None = None,
        priors: Mapping[str, dist.Distribution] | None = None,
    ) -> None:
        self._record(locals())
        check_option("link", link, list(LINKS))
        self.formula, self.link, self._frame = formula, link, table.as_frame(data)
        self._extras = {"Scale": scale, "Nominal": nominal}
        self._data, self._formulas = Formulas.learn(formula, scale, nominal, self._frame)
        self._codes, self._levels = read_outcome(table.column(self._frame, self._formulas.response))
        self.categories = self._levels.values
        self._weight_columns = (weights, sampling_weights)
        self._read_weights(weights, sampling_weights)
        self._parameters, taken = Parameters(self._formulas, self._levels.names), Priors(priors)
        if (labels := pd.Index(self._parameters.labels)).has_duplicates:
            raise ModelError(
                f"Two parameters are labelled {listing(labels[labels.duplicated()])}. Rename a "
                "column."
            )
        fixed = read_fixed(fixed, self._parameters.labels)
        self._refuse_unidentified(fixed)
        self._part = self._parameters.build(
            link, self._data, self._codes, self._row_weights, fixed, taken
        )
        self._prior_text = taken.text

    def _read_weights(self, frequencies: str | None, sampling: str | None) -> None:
        """Weight the rows. A sampling weight multiplies a whole group's log-likelihood instead."""
        groups = self._data.groups
        self._row_weights, self._sampling_scale = table.read_weights(
            self._frame, None, "row", frequencies, sampling
        )
        self._unit_weights, self._within = self._row_weights, np.ones(len(self._frame))
        if groups and sampling is None:
            self._unit_weights, self._within = (
                1.0 * (np.bincount(groups[0].codes, self._row_weights) > 0),
                self._row_weights,
            )
        elif len(groups) > 1:
            raise ModelError(
                "sampling_weights= need independent units, so at most one grouping factor."
            )
        elif groups:
            self._unit_weights, self._sampling_scale = table.read_weights(
                self._frame, *self._units_of_rows(), None, sampling
            )

    @cached_property
    def _codes(self) -> np.ndarray:
        return self._levels.recode(table.column(self._frame, self._formulas.response))

    def _reading(self, newdata: Any) -> Self:
        frame = table.as_frame(newdata)
        return self._twin(_frame=frame, _data=self._formulas.read(frame))

    @cached_property
    def _without_frequencies(self) -> Self:
        rows, (frequencies, sampling) = self.observations.rows, self._weight_columns
        if frequencies is None and len(rows) == len(self._frame):
            return self
        frame = self._frame.iloc[rows]
        data = self._data.take(rows)._replace(
            groups=[x.read(frame) for x in self._formulas.factors]
        )
        twin = self._twin(_frame=frame, _data=data, _codes=self._codes[rows])
        twin._read_weights(None, sampling)
        return twin

    def _with_responses(self, responses: Mapping[str, np.ndarray]) -> Self:
        return self._twin(_codes=responses[self._formulas.response], _groups=self._groups)

    @property
    def weights(self) -> np.ndarray:
        """Each row's weight (rows,)."""
        return self._row_weights

    @property
    def coefficients(self) -> list[str]:
        """The labels of the location's coefficients."""
        return self._formulas.designs[0].labels

    @property
    def encodings(self) -> list[Encoding]:
        """How each set of terms became columns."""
        designs = [*self._formulas.designs, *(x for y in self._formulas.factors for x in y.designs)]
        return [design.encoding for design in designs]

    @property
    def ids(self) -> list[str]:
        """The names of the groups."""
        return [name for group in self._data.groups for name in group.levels.names]

    @property
    def levels(self) -> Mapping[str, pd.Index]:
        """The labels that the responses' codes stand for."""
        return {self._formulas.response: self.categories}

    def _structure(self) -> list[Any]:
        groups = (name for factor in self._formulas.factors for name in factor.columns)
        return [self._formulas.response, *groups, *self._weight_columns]

    def cells(self, name: str) -> dict[str, Cells]:
        """Say where a covariate stands in the data."""
        return {name: Cells(name, np.arange(len(self._frame)))}

    def _refuse_unidentified(self, fixed: Mapping[str, float]) -> None:
        for factor, group in zip(self._formulas.factors, self._data.groups, strict=True):
            free = [x for block in factor.blocks for x in block.sd_labels if x not in fixed]
            if (
                f"sd(Intercept|{factor.name})" in free
                and np.bincount(group.codes, self._within).max() <= 1
            ):
                raise DataError(
                    f"Every level of {factor.name!r} has one row, so its random intercept cannot "
                    "be told from the error. Drop that term."
                )
        for label, values in zip(
            self._formulas.designs[2].labels, self._data.nominal.T, strict=True
        ):
            cells = np.bincount(
                2 * self._codes + (values == 1), self._row_weights, 2 * len(self.categories)
            )
            if np.isin(values, (0, 1)).all() and not (inner := cells[2:-2]).all():
                empty = int(np.argmin(inner))
                raise DataError(
                    f"Nobody chose {self._levels.names[1 + empty // 2]!r} where {label!r} is "
                    f"{empty % 2}, so two of its thresholds would meet. Merge categories, or move "
                    "it out of nominal=."
                )

    def _units_of_rows(self) -> tuple[np.ndarray, str]:
        if not self._data.groups:
            return np.arange(len(self._frame)), "row"
        if len(self._data.groups) > 1:
            raise ModelError("With two grouping factors there are no independent units to cluster.")
        return self._data.groups[0].codes, f"level of {self._formulas.factors[0].name!r}"

    @cached_property
    def _groups(self) -> list[Group]:
        pairs = zip(self._formulas.factors, self._data.groups, strict=True)
        return [factor.group(membership.levels, self._part.start) for factor, membership in pairs]

    @cached_property
    def _terms(self) -> Terms | None:
        """The likelihood in blocks. Several factors leave no independent units to divide."""
        if len(self._groups) > 1:
            return None
        count, data = len(self._unit_weights), self._data
        index = self._groups[0].levels if self._groups else self._frame.index
        units = Units(index, self._unit_weights, None, self._sampling_scale)
        likelihoods, conditional = [], None
        if self._groups:
            grouped = likelihood.group_blocks(data, self._codes, self._within)
            conditional = Conditional(
                likelihood.ByGroup(self.link), lambda: grouped, lambda values: values.roots[0]
            )
        else:
            likelihoods = [
                Likelihood(
                    "exact",
                    likelihood.ByRow(self.link),
                    likelihood.row_blocks(data, self._codes),
                    simple=True,
                )
            ]
        return Terms(
            self._part.sites, likelihoods, units, np.arange(count), np.ones(count), conditional
        )

    @property
    def is_constrained(self) -> bool:
        """Whether some values of the sites are ruled out, as where nominal thresholds cross."""
        return super().is_constrained or self._data.nominal.shape[1] > 0

    def _facts(self) -> dict[str, Any]:
        rows = len(self._codes) if self._sampling_scale else self._row_weights.sum()
        return {
            "Formula": self.formula,
            **self._extras,
            "Link": self.link,
            "Observations": f"{rows:.10g}",
            "Groups": ", ".join(f"{x.name} ({len(x.levels)})" for x in self._groups),
            "Categories": " < ".join(self._levels.names),
            "Level and scale": "no intercept, and an error of fixed scale",
            "Fixed": equations(self._part.constants),
            "Weights": table.weight_kind(self._row_weights, self._sampling_scale),
        }

    def describe(self, *, priors: bool) -> Description:
        """Describe the model to the estimators."""
        return self._description(
            f"{'Mixed ordered' if self._groups else 'Ordered'} {self.link}",
            self._part,
            terms=self._terms,
            fixed=self._part.constants,
            groups=self._groups,
        )

    def __call__(self, *, observed: bool = True) -> None:
        """Run the NumPyro model. Each label is a site, and so is the outcome's name.

        Parameters
        ----------
        observed : bool
            False draws the categories (rows,), as codes from 0, instead of observing them.
        """
        values, data = self._sample_values(), fresh(self._data)
        predictor, cutpoints, scale = likelihood.arguments(values, likelihood.Rows(*data[:3]))
        for group, membership, root in zip(self._groups, data.groups, values.roots, strict=True):
            with numpyro.plate(f"{group.name} levels", len(group.levels)):
                standard = dist.Normal().expand([len(group.effects)]).to_event(1)
                effects = numpyro.sample(str(group.site), standard) @ root.T
            predictor += membership.shift(effects)
        distribution = Ordered(predictor, cutpoints, scale, cdf=self.link, validate_args=False)
        with weighted_plate("rows", self._row_weights):
            numpyro.sample(
                self._formulas.response, distribution, obs=fresh(self._codes) if observed else None
            )

    def _read(
        self, params: Params, newdata: Any, effects: pd.Series | None
    ) -> tuple[pd.DataFrame, tuple[str, Values, Covariates, prediction.Known]]:
        model = self.predicting(newdata)
        frame, data = model._frame, model._data
        values = self._parameters.values(self._part.completed(dict(params)))
        prediction.refuse_crossing(values, data, frame.index)
        pairs = zip(self._groups, data.groups, strict=True)
        known = [
            known_effects(effects, x.name, x.effects, membership.levels) for x, membership in pairs
        ]
        return frame, (self.link, values, data, known)

    def predict(
        self, params: Params, newdata: Any = None, *, effects: pd.Series | None = None
    ) -> pd.DataFrame:
        """Return each category's probability.

        Parameters
        ----------
        params : mapping from label to float
        newdata : DataFrame, optional
            It needs no outcome. By default, the fitted data.
        effects : Series, optional
            Known random effects, like ``fit.random_effects()["mode"]``. Those of all other
            levels are averaged over.

        Returns
        -------
        DataFrame of shape (rows, K)
        """
        frame, arguments = self._read(params, newdata, effects)
        return pd.DataFrame(prediction.probabilities(*arguments), frame.index, self.categories)

    def residuals(
        self, params: Params, newdata: Any = None, *, effects: pd.Series | None = None
    ) -> pd.DataFrame:
        """Return the 0/1 outcomes minus the probabilities. Arguments and shape follow `predict`."""
        model = self.predicting(newdata)
        return np.eye(len(self.categories))[model._codes] - model.predict(params, effects=effects)

    def simulate(
        self,
        params: Params,
        newdata: Any = None,
        *,
        effects: pd.Series | None = None,
        seed: int = 0,
    ) -> pd.Series:
        """Draw the random effects that are not known, and then the outcome.

        Parameters
        ----------
        params, newdata, effects
            As in `predict`.
        seed : int

        Returns
        -------
        ordered categorical Series of shape (rows,)
        """
        frame, arguments = self._read(params, newdata, effects)
        drawn = pd.Categorical.from_codes(
            prediction.simulate(*arguments, seed), self.categories.rename(None), ordered=True
        )
        return pd.Series(drawn, frame.index, name=self._formulas.response)

    @cached_property
    def observations(self) -> Observations:
        """The outcome, with frequencies as repeated rows."""
        return self._observations(self._codes, self._frame.index)

    def probabilities(self, params: Params, *, effects: pd.Series | None = None) -> np.ndarray:
        """Return the fitted rows' predictions (rows, K) as an array."""
        return prediction.probabilities(*self._read(params, None, effects)[1])

    def gap(self, other: Self) -> tuple[Covariates, Covariates]:
        """Return the covariates of both models."""
        return self._data, other._data

    def differences(
        self, params: Params, gaps: Iterable[Any]
    ) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the `probabilities`, and how they change across each small `gap`."""
        _, values, data, known = self._read(params, None, None)[1]
        rows = partial(prediction.standardised, values, known=known)
        probabilities, change = prediction.linearised(self.link, rows(data))
        return probabilities, (change(rows(x), rows(y)) for x, y in gaps)

    def replicate(
        self, params: Params, *, effects: pd.Series | None = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draw new responses for the `observations`."""
        link, values, data, known = self._read(params, None, effects)[1]
        repeated = data.take(self.observations.rows)
        return {self._formulas.response: prediction.simulate(link, values, repeated, known, seed)}
