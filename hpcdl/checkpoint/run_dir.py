"""A run's folder. docs/formats.md describes its files."""

import fcntl
import time
from pathlib import Path
from typing import IO, Any

from hpcdl.errors import UserError
from hpcdl.files import explained, refuse_occupied, written_whole
from hpcdl.monitor.records import CONFIG, EVENTS, SUMMARY, is_run, read_summary

CHECKPOINTS, REQUEST = "checkpoints", "checkpoint-wanted"
LOCK = ".lock"
SILENT_SECONDS = 120  # with no locks, a run that logged nothing for so long is taken for dead
CLAIM_SECONDS = 1.0  # `hpcdl status`, or a job that is just dying, may hold the lock a moment


def is_final(summary: dict[str, Any]) -> bool:
    """A run whose loop was left with `break` has finished too, but may go on."""
    return summary.get("status") == "finished" and "left_by" not in summary


def check_folder(path: Path, resume: bool) -> None:
    """Refuses a folder that this job may not write to."""
    if not (path / LOCK).exists():
        refuse_occupied(path)
    elif (summary := read_summary(path)) and is_final(summary):
        raise UserError(f"{path} already exists, and holds a finished run. Choose another --out.")
    elif not resume:
        raise UserError(f"{path} already exists. Go on with --resume, or choose another --out.")


def claim_folder(path: Path, config_text: str, resume: bool) -> IO[str]:
    """Makes it ready, and returns its lock, which holds until it is closed or the job dies."""
    check_folder(path, resume)
    with explained("write", path):
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / LOCK).open("a" if resume else "x")
    if _is_in_use(path, lock):
        lock.close()
        raise UserError(f"{path} is in use by another job. Wait for it, or choose another --out.")
    with explained("write", path):
        for leftover in path / SUMMARY, model_path(path, "last"), *path.rglob(".*.partial"):
            leftover.unlink(missing_ok=True)
    with written_whole(path / CONFIG) as draft:
        draft.write_text(config_text, encoding="utf-8")
    return lock


def _is_in_use(path: Path, lock: IO[str]) -> bool:
    for _ in range(10):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        except BlockingIOError:
            time.sleep(CLAIM_SECONDS / 10)
        except OSError:  # the file system has no locks
            return _keeps_logging(path)
    return True


def _keeps_logging(path: Path) -> bool:
    sizes: set[int] = set()
    while _has_logged_lately(path) and len(sizes) < 2:
        sizes.add((path / EVENTS).stat().st_size)
        time.sleep(CLAIM_SECONDS)
    return len(sizes) > 1


def is_alive(run: Path) -> bool:
    try:
        with (run / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:  # the file system has no locks
        return _has_logged_lately(run)
    return False


def _has_logged_lately(run: Path) -> bool:
    is_open = (run / EVENTS).exists() and not (run / SUMMARY).exists()
    return is_open and time.time() - (run / EVENTS).stat().st_mtime < SILENT_SECONDS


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
    saved = " or ".join(map(str, sorted(run.glob("*.h5"))))
    raise UserError(
        f"{run} has no {which} model: {state}." + (f" You can give {saved}." if saved else "")
    )
