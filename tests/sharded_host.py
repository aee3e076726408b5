"""One of two processes: ``python -m tests.sharded_host PORT RANK FOLDER``."""

import sys

import jax
import pytest

import choice_dists as cd
from tests import families


def cases():
    """Return, by name, a way to fit a model and the rows of all the hosts."""

    def panel(rows, **options):
        rows = rows.assign(w=1 + rows["id"] / 50)
        return cd.fit_mle(
            families.probit(rows, "x", criterion="full", sampling_weights="w"), **options
        )

    def learner(rows, **options):
        return cd.fit_mle(families.learner(rows, "x + kind"), **options)

    def clustered(rows, **options):
        model = cd.OrderedModel("y ~ x + kind", rows.assign(region=rows["id"] // 7))
        return cd.fit_mle(model, cluster="region", **options)

    return {
        "panel": (panel, families.probit_data().query("t < 3")),
        "learner": (learner, families.learner_data()),
        "clustered": (clustered, families.ordered_data()),
    }


if __name__ == "__main__":
    address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    # Each process has two devices, and so shards its own rows again.
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    for name, (fit, rows) in cases().items():
        own = rows[(rows["id"] % 3 == 0) == rank]
        cd.save(fit(own, sharded=True), f"{sys.argv[3]}/{name}{rank}.nc")
    for message, model in [
        ("more than one host", families.ordered(rows[rank::2])),
        ("same rows", cd.OrderedModel("y ~ x", rows)),
        ("link=", families.ordered(own, link=["logit", "probit"][rank])),
        ("center", families.ordered(own, "center(x)")),
        ("'kind'", families.ordered(own.replace({"kind": {"p": "op"[rank]}}))),
    ]:
        with pytest.raises(cd.DataError, match=message):
            cd.fit_mle(model, sharded=True)
