"""The multinomial probit as a formula model."""

import copy
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.distributions import Distribution

from choice_dists.core.errors import DataError, ModelError, check_option, listing
from choice_dists.core.plausibility import are_plausibility_checks_enabled
from choice_dists.core.protocol import (
    Block,
    Conditional,
    Description,
    Group,
    Likelihood,
    Observations,
    Terms,
    Units,
    copies,
)
from choice_dists.distributions.pairwise import CRITERIA, composite_factor
from choice_dists.distributions.probit import DEFAULT_POINTS, Method
from choice_dists.models import table
from choice_dists.models.base import Cells, CrossSection, Params, weighted_plate
from choice_dists.models.effects import RandomEffects
from choice_dists.models.formula import Encoding, parse
from choice_dists.models.groups import known_effects
from choice_dists.models.probit import prediction
from choice_dists.models.probit.choices import Choices, Columns, read_choices
from choice_dists.models.probit.errors import Errors
from choice_dists.models.probit.likelihood import (
    GivenCoefficients,
    Kernel,
    TermTable,
    check_dimension,
    extend_errors,
    likelihoods,
    term_blocks,
)
from choice_dists.models.probit.parameters import Parameters
from choice_dists.models.probit.prediction import Points
from choice_dists.models.probit.start import guess
from choice_dists.models.probit.utility import Utility
from choice_dists.models.restrictions import Restriction, read_fixed
from choice_dists.numerics.cdf import check_points
from choice_dists.numerics.orthant import EXACT_DIMENSION

#: The column that numbers the copies of deciders who have frequencies.
_COPY = "decider's copy"
#: A call of R's offset(), outside backticks.
_OFFSET = re.compile(r"^(?:[^`]|`[^`]*`)*?(?<![\w.])offset\s*\(")


