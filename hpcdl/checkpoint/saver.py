"""Writes a run's checkpoints on a thread, so that the server goes on serving."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.backends.base import HostArray
from hpcdl.checkpoint.format import Checkpoint, is_whole, save_checkpoint
from hpcdl.checkpoint.run_dir import RunFolder
from hpcdl.easgd.server import Progress
from hpcdl.errors import HpcdlError, UserError
from hpcdl.files import explained
from hpcdl.monitor.records import is_run, read_summary
from hpcdl.monitor.trace import Trace
from hpcdl.training.job import Job

FOLDER, REQUEST = "checkpoints", "checkpoint-wanted"
KEPT = 2
POLL_SECONDS = 1.0

# They decide the model, the epochs' plans, or what makes a model the best.
FIXED_TABLES = ("data", "batch", "decode")
FIXED_KEYS = (
    "train.epochs",
    "train.seed",
    "augment.skip",
    "optimizer.name",
    "validation.fraction",
    "validation.metric",
)


def identity(job: Job) -> dict[str, Any]:
    """What must be the same for a run to go on, by the key or option that sets it."""
    tables = msgspec.json.decode(msgspec.json.encode(job.config))
    layers = {f"layers.{index}": layer for index, layer in enumerate(tables.pop("layers"))}
    keys = {
        f"{name}.{key}": value
        for name, table in (layers | tables).items()
        for key, value in table.items()
    }
    fixed = {
        k: v for k, v in keys.items() if k in FIXED_KEYS or k.startswith(("layers", *FIXED_TABLES))
    }
    valid = job.scored.get("valid")
    return fixed | {
        "--data": job.train.fingerprint,
        "--valid": valid.fingerprint if valid else None,
    }


def checkpoint_paths(run: Path) -> list[Path]:
    """The newest first."""
    return sorted((run / FOLDER).glob("[0-9]" * 6 + ".h5"), reverse=True)


def request_checkpoint(run: Path) -> None:
    if not is_run(run) or read_summary(run):
        raise UserError(f"{run} is not the folder of a run that is training.")
    with explained("write", run / REQUEST):
        (run / REQUEST).touch()


class Checkpointer:
    """A checkpoint that cannot be written is reported, and leaves the earlier ones as they are."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        progress: Callable[[], Progress],
        private_state: Callable[[], dict[str, HostArray]],
        say: Callable[[str], None],
        trace: Trace | None = None,
    ) -> None:
        self._job, self._run, self._say, self._trace = job, folder.path, say, trace
        self._progress, self._private_state = progress, private_state
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-checkpoint")
        self._writing: Future[str] | None = None
        self._saved = self._polled = time.monotonic()

    def is_due(self) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        now = time.monotonic()
        if self._writing:
            return False
        if now - self._polled >= POLL_SECONDS:
            self._polled = now
            if (self._run / REQUEST).exists():
                (self._run / REQUEST).unlink()
                return True
        return now - self._saved >= self._job.config.checkpoint.every_seconds

    def save(self) -> None:
        """Copies the state at once, and writes it in the background."""
        with self._traced(in_background=False):
            self.wait()
            self._saved = time.monotonic()
            self._writing = self._writer.submit(self._write, self._checkpoint(with_workers=True))

    def save_now(self, with_workers: bool) -> None:
        self.wait()
        self._say(self._write(self._checkpoint(with_workers)))

    def wait(self) -> None:
        if writing := self._writing:
            self._writing = None
            try:
                self._say(writing.result())
            except HpcdlError as error:
                self._say(f"Warning: {error}. The checkpoint before it still holds.")

    def _traced(self, in_background: bool) -> AbstractContextManager[None]:
        return self._trace.checkpointing(in_background) if self._trace else nullcontext()

    def _checkpoint(self, with_workers: bool) -> Checkpoint:
        private = self._private_state() if with_workers else {}
        return Checkpoint(self._job.design, identity(self._job), self._progress(), private)

    def _write(self, checkpoint: Checkpoint) -> str:
        earlier = checkpoint_paths(self._run)
        path = self._run / FOLDER / f"{int(earlier[0].stem) + 1 if earlier else 1:06d}.h5"
        with self._traced(in_background=True):
            save_checkpoint(checkpoint, path)
        with explained("write", path.parent):
            whole = [each for each in earlier if is_whole(each)][: KEPT - 1]
            for stale in {*earlier} - {*whole}:
                stale.unlink()
        return f"checkpoint at epoch {checkpoint.progress.centre.epochs:.2f}: {FOLDER}/{path.name}"
