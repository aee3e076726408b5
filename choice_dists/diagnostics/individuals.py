"""Each decider's own coefficients."""

from typing import Any

import numpy as np
import pandas as pd

from choice_dists.core.errors import ModelError
from choice_dists.diagnostics.inputs import fitted
from choice_dists.estimators.fit import Fit
from choice_dists.estimators.preparation import describe, prepared


def individual_coefficients(result: Any) -> pd.DataFrame:
    """Return each decider's random coefficients, given the choices that the decider made.

    Parameters
    ----------
    result : Fit, Posterior or numpyro.infer.MCMC
        Of a formula model with one grouping factor. A fit takes its estimates as known.

    Returns
    -------
    DataFrame indexed by decider and coefficient
        The conditional ``mean`` and ``sd`` of the whole coefficient, with the population's mean.
    """
    own = fitted(result)
    description = describe(own.model, True)
    if len(description.groups) != 1 or description.terms is None:
        raise ModelError("This takes a formula model with random effects for one grouping factor.")
    (group,) = description.groups
    if isinstance(own, Fit):
        with prepared(*own.setting) as problem:
            assert problem.effect_moments is not None
            means, covariances = problem.effect_moments(own.point.position)
        root = group.root(dict(own.params))
        centre = pd.concat([own.params, own.fixed]).reindex(group.effects, fill_value=0)
        mean = centre.to_numpy() + (root @ means[..., None])[..., 0]
        sd = np.sqrt(np.vecdot(root @ covariances, root))
    else:
        centres = own.sample.table.assign(**own.fixed).reindex(columns=group.effects, fill_value=0)
        draws = centres.to_numpy()[:, None] + own.sample.effects[group.name]
        mean, sd = draws.mean(0), draws.std(0, ddof=1)
    index = pd.MultiIndex.from_product(
        [group.levels, group.effects], names=[group.name, "coefficient"]
    )
    return pd.DataFrame({"mean": mean.ravel(), "sd": sd.ravel()}, index)