class ProbitModel(CrossSection):
    """A multinomial probit, with optional normal random coefficients.

    It is an ordinary NumPyro model that takes no arguments.

    Parameters
    ----------
    formula : str
        ``choice ~ a | b | c``. Terms in ``a`` vary by alternative and have one coefficient.
        Terms in ``b`` describe the decider and have J - 1. Terms in ``c`` vary by alternative
        and have J. There are constants unless ``b`` holds ``0``, or ``a`` is the only part and
        holds ``0 +`` or ``- 1``.
    data : DataFrame
        Wide, with columns such as ``price_A`` or ``A_PRICE``, or long if ``alternative`` is given.
    id : str, optional
        The decider's column.
    occasion : str, optional
        The column that orders a decider's choices, and groups the rows of long data.
    alternative : str, optional
        In long data, the column that names each row's alternative.
    alternatives : mapping or sequence, optional
        The label of each code in the choice column, or in the ``alternative`` column of long
        data, such as ``{1: "train", 2: "car"}``; or a list of the labels. It sets their order.
    columns : mapping, optional
        The columns of wide data by variable and alternative, such as
        ``{"time": {"train": "TRAIN_TT", "car": "CAR_TT"}}``.
    ignore : sequence of str
        Columns of wide data that belong to no alternative, whatever their names, in new data too.
    available : str or mapping, optional
        A 0/1 column of long data. For wide data, the stem of such columns, or a mapping from
        alternatives to columns.
    absent : mapping, optional
        The alternatives that lack an attribute, such as ``{"wait": ["car"]}``.
    weights, sampling_weights : str, optional
        A column of frequencies or of sampling weights, constant within a decider.
    random : sequence of str
        The labels or terms whose coefficients vary over deciders; ``"asc"`` for the constants.
    correlated : bool or sequence of str
        Whether the random coefficients are correlated, or which of them are.
    errors : {"full", "diagonal", "iid"} or array of shape (J, J)
        The structure, or the value, of the errors' covariance.
    base : label, optional
        The alternative that constants and errors are measured from; the first by default.
    fixed : mapping from label to float, optional
        A coefficient fixed at a non-zero value sets the scale, and frees the first variance.
    equal : sequence of sequences of str
        Groups of coefficients that are equal.
    restrictions : mapping, optional
        ``(H, f)`` in b = H θ + f, for ``"coefficients"``, or for the lower Cholesky factors
        of ``"Sigma"`` and ``"Omega"``, row by row.
    priors : mapping from label to Distribution, optional
    criterion : {"full", "FP", "AC", "AP"}
        The full likelihood, or a pairwise one: all pairs, the adjacent ones and (first, last),
        or the adjacent ones.
    approximation : {"auto", "sj", "ghk"}
        ``"auto"`` starts with the quickest approximation, and goes on with finer GHK wherever
        that would move an estimate by more than 0.1 standard errors. With ``errors="iid"`` and
        no random coefficients, it is exact.
    points : int, optional
        Use GHK with this many points, instead of as many as the checks call for.

    Attributes
    ----------
    alternatives : pandas.Index
    labels : list of str
        Of the estimated parameters.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        id: str | None = None,  # noqa: A002
        occasion: str | None = None,
        alternative: str | None = None,
        alternatives: Mapping[Any, Any] | Sequence[Any] | None = None,
        columns: Mapping[str, Mapping[Any, str]] | None = None,
        ignore: str | Sequence[str] = (),
        available: str | Mapping[Any, str] | None = None,
        absent: Mapping[str, Any] | None = None,
        weights: str | None = None,
        sampling_weights: str | None = None,
        random: str | Sequence[str] | None = None,
        correlated: bool | Sequence[str] = False,
        errors: Any = "full",
        base: Any = None,
        fixed: Mapping[str, float] | None = None,
        equal: Iterable[Sequence[str]] | None = None,
        restrictions: Mapping[str, Any] | None = None,
        priors: Mapping[str, Distribution] | None = None,
        criterion: Literal["full", "FP", "AC", "AP"] = "full",
        approximation: Literal["auto", "sj", "ghk"] = "auto",
        points: int | None = None,
    ) -> None:
        equal = list(equal) if isinstance(equal, Iterator) else equal
        self._record(locals())
        check_option("criterion", criterion, ("full", *CRITERIA))
        check_option("approximation", approximation, ("auto", "sj", "ghk"))
        if criterion != "full" and id is None:
            raise ModelError("A pairwise criterion needs id=, to tell whose choices to pair.")
        if points is not None:
            check_points(points)
            if approximation == "sj":
                raise ModelError("points= is for GHK, and does not go with approximation='sj'.")
        if isinstance(random, Mapping):
            raise ModelError("random= takes a list of names. Random coefficients are all normal.")
        restrictions = dict(restrictions or {})
        for name in restrictions:
            check_option("A key of restrictions", name, ("coefficients", "Sigma", "Omega"))
        self.formula, self.criterion = formula, criterion
        self._method = (approximation if points is None else "ghk", points)

        if isinstance(formula, str) and _OFFSET.search(formula):
            raise ModelError(
                "A probit formula takes no offset(x). Add x as a term, and fix both its "
                "coefficient and the first error variance, which would otherwise be freed: "
                "fixed={'x': 1, 'Sigma[B,B]': 1}, where B is the first alternative other than "
                "the base."
            )
        response, parts = parse(formula)
        roles = Columns(response, id, occasion, alternative, available)
        self._data = read_choices(data, roles, alternatives, columns, ignore)
        self._fitted = self._data
        self._frame, levels = self._data.frame, self._data.alternatives
        if len(levels.values) < 2:
            raise DataError(
                f"A choice needs two alternatives, but there is only {listing(levels.names)}."
            )
        self.alternatives = levels.values
        origin = 0 if base is None else levels.position(base, "base=")
        self._design, self._utility = Utility.learn(parts, self._data, origin, absent or {})
        self._absent = list(absent or ())
        self._weight_columns = (weights, sampling_weights)
        self._fitted_columns = self.columns
        self._ignored = self._data.validate_alternatives(self._fitted_columns)
        # A saved fit has only the columns that it uses, so it keeps the names of the others.
        self.arguments = {**(self.arguments or {}), "ignore": list(self._ignored)}
        if alternatives is None and are_plausibility_checks_enabled():
            self._data.validate_responses()
        self._read_weights(weights, sampling_weights)

        self._random = tuple(self._utility.select(() if random is None else random, "random="))
        effects = self._effects(correlated, "Omega" in restrictions)
        if (
            isinstance(errors, str)
            and errors == "full"
            and math.comb(len(levels.values), 2) > table.MOST_LEVELS
        ):
            raise ModelError(
                f"{len(levels.values)} alternatives are too many for a full error covariance. "
                "Use errors='diagonal' or 'iid', with random coefficients for the correlations."
            )
        structure = Errors.read(errors, restrictions.get("Sigma"), levels.names, origin)
        labels = self._utility.labels
        fixed = read_fixed(fixed, labels + (effects.labels if effects else []) + structure.labels)
        coefficients = Restriction.none(labels)
        if "coefficients" in restrictions:
            coefficients = Restriction.given("coefficients", labels, restrictions["coefficients"])
        coefficients = coefficients.equate(() if equal is None else equal).fix(fixed)
        normalisation = structure.normalised(fixed, coefficients.sets_scale)
        self._refuse_unidentified(coefficients, structure)
        rough = guess(
            self._design,
            self._data.available,
            self._data.chosen,
            self.weights,
            coefficients,
            structure.known_sd(normalisation),
            self._explain_placement,
        )
        self._parameters = Parameters(
            coefficients, structure, effects, self._random, origin,
            fixed | normalisation, restrictions.get("Omega"), rough, priors,
        )  # fmt: skip
        self._part, self._prior_text = self._parameters.build(drawn=True)
        check_dimension(self._table.dimension(self._design), self._method[0])

    def _explain_placement(self) -> str:
        """Return the remedy for terms of the alternatives that are equal for all of them, or ""."""
        if not (labels := self._utility.find_misplaced(self._design, self._data)):
            return ""
        return (
            f"The term of {listing(labels)} is the same for all alternatives. "
            f"{self._data.layout_advice} Put a decider's variable in part two of the formula, or "
            "drop it."
        ).replace("  ", " ")

    def _read_weights(self, frequencies: str | None, sampling: str | None) -> None:
        self._weights, self._sampling_scale = table.read_weights(
            self._frame, self._data.row_deciders, "decider", frequencies, sampling
        )

    @cached_property
    def _table(self) -> TermTable:
        return self._terms(self.criterion)

    @cached_property
    def _likelihoods(self) -> list[Likelihood]:
        arguments = self._table, self._design, self._data, self._random, *self._method
        return likelihoods(*arguments, by_quadrature=self._by_quadrature)

    @property
    def _single_method(self) -> Method:
        """The best method for one choice, once its coefficients are known."""
        many = len(self.alternatives) - 1 > EXACT_DIMENSION
        return "quadrature" if many and self._parameters.errors.kind == "iid" else "ghk"

    @property
    def _by_quadrature(self) -> bool:
        return self._single_method == "quadrature" and not self._random

    def _holding(self, frame: pd.DataFrame, columns: Columns, **attributes: Any) -> Self:
        data = self._fitted.read_new(frame, columns, self._fitted_columns)
        if added := data.alternatives.names[len(self._fitted.alternatives.values) :]:
            self._validate_added(added)
        design, alternatives = self._utility.design(data), data.alternatives.values
        return self._twin(
            _frame=frame, _data=data, _design=design, alternatives=alternatives, **attributes
        )

    def _validate_added(self, labels: list[str]) -> None:
        """Refuse the new alternatives ``labels`` if each would need parameters of its own."""
        specific = [x.label for x in self._utility.coefficients if x.alternative is not None]
        reasons = [f"its own coefficients, like {listing(specific, 3)}"] if specific else []
        if self._parameters.errors.kind != "iid":
            reasons.append(
                f"its own entries of the {self._parameters.errors.kind} error covariance"
            )
        is_wide = self._fitted.columns.alternative is None
        if is_wide and (shared := [x for x in self._absent if table.has(self._fitted.frame, x)]):
            raise DataError(
                f"The new data add the alternative {listing(labels)}, but absent= does not say "
                f"whether the shared column {listing(shared)} applies to it. Fit the model with "
                "one such column for each alternative, or drop the new alternative's columns."
            )
        if reasons:
            raise DataError(
                f"The new data add the alternative {listing(labels)} to "
                f"{listing(self._fitted.alternatives.names)}, but it would need "
                f"{' and '.join(reasons)}. Fit a formula with generic terms only, such as "
                "'choice ~ price | 0', with errors='iid'; or "
                + ("drop its columns." if is_wide else "recode or drop its rows.")
            )

    def _reading(self, newdata: Any) -> Self:
        frame, columns = table.as_frame(newdata), self._data.columns
        # New data without ids are so many new deciders.
        columns = columns if table.has(frame, columns.id) else replace(columns, id=None)
        method = "auto" if self._by_quadrature else "ghk"
        return self._holding(frame, columns, criterion="full", _method=(method, None))

    @property
    def _count(self) -> int:
        return len(self._design)

    @cached_property
    def _without_frequencies(self) -> Self:
        decider, (frequencies, sampling) = self._data.row_deciders, self._weight_columns
        if frequencies is None and self._weights.all():
            return self
        rows = copies(self._weights[decider], whole=sampling is None)[0]
        frame = self._frame.iloc[rows].assign(**{_COPY: self._copied(decider, rows)})
        twin = self._holding(frame, replace(self._data.columns, id=_COPY))
        twin._read_weights(None, sampling)
        return twin

    def _copied(self, decider: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Number the deciders of repeated ``rows``, with each copy a decider of its own."""
        rank = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return pd.factorize(decider[rows] + rank * len(self._weights))[0]

    def _with_responses(self, responses: Mapping[str, np.ndarray]) -> Self:
        data = copy.copy(self._data)
        data.chosen = responses[data.columns.choice]
        return self._twin(_data=data, _table=self._table, _units=self._units)

    @property
    def weights(self) -> np.ndarray:
        """Each occasion's weight (occasions,)."""
        return self._weights[self._data.deciders[0]]

    @property
    def coefficients(self) -> list[str]:
        """The labels of the utility's coefficients."""
        return self._utility.labels

    @property
    def encodings(self) -> list[Encoding]:
        """How each set of terms became columns."""
        return list(self._utility.encodings)

    @property
    def ids(self) -> list[str]:
        """The names of the deciders."""
        return [] if self._data.columns.id is None else self._data.deciders[1].names

    @property
    def levels(self) -> Mapping[str, pd.Index]:
        """The labels that the responses' codes stand for."""
        return {self._data.columns.choice: self.alternatives}

    def _structure(self) -> list[Any]:
        return [*self._data.used, *self._weight_columns]

    @property
    def choices(self) -> Choices:
        """The data as a grid of occasions by alternatives."""
        return self._data

    def cells(self, name: str) -> dict[str, Cells]:
        """Say where a covariate stands: under its name, or as ``price[A]`` for each alternative."""
        return self._data.cells_of(name, self._utility.having(name, self._data))

    def _effects(self, correlated: bool | Sequence[str], restricted: bool) -> RandomEffects | None:
        if not self._random:
            if correlated is not False or restricted:
                raise ModelError("correlated= and restrictions['Omega'] need random= coefficients.")
            return None
        if isinstance(correlated, bool | np.bool_) or restricted:
            members = list(self._random) if correlated or restricted else []
        else:
            members = self._utility.select(correlated, "correlated=")
        if not set(members) <= set(self._random):
            raise ModelError("Every coefficient in correlated= must be in random= too.")
        names = tuple(self._utility.labels[k] for k in self._random)
        return RandomEffects(
            names, str(self._data.columns.id or "id"), tuple(map(self._random.index, members))
        )

    def _refuse_unidentified(self, coefficients: Restriction, errors: Errors) -> None:
        data, labels = self._data, self._utility.labels
        counts = np.bincount(data.chosen, self.weights, len(self.alternatives))
        constants = [x.label for x in self._utility.coefficients if x.names[1] == "asc"]
        free = [label for label in constants if coefficients.varies[labels.index(label)]]
        for name in np.array(data.alternatives.names)[counts == 0]:
            if f"asc[{name}]" in free or (
                f"asc[{name}]" not in constants and free == constants != []
            ):
                raise DataError(
                    f"Nobody chose {str(name)!r}, so the constants have no finite estimates. "
                    "Remove that alternative, or fix or drop the constants."
                )
        repeated = len(data.deciders[1].values) < len(data.cells)
        random = [labels[k] for k in self._random if labels[k] in constants]
        flexible = errors.kind in ("full", "diagonal") or len(self.alternatives) == 2
        if random and flexible and not repeated:
            raise ModelError(
                f"With one choice a decider, a random {listing(random)} cannot be told from the "
                "errors. Give id= for repeated choices, or leave it out of random=."
            )

    def _terms(self, criterion: str) -> TermTable:
        if criterion == "full":
            return TermTable.panels(self._data) if self._random else TermTable.singles(self._data)
        if not self._random:
            return TermTable.weighted_singles(self._data, criterion)
        return TermTable.pairs(self._data, criterion, self._design[0].nbytes)

    @property
    def _by_occasion(self) -> bool:
        """Whether the likelihood's units are occasions rather than deciders."""
        return self.criterion == "full" and not self._random

    @cached_property
    def _units(self) -> Units:
        decider, ids = self._data.deciders
        if not self._by_occasion:
            index = self._data.index if self._data.columns.id is None else ids.values
            return Units(index, self._weights, None, self._sampling_scale)
        clusters = decider if 1 < len(ids.values) < len(decider) else None
        return Units(self._data.index, self._weights[decider], clusters, self._sampling_scale)

    def _units_of_rows(self) -> tuple[np.ndarray, str]:
        if self._by_occasion:
            return self._data.occasion, "occasion"
        return self._data.row_deciders, "decider"

    def _decider_effects(self) -> tuple[list[Group], Conditional | None]:
        """Describe the random coefficients, so that each decider's own can be found."""
        if (effects := self._parameters.effects) is None:
            return [], None

        def root(params: Mapping[str, float]) -> np.ndarray:
            return effects.root({**self._part.start, **params})

        def blocks() -> list[Block]:
            return term_blocks(
                self._terms("full"), self._design, self._data, solow_joe=False, ghk=True
            )

        group = Group(effects.group, self._data.deciders[1].values, effects.names, root)
        given = GivenCoefficients(self._random, self._single_method)
        # A frequency repeats a decider, each copy with effects of its own.
        sampled = (
            self._method[0] == "auto"
            and len(self.alternatives) - 1 <= EXACT_DIMENSION
            and self._weights.max() <= 1
            and not (self._weights % 1).any()
        )
        return [group], Conditional(given, blocks, given.root, sampled=sampled)

    def _facts(self) -> dict[str, str]:
        data, parameters = self._data, self._parameters
        decider, names = data.deciders[0], data.alternatives.names
        counts = np.ones(len(self._weights)) if self._sampling_scale else self._weights
        return {
            "Formula": self.formula,
            "Deciders": f"{counts.sum():.10g}",
            "Occasions": f"{counts[decider].sum():.10g}",
            "Alternatives": ", ".join(names),
            "Ignored columns": listing(self._ignored),
            "Errors": parameters.errors.kind,
            "Level": f"differences from {names[parameters.base]}",
            **parameters.normalisation(),
            "Weights": table.weight_kind(self._weights, self._sampling_scale),
            "Criterion": self.criterion,
            "Approximation": self._method[0],
        }

    def describe(self, *, priors: bool) -> Description:
        """Describe the model to the estimators."""
        part = self._part if priors else self._parameters.without_priors
        terms, units = self._table, self._units
        weights = np.repeat(terms.weights * units.weights[terms.unit], terms.lengths)
        null = -weights @ np.log(self._data.available.sum(1))[terms.members]
        groups, conditional = self._decider_effects()
        return self._description(
            "Mixed multinomial probit" if self._random else "Multinomial probit",
            part,
            terms=Terms(
                part.sites, self._likelihoods, units, terms.unit, terms.weights, conditional
            ),
            fixed=self._parameters.constants(part),
            composite=self.criterion != "full",
            null_loglik=float(null) * (self._sampling_scale or 1),
            groups=groups,
        )

    def __call__(
        self,
        *,
        observed: bool = True,
        approximation: Method | None = None,
        points: int | None = None,
    ) -> None:
        """Run the NumPyro model. Each label is a site, and so is the choice column's name.

        Parameters
        ----------
        observed : bool
            False draws the choices, as codes from 0, instead of observing them. Their shape is
            (occasions,), or (deciders, T) padded with -1 if there are random coefficients.
        approximation, points : optional
            By default the model's own, with 256-point GHK for ``"auto"``. ``"quadrature"`` is
            exact, for four or more alternatives with ``errors="iid"`` and no random coefficients.
        """
        if approximation == "quadrature" and not self._by_quadrature:
            raise ModelError(
                "approximation='quadrature' is for four or more alternatives with errors='iid' "
                "and no random coefficients."
            )
        values = self._sample_values()
        default: Method = "sj" if self._method[0] == "sj" else "ghk"
        kernel = Kernel(
            self._random, approximation or default, points or self._method[1] or DEFAULT_POINTS
        )
        name, terms, weights = self._data.columns.choice, self._table, self._weights
        if observed and self.criterion != "full":
            logliks = terms.weights * kernel(values, terms.rows(self._design, self._data))
            with numpyro.plate("deciders", len(weights)):
                composite_factor(
                    name,
                    weights * jax.ops.segment_sum(logliks, terms.unit, len(weights)),
                    self.criterion,
                )
            return
        rows = self._terms("full").rows(self._design, self._data)
        distribution, chosen = kernel.distribution(values, rows)
        weights = self._weights if self._random else self.weights
        with weighted_plate("deciders" if self._random else "occasions", weights):
            numpyro.sample(name, distribution, obs=chosen if observed else None)

    def _read(
        self, params: Params, newdata: Any, effects: pd.Series | None
    ) -> tuple[Choices, prediction.Scenario]:
        model = self.predicting(newdata)
        data, design = model._data, model._design
        values = self._parameters.values(self._part.completed(dict(params)))
        values = values._replace(errors=extend_errors(values.errors, design.shape[1]))
        utility, varying = design @ values.coefficients, design[..., list(self._random)]
        if effects is not None and (random := self._parameters.effects) is not None:
            decider, ids = data.deciders
            # The fitted rows are known deciders even if they have no ids.
            ids = replace(ids, anonymous=ids.anonymous and data is not self._fitted)
            known, seen = known_effects(effects, random.group, random.names, ids)
            utility += np.einsum("njk,nk->nj", varying, known[decider])
            varying = varying * ~seen[decider, None, None]
        method = model._single_method
        return data, prediction.Scenario(values, utility, varying, data.available, method)

    def predict(
        self,
        params: Params,
        newdata: Any = None,
        *,
        effects: pd.Series | None = None,
        points: int = 512,
    ) -> pd.DataFrame | pd.Series:
        """Return the choice probabilities, which sum to one on each occasion.

        Parameters
        ----------
        params : mapping from label to float
        newdata : DataFrame, optional
            It needs no choice column, and may add or withdraw alternatives. By default, the
            fitted data.
        effects : Series, optional
            Deciders' known deviations, like ``fit.random_effects()["mode"]``. The
            coefficients of all others are averaged over.
        points : int
            GHK's points. The probabilities are exact for up to three alternatives, and for
            ``errors="iid"`` unless coefficients are averaged over.

        Returns
        -------
        DataFrame of shape (rows, J) for wide data, or Series of shape (rows,) for long data
        """
        data, probabilities = self._predict(params, newdata, effects, points)
        return data.by_alternative(probabilities, "probability")

    def _predict(
        self, params: Params, newdata: Any, effects: pd.Series | None, points: int
    ) -> tuple[Choices, np.ndarray]:
        check_points(points)
        data, scenario = self._read(params, newdata, effects)
        return data, prediction.probabilities(scenario, Points.shared(points, len(data.cells)))

    def residuals(
        self,
        params: Params,
        newdata: Any = None,
        *,
        effects: pd.Series | None = None,
        points: int = 512,
    ) -> pd.DataFrame | pd.Series:
        """Return the 0/1 choices minus the probabilities. Arguments and shape follow `predict`."""
        data, probabilities = self._predict(params, newdata, effects, points)
        chosen = np.eye(probabilities.shape[1])[data.chosen]
        return data.by_alternative(chosen - probabilities, "residual")

    def simulate(
        self,
        params: Params,
        newdata: Any = None,
        *,
        effects: pd.Series | None = None,
        seed: int = 0,
    ) -> pd.Series:
        """Draw the deciders' coefficients that are not known, and then their choices.

        Parameters
        ----------
        params, newdata, effects
            As in `predict`.
        seed : int

        Returns
        -------
        Series of shape (rows,)
            A replacement for the choice column: its labels or codes if wide, and 0/1 if long.
        """
        data, scenario = self._read(params, newdata, effects)
        return data.as_outcome(prediction.simulate(scenario, data.deciders[0], seed))

    @cached_property
    def observations(self) -> Observations:
        """The choices, with frequencies as repeated deciders."""
        return self._observations(self._data.chosen, self._data.index)

    def by_observation(self, name: str) -> pd.Series:
        """Return a column, with one value for each occasion."""
        return table.by_group(table.column(self._frame, name), self._data.occasion, "occasion")

    @cached_property
    def _points(self) -> Points:
        return Points.for_means(TermTable.singles(self._data).names)

    def probabilities(self, params: Params, *, effects: pd.Series | None = None) -> np.ndarray:
        """Return the occasions' predictions (occasions, J), accurate enough for their means."""
        return prediction.probabilities(self._read(params, None, effects)[1], self._points)

    def gap(self, other: Self) -> tuple[np.ndarray, np.ndarray]:
        """Return the changes (N, J, C) in the columns that move, and their places (C, P)."""
        moves = other._design - self._design
        columns = np.flatnonzero(moves.any((0, 1)))
        return moves[..., columns], np.eye(moves.shape[-1])[columns]

    def differences(
        self, params: Params, gaps: Iterable[Any]
    ) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the `probabilities`, and how they change across each small `gap`."""
        scenario = self._read(params, None, None)[1]
        probabilities, change = prediction.linearised(scenario, self._points)
        coefficients, random = scenario.values.coefficients, list(self._random)
        return probabilities, (
            change(np.dot(x, place @ coefficients), np.dot(x, place[:, random]))
            for x, place in gaps
        )

    def replicate(
        self, params: Params, *, effects: pd.Series | None = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draw new responses for the `observations`."""
        scenario, rows = self._read(params, None, effects)[1], self.observations.rows
        decider = self._copied(self._data.deciders[0], rows)
        return {self._data.columns.choice: prediction.simulate(scenario.take(rows), decider, seed)}
