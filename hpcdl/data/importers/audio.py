"""Imports speech from WAV or FLAC files that a table lists, and computes its features once."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from hpcdl.data import HostArray
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers import spectra
from hpcdl.data.importers.common import Watcher, import_each
from hpcdl.data.importers.table import Table
from hpcdl.data.preprocessing import AudioSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra, prefixed
from hpcdl.files import explained
from hpcdl.text import tidy

DEFAULT_RATE = 16_000
LONGEST_SECONDS = 600
RATES = range(1000, 768_001)
BLOCK_VALUES = 1 << 20
STREAMED_WAV_BYTES = 0x7FFF0000  # recorders that stream write at least this as a placeholder size
UNKNOWN_LENGTH = 2**63 - 1  # the length that libsndfile reports for a streamed FLAC file


class Utterance(NamedTuple):
    path: Path
    text: str | None = None
    speaker: str | None = None
    listed_at: str = ""  # the table and line, with which a message about it starts


def read_manifest(
    path: Path, labelled: bool = True, report: ImportReport | None = None
) -> list[Utterance]:
    """Read the table of utterances. The paths in it are relative to its own folder."""
    table = Table(path, ["path", "text"] if labelled else ["path"])
    files = table.column("path")
    texts = table.column("text") if labelled else None
    speakers = table.column("speaker") if table.has("speaker") else None
    names_in, report = cache(_names_in), report or ImportReport()
    table.report_unused_columns({files, texts, speakers}, report)
    report.warn(
        "columns that mark a part of a file, though whole files are imported",
        *filter(table.has, ("start", "end", "offset", "start time", "end time")),
        cure="Cut the files first.",
    )
    utterances = [
        Utterance(
            _on_disk(path.parent, cells[files].strip().replace("\\", "/"), names_in),
            None if texts is None else tidy(cells[texts]),
            None if speakers is None else tidy(cells[speakers]),
            f"{path}, line {line}: ",
        )
        for line, cells in table.rows(report)
    ]
    if not utterances:
        raise UserError(f"{path} has a header but no rows.")
    return utterances


def _on_disk(folder: Path, written: str, names_in: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Find a file as Windows and macOS would, ignoring letter case and Unicode normalisation."""
    if os.path.lexists(folder / written):
        return folder / written
    for part in Path(written).parts:
        names = names_in(folder).get(tidy(part).casefold(), [])
        folder /= names[0] if len(names) == 1 else os.fsdecode(part.encode())
    return folder


def _names_in(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):  # reading the file will report the cause
        for each in folder.iterdir():
            # Batch jobs often have an ASCII locale, though the names are UTF-8.
            name = os.fsencode(each.name).decode(errors="replace")
            names[tidy(name).casefold()].append(each.name)
    return names


def import_audio(
    utterances: Sequence[Utterance],
    out: Path,
    settings: AudioSettings,
    watcher: Watcher = Watcher(),
    report: ImportReport | None = None,
) -> None:
    """Import audio files as utterances.

    Args:
        utterances: The files, with their transcripts and speakers.
        out: The new dataset's folder.
        settings: The features to compute. A rate of 0 means 16 kHz, or the first file's rate if
            that is lower.
        watcher: Receives the progress, and decides whether bad files are skipped.
        report: The report that `read_manifest` started, to be continued.

    Raises:
        UserError: If the settings conflict, or a file is unreadable, empty or too long.
    """
    import_extra("soundfile", "audio")
    resample = import_extra("soxr", "audio").resample
    spectra.check_settings(replace(settings, rate=settings.rate or DEFAULT_RATE))
    with ShardWriter(out) as writer:
        writer.import_report = report or writer.import_report

        def add(utterance: Utterance) -> None:
            nonlocal settings
            with prefixed(utterance.listed_at):
                for name in "text", "speaker":
                    if getattr(utterance, name) == "":
                        raise UserError(f"the {name} of {utterance.path} is empty.")
                signal, rate = _read_mono(utterance.path, writer.import_report)
                if not settings.rate:
                    own = replace(settings, rate=min(rate, DEFAULT_RATE))
                    spectra.check_settings(own)
                    settings = own
            if rate != settings.rate:
                signal = resample(signal, rate, settings.rate)
                writer.import_report.changed(
                    f"files resampled to {settings.rate} Hz", utterance.path
                )
            x, name = spectra.features(signal, settings), str(utterance.path)
            if not len(signal) or signal.std() < spectra.QUIETEST:
                cure = "Make them louder, or leave them out."
                writer.import_report.warn("files too quiet to give any features", name, cure=cure)
            writer.append_utterance(x, utterance.text, group=utterance.speaker, source=name)
            writer.preprocessing = settings

        import_each(writer, utterances, add, watcher)


