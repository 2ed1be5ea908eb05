"""EDF and EDF+ signals, cut into windows, with the stages of a hypnogram."""

import datetime
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.data.importers.common import Watcher, groups_of, import_each, round_sleep
from hpcdl.data.importers.hypnogram import LabelMap, hypnogram_for, is_hypnogram, read_stage_table
from hpcdl.data.importers.table import TABLES
from hpcdl.data.preprocessing import EdfSettings
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra, suggest
from hpcdl.files import explained

MICROVOLTS = {"v": 1e6, "mv": 1e3, "nv": 1e-3}
DAY = 24 * 3600
MOST_VALUES = 1 << 30  # of one recording, once it is resampled
MOST_UPSAMPLING = 1000


@dataclass(frozen=True)
class EdfOptions:
    channels: Sequence[str] = ()  # by default the first file's first EEG channel
    rate: float = 100.0
    window_seconds: float = 30.0
    hypnograms: Sequence[Path] = ()  # one per file; by default they are found by name
    label_changes: Mapping[str, str] = field(default_factory=dict)
    trim_wake: int | None = None
    group: str | None = None
    labelled: bool = True


def import_edf(
    paths: Sequence[Path], out: Path, options: EdfOptions, watcher: Watcher = Watcher()
) -> None:
    """Hypnograms may be among `paths`, as after `*.edf`. One recording is in memory at a time."""
    import_extra("edfio", "edf")
    import_extra("soxr", "edf")
    recordings = [path for path in paths if not is_hypnogram(path)]
    _check(recordings, options)
    groups, label_map = groups_of(recordings, options.group), LabelMap(options.label_changes)
    given = dict(zip(recordings, options.hypnograms, strict=False))

    @cache
    def hypnograms_near(folder: Path) -> list[Path]:
        beside = (each for each in folder.iterdir() if each.suffix.lower() == ".edf")
        named = (each for each in [*paths, *beside] if is_hypnogram(each))
        return sorted({each.resolve() for each in named})

    with ShardWriter(out, classes=label_map.classes) as writer:

        def add(path: Path) -> None:
            earlier = writer.preprocessing
            with _opened(path) as edf:
                channels = (
                    earlier.channels if isinstance(earlier, EdfSettings) else options.channels
                )
                settings = EdfSettings(
                    tuple(channels or _first_eeg(path, edf)), options.rate, options.window_seconds
                )
                x, start = _windows(path, edf, settings), edf.starttime
            y, kept = None, slice(None)
            if options.labelled:
                scoring = (
                    given.get(path) or hypnogram_for(path, hypnograms_near(path.parent)) or path
                )
                y = _stages(scoring, start, len(x), settings, label_map)
                asleep = [place for place, name in enumerate(label_map.classes) if name != "W"]
                kept = round_sleep(np.isin(y, asleep), options.trim_wake, scoring)
            labels = None if y is None else y[kept]
            writer.append_recording(x[kept], labels, group=groups[path], source=str(path))
            writer.preprocessing = settings

        import_each(writer, recordings, add, watcher)


