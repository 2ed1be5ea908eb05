"""A study's folder, which many jobs may share. docs/formats.md describes its files."""

import csv
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from hpcdl.checkpoint.restore import NEWER_KEYS
from hpcdl.config import Config, flat_settings
from hpcdl.errors import UserError
from hpcdl.files import explained, refuse_occupied, written_whole
from hpcdl.study.records import Record, read_record, write_record

STUDY, SPLITS, SCORES, PREDICTIONS = "study.json", "splits.json", "scores.json", "predictions.csv"
# They decide where and whether a run trains, not what it learns, so they may differ between jobs.
FREE_KEYS = (
    "checkpoint.",
    "data.skip_short",
    "easgd.base",
    "faults.",
    "slurm.",
    "train.device",
    "train.precision",
    "train.repeatable",
    "train.tensorboard",
    "train.threads",
    "train.trace",
    "validation.tester",
)


def shared_settings(config: Config) -> dict[str, Any]:
    return {k: v for k, v in flat_settings(config).items() if not k.startswith(FREE_KEYS)}


class Study(Record, frozen=True, kw_only=True, tag="hpcdl-study"):
    folds: Annotated[int, Meta(ge=1)]
    seeds: Annotated[int, Meta(ge=1)]
    identity: dict[str, Any]  # what all of its runs must share, by the key or option that sets it

    def runs(self, folder: Path) -> list[Path]:
        return [run_folder(folder, self.folds, index) for index in range(self.folds * self.seeds)]


def run_folder(study: Path, folds: int, index: int) -> Path:
    """Runs are numbered through the folds first, so that more seeds only add to the end."""
    seed, fold = divmod(index, folds)
    return study / f"fold-{fold}-seed-{seed}"


def is_study(folder: Path) -> bool:
    return (folder / STUDY).is_file()


def is_scored(run: Path) -> bool:
    return (run / SCORES).is_file()


def read_study(folder: Path) -> Study:
    return read_record(Study, folder / STUDY, "Restore it, or start a new study.")


def create(folder: Path, study: Study, write_splits: Callable[[Path], None]) -> None:
    """The folder appears whole, by one rename. Of jobs that race to make it, one does."""
    try:
        refuse_occupied(folder)
        with written_whole(folder.resolve()) as draft:
            write_splits(draft / SPLITS)
            write_record(study, draft / STUDY)
    except UserError:
        if not is_study(folder):
            raise


# The recipes have these now. A study from before the centre had an optimiser may go on with them.
RETUNED = {"easgd.tau": '"auto"', "schedule.tuned_for": "2"}


def join(folder: Path, wanted: Study) -> Study:
    """Refuses to mix runs of different settings, data or splits. Seeds may be added."""
    study = read_study(folder)
    is_old = "easgd.outer_lr" not in study.identity
    retuned = [k for k, v in RETUNED.items() if is_old and json.dumps(wanted.identity.get(k)) == v]
    refuse_other(
        folder,
        "study",
        {k: v for k, v in wanted.identity.items() if k not in retuned},
        study.identity,
    )
    if wanted.seeds <= study.seeds:
        return study
    (folder / PREDICTIONS).unlink(missing_ok=True)
    write_record(wanted, folder / STUDY)
    return wanted


def refuse_other(folder: Path, noun: str, wanted: dict[str, Any], held: dict[str, Any]) -> None:
    held = NEWER_KEYS | held
    for key in filter(held.__contains__, wanted):  # an upgrade may add keys
        if (now := json.dumps(wanted[key])) != (then := json.dumps(held[key])):
            change = f"{key} = {then}, not {now}" if "." in key else f"other {key}"
            raise UserError(
                f"{folder} holds a {noun} with {change}. Put that back, or choose another --out."
            )


def pool_predictions(folder: Path, runs: list[Path]) -> None:
    with (
        written_whole(folder / PREDICTIONS) as draft,
        draft.open("w", newline="", encoding="utf-8") as pooled,
    ):
        for run in runs:
            with (
                explained("read", run / PREDICTIONS),
                (run / PREDICTIONS).open(newline="", encoding="utf-8") as part,
            ):
                if run != runs[0]:
                    next(csv.reader(part))  # the header, where a class's name may span lines
                shutil.copyfileobj(part, pooled)
