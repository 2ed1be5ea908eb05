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
# These keys decide where a run trains, not what it learns, so they may differ between jobs.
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
# The recipes took these values when the outer optimiser came. Older studies may resume with them.
RETUNED = {"easgd.tau": "auto", "schedule.tuned_for": 2}
AUTOMATIC = "easgd.mode", "easgd.wire", "easgd.outer_lr"
# A key, a value that earlier releases stored for it, and what that value means now.
RESPELT = [("easgd.tau", None, "auto"), ("easgd.wire", "bfloat16", "int8")]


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
    """Creates the folder with one rename, so that only one of several racing jobs succeeds."""
    try:
        refuse_occupied(folder)
        with written_whole(folder.resolve()) as draft:
            write_splits(draft / SPLITS)
            write_record(study, draft / STUDY)
    except UserError:
        if not is_study(folder):
            raise


def join(folder: Path, wanted: Study) -> None:
    """Checks that the study in `folder` has the same settings, data and splits. Seeds may grow."""
    study, identity = read_study(folder), wanted.identity
    if "easgd.outer_lr" not in study.identity:
        identity = {k: v for k, v in identity.items() if (k, v) not in RETUNED.items()}
    check_identity(folder, "study", identity, study.identity)
    if wanted.seeds > study.seeds:
        (folder / PREDICTIONS).unlink(missing_ok=True)
        write_record(wanted, folder / STUDY)


def check_identity(folder: Path, noun: str, wanted: dict[str, Any], stored: dict[str, Any]) -> None:
    """Refuses to add runs of other settings or data to a study or a sweep."""
    if "batch.total" not in stored:  # before "auto", whose keys a config or recipe now leaves unset
        wanted = {k: v for k, v in wanted.items() if k not in AUTOMATIC or v not in ("auto", None)}
    stored = NEWER_KEYS | stored
    for key in filter(stored.__contains__, wanted):  # a newer release may have more keys
        now, then = (json.dumps(_respelt(key, each[key])) for each in (wanted, stored))
        if now != then:
            change = f"{key} = {then}, not {now}" if "." in key else f"other {key}"
            raise UserError(
                f"{folder} holds a {noun} with {change}. Change it back, or choose another --out."
            )


def _respelt(key: str, value: Any) -> Any:
    return next((new for name, old, new in RESPELT if (name, old) == (key, value)), value)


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