def _read_mono(path: Path, report: ImportReport) -> tuple[HostArray, int]:
    """Return the mean of the channels, or the loudest if they cancel, and the sampling rate."""
    blocks, powers = [], np.zeros(1)
    with _opened(path) as file, np.errstate(all="ignore"):
        for block in _blocks(path, file):
            blocks.append(block.mean(axis=1))
            powers = powers + np.square(block - block.mean(axis=0), dtype=np.float64).sum(axis=0)
        signal, rate = np.concatenate(blocks), file.samplerate
    if not (finite := np.isfinite(signal)).all():
        raise UserError(f"{path} is NaN or infinite at sample {finite.argmin()}.")
    # The mean of unrelated channels would have twice this power. An inverted channel gives less.
    if len(signal) * signal.var(dtype=np.float64) < powers.mean() / len(powers) / 2:
        with _opened(path) as file:
            signal = np.concatenate([each[:, powers.argmax()] for each in _blocks(path, file)])
        report.changed("files whose channels cancel, so that only the loudest is kept", path)
    elif len(powers) > 1:
        report.changed("files mixed to mono", path)
    return signal, rate


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    if any(re.fullmatch("[A-Za-z]:", part) for part in path.parts) and not os.path.lexists(path):
        raise UserError(f"{path} is on a Windows drive. Give paths from the manifest's folder.")
    with explained("read", path), path.open("rb") as raw:
        try:
            with soundfile.SoundFile(raw) as file:
                _refuse_truncated_wav(path, raw.fileno())
                if file.samplerate not in RATES:
                    raise UserError(
                        f"{path} claims a rate of {file.samplerate:,} Hz, outside the limits of "
                        f"{RATES[0]:,} to {RATES[-1]:,}."
                    )
                if file.frames == UNKNOWN_LENGTH:
                    file.seekable = lambda: False  # or soundfile would seek past its end
                yield file
        except soundfile.LibsndfileError as error:
            raise UserError(
                f"{path} is not a valid WAV or FLAC file: {error.error_string}"
            ) from error


def _refuse_truncated_wav(path: Path, descriptor: int) -> None:
    """libsndfile would read what is left of a truncated WAV file without an error."""
    order = {b"RIFF": "<", b"RIFX": ">"}.get(os.pread(descriptor, 4, 0))
    start = 12
    while order and len(header := os.pread(descriptor, 8, start)) == 8:
        name, size = struct.unpack(f"{order}4sI", header)
        start += len(header)
        if name == b"data":
            if (present := os.fstat(descriptor).st_size - start) < size < STREAMED_WAV_BYTES:
                raise UserError(f"{path} is truncated: it has {present} of {size} bytes.")
            return
        start += size + size % 2


def _blocks(path: Path, file: Any) -> Iterator[HostArray]:
    """Read in blocks, so that memory follows the real length and not the header's claim."""

    def check_length(frames: int, about: str = "") -> None:
        if not 0 < frames <= LONGEST_SECONDS * file.samplerate:
            raise UserError(
                f"{path} lasts {about}{frames / file.samplerate:.0f} s. An utterance must have "
                f"sound, and last at most {LONGEST_SECONDS} s."
            )

    frames, is_known = 0, file.frames != UNKNOWN_LENGTH
    if is_known:
        check_length(file.frames)
    while len(block := file.read(BLOCK_VALUES // file.channels, "float32", always_2d=True)):
        check_length(frames := frames + len(block), "over ")
        yield block
    if is_known and frames < file.frames:
        raise UserError(f"{path} is truncated: it has {frames} of {file.frames} samples.")
    check_length(frames)
