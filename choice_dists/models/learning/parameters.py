"""A formula for each of a rule's parameters: designs, sites, labels and starting values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy.linalg import block_diag

from choice_dists.core.errors import ModelError, suggestion
from choice_dists.distributions.learning.rule import Parameter
from choice_dists.models.covariances import Covariance
from choice_dists.models.effects import Part, RandomEffects, grouped_part, sample_groups
from choice_dists.models.formula import Design, parse_terms
from choice_dists.models.groups import lift_bars
from choice_dists.models.identification import constant_and_collinear
from choice_dists.models.priors import Priors, Vector, static
from choice_dists.models.restrictions import Restriction

#: A default prior's SD for a coefficient, and its mode for an SD, in the parameter's units.
_COEFFICIENT_UNITS, _SD_UNITS = 1.5, 0.8


class Values(NamedTuple):
    """Coefficients (..., P), the effects' Cholesky roots (..., G, d, d), and constants (..., C)."""

    coefficients: Any
    roots: Any
    constants: Any


class Columns(NamedTuple):
    """One parameter's columns (n, ·) for its coefficients and for its random effects."""

    fixed: Any
    random: Any


@dataclass(frozen=True)
class Predictor:
    """One parameter's formula.

    Attributes
    ----------
    name, formula : str
    parameter : Parameter
    fixed : Design
    random : sequence of (Design, bool)
        Each term with a bar, and whether its effects are correlated.
    """

    name: str
    formula: str
    parameter: Parameter
    fixed: Design
    random: Sequence[tuple[Design, bool]]

    @classmethod
    def learn(
        cls, name: str, formula: str, parameter: Parameter, frame: pd.DataFrame, subject: str
    ) -> Predictor:
        """Read a formula such as ``1 + condition + (1 | id)``."""
        if not isinstance(formula, str):
            raise ModelError(f"The formula of {name!r} must be text. To set its value, use fixed=.")
        rest, bars = lift_bars(formula)
        if any(bar.columns != (subject,) for bar in bars):
            raise ModelError(f"The random effects of {name!r} can only vary by {subject!r}.")
        random = [(Design.learn(bar.terms, frame)[1], bar.correlated) for bar in bars]
        return cls(name, formula, parameter, Design.learn(parse_terms(rest), frame)[1], random)

    def columns(self, frame: pd.DataFrame) -> Columns:
        """Evaluate the terms."""
        random = [design.apply(frame) for design, _ in self.random]
        return Columns(self.fixed.apply(frame), np.hstack([np.zeros((len(frame), 0)), *random]))

    def labelled(self, design: Design) -> list[str]:
        """Label a design's columns."""
        return [f"{self.name}.{label}" for label in design.labels]


def read_predictors(
    declared: Mapping[str, Parameter],
    formulas: Mapping[str, str],
    fixed: Mapping[str, float],
    frame: pd.DataFrame,
    subject: str,
) -> tuple[list[Predictor], dict[str, float]]:
    """Return the estimated parameters' formulas, and the values of the others."""
    for name in formulas:
        if name not in declared:
            raise ModelError(
                f"formulas= names {name!r}, which the rule lacks. {suggestion(name, declared)}"
            )
        if name in fixed:
            raise ModelError(f"{name!r} has both a formula and a fixed value. Keep one.")
    predictors, constants = [], {}
    for name, parameter in declared.items():
        if name in fixed or (parameter.optional and name not in formulas):
            constants[name] = fixed.get(name, parameter.typical)
            if not parameter.low <= constants[name] <= parameter.high:
                raise ModelError(
                    f"{name!r} must be fixed between {parameter.low:g} and {parameter.high:g}."
                )
        else:
            quoted = subject if subject.isidentifier() else f"`{subject}`"
            formula = formulas.get(name, "1" if parameter.weak else f"1 + (1 | {quoted})")
            predictors.append(Predictor.learn(name, formula, parameter, frame, subject))
    return predictors, constants


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sites:
    """A NumPyro model of the parameters alone."""

    coefficients: Vector
    constants: np.ndarray
    effects: tuple[tuple[Covariance, ...], ...]
    reported: tuple[int, ...] = static()

    def __call__(self) -> tuple[Values, Array]:
        """Declare the sites; return the values and the reported parameters."""
        coefficients = self.coefficients.sample()
        roots, reported = sample_groups(self.effects, [coefficients], self.reported)
        return Values(coefficients, jnp.stack(roots), jnp.asarray(self.constants)), reported


