"""What the formula models share."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
import numpyro
import pandas as pd

from choice_dists.core.errors import ChoiceDistsError, DataError
from choice_dists.core.protocol import Description, Observations, copies
from choice_dists.core.text import aligned
from choice_dists.estimators import sites
from choice_dists.models import table
from choice_dists.models.effects import Part
from choice_dists.models.formula import Encoding
from choice_dists.models.priors import TRUNCATED

type Params = Mapping[str, float] | pd.Series


class Cells(NamedTuple):
    """Where a covariate stands: its column, and each input row's observation, or -1 for none."""

    column: str
    owners: np.ndarray


def _snapshot(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _snapshot(x) for key, x in value.items()}
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        return value.copy()
    is_list = isinstance(value, Iterable) and not isinstance(value, str | tuple | jax.Array)
    return [_snapshot(x) for x in value] if is_list else value


class FormulaModel:
    """A NumPyro model that holds its data."""

    #: Whether predictions use the levels' own effects by default.
    conditional = False
    #: Whether later observations depend on earlier ones.
    sequential = False
    #: What a coefficient that tends to infinity means, as in `Description`.
    divergence: Literal["separation", "boundary"] = "boundary"

    _frame: pd.DataFrame
    _part: Part
    _prior_text: Mapping[str, str]
    #: The arguments that built it, other than the data. A model derived from another has none.
    arguments: Mapping[str, Any] | None = None

    def _record(self, given: Mapping[str, Any]) -> None:
        """Keep a constructor's arguments, out of reach of later edits."""
        names = [x for x in given if x not in ("self", "data")]
        self.arguments = {name: _snapshot(given[name]) for name in names}

    @property
    def encodings(self) -> list[Encoding]:
        """How each set of terms became columns."""
        raise NotImplementedError

    def _structure(self) -> list[Any]:
        """Name the columns that it uses, other than its terms' variables."""
        raise NotImplementedError

    @property
    def columns(self) -> list[Any]:
        """The columns of the data that it uses."""
        used = [*self._structure(), *(name for x in self.encodings for name in x.covariates)]
        return [name for name in self._frame.columns if name in used]

    @property
    def ids(self) -> list[str]:
        """The names of the deciders, groups or subjects, whose rows belong together."""
        raise NotImplementedError

    @property
    def coding(self) -> dict[str, str]:
        """What it has learned from its rows that gives the parameters their meaning."""
        found = {
            f"the categories of {k!r}": str(list(map(table.text, x)))
            for k, x in self.levels.items()
        }
        for encoding in self.encodings:
            encoding.require_stable()
            for name, state in [
                *encoding.spec.transform_state.items(),
                *encoding.spec.encoder_state.items(),
            ]:
                found[f"the term {name!r}"] = found.get(f"the term {name!r}", "") + repr(state)
        return found

    @property
    def levels(self) -> Mapping[str, pd.Index]:
        """The labels that each response's codes stand for."""
        raise NotImplementedError

    @property
    def labels(self) -> list[str]:
        """The labels of the estimated parameters."""
        return self._part.estimated

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        """The range (lower, upper) of each SD, variance and correlation, by label."""
        return dict(self._part.bounds)

    @property
    def unnormalised_priors(self) -> list[str]:
        """The parameters whose prior is cut off by a constraint, without being rescaled."""
        return [name for name, text in self._prior_text.items() if text.endswith(TRUNCATED)]

    @property
    def is_constrained(self) -> bool:
        """Whether some values of the sites are ruled out by the likelihood alone."""
        return bool(self.unnormalised_priors)

    def allows(self, params: Params) -> bool:
        """Tell whether parameters give valid covariances and thresholds for the fitted data."""
        try:
            self._read(params, None, None)
        except ChoiceDistsError:
            return False
        return True

    @property
    def data(self) -> pd.DataFrame:
        """The data that the model holds."""
        return self._frame.copy(deep=False)

    @property
    def observations(self) -> Observations:
        """The responses, with frequencies as copies."""
        raise NotImplementedError

    def probabilities(self, params: Params, *, effects: pd.Series | None = None) -> np.ndarray:
        """Return the predictions (n, categories) for the model's own rows or occasions."""
        raise NotImplementedError

    def replicate(
        self, params: Params, *, effects: pd.Series | None = None, seed: int = 0
    ) -> dict[str, np.ndarray]:
        """Draw new responses for the `observations`."""
        raise NotImplementedError

    def with_data(self, newdata: Any) -> Self:
        """Return the model of other data, with the same terms, levels and parameters."""
        return self._reading(newdata)

    def _reading(self, newdata: Any) -> Self:
        """Return as much of `with_data` as predictions need."""
        raise NotImplementedError

    def predicting(self, newdata: Any) -> Self:
        """Return a model that predicts ``newdata`` as its own rows; to fit, use `with_data`."""
        return self if newdata is None else self._reading(newdata)

    @property
    def obstacle_to_simulating(self) -> str | None:
        """Why whole data sets cannot be drawn from the model, if they cannot."""
        return None

    def simulated(self, params: Params, seed: int) -> Self:
        """Return the model of responses drawn at ``params``, with frequencies as copies."""
        single = self._without_frequencies
        return single._with_responses(single.replicate(params, seed=seed))

    @cached_property
    def _without_frequencies(self) -> Self:
        return self

    def _with_responses(self, responses: Mapping[str, np.ndarray]) -> Self:
        raise NotImplementedError

    def _twin(self, **attributes: Any) -> Self:
        """Copy the model with some attributes replaced, and forget what it had worked out."""
        twin = copy.copy(self)
        vars(twin).update(attributes, arguments=None)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Leave what can be worked out again out of a copy or a pickle."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def _read(self, params: Params, newdata: Any, effects: pd.Series | None) -> Any:
        raise NotImplementedError

    def _facts(self) -> dict[str, Any]:
        """Return the lines of a summary. Empty ones are left out."""
        raise NotImplementedError

    def _description(self, title: str, part: Part, **more: Any) -> Description:
        """Describe the model, whose parameters are ``part``."""
        return Description(
            title,
            start={label: part.start[label] for label in part.estimated},
            facts=self._stated_facts(),
            labels=self.labels,
            divergence=self.divergence,
            **more,
        )

    def _stated_facts(self) -> dict[str, str]:
        return {name: text for name, text in self._facts().items() if text}

    def _units_of_rows(self) -> tuple[np.ndarray, str]:
        """Return each input row's unit, and the word for one."""
        raise NotImplementedError

    def _sample_values(self) -> Any:
        """Declare the parameters' sites, and a deterministic site for each label that has none."""
        return sites.run_labelled(self._part.sites, self.labels)

    def by_observation(self, name: str) -> pd.Series:
        """Return a column, with one value for each row that has a response."""
        return table.column(self._frame, name)

    def by_unit(self, values: Any) -> pd.Series:
        """Turn a column's name, or one value for each input row, into one for each unit."""
        frame = self._frame
        if np.ndim(values) == 0:
            values = table.column(frame, values)
        elif len(values) != len(frame):
            raise DataError(
                f"Give a column's name, or one value for each of the {len(frame)} rows."
            )
        elif isinstance(values, pd.Series) and not values.index.equals(frame.index):
            raise DataError(
                f"The index of {values.name!r} differs from the data's. Give a column's name."
            )
        return table.by_group(pd.Series(values, frame.index), *self._units_of_rows())

    def __call__(self) -> None:
        """Run the NumPyro model."""
        raise NotImplementedError

    def __repr__(self) -> str:
        """Show the data, the normalisation and the priors."""
        sections = [
            type(self).__name__,
            aligned(self._stated_facts() | {"Estimated": ", ".join(self.labels)}),
        ]
        if self._prior_text:
            sections.append(f"Priors, for fit_map and fit_nuts\n{aligned(self._prior_text)}")
        return "\n\n".join(sections)


