"""Other software, run on the same data. Each script prints one line of JSON last."""

import json
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

#: For each case, the peers that can be installed, with their scripts and further arguments.
SCRIPTS = {
    "cross_sj": {"pybhatlib": "probit_pybhatlib.py"},
    "ordered_large": {
        "clm": "ordered.R probit",
        "Biogeme": "ordered_python.py biogeme",
        "statsmodels": "ordered_python.py statsmodels",
    },
    "ordered_laplace": {"clmm": "ordered.R logit 1"},
    "ordered_mixed": {"clmm, 11 nodes": "ordered.R logit 11"},
    "bandit_laplace": {"TMB": "bandit_tmb.R"},
    "bandit_large_laplace": {"TMB": "bandit_tmb.R"},
    "bandit_nuts": {"CmdStan": "bandit_stan.py"},
    "cross_nuts": {"bayesm": "probit_bayesm.R"},
}


def run(case: str, frame: pd.DataFrame, launcher: str) -> dict[str, dict[str, Any]]:
    """Return each peer's ``seconds`` and results. ``launcher`` enters the peers' environment."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "data.csv"), index=False)
        for peer, line in SCRIPTS[case].items():
            script, *arguments = line.split()
            program = "Rscript" if script.endswith(".R") else "python"
            command = [*shlex.split(launcher), program, Path(__file__).with_name(script), path]
            printed = subprocess.check_output([*command, *arguments], cwd=folder, text=True)
            results[peer] = json.loads(printed.strip().splitlines()[-1])
    return results
