"""Full-covariance probit with pybhatlib: python probit_pybhatlib.py FILE"""

import json
import sys
import time

import pandas as pd
from pybhatlib.models.mnp import MNPControl, MNPModel

frame = pd.read_csv(sys.argv[1])
names = sorted(frame.choice.unique())
frame = frame.join(pd.get_dummies(frame.pop("choice"), dtype=int))
spec = {f"asc_{a}": {b: "uno" if a == b else "sero" for b in names} for a in names[1:]}
spec |= {f"x{k}": {a: f"x{k}_{a}" for a in names} for k in range(1, 5)}
start = time.perf_counter()
control = MNPControl(iid=False, verbose=0)
fit = MNPModel(
    data=frame, alternatives=names, availability="none", spec=spec, control=control
).fit()
print(
    json.dumps({"seconds": time.perf_counter() - start, "loglik": float(fit.loglik) * len(frame)})
)
