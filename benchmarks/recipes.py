"""Trains a recipe on public data under `mpiexec` on the CPU, and prints its score.

\b
fashion         SOURCE holds Fashion-MNIST's four IDX files; `mlp-muon` takes the same
teacher         SOURCE is any folder, as the data is generated
an4             SOURCE is the an4 folder of github.com/cmusphinx/an4
digits          SOURCE is the recordings folder of the Free Spoken Digit Dataset
cifar           SOURCE holds train/CLASS/*.png and test/CLASS/*.png; `resnet` takes the same
sleep-features  SOURCE holds the Sleep-EDF feature files, SC4*.npz; `sleep` is the same
"""

import csv
import json
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from common import hpcdl, import_fashion_mnist, processor
from sklearn.metrics import accuracy_score, cohen_kappa_score, f1_score

from hpcdl.tasks.base import as_detail

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FOLDS = 5
HOLD_OUT = "--set=validation.fraction=0.12"
SCIKIT_LEARN = {
    "accuracy": accuracy_score,
    "macro_f1": partial(f1_score, average="macro"),
    "kappa": cohen_kappa_score,
}


@dataclass
class Bench:
    scratch: Path
    options: list[str]
    validate: bool  # score held-out training data, and leave the test data alone
    workers: int = 2

    @property
    def ranks(self) -> tuple[str, ...]:
        return f"-n{self.workers + 1}", "--set=train.device=cpu"

    def train(self, recipe: str, *options: str) -> dict[str, Any]:
        data, run = self.scratch / "train", self.scratch / "run"
        scoring = HOLD_OUT if self.validate else f"--test={self.scratch / 'test'}"
        arguments = "--data", data, "--out", run, scoring, *self.ranks
        hpcdl("train", recipe, *arguments, *options, *self.options)
        summary = json.loads((run / "summary.json").read_text())
        print(f"{summary['workers']} workers, {summary['mode']}, {summary['precision']}")
        return summary["valid" if self.validate else "test"] | {"seconds": summary["train_seconds"]}

    def import_audio(self, split: str, rows: Iterable[tuple[Path, str, str]]) -> None:
        with (self.scratch / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "text", "speaker"), *rows])
        hpcdl("import", "audio", self.scratch / f"{split}.csv", "-o", self.scratch / split)


def fashion(source: Path, bench: Bench, recipe: str = "mlp") -> dict[str, Any]:
    import_fashion_mnist(source, bench.scratch)[1].rename(bench.scratch / "test")
    return bench.train(recipe)


def teacher(source: Path, bench: Bench) -> dict[str, Any]:
    hpcdl("generate", "-o", bench.scratch / "generated")
    for split in "train", "test":
        (bench.scratch / "generated" / split).rename(bench.scratch / split)
    return bench.train("teacher")


def an4(source: Path, bench: Bench) -> dict[str, Any]:
    for split in "train", "test":
        names = (source / f"etc/an4_{split}.fileids").read_text().split()
        lines = (source / f"etc/an4_{split}.transcription").read_text().splitlines()
        texts = (re.sub(r"</?s>|\(.*\)", "", line) for line in lines)
        rows = zip(names, texts, strict=True)
        bench.import_audio(split, ((source / f"wav/{n}.wav", t, n.split("/")[1]) for n, t in rows))
    return bench.train("speech")


def digits(source: Path, bench: Bench) -> dict[str, Any]:
    rows: dict[str, list[tuple[Path, str, str]]] = {"train": [], "test": []}
    for path in sorted(source.glob("*.wav")):
        digit, _, take = path.stem.split("_")
        # The official split is by take, not by speaker, so a validation split is by take too.
        rows["test" if int(take) < 5 else "train"].append((path, WORDS[int(digit)], take))
    for split, each in rows.items():
        bench.import_audio(split, each)
    return bench.train("speech", "--set=train.epochs=15")


def cifar(source: Path, bench: Bench, recipe: str = "cnn") -> dict[str, Any]:
    for split in "train", "test":
        hpcdl("import", "images", source / split, "-o", bench.scratch / split)
    return bench.train(recipe)


def sleep_features(source: Path, bench: Bench) -> dict[str, Any]:
    nights, study = bench.scratch / "nights", bench.scratch / "study"
    options = "--sequence", r"--group=SC4(\d\d)", "--trim-wake=60"
    hpcdl("import", "npz", *sorted(source.glob("SC4*.npz")), *options, "-o", nights)
    arguments = "--data", nights, "--folds", FOLDS, "--out", study, *bench.ranks
    hpcdl("crossval", "sleep-features", *arguments, *[HOLD_OUT] * bench.validate, *bench.options)
    summaries = [json.loads(path.read_text()) for path in study.glob("*/summary.json")]
    seconds = {"seconds": sum(each["train_seconds"] for each in summaries)}
    if bench.validate:  # folds may share a validation subject, so their scores are not pooled
        means = {k: np.mean([each["valid"][k] for each in summaries]) for k in SCIKIT_LEARN}
        return {"samples": sum(each["valid"]["samples"] for each in summaries)} | means | seconds

    print(hpcdl("report", study, "--name=sleep-features"))
    pooled = json.loads(hpcdl("report", study, "--json"))["test"]
    with (study / "predictions.csv").open(newline="") as file:
        pairs = [(row["truth"], row["prediction"]) for row in csv.DictReader(file)]
    gap = max(abs(score(*np.transpose(pairs)) - pooled[k]) for k, score in SCIKIT_LEARN.items())
    print(f"scikit-learn's scores of the predictions file differ by at most {gap:.1e}.")
    if not gap < 1e-12:
        raise click.ClickException("the report disagrees with scikit-learn.")
    return pooled | seconds


STUDIES = {study.__name__: study for study in (fashion, teacher, an4, digits, cifar)}
STUDIES |= {
    "resnet": partial(cifar, recipe="resnet"),
    "mlp-muon": partial(fashion, recipe="mlp-muon"),
}
STUDIES |= {"sleep-features": sleep_features, "sleep": sleep_features}


@click.command(help=__doc__)
@click.argument("study", type=click.Choice(list(STUDIES)))
@click.argument("source", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--validate", is_flag=True, help="Score held-out training data, to choose settings.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE")
@click.option("--workers", default=2, show_default=True)
def main(study: str, source: Path, validate: bool, settings: tuple[str, ...], workers: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), [f"--set={each}" for each in settings], validate, workers)
        result = STUDIES[study](source, bench)
    overall = {k: v for k, v in result.items() if isinstance(v, float) and not as_detail(k)}
    scores = ", ".join(f"{k} {v:.4g}" for k, v in overall.items())
    split = "validation" if validate else "test"
    print(f"{study} on {processor()}, {result['samples']:,} {split} samples: {scores}", *settings)


if __name__ == "__main__":
    main()