@dataclass(frozen=True)
class Parameters:
    """All of a learner's parameters.

    Attributes
    ----------
    predictors : sequence of Predictor
    constants : mapping from str to float
    strata : sequence of str
        The name of the subjects' factor, in each group that has SDs of its own.
    correlated : bool
        Whether effects are correlated across parameters.
    """

    predictors: Sequence[Predictor]
    constants: Mapping[str, float]
    strata: Sequence[str]
    correlated: bool

    @property
    def coefficients(self) -> list[str]:
        """The coefficients' labels."""
        return [label for x in self.predictors for label in x.labelled(x.fixed)]

    @property
    def effects(self) -> list[str]:
        """The names of a subject's d effects."""
        return [
            name for x in self.predictors for design, _ in x.random for name in x.labelled(design)
        ]

    def _blocks(self, stratum: str) -> list[RandomEffects]:
        terms = [(x.labelled(design), joint) for x in self.predictors for design, joint in x.random]
        if self.correlated or not any(joint and len(names) > 1 for names, joint in terms):
            terms = [(self.effects, self.correlated)] * bool(terms)
        return [
            RandomEffects(tuple(names), stratum, tuple(range(len(names) * joint)), rank)
            for rank, (names, joint) in enumerate(terms)
        ]

    @property
    def labels(self) -> list[str]:
        """Every coefficient's, SD's and correlation's label."""
        return self.coefficients + [
            x for name in self.strata for block in self._blocks(name) for x in block.labels
        ]

    def _coefficient_part(
        self, columns: Sequence[Columns], fixed: Mapping[str, float], priors: Priors
    ) -> Part:
        restriction = Restriction.none(self.coefficients).fix(fixed)
        centres, starts, scales = [], [], []
        # Random effects spread the subjects about the typical value, so it masks nothing.
        uses_initial = not any(x.random for x in self.predictors if x.parameter.initial is not None)
        for predictor, (design, _) in zip(self.predictors, columns, strict=True):
            own = Restriction.none(predictor.labelled(predictor.fixed)).fix(fixed)
            root = np.zeros((design.shape[1],) * 2)
            root[: len(design)] = np.linalg.qr(design, "r") / np.sqrt(len(design))
            if faulty := "".join(constant_and_collinear(root, own, 1e-9)):
                raise ModelError(f"{faulty} are constant or collinear. Drop or fix one.")
            # These coefficients give every row the parameter's typical value, as nearly as any can.
            inverse, parameter = np.linalg.pinv(root[:, own.varies]), predictor.parameter
            unit_coefficients = inverse @ inverse.T @ design[:, own.varies].mean(0)
            initial = parameter.initial if uses_initial else None
            centres += list(unit_coefficients * parameter.linked(parameter.typical))
            starts += list(
                unit_coefficients
                * parameter.linked(parameter.typical if initial is None else initial)
            )
            scales += list(
                _COEFFICIENT_UNITS * predictor.parameter.unit * np.linalg.norm(inverse, axis=1)
            )
        start = restriction.offset + restriction.matrix @ np.array(starts)
        sites = Vector.build(
            "coefficients", "real", restriction, np.array(scales), priors, np.array(centres)
        )
        return Part(
            sites, dict(zip(self.coefficients, start.tolist(), strict=True)), list(restriction.free)
        )

    def compute_max_steps(self, columns: Sequence[Columns]) -> dict[str, float]:
        """Return each coefficient's longest optimizer step: one ``unit`` of its parameter.

        A coefficient that the other columns nearly explain may move further, along with theirs.
        """
        max_steps: dict[str, float] = {}
        for predictor, (design, _) in zip(self.predictors, columns, strict=True):
            root = np.linalg.qr(design, "r") / np.sqrt(len(design))
            steps = predictor.parameter.unit * np.linalg.norm(np.linalg.pinv(root), axis=1)
            labelled = zip(predictor.labelled(predictor.fixed), steps.tolist(), strict=True)
            max_steps |= {label: step for label, step in labelled if step > 0}
        return max_steps

    def build(self, columns: Sequence[Columns], fixed: Mapping[str, float], priors: Priors) -> Part:
        """Give every parameter a site and a start."""
        coefficients = self._coefficient_part(columns, fixed, priors)
        sizes = [
            x.parameter.unit / np.sqrt(np.mean(found.random**2, 0))
            for x, found in zip(self.predictors, columns, strict=True)
        ]
        scales = dict(zip(self.effects, _SD_UNITS * np.concatenate(sizes), strict=True))
        effects = [
            [(block, block.part(scales, fixed, priors)) for block in self._blocks(stratum)]
            for stratum in self.strata
        ]
        priors.refuse_unused()
        constants = np.array(list(self.constants.values()), float)
        return grouped_part([coefficients], effects, partial(Sites, coefficients.sites, constants))

    def values(self, known: Mapping[str, float]) -> Values:
        """Return the values that every label describes."""
        roots = [
            block_diag(np.zeros((0, 0)), *(x.root(known) for x in self._blocks(name)))
            for name in self.strata
        ]
        coefficients = np.array([known[label] for label in self.coefficients], float)
        return Values(coefficients, np.array(roots), np.array(list(self.constants.values()), float))


def link_only(parameter: Parameter) -> Parameter:
    """Drop what depends on the data, so that compiled code does not."""
    return replace(parameter, start=None, unit=1.0, initial=None)
