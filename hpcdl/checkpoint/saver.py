"""Writes a run's checkpoints and models on threads, so that the server goes on serving."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate, islice
from pathlib import Path
from threading import Event

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.checkpoint.format import Checkpoint, save_checkpoint
from hpcdl.checkpoint.hdf5 import is_whole
from hpcdl.checkpoint.model import (
    Frozen,
    Model,
    SharedFrozen,
    save_model,
    share_frozen,
    shared_frozen,
)
from hpcdl.checkpoint.optimizers import has_workers, worker_files
from hpcdl.checkpoint.run_dir import CHECKPOINTS, REQUEST, checkpoint_paths, model_path
from hpcdl.checkpoint.shards import remove_unused, unspared
from hpcdl.config import CheckpointSettings
from hpcdl.errors import HpcdlError
from hpcdl.files import explained
from hpcdl.monitor.trace import Trace
from hpcdl.monitor.writer import Patience, Writer

WITH_WORKERS = 2  # checkpoints that keep their workers' files, and so can be resumed
LEAST_SHARED_BYTES = 1 << 18  # of frozen parameters. With fewer, each model file stands alone
POLL_SECONDS, RETRY_SECONDS = 1.0, 5.0


class Saver:
    """A checkpoint that cannot be written leaves the earlier ones, and soon another is due."""

    def __init__(
        self,
        run: Path,
        checkpoint: Callable[[bool], Checkpoint],
        settings: CheckpointSettings,
        say: Callable[[str], None],
        trace: Trace | None,
        patience: Patience,
    ) -> None:
        """`checkpoint` makes one, and is told whether to include the workers' own state."""
        self._run, self._checkpoint, self._every_seconds = run, checkpoint, settings.every_seconds
        self._keep = None if settings.keep == "all" else settings.keep
        numbers = [int(path.stem) for path in checkpoint_paths(run)]
        self.next_number = max([0, *numbers, *(e.checkpoint for e in worker_files(run))]) + 1
        self._say, self._trace = say, trace
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-checkpoint")
        self._writing: Future[str] | None = None
        self._patience, self._models, self._last = (
            patience,
            Writer(say, patience),
            Writer(say, patience),
        )
        self._request: Future[bool] | None = None
        self._polled, self._due = time.monotonic(), time.monotonic() + self._every_seconds
        self._has_failed = False

    def is_due(self) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        if not self._writing and self._is_asked():
            self._due = 0.0
        return not self._writing and time.monotonic() >= self._due

    def _is_asked(self) -> bool:
        """By `hpcdl checkpoint`. Even looking for that file can stall."""
        if self._request and self._request.done():
            request, self._request, self._polled = self._request, None, time.monotonic()
            return request.result()
        if not self._request and time.monotonic() - self._polled >= POLL_SECONDS:
            self._request = self._writer.submit(self._take_request)
        return False

    def _take_request(self) -> bool:
        with suppress(OSError):
            (self._run / REQUEST).unlink()
            return True
        return False

    def save(self) -> None:
        """Copies the state at once, and writes it in the background.

        A large one is not copied. This then waits while it is written, but not for the disk.
        """
        with self._traced(in_background=False):
            self.wait()
            (checkpoint, path), written = self._taken(with_workers=True), Event()
            self._writing = self._writer.submit(self._write, checkpoint, path, written.set)
            if checkpoint.layout.is_large:
                self._writing.add_done_callback(lambda _: written.set())  # if it fails
                self._patience.wait(written.is_set)
            self._due = time.monotonic() + self._every_seconds

    def save_now(self, with_workers: bool) -> None:
        """Once the centre is still. It waits for the disk, or raises its error."""
        self.wait()
        checkpoint, path = self._taken(with_workers)
        self._last.submit(lambda: self._say(self._write(checkpoint, path)))
        self._last.finish()

    def wait(self) -> None:
        if writing := self._writing:
            self._patience.wait(writing.done)
            self._writing, had_failed, self._has_failed = None, self._has_failed, False
            try:
                self._say(writing.result())
            except HpcdlError as error:
                self._has_failed, self._due = True, min(self._due, time.monotonic() + RETRY_SECONDS)
                if not had_failed:
                    self._say(f"Warning: {error}. The checkpoint before it still holds.")

    def discard(self) -> None:
        self.wait()
        with explained("write", self._run):
            for path in checkpoint_paths(self._run):
                path.unlink()

    def save_model(self, name: str, model: Model) -> None:
        """Returns at once. `wait_for_models` reports errors."""
        self._models.submit(partial(save_model, model, model_path(self._run, name)), key=name)

    def save_frozen(self, frozen: Frozen, fingerprint: Fingerprint) -> Frozen:
        """Stores them once for the whole run. Returns what its other files should be given."""
        if isinstance(frozen, SharedFrozen):  # a group writes that file
            return frozen
        sizes = accumulate(values.nbytes for _, values in frozen())
        if not any(size >= LEAST_SHARED_BYTES for size in sizes):
            return frozen
        shared = shared_frozen(self._run, fingerprint)
        self._models.submit(partial(share_frozen, frozen, shared))
        self._models.finish()
        return shared

    def remove_unused_shards(self, spared: Collection[str]) -> Future[None]:
        """After the checkpoint that is being written. Groups may still be writing the last two."""
        folders = unspared(self._run, spared, self.next_number - 2)
        return self._writer.submit(remove_unused, self._run, folders)

    def wait_for_models(self) -> None:
        self._models.finish()

    def _taken(self, with_workers: bool) -> tuple[Checkpoint, Path]:
        """The workers' state is read here, as a GPU serves only this thread."""
        checkpoint = self._checkpoint(with_workers)
        is_large = checkpoint.layout.is_large
        state = [(k, v if is_large else v.copy()) for k, v in checkpoint.private_state]
        path = self._run / CHECKPOINTS / f"{self.next_number:06d}.h5"
        self.next_number += 1
        return replace(checkpoint, private_state=state), path

    def _traced(self, in_background: bool) -> AbstractContextManager[None]:
        return self._trace.checkpointing(in_background) if self._trace else nullcontext()

    def _write(
        self, checkpoint: Checkpoint, path: Path, when_written: Callable[[], None] = lambda: None
    ) -> str:
        with self._traced(in_background=True):
            save_checkpoint(checkpoint, path, when_written)
        with explained("write", path.parent):
            self._prune(path, checkpoint.is_of_script)
        return f"checkpoint at {checkpoint.when}: {CHECKPOINTS}/{path.name}"

    def _prune(self, newest: Path, is_of_script: bool) -> None:
        """The newest checkpoint that has its workers' state stays in any case."""
        paths = checkpoint_paths(self._run)
        is_sound = cache(lambda path: path == newest or is_whole(path))
        complete = (path for path in paths if is_sound(path) and has_workers(path))
        resumable = [*islice(complete, WITH_WORKERS)] if is_of_script else []
        if self._keep:
            kept = [*islice(filter(is_sound, paths), self._keep), *resumable[:1]]
            for stale in {*paths} - {*kept}:
                stale.unlink()
        oldest = min((int(path.stem) for path in resumable if path.exists()), default=0)
        for each in worker_files(self._run):
            if each.checkpoint < oldest:
                each.path(self._run).unlink(missing_ok=True)
