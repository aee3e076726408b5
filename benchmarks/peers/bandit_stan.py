"""NUTS with CmdStan; the C++ compile is not timed. python bandit_stan.py FILE"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import cmdstanpy
import pandas as pd

frame = pd.read_csv(sys.argv[1])
wide = frame.pivot(index="trial", columns="id")
data = {"N": frame.id.nunique(), "T": len(wide)}
data |= {"second": wide.choice.to_numpy() - 1, "reward": wide.reward.to_numpy()}
with tempfile.TemporaryDirectory() as build:
    source = shutil.copy(Path(__file__).with_name("bandit.stan"), build)
    model = cmdstanpy.CmdStanModel(stan_file=source, stanc_options={"O1": True})
    start = time.perf_counter()
    fit = model.sample(data, chains=4, parallel_chains=2, seed=1, show_progress=False)
    seconds = time.perf_counter() - start
    top = fit.summary().loc[["mu[1]", "mu[2]", "sigma[1]", "sigma[2]", "L[2,1]"]]
effects = ["alpha.Intercept", "tau.Intercept"]
labels = [*effects, *(f"sd({x}|id)" for x in effects), f"corr({','.join(effects)}|id)"]
params = dict(zip(labels, top.Mean, strict=True))
print(json.dumps({"seconds": seconds, "ess": top.ESS_bulk.min(), "params": params}))