def _check(recordings: Sequence[Path], options: EdfOptions) -> None:
    if not recordings:
        raise UserError("these files are all hypnograms. Give the signal files too.")
    if options.hypnograms and len(options.hypnograms) != len(recordings):
        raise UserError(
            f"there are {len(recordings)} signal files but {len(options.hypnograms)} of "
            "--hypnogram. Give one for each, in the same order."
        )
    samples = options.rate * options.window_seconds
    if samples < 1 or abs(samples - round(samples)) > 1e-6:
        raise UserError(f"--rate times --window must be a whole number of samples, not {samples}.")
    if options.trim_wake is not None and not options.labelled:
        raise UserError("--trim-wake needs labels.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """edfio parses a field when it is asked for, and only warns of a file that is cut short."""
    import edfio

    try:
        with explained("read", path), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            # A recorder that was not stopped cleanly leaves the count at -1, as EDF allows.
            warnings.filterwarnings("ignore", "EDF header indicates -1 ")
            with path.open("rb") as file:
                if file.read(8) == b"\xffBIOSEMI":
                    raise UserError(f"{path} is BDF, with 24-bit samples. Convert it to EDF.")
            yield edfio.read_edf(path, header_encoding="latin-1")
    except (ValueError, LookupError, ArithmeticError, UnboundLocalError, UserWarning) as error:
        cause = str(error).partition(". ")[0]  # the rest tells of a repair that is not made
        raise UserError(f"{path} is not a whole EDF file ({cause:.200}).") from error


def _first_eeg(path: Path, edf: Any) -> list[str]:
    if not edf.labels:
        raise UserError(f"{path} has annotations but no signal. Give it as --hypnogram.")
    eeg = [label for label in edf.labels if "eeg" in label.lower()]
    if not eeg and len(edf.labels) > 1:
        raise UserError(
            f"{path} has no channel named EEG. Give --channel. {suggest('', edf.labels)}"
        )
    return [(eeg or edf.labels)[0]]


def _windows(path: Path, edf: Any, settings: EdfSettings) -> HostArray:
    """[window][sample][channel], with voltages in microvolts. A last partial window is left out."""
    import soxr

    if edf.reserved.startswith("EDF+D") and not edf.is_continuous:
        raise UserError(f"{path} has gaps (EDF+D). Convert it to continuous files first.")
    size, count = (
        round(settings.rate * settings.window_seconds),
        int(edf.duration / settings.window_seconds + 1e-9),
    )
    if count < 1:
        raise UserError(f"{path} lasts {edf.duration:g} s, which is less than one window.")
    signals = [_channel(path, edf, name) for name in settings.channels]
    if count * size * len(signals) > MOST_VALUES:
        raise UserError(
            f"{path} claims to last {edf.duration:g} s, which at {settings.rate:g} Hz is over the "
            f"limit of {MOST_VALUES:,} values. Lower --rate, or choose fewer channels."
        )
    for signal in signals:
        _check_signal(path, signal, settings.rate)
    x = np.zeros((count * size, len(signals)), np.float32)
    for index, signal in enumerate(signals):
        values = signal.data * MICROVOLTS.get(signal.physical_dimension.strip().lower(), 1)
        if signal.sampling_frequency != settings.rate:
            values = soxr.resample(values, signal.sampling_frequency, settings.rate)
        x[: len(values), index] = values[: len(x)]
    return x.reshape(count, size, -1)


def _check_signal(path: Path, signal: Any, rate: float) -> None:
    if signal.sampling_frequency * MOST_UPSAMPLING < rate:
        raise UserError(
            f"{path} claims {signal.sampling_frequency:g} Hz for {signal.label!r}. Raising that to "
            f"{rate:g} Hz is over the limit of {MOST_UPSAMPLING:,} times."
        )
    # Where a range is no number, edfio would give the raw counts without a word.
    if not all(abs(end) < 1e30 for end in (*signal.physical_range, *signal.digital_range)):
        raise UserError(f"{path} has no finite range for {signal.label!r}. Is it damaged?")


def _channel(path: Path, edf: Any, name: str) -> Any:
    """ "Fpz-Cz" and "eeg fpz-cz" both find "EEG Fpz-Cz"."""
    wanted = name.strip().lower().removeprefix("eeg ")
    for signal in edf.signals:
        if signal.label.strip().lower().removeprefix("eeg ") == wanted:
            return signal
    raise UserError(f"{path} has no channel {name!r}. {suggest(name, edf.labels)}")


def _stages(
    path: Path,
    signal_start: datetime.time,
    windows: int,
    settings: EdfSettings,
    label_map: LabelMap,
) -> HostArray:
    if path.suffix.lower() in TABLES:
        annotations, start = read_stage_table(path, label_map), signal_start
    else:
        with _opened(path) as edf:
            annotations, start = edf.annotations, edf.starttime
    # By the time of day alone, since anonymised files often have false dates.
    lead = (_seconds(signal_start) - _seconds(start) + DAY / 2) % DAY - DAY / 2
    centres = lead + (np.arange(windows) + 0.5) * settings.window_seconds
    return label_map.labels(path, annotations, centres, settings.window_seconds)


def _seconds(time: datetime.time) -> float:
    return time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6
