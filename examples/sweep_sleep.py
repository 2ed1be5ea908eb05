"""Tunes `sleep-features` on three subjects, and tests it and the default on all the others.

python sweep_sleep.py FOLDER [TRIALS [SEEDS]], where FOLDER has a file SC4ssn*.npz for each night.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

folder, trials, seeds = *sys.argv[1:], *["24", "3"][len(sys.argv) - 2 :]
cores = len(os.sched_getaffinity(0))


def hpcdl(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "hpcdl", *map(str, words)], check=True)


nights = sorted(Path(folder).glob("SC4*.npz"))
subjects = sorted({night.name[3:5] for night in nights})
tuning, tested = subjects[:3], subjects[3:]
for name, own in {"all": subjects, "train": tested, "valid": tuning}.items():
    files = [night for night in nights if night.name[3:5] in own]
    hpcdl("import", "npz", *files, "--sequence", "--trim-wake=60", "--group=SC4(..)", "-o", name)

tries = (
    *("optimizer.lr=1e-3:3e-2:log", "optimizer.weight_decay=1e-3:1:log", "batch.size=4,8,15"),
    *("layers.1.rate=0:0.6", "layers.2.size=32,64,128", "layers.2.bidirectional=false,true"),
)
data = "sleep-features", "--data=train", "--valid=valid"
hpcdl("train", *data, "--out=untuned")
hpcdl(
    "sweep", *data, "--out=sweep", "--trials", trials, *(f"--try={e}" for e in tries), "-n", cores
)

# The subjects that chose the winner are never tested.
Path("folds.json").write_text(json.dumps({"folds": [{"test": [each]} for each in tested]}))
for name, config in {"default": "sleep-features", "winner": "sweep/best.toml"}.items():
    folds = "--data=all", "--splits=folds.json", f"--seeds={seeds}", "--ranks-per-run=1"
    hpcdl("crossval", config, *folds, "--out", name, "-n", cores)
hpcdl("report", "default", "winner")
hpcdl("report", "default", "winner", "-o", "comparison.html")
hpcdl("report", "sweep", "untuned", "-o", "sweep.html")
