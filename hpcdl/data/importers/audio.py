"""Speech: WAV or FLAC files listed in a manifest, turned into features once."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from hpcdl.data.account import Account
from hpcdl.data.importers import spectra
from hpcdl.data.importers.common import Watcher, import_each
from hpcdl.data.importers.table import Table
from hpcdl.data.preprocessing import AudioSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra, prefixed
from hpcdl.files import explained
from hpcdl.native.backends.base import HostArray
from hpcdl.text import tidy

USUAL_RATE = 16_000
LONGEST_SECONDS = 600
RATES = range(1000, 768_001)
BLOCK_VALUES = 1 << 20
UNKNOWN_LENGTH = 2**63 - 1  # as libsndfile gives that of a FLAC file that was streamed


class Utterance(NamedTuple):
    path: Path
    text: str | None = None
    speaker: str | None = None
    listed_at: str = ""  # begins a message about it


def read_manifest(
    path: Path, labelled: bool = True, account: Account | None = None
) -> list[Utterance]:
    """Paths in it are relative to its own folder."""
    table = Table(path, ["path", "text"] if labelled else ["path"])
    files = table.column("path")
    texts = table.column("text") if labelled else None
    speakers = table.column("speaker") if table.has("speaker") else None
    names_in, account = cache(_names_in), account or Account()
    table.leave_out_all_but({files, texts, speakers}, account)
    account.warn(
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
        for line, cells in table.rows(account)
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
    account: Account | None = None,
) -> None:
    """A rate of 0 is 16 kHz, or the first file's if that is lower. `account` is the manifest's."""
    import_extra("soundfile", "audio")
    resample = import_extra("soxr", "audio").resample
    spectra.check_settings(replace(settings, rate=settings.rate or USUAL_RATE))
    with ShardWriter(out) as writer:
        writer.account = account or writer.account

        def add(utterance: Utterance) -> None:
            nonlocal settings
            with prefixed(utterance.listed_at):
                for name in "text", "speaker":
                    if getattr(utterance, name) == "":
                        raise UserError(f"the {name} of {utterance.path} is empty.")
                signal, rate = _read_mono(utterance.path, writer.account)
                if not settings.rate:
                    own = replace(settings, rate=min(rate, USUAL_RATE))
                    spectra.check_settings(own)
                    settings = own
            if rate != settings.rate:
                signal = resample(signal, rate, settings.rate)
                writer.account.changed(f"files resampled to {settings.rate} Hz", utterance.path)
            x, name = spectra.features(signal, settings), str(utterance.path)
            if not len(signal) or signal.std() < spectra.QUIETEST:
                cure = "Make them louder, or leave them out."
                writer.account.warn("files too quiet to give any features", name, cure=cure)
            writer.append_utterance(x, utterance.text, group=utterance.speaker, source=name)
            writer.preprocessing = settings

        import_each(writer, utterances, add, watcher)


def _read_mono(path: Path, account: Account | None = None) -> tuple[HostArray, int]:
    """The channels' mean, unless they cancel, as they do when one is wired the other way round."""
    account, blocks, powers = account or Account(), [], np.zeros(1)
    with _opened(path) as file, np.errstate(all="ignore"):
        for block in _blocks(path, file):
            blocks.append(block.mean(axis=1))
            powers = powers + np.square(block - block.mean(axis=0), dtype=np.float64).sum(axis=0)
        signal, rate = np.concatenate(blocks), file.samplerate
    if not (finite := np.isfinite(signal)).all():
        raise UserError(f"{path} is NaN or infinite at sample {finite.argmin()}.")
    # Unrelated channels would keep twice this.
    if len(signal) * signal.var(dtype=np.float64) < powers.mean() / len(powers) / 2:
        with _opened(path) as file:
            signal = np.concatenate([each[:, powers.argmax()] for each in _blocks(path, file)])
        account.changed("files whose channels cancel, so that only the loudest is kept", path)
    elif len(powers) > 1:
        account.changed("files mixed to mono", path)
    return signal, rate


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
                if file.frames == UNKNOWN_LENGTH:
                    file.seekable = lambda: False  # or soundfile would seek past its end
                yield file
        except soundfile.LibsndfileError as error:
            raise UserError(
                f"{path} is not a whole WAV or FLAC file: {error.error_string}"
            ) from error


def _blocks(path: Path, file: Any) -> Iterator[HostArray]:
    """So that only sound which is really there takes memory."""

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
        raise UserError(f"{path} is cut short: it has {frames} of {file.frames} samples.")
    check_length(frames)
