"""A run's events as TensorBoard files. The step is the count of training samples."""

import textwrap
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.errors import WriteError, import_extra
from hpcdl.files import explained

FOLDER = "tensorboard"
NOT_PLOTTED = {"samples", "seconds", "step", "time"}


class TensorBoardLog:
    """Writes as it is called. SummaryWriter's thread dies of a full disk, and then blocks."""

    def __init__(self, run: Path) -> None:
        self._library = import_extra("tensorboardX", "tensorboard")
        self._folder = run.absolute() / FOLDER
        self._file: Any = None

    def event(self, kind: str, fields: Mapping[str, Any]) -> None:
        with explained("write", self._folder):
            try:
                self._record(kind, fields)
            except OSError:  # half a record would hide the rest of its file
                with suppress(WriteError):
                    self.close()
                raise

    def _record(self, kind: str, fields: Mapping[str, Any]) -> None:
        if not self._file:
            self._open()
        if kind == "start":
            self._epoch_samples = fields["samples"]["train"]
            # This makes TensorBoard drop what an earlier start logged after its last checkpoint.
            self._write(self._step(fields["from_epoch"]) + 1, session_log={"status": "START"})
        elif kind == "progress":
            self._scalars("train", {**fields.get("logged", {}), **fields}, fields["epochs"])
        elif kind == "evaluation":
            self._evaluation(fields)
        self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with explained("write", self._folder):
                file.close()

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        # Names carry the second, so a quick restart would replace the file before.
        suffix = f".{len(list(self._folder.iterdir())):04}"
        writer = self._library.event_file_writer.EventsWriter
        self._file = writer(str(self._folder / "events"), suffix)

    def _evaluation(self, fields: Mapping[str, Any]) -> None:
        split, epochs = fields["split"], fields["epochs"]
        self._scalars(split, fields["metrics"], epochs)
        if examples := fields["examples"]:
            text = "\n\n".join(f"true     {e['true']}\ndecoded  {e['decoded']}" for e in examples)
            # As a block of code, so that no text is taken for Markdown or HTML.
            summary = self._library.summary.text(
                f"{split}/examples", textwrap.indent(text, " " * 4)
            )
            self._write(self._step(epochs), summary=summary)

    def _scalars(self, group: str, fields: Mapping[str, Any], epochs: float) -> None:
        values = [
            {"tag": f"{group}/{name}", "simple_value": value}
            for name, value in fields.items()
            if isinstance(value, int | float) and name not in NOT_PLOTTED
        ]
        self._write(self._step(epochs), summary={"value": values})

    def _step(self, epochs: float) -> int:
        return round(float(epochs * self._epoch_samples))

    def _write(self, step: int, **content: Any) -> None:
        event = self._library.proto.event_pb2.Event(wall_time=time.time(), step=step, **content)
        self._file.write_event(event)
