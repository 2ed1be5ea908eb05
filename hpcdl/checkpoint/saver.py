"""Writes a run's checkpoints and models on threads, so that the server goes on serving."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event

from hpcdl.checkpoint.format import Checkpoint, save_checkpoint
from hpcdl.checkpoint.hdf5 import is_whole
from hpcdl.checkpoint.model import Model, save_model
from hpcdl.checkpoint.run_dir import CHECKPOINTS, REQUEST, checkpoint_paths, model_path
from hpcdl.errors import HpcdlError
from hpcdl.files import explained
from hpcdl.monitor.trace import Trace
from hpcdl.monitor.writer import Patience, Writer

KEPT = 2
POLL_SECONDS, RETRY_SECONDS = 1.0, 5.0


class Saver:
    """A checkpoint that cannot be written leaves the earlier ones, and soon another is due."""

    def __init__(
        self,
        run: Path,
        checkpoint: Callable[[bool], Checkpoint],
        every_seconds: float,
        say: Callable[[str], None],
        trace: Trace | None,
        patience: Patience,
    ) -> None:
        """`checkpoint` makes one, and is told whether to include the workers' own state."""
        self._run, self._checkpoint, self._every_seconds = run, checkpoint, every_seconds
        self._say, self._trace = say, trace
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="hpcdl-checkpoint")
        self._writing: Future[str] | None = None
        self._patience, self._models, self._last = (
            patience,
            Writer(say, patience),
            Writer(say, patience),
        )
        self._request: Future[bool] | None = None
        self._polled, self._due = time.monotonic(), time.monotonic() + every_seconds
        self._has_failed = False

    def is_due(self) -> bool:
        if self._writing and self._writing.done():
            self.wait()
        return not self._writing and (self._is_asked() or time.monotonic() >= self._due)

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
            checkpoint, written = self._taken(with_workers=True), Event()
            self._writing = self._writer.submit(self._write, checkpoint, written.set)
            if checkpoint.layout.is_large:
                self._writing.add_done_callback(lambda _: written.set())  # if it fails
                self._patience.wait(written.is_set)
            self._due = time.monotonic() + self._every_seconds

    def save_now(self, with_workers: bool) -> None:
        """Once the centre is still. It waits for the disk, or raises its error."""
        self.wait()
        checkpoint = self._taken(with_workers)
        self._last.submit(lambda: self._say(self._write(checkpoint)))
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

    def save_model(self, name: str, model: Model) -> None:
        """Returns at once. `wait_for_models` reports errors."""
        self._models.submit(partial(save_model, model, model_path(self._run, name)), key=name)

    def wait_for_models(self) -> None:
        self._models.finish()

    def _taken(self, with_workers: bool) -> Checkpoint:
        """The workers' state is read here, as a GPU serves only this thread."""
        checkpoint = self._checkpoint(with_workers)
        is_large = checkpoint.layout.is_large
        state = [(k, v if is_large else v.copy()) for k, v in checkpoint.private_state]
        return replace(checkpoint, private_state=state)

    def _traced(self, in_background: bool) -> AbstractContextManager[None]:
        return self._trace.checkpointing(in_background) if self._trace else nullcontext()

    def _write(
        self, checkpoint: Checkpoint, when_written: Callable[[], None] = lambda: None
    ) -> str:
        earlier = checkpoint_paths(self._run)
        path = self._run / CHECKPOINTS / f"{int(earlier[0].stem) + 1 if earlier else 1:06d}.h5"
        with self._traced(in_background=True):
            save_checkpoint(checkpoint, path, when_written)
        with explained("write", path.parent):
            whole = [each for each in earlier if is_whole(each)][: KEPT - 1]
            for stale in {*earlier} - {*whole}:
                stale.unlink()
        epochs = checkpoint.progress.centre.epochs
        return f"checkpoint at epoch {epochs:.2f}: {CHECKPOINTS}/{path.name}"
