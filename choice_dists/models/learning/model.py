"""Reinforcement learners as a formula model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from choice_dists.core.errors import DataError, ModelError, listing
from choice_dists.core.protocol import (
    Block,
    Conditional,
    Description,
    Group,
    Likelihood,
    Observations,
    Terms,
    Units,
)
from choice_dists.core.text import equations
from choice_dists.distributions.learning.cache_key import get_rule_handle
from choice_dists.distributions.learning.rule import Rule
from choice_dists.distributions.learning.rules import as_rule
from choice_dists.models import table
from choice_dists.models.base import FormulaModel, Params
from choice_dists.models.formula import Encoding
from choice_dists.models.groups import known_effects
from choice_dists.models.learning import likelihood, plausibility, prediction
from choice_dists.models.learning.options import list_column_names
from choice_dists.models.learning.parameters import (
    Parameters,
    Predictor,
    link_only,
    read_predictors,
)
from choice_dists.models.learning.subjects import Subjects, by_subject
from choice_dists.models.learning.trials import Columns, Trials
from choice_dists.models.priors import Priors
from choice_dists.models.restrictions import read_fixed
from choice_dists.models.table import Levels


def _without_effects(predictor: Predictor, trials: Trials) -> Predictor:
    """Return a parameter's formula for one subject alone."""
    name, labels, alone = predictor.name, predictor.fixed.labels, replace(predictor, random=())
    if len(labels) > 1 and not by_subject(trials, alone.columns(trials.frame))[1]:
        raise ModelError(
            f"The formula of {name!r} compares subjects. Separate fits cannot; use '1'."
        )
    if {x for design, _ in predictor.random for x in design.labels} - set(labels):
        raise ModelError(
            f"For separate fits, every random term of {name!r} must be a fixed one too."
        )
    return alone


