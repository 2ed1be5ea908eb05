"""A run's folder. docs/formats.md describes its files."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from hpcdl.checkpoint.lock import LOCK, FolderLock
from hpcdl.checkpoint.model import FROZEN_FILE
from hpcdl.errors import UserError
from hpcdl.files import explained, flush_to_disk, refuse_occupied, written_whole
from hpcdl.monitor.records import CONFIG, EVENTS, SUMMARY, History, is_run, read_summary

CHECKPOINTS, REQUEST = "checkpoints", "checkpoint-wanted"


def is_final(summary: dict[str, Any]) -> bool:
    """A run whose loop was left with `break` has finished too, but may be resumed."""
    return summary.get("status") == "finished" and "left_by" not in summary


def check_folder(path: Path, resume: bool, budget: int = 0) -> None:
    """Refuses a folder that this job may not write to. A larger `budget` extends a finished run."""
    if not (path / LOCK).exists():
        refuse_occupied(path)
    elif is_final(read_summary(path) or {}):
        planned, unit = planned_budget(path)
        if not resume or budget <= planned:
            raise UserError(
                f"{path} already exists, and holds a finished run. Choose another --out, or extend "
                f"it with --resume and a train.{unit}s above {planned}."
            )
    elif not resume:
        raise UserError(
            f"{path} already exists. Continue it with --resume, or choose another --out."
        )


def planned_budget(run: Path) -> tuple[int, str]:
    """A count, and "epoch" or "step". Its config may have been edited to extend it."""
    starts = History(run).events("start")
    facts = starts[-1] if starts else read_summary(run) or {}
    return (facts["of_steps"], "step") if facts.get("of_steps") else (int(facts["epochs"]), "epoch")


def kept_folder(run: Path) -> Path:
    """Where a finished run keeps its models when it is extended."""
    count, unit = planned_budget(run)
    return run / f"after-{unit}-{count}"


def last_finished(run: Path) -> Path | None:
    """The run itself, or else what it kept when it was last extended."""
    if is_final(read_summary(run) or {}):
        return run
    return max(filter(is_run, run.glob("after-*-*")), key=planned_budget, default=None)


def _keep_finished(run: Path) -> None:
    if not (kept := kept_folder(run)).exists():
        with written_whole(kept) as draft:
            draft.mkdir()
            for name in SUMMARY, CONFIG, EVENTS, "best.h5", "final.h5":
                flush_to_disk(Path(shutil.copy(run / name, draft)))


@contextmanager
def _claimed(path: Path, config_text: str, resume: bool, budget: int) -> Iterator[None]:
    check_folder(path, resume, budget)
    with closing(FolderLock(path)):
        if is_run(path):  # another job may have had it meanwhile
            check_folder(path, resume, budget)
        stale = [SUMMARY, "last.h5"]
        if last_finished(path) == path:
            _keep_finished(path)
            stale.append("final.h5")
        with explained("write", path):
            for leftover in *(path / name for name in stale), *path.rglob(".*.partial"):
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)
        with written_whole(path / CONFIG) as draft:
            draft.write_text(config_text, encoding="utf-8")
        yield


def claim_folder(path: Path, config_text: str, resume: bool, budget: int = 0) -> ExitStack:
    """Makes it ready, and returns its lock, which holds until it is closed or the job dies."""
    (lock := ExitStack()).enter_context(_claimed(path, config_text, resume, budget))
    return lock


def checkpoint_paths(run: Path) -> list[Path]:
    """The newest first."""
    return sorted((run / CHECKPOINTS).glob("[0-9]" * 6 + ".h5"), reverse=True)


def request_checkpoint(run: Path) -> None:
    if not is_run(run) or read_summary(run):
        raise UserError(f"{run} is not the folder of a run that is training.")
    with explained("write", run / REQUEST):
        (run / REQUEST).touch()


def model_path(run: Path, name: str) -> Path:
    return run / f"{name}.h5"


def model_paths(run: Path) -> list[Path]:
    return sorted(path for path in run.glob("*.h5") if path.name != FROZEN_FILE)


def find_model(run: Path, which: str) -> Path:
    if run.is_file():
        return run
    path = model_path(run, which)
    if path.exists():
        return path
    if not is_run(run):
        state = "is not a run's folder" if run.exists() else "does not exist"
        raise UserError(f"{run} {state}. Give the folder that `hpcdl train --out` wrote.")
    summary = read_summary(run)
    state = f"its status is {summary.get('status')}" if summary else "it has not ended"
    saved = " or ".join(map(str, model_paths(run)))
    raise UserError(
        f"{run} has no {which} model: {state}." + (f" You can give {saved}." if saved else "")
    )