class CrossSection(FormulaModel):
    """A model whose observations each have covariates and category probabilities of their own."""

    divergence = "separation"

    _weight_columns: tuple[str | None, str | None]
    _sampling_scale: float | None

    def _read_weights(self, frequencies: str | None, sampling: str | None) -> None:
        raise NotImplementedError

    def with_data(self, newdata: Any) -> Self:
        """Return the model of other data and their weights, with no composite criterion."""
        twin = self._reading(newdata)
        names = table.present(twin._frame, self._weight_columns)
        # A single observation can do without a weight.
        if twin._count > 1 and names != self._weight_columns:
            (name,) = filter(None, self._weight_columns)
            raise DataError(
                f"The model has the weights {name!r}, but the new data do not. Add that column, "
                "with 1 if all rows count equally."
            )
        twin._read_weights(*names)
        return twin

    @property
    def _count(self) -> int:
        """The number of rows or occasions, n."""
        return len(self._frame)

    @property
    def weights(self) -> np.ndarray:
        """The weight (n,) of each row or occasion."""
        raise NotImplementedError

    @property
    def obstacle_to_simulating(self) -> str | None:
        """Why whole data sets cannot be drawn from the model, if they cannot."""
        whole = self._sampling_scale is not None or not (self.weights % 1).any()
        return None if whole else "its frequencies are not whole numbers"

    def _observations(self, codes: np.ndarray, index: pd.Index) -> Observations:
        """Repeat the rows' or occasions' ``codes`` (n,) by their frequencies."""
        rows, weights = copies(self.weights, whole=self._sampling_scale is None)
        responses = dict.fromkeys(self.levels, codes[rows])
        return Observations(rows, weights, index[rows], responses, self.levels)

    @property
    def covariates(self) -> dict[str, bool]:
        """The variables that the formulas use, and whether each is categorical."""
        return {name: x for own in self.encodings for name, x in own.covariates.items()}

    def cells(self, name: str) -> dict[str, Cells]:
        """Say where a covariate stands in the data, by the label of each place."""
        raise NotImplementedError

    def gap(self, other: Self) -> Any:
        """Describe how the model of nearby data differs, for `differences`."""
        raise NotImplementedError

    def differences(
        self, params: Params, gaps: Iterable[Any]
    ) -> tuple[np.ndarray, Iterator[np.ndarray]]:
        """Return the `probabilities`, and how they change across each small `gap`."""
        raise NotImplementedError


@contextmanager
def weighted_plate(name: str, weights: np.ndarray) -> Iterator[None]:
    """Open a plate whose observations count ``weights`` times."""
    with (
        numpyro.plate(name, len(weights)),
        numpyro.handlers.scale(scale=np.where(weights > 0, weights, 1)),
        numpyro.handlers.mask(mask=True if weights.all() else weights > 0),
    ):
        yield