class LearningModel(FormulaModel):
    """Subjects who learn by a rule, with a formula for each of its parameters.

    It is an ordinary NumPyro model that takes no arguments.

    Parameters
    ----------
    rule : str or Rule
        "delta", "dual_rate", "fictitious", "kalman", "two_step", "pvl_delta", "orl" or "rlddm".
    data : DataFrame
        One row for each trial. A task with no choice column can be simulated but not fitted.
    id : str
        The subject's column.
    trial : str, optional
        The column that orders the trials. By default, the rows' order does.
    choice : str
        Options coded from 0 or 1, as -1 and 1, by key codes, or labelled. NaN marks a missed
        trial.
    options : sequence of labels, optional
        All the options, in order. By default those that were chosen or have a column.
    reward : str, sequence of str or mapping from option to str
        The payoff received, or one column for each option. NaN means no feedback. Columns that
        are named after the options are matched by name, and others by position.
    session : str, optional
        Each session starts from a fresh state.
    offered : sequence of str or mapping from option to str, optional
        A 0/1 column for each option, matched as in ``reward``.
    forced : str, optional
        A 0/1 column of the trials that teach but are not scored.
    rt, state, choice2 : str
        The response time in seconds for ``rlddm``; the state and second choice for ``two_step``.
    rt_range : (float, float), optional
        The valid response times in seconds. By default, times that look like missing-value
        codes, milliseconds or anticipations are refused.
    formulas : mapping from parameter to str, optional
        On its link scale, such as ``"1 + condition + (1 | id)"``. The default is
        ``"1 + (1 | id)"``, or ``"1"`` for a weakly identified parameter.
    correlated : bool
        Whether all of a subject's effects are correlated, across parameters too.
    sd_by : str, optional
        A column of groups of subjects, each with SDs and correlations of its own.
    fixed : mapping, optional
        A parameter's natural value, such as ``{"alpha": 0.3}``, or a label's.
    priors : mapping from label to Distribution, optional

    Attributes
    ----------
    rule : Rule
    options : pandas.Index
    labels : list of str
        Of the estimated parameters.
    """

    #: A learner's predictions are about the subjects themselves.
    conditional = True
    sequential = True

    def __init__(
        self,
        rule: str | Rule,
        data: Any,
        *,
        id: str = "id",  # noqa: A002
        trial: str | None = None,
        choice: str = "choice",
        options: Sequence[Any] | None = None,
        reward: str | Sequence[str] | Mapping[Any, str] = "reward",
        session: str | None = None,
        offered: Sequence[str] | Mapping[Any, str] | None = None,
        forced: str | None = None,
        rt: str = "rt",
        state: str = "state",
        choice2: str = "choice2",
        rt_range: tuple[float, float] | None = None,
        formulas: Mapping[str, str] | None = None,
        correlated: bool = False,
        sd_by: str | None = None,
        fixed: Mapping[str, float] | None = None,
        priors: Mapping[str, dist.Distribution] | None = None,
    ) -> None:
        self._record(locals())
        self.rule, self._sd_by = as_rule(rule), sd_by
        if isinstance(offered, str) or not isinstance(correlated, bool):
            raise ModelError(
                "offered= takes a 0/1 column for each option, and correlated= True or False."
            )
        if not isinstance(reward, str | Iterable):
            raise ModelError(
                "reward= takes the column of the payoffs received, or a column for each option, "
                f"not {reward!r}. A learner needs payoffs; NaN marks a trial without feedback."
            )
        if not isinstance(formulas or {}, Mapping):
            raise ModelError(
                "formulas= takes a formula for each parameter, such as {'alpha': '1'}."
            )
        responses = {"choice": choice, "rt": rt, "state": state, "choice2": choice2}
        responses = {name: name for name in self.rule.responses} | responses
        # These copies are out of reach of the caller's later edits.
        assert self.arguments is not None
        reward, offered, options = (self.arguments[x] for x in ("reward", "offered", "options"))
        columns = Columns(id, trial, session, reward, offered, forced, responses, options)
        trials = Trials(data, self.rule, columns)
        self._rt_range = plausibility.validate_trials(trials, self.rule, rt_range)
        trials.check_payoffs(self.rule)
        self._frame, self.options = trials.frame, trials.levels["choice"].values
        declared = self.rule.all_parameters(trials.scales(self.rule))
        given = {} if fixed is None else dict(fixed)
        natural = read_fixed({k: x for k, x in given.items() if k in declared}, list(declared))
        predictors, constants = read_predictors(declared, formulas or {}, natural, self._frame, id)
        if not predictors:
            raise ModelError(
                "Every parameter is fixed. Leave one to be estimated, or given to simulate."
            )
        self._strata = None if sd_by is None else Levels.encode(table.column(self._frame, sd_by))[1]
        strata = [id] if self._strata is None else [f"{id}:{name}" for name in self._strata.names]
        self._parameters = Parameters(predictors, constants, strata, correlated)
        if (labels := pd.Index(self._parameters.labels)).has_duplicates:
            raise ModelError(f"The formulas give {listing(labels[labels.duplicated()])} twice.")
        if sd_by is not None and not self._parameters.effects:
            raise ModelError("sd_by= needs random effects.")
        self._fixed, self._priors = read_fixed(given, [*labels, *declared]), priors
        self._subjects = np.arange(len(trials.subjects.values))
        self._assemble(trials)

    def _assemble(self, trials: Trials) -> None:
        parameters, taken = self._parameters, Priors(self._priors)
        self._data = self._lay_out(trials)
        columns = [found for found, _ in self._data.columns]
        self._part = parameters.build(columns, self._fixed, taken)
        self._max_steps = parameters.compute_max_steps(columns)
        self._prior_text = taken.text
        self._links = tuple((x.name, link_only(x.parameter)) for x in parameters.predictors)

    def _make_kernel(self, *, differentiate: bool) -> likelihood.Kernel:
        """Return the likelihood under the rule as it is now. It keys compiled code."""
        option_count = len(self.options)
        handle = get_rule_handle(self.rule, option_count, differentiate=differentiate)
        constants = tuple(self._parameters.constants)
        return likelihood.Kernel(handle, option_count, self._links, constants)

    def _lay_out(self, trials: Trials) -> Subjects:
        columns = [by_subject(trials, x.columns(trials.frame)) for x in self._parameters.predictors]
        stratum = np.zeros(len(trials.subjects.values), int)
        if self._strata is not None:
            stratum = self._strata.recode(
                table.by_group(table.column(trials.frame, self._sd_by), trials.subject, "subject")
            )
        return Subjects(trials, columns, np.eye(len(self._parameters.strata))[stratum])

    @property
    def trials(self) -> Trials:
        """The fitted data, as sequences."""
        return self._data.trials

    @property
    def encodings(self) -> list[Encoding]:
        """How each set of terms became columns."""
        each = ([x.fixed, *(design for design, _ in x.random)] for x in self._parameters.predictors)
        return [design.encoding for designs in each for design in designs]

    @property
    def ids(self) -> list[str]:
        """The names of the subjects."""
        return self.trials.subjects.names

    @property
    def levels(self) -> Mapping[str, pd.Index]:
        """The labels that the responses' codes stand for."""
        return self.observations.levels

    @property
    def coding(self) -> dict[str, str]:
        """What it has learned from its rows that gives the parameters their meaning."""
        return super().coding | {"the rule": repr((self.rule, self._links))}

    def _structure(self) -> list[Any]:
        names = self.trials.columns
        by_option = [*list_column_names(names.reward), *list_column_names(names.offered)]
        keys = [names.id, names.trial, names.session, names.forced, self._sd_by]
        return [*keys, *by_option, *self.observations.responses]

    def _reading(self, newdata: Any) -> Self:
        """Return the model of other trials, with the same terms, options and parameters."""
        trials = Trials(newdata, self.rule, self.trials.columns, self.trials.levels)
        if self._rt_range is not None:
            plausibility.validate_time_range(trials, self._rt_range)
        subjects = np.arange(len(trials.subjects.values))
        return self._twin(_frame=trials.frame, _data=self._lay_out(trials), _subjects=subjects)

    @property
    def obstacle_to_simulating(self) -> str | None:
        """Why whole data sets cannot be drawn from the model, if they cannot."""
        if self.trials.events.payoffs is None:
            return "reward= lacks the payoffs of the options not chosen"
        return self.trials.obstacle_to_running_freely and "it has forced choices"

    def _with_responses(self, responses: Mapping[str, np.ndarray]) -> Self:
        return self._twin(_data=replace(self._data, trials=self.trials.answered(responses)))

    def each_subject(self) -> Iterator[tuple[Any, LearningModel]]:
        """Yield every subject's id, and a model of that subject alone, with no random effects."""
        alone, trials = self._twin(), self._data.trials
        predictors = [_without_effects(x, trials) for x in self._parameters.predictors]
        alone._parameters = replace(self._parameters, predictors=predictors)
        alone._priors = {
            k: x for k, x in (self._priors or {}).items() if k in alone._parameters.labels
        }
        alone._assemble(trials)
        for k, label in enumerate(trials.subjects.values):
            yield label, alone._twin(_subjects=np.array([k]))

    def _units_of_rows(self) -> tuple[np.ndarray, str]:
        return self._data.trials.subject, "subject"

    def _facts(self) -> dict[str, str]:
        trials, parameters = self._data.trials, self._parameters
        own = np.isin(trials.subject, self._subjects)
        counts = {"missed": ~trials.made, "forced": trials.made & ~trials.scored}
        if trials.events.reward is not None:
            counts["without feedback"] = trials.made & np.isnan(trials.events.reward)
        notes = "".join(
            f", {count} {kind}" for kind, x in counts.items() if (count := (x & own).sum())
        )
        weak = [x.name for x in parameters.predictors if x.parameter.weak and not x.random]
        return {
            "Rule": repr(self.rule),
            "Subjects": str(len(self._subjects)),
            "Trials": f"{own.sum()}{notes}",
            "Options": ", ".join(trials.levels["choice"].names),
            **{x.parameter.link_of(x.name): x.formula for x in parameters.predictors},
            "Weakly identified": f"{', '.join(weak)}, so shared by all subjects" if weak else "",
            "Fixed": equations({**parameters.constants, **self._part.constants}),
        }

    @property
    def _groups(self) -> list[Group]:
        if not (effects := self._parameters.effects):
            return []

        def root(params: Mapping[str, float]) -> np.ndarray:
            return likelihood.roots(
                self._parameters.values({**self._part.start, **params}), self._data.stratum
            )

        name = self._data.trials.columns.id
        return [
            Group(name, self._data.trials.subjects.values, effects, root, f"raw:effects({name})")
        ]

    def require_data(self) -> None:
        """Refuse to fit a task that nobody has done."""
        trials = self._data.trials
        trials.require_choices()
        if not trials.scored[np.isin(trials.subject, self._subjects)].any():
            raise DataError(
                f"There is no choice to fit in the column {trials.columns.responses['choice']!r}."
            )

    def describe(self, *, priors: bool) -> Description:
        """Describe the model to the estimators."""
        trials, count = self._data.trials, len(self._subjects)
        data = [Block(rows, terms) for rows, _, terms in self._data.blocks(self._subjects, cost=4)]
        groups, units = self._groups, Units(trials.subjects.values[self._subjects], np.ones(count))
        kernel = self._make_kernel(differentiate=True)
        exact = [] if groups else [Likelihood("exact", likelihood.Pooled(kernel), data)]
        root = partial(likelihood.roots, stratum=self._data.stratum)
        conditional = Conditional(kernel, lambda: data, root, self.rule.kinked) if groups else None
        return self._description(
            "Learning model",
            self._part,
            terms=Terms(
                self._part.sites, exact, units, np.arange(count), np.ones(count), conditional
            ),
            fixed={**self._parameters.constants, **self._part.constants},
            groups=groups,
            max_steps=self._max_steps,
        )

    def __call__(self, *, observed: bool = True) -> None:
        """Run the NumPyro model. Each label is a site, and so is the choice column's name.

        Parameters
        ----------
        observed : bool
            False draws free-running responses (subjects, T) instead of observing them.
        """
        values, trials = self._sample_values(), self._data.trials
        rows, _ = self._data.rows(self._subjects, trials.sequences.lengths[self._subjects].max())
        with numpyro.plate("subjects", len(self._subjects)):
            effects: Any = np.zeros((len(self._subjects), 0))
            for group in self._groups:
                standard = numpyro.sample(
                    str(group.site), dist.Normal().expand([len(group.effects)]).to_event(1)
                )
                effects = (likelihood.roots(values, rows.stratum) * standard[:, None]).sum(-1)
            distribution = self._make_kernel(differentiate=False).distribution(
                values, rows, effects
            )
            numpyro.sample(
                trials.columns.responses["choice"],
                distribution,
                obs=rows.events.value if observed else None,
            )

    def _read(self, params: Params, newdata: Any, effects: pd.Series | None) -> prediction.Scenario:
        data = self.predicting(newdata)._data
        values = self._parameters.values(self._part.completed(dict(params)))
        known, seen = known_effects(
            effects, self.trials.columns.id, self._parameters.effects, data.trials.subjects
        )
        roots = likelihood.roots(values, data.stratum) * ~seen[:, None, None]
        return prediction.Scenario(
            self._make_kernel(differentiate=False), data, values, known, roots
        )

    def trace(
        self, params: Params, newdata: Any = None, *, effects: pd.Series | None = None
    ) -> pd.DataFrame:
        """Return the state on which each choice was made, its errors and its probability.

        Parameters
        ----------
        params : mapping from label to float
        newdata : DataFrame, optional
        effects : Series, optional
            Subjects' effects, like ``fit.random_effects()["mode"]``. Those of others are zero.

        Returns
        -------
        DataFrame with one row for each input row
            ``p`` is NaN where nothing was scored, and ``pe`` where nothing was learned. A state
            ``q`` has the columns ``q1``, ``q2``, ... in the order of `options`, or ``q[0]``,
            ``q[1]``, ... by label if the options are numbered in any other way than from 1.
        """
        scenario = self._read(params, newdata, effects)
        frame, keys = scenario.data.trials.frame, self.trials.columns.keys
        columns: dict[str, Any] = {name: table.column(frame, name).array for name in keys}
        return pd.DataFrame(columns | prediction.trace(scenario), frame.index)

    def predict(
        self, params: Params, newdata: Any = None, *, effects: pd.Series | None = None
    ) -> pd.DataFrame:
        """Return each option's probability, given the subject's earlier trials.

        Parameters
        ----------
        params, newdata, effects
            As in `trace`, but unknown effects are averaged over the population.

        Returns
        -------
        DataFrame of shape (rows, A)
        """
        scenario = self._read(params, newdata, effects)
        index = scenario.data.trials.frame.index
        return pd.DataFrame(prediction.probabilities(scenario), index, self.options)

    def residuals(self, *args: Any, **kwargs: Any) -> None:
        """Refuse, since a choice code is only a name."""
        raise ModelError(
            "A choice code is nominal, so it has no residuals. Use "
            "cd.diagnostics.value_trace(fit), whose column 'p' is the probability of each "
            "observed choice."
        )

    def simulate(
        self,
        params: Params,
        newdata: Any = None,
        *,
        effects: pd.Series | None = None,
        ahead: bool = False,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Draw the effects that are not known, and then the responses.

        Parameters
        ----------
        params, newdata, effects
            As in `trace`.
        ahead : bool
            Draw each trial given the observed earlier ones. By default subjects run freely,
            which needs every option's payoff.
        seed : int

        Returns
        -------
        DataFrame
            The data with new responses. Missed and forced trials stay as they were. A single
            ``reward`` column belongs to the observed choices, and is left out.
        """
        scenario = self._read(params, newdata, effects)
        trials, drawn = scenario.data.trials, prediction.simulate(scenario, ahead, seed)
        frame = trials.frame.copy()
        if ahead and isinstance(trials.columns.reward, str):
            frame = frame.drop(columns=trials.columns.reward)
        for name, x in drawn.items():
            if name in (levels := trials.observations.levels):
                frame[name] = pd.Categorical.from_codes(x, levels[name].rename(None))
            else:
                frame[name] = x
        return frame

    @property
    def observations(self) -> Observations:
        """The responses, row by row."""
        return self.trials.observations

    def probabilities(self, params: Params, *, effects: pd.Series | None = None) -> np.ndarray:
        """Return the fitted rows' predictions (rows, A) as an array."""
        return prediction.probabilities(self._read(params, None, effects))

    def replicate(
        self,
        params: Params,
        *,
        effects: pd.Series | None = None,
        seed: int = 0,
        ahead: bool | None = None,
    ) -> dict[str, np.ndarray]:
        """Draw new responses for the `observations`; by default freely, if the data allow."""
        ahead = bool(self.trials.obstacle_to_running_freely) if ahead is None else ahead
        return prediction.simulate(self._read(params, None, effects), ahead, seed)

    def linear_predictors(
        self, by: str | None
    ) -> Iterator[tuple[str, Any, pd.DataFrame, pd.DataFrame]]:
        """Yield each parameter's name, its range, and its mean columns in each level of ``by``."""
        values = (
            pd.Series("all", self._frame.index) if by is None else table.column(self._frame, by)
        )
        codes, levels = Levels.encode(values)
        for x in self._parameters.predictors:
            labels = (
                x.labelled(x.fixed),
                [name for design, _ in x.random for name in x.labelled(design)],
            )
            fixed, random = (
                pd.DataFrame(matrix, columns=names).groupby(codes).mean().set_axis(levels.values)
                for matrix, names in zip(x.columns(self._frame), labels, strict=True)
            )
            yield (
                x.name,
                x.parameter,
                fixed,
                random.reindex(columns=self._parameters.effects, fill_value=0.0),
            )
