"""Trains a recipe on public data with `mpiexec -n 3` on the CPU, and prints its score.

\b
an4     SOURCE is the an4 folder of github.com/cmusphinx/an4
digits  SOURCE is the recordings folder of the Free Spoken Digit Dataset
cifar   SOURCE holds train/CLASS/*.png and test/CLASS/*.png
sleep   SOURCE holds the Sleep-EDF feature files, SC4*.npz
"""

import csv
import json
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from common import hpcdl, processor

WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FOLDS = 5


@dataclass
class Bench:
    scratch: Path
    options: list[str]
    validate: bool  # score held-out training data, and leave the test data alone

    def train(self, recipe: str, name: str = "", *options: str) -> dict[str, Any]:
        data, run = self.scratch / f"train{name}", self.scratch / f"run{name}"
        scoring = f"--test={self.scratch / f'test{name}'}"
        scoring = "--set=validation.fraction=0.12" if self.validate else scoring
        arguments = "--data", data, "--out", run, scoring, "-n3", "--set=train.device=cpu"
        hpcdl("train", recipe, *arguments, *options, *self.options)
        summary = json.loads((run / "summary.json").read_text())
        return summary["valid" if self.validate else "test"] | {"seconds": summary["train_seconds"]}

    def import_audio(self, split: str, rows: Iterable[tuple[Path, str, str]]) -> None:
        with (self.scratch / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "text", "speaker"), *rows])
        hpcdl("import", "audio", self.scratch / f"{split}.csv", "-o", self.scratch / split)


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
    return bench.train("speech", "", "--set=train.epochs=15")


def cifar(source: Path, bench: Bench) -> dict[str, Any]:
    for split in "train", "test":
        hpcdl("import", "images", source / split, "-o", bench.scratch / split)
    return bench.train("cnn")


def sleep(source: Path, bench: Bench) -> dict[str, Any]:
    nights, folds = sorted(source.glob("SC4*.npz")), []
    for fold in range(FOLDS):
        held = [night for night in nights if int(night.name[3:5]) % FOLDS == fold]
        for split, files in ("train", sorted({*nights} - {*held})), ("test", held):
            options = "--sequence", r"--group=SC4(\d\d)", "--trim-wake=60"
            hpcdl("import", "npz", *files, *options, "-o", bench.scratch / f"{split}{fold}")
        folds.append(bench.train("sleep-features", str(fold), f"--set=train.seed={fold}"))
    confusion = np.sum([each["confusion"] for each in folds], axis=0)
    total, true, predicted = confusion.sum(), confusion.sum(axis=1), confusion.sum(axis=0)
    accuracy, by_chance = confusion.trace() / total, true @ predicted / total**2
    return {
        "samples": int(total),
        "accuracy": accuracy,
        "macro_f1": np.mean(2 * confusion.diagonal() / (true + predicted)),
        "kappa": (accuracy - by_chance) / (1 - by_chance),
        "seconds": sum(each["seconds"] for each in folds),
    }


STUDIES = {study.__name__: study for study in (an4, digits, cifar, sleep)}


@click.command(help=__doc__)
@click.argument("study", type=click.Choice(list(STUDIES)))
@click.argument("source", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--validate", is_flag=True, help="Score held-out training data, to choose settings.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE")
def main(study: str, source: Path, validate: bool, settings: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), [f"--set={each}" for each in settings], validate)
        result = STUDIES[study](source, bench)
    scores = ", ".join(f"{k} {v:.4g}" for k, v in result.items() if isinstance(v, float))
    split = "validation" if validate else "test"
    print(f"{study} on {processor()}, {result['samples']:,} {split} samples: {scores}", *settings)


if __name__ == "__main__":
    main()
