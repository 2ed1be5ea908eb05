"""Speech: WAV or FLAC files listed in a manifest, turned into features once."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from hpcdl.backends.base import HostArray
from hpcdl.data.importers import spectra
from hpcdl.data.importers.common import Watcher, import_each
from hpcdl.data.importers.table import Table, tidy
from hpcdl.data.preprocessing import AudioSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra, prefixed
from hpcdl.files import explained

USUAL_RATE = 16_000
LONGEST_SECONDS = 600
RATES = range(1000, 768_001)
BLOCK_VALUES = 1 << 20


class Utterance(NamedTuple):
    path: Path
    text: str | None = None
    speaker: str | None = None
    listed_at: str = ""  # begins a message about it


def read_manifest(path: Path, labelled: bool = True) -> list[Utterance]:
    """Paths in it are relative to its own folder."""
    table = Table(path, ["path", "text"] if labelled else ["path"])
    files = table.column("path")
    texts = table.column("text") if labelled else None
    speakers = table.column("speaker") if table.has("speaker") else None
    names_in = cache(_names_in)
    utterances = [
        Utterance(
            _on_disk(path.parent, cells[files].strip().replace("\\", "/"), names_in),
            None if texts is None else tidy(cells[texts]),
            None if speakers is None else tidy(cells[speakers]),
            f"{path}, line {line}: ",
        )
        for line, cells in table.rows()
    ]
    if not utterances:
        raise UserError(f"{path} has a header but no rows.")
    return utterances


def _on_disk(folder: Path, written: str, names_in: Callable[[Path], dict[str, list[str]]]) -> Path:
    """Windows and macOS find a file whatever its letter case and the spelling of its accents."""
    if os.path.lexists(folder / written):
        return folder / written
    for part in Path(written).parts:
        names = names_in(folder).get(tidy(part).casefold(), [])
        folder /= names[0] if len(names) == 1 else os.fsdecode(part.encode())
    return folder


def _names_in(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):  # reading the file says why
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
) -> None:
    """A rate of 0 is 16 kHz, or the first file's if that is lower."""
    import_extra("soundfile", "audio")
    resample = import_extra("soxr", "audio").resample
    spectra.check_settings(replace(settings, rate=settings.rate or USUAL_RATE))
    with ShardWriter(out) as writer:

        def add(utterance: Utterance) -> None:
            nonlocal settings
            with prefixed(utterance.listed_at):
                for name in "text", "speaker":
                    if getattr(utterance, name) == "":
                        raise UserError(f"the {name} of {utterance.path} is empty.")
                signal, rate = _read_mono(utterance.path)
                if not settings.rate:
                    own = replace(settings, rate=min(rate, USUAL_RATE))
                    spectra.check_settings(own)
                    settings = own
            signal = signal if rate == settings.rate else resample(signal, rate, settings.rate)
            x, name = spectra.features(signal, settings), str(utterance.path)
            writer.append_utterance(x, utterance.text, group=utterance.speaker, source=name)
            writer.preprocessing = settings

        import_each(writer, utterances, add, watcher)


def _read_mono(path: Path) -> tuple[HostArray, int]:
    import soundfile

    if any(re.fullmatch("[A-Za-z]:", part) for part in path.parts) and not os.path.lexists(path):
        raise UserError(f"{path} is on a Windows drive. Give paths from the manifest's folder.")
    with explained("read", path), path.open("rb") as raw:
        try:
            with soundfile.SoundFile(raw) as file:
                # libsndfile reads what there is of a truncated WAV, and only notes it in its log.
                # Recorders that stream leave the largest size in the header, which is no fault.
                sizes = re.search(r"^data : (\d+) \(should be (\d+)", file.extra_info, re.MULTILINE)
                if sizes and int(sizes[2]) < int(sizes[1]) < 0x7FFF0000:
                    raise UserError(f"{path} is cut short: it has {sizes[2]} of {sizes[1]} bytes.")
                if file.samplerate not in RATES:
                    raise UserError(
                        f"{path} claims a rate of {file.samplerate:,} Hz, outside the limits of "
                        f"{RATES[0]:,} to {RATES[-1]:,}."
                    )
                if not 0 < file.frames <= LONGEST_SECONDS * file.samplerate:
                    raise UserError(
                        f"{path} lasts {file.frames / file.samplerate:.0f} s. An utterance must "
                        f"have sound, and last at most {LONGEST_SECONDS} s."
                    )
                # In blocks, so that only sound which is really there takes memory.
                blocks, size = [], BLOCK_VALUES // file.channels
                while len(block := file.read(size, "float32", always_2d=True)):
                    with np.errstate(all="ignore"):
                        blocks.append(block.mean(axis=1))
        except soundfile.LibsndfileError as error:
            raise UserError(
                f"{path} is not a whole WAV or FLAC file: {error.error_string}"
            ) from error
    if (frames := sum(map(len, blocks))) < file.frames:
        raise UserError(f"{path} is cut short: it has {frames} of {file.frames} samples.")
    signal = np.concatenate(blocks)
    if not (finite := np.isfinite(signal)).all():
        raise UserError(f"{path} is NaN or infinite at sample {finite.argmin()}.")
    return signal, file.samplerate
