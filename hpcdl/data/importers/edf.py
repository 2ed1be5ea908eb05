"""Imports EDF and EDF+ signals, resampled, cut into windows and labelled by a hypnogram."""

import datetime
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data import HostArray
from hpcdl.data.alignment import channel_key
from hpcdl.data.import_report import ImportReport
from hpcdl.data.importers.common import Watcher, common_units, groups_of, import_each, trim_to_sleep
from hpcdl.data.importers.hypnogram import (
    LabelMap,
    hypnogram_for,
    is_hypnogram,
    read_stage_list,
    read_stage_table,
)
from hpcdl.data.importers.table import TABLES
from hpcdl.data.preprocessing import EdfSettings
from hpcdl.data.scaling import Moments
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra, some, suggest
from hpcdl.files import explained

DAY = 24 * 3600
_EDF = frozenset({".edf"})
MOST_VALUES = 1 << 30  # of one recording, once it is resampled
MOST_UPSAMPLING = 1000
# The header is read as Latin-1, so a micro sign or a mu in UTF-8 comes as two letters.
MICRO = ("u", "micro", "\xb5", "\u03bc", "\xe2\xb5", "\xee\xbc")
MICROVOLTS = {"": 1e6, "m": 1e3, "milli": 1e3, "n": 1e-3, "nano": 1e-3} | dict.fromkeys(MICRO, 1.0)


@dataclass(frozen=True)
class EdfOptions:
    """The options of `hpcdl import edf`."""

    channels: Sequence[str] = ()  # by default the first file's first EEG channel
    rate: float = 100.0
    window_seconds: float = 30.0
    hypnograms: Sequence[Path] = ()  # one per file; by default they are found by name
    label_changes: Mapping[str, str] = field(default_factory=dict)
    trim_wake: int | None = None
    group: str | None = None
    labelled: bool = True
    unit: str | None = None  # overrides the units in the files
    stage_seconds: float = 30.0  # the duration of each line in a plain list of stages


def import_edf(
    paths: Sequence[Path], out: Path, options: EdfOptions, watcher: Watcher = Watcher()
) -> None:
    """Import each signal file as one recording. Only one is in memory at a time.

    Args:
        paths: The signal files. Hypnograms may be among them, as they are after `*.edf`.
        out: The new dataset's folder.
        options: Which channels to read, and how to window and label them.
        watcher: Receives the progress, and decides whether bad files are skipped.

    Raises:
        UserError: If the options conflict, a file is unreadable or lacks a channel, or a hypnogram
            has an unknown stage.
    """
    import_extra("edfio", "edf")
    import_extra("soxr", "edf")
    recordings = [path for path in paths if not is_hypnogram(path)]
    _check(recordings, options)
    groups, label_map = groups_of(recordings, options.group), LabelMap(options.label_changes)
    given = dict(zip(recordings, options.hypnograms, strict=False))

    pairing = _Pairing(paths)

    with ShardWriter(out, classes=label_map.classes) as writer:
        report, channels = writer.import_report, options.channels
        wanted = tuple(channels) if "|" in "".join(channels) else ()

        def add(path: Path) -> None:
            nonlocal channels
            with _opened(path) as edf:
                chosen = _choose_channels(path, edf, channels, report)
                settings = EdfSettings(tuple(chosen), options.rate, options.window_seconds, wanted)
                x, units = _windows(path, edf, chosen, settings, options.unit, report)
                start = edf.starttime
            known_units = common_units(writer.units, units, path)
            y, kept = None, slice(0, len(x))
            if options.labelled:
                scoring = given.get(path) or pairing.hypnogram_of(path) or path
                y = _stages(scoring, start, len(x), options, label_map, report)
                kept = trim_to_sleep(
                    np.isin(y, label_map.asleep), options.trim_wake, scoring, report
                )
            labels = None if y is None else y[kept]
            writer.append_recording(x[kept], labels, group=groups[path], source=str(path))
            if len(x[kept]) < len(x):
                whole = Moments(x.shape[-1])
                whole.add(x)
                writer.set_untrimmed_moments(whole)
            writer.preprocessing, writer.units = settings, known_units
            channels = channels or list(chosen)  # the first file decides the default

        import_each(writer, recordings, add, watcher)
        if options.labelled and not given:
            cure = "Pair them with --hypnogram."
            report.warn("hypnograms that fit no signal file", *pairing.unused(), cure=cure)


class _Pairing:
    """Finds a signal file's hypnogram, in its own folder or in a folder of only hypnograms."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._named = sorted({each.resolve() for each in paths if is_hypnogram(each)})
        self._owners: dict[Path, Path] = {}
        self._files_in = cache(_files_in)
        self._apart = [
            each
            for each in self._named
            if all(map(is_hypnogram, self._files_in(each.parent, _EDF)))
        ]

    def hypnogram_of(self, path: Path) -> Path | None:
        edf, text = (
            sorted({e.resolve() for e in self._files_in(path.parent, kind) if is_hypnogram(e)})
            for kind in (_EDF, frozenset(TABLES))
        )
        found = next(filter(None, (hypnogram_for(path, e) for e in (edf, self._apart, text))), None)
        if found and (owner := self._owners.setdefault(found, path)).resolve() != path.resolve():
            raise UserError(f"{found} matches both {owner} and {path}. Choose with --hypnogram.")
        return found

    def unused(self) -> list[Path]:
        return [each for each in self._named if each not in self._owners]


def _files_in(folder: Path, suffixes: frozenset[str]) -> list[Path]:
    with explained("read", folder):
        return [each for each in folder.iterdir() if each.suffix.lower() in suffixes]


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
    """Open a file, and explain edfio's errors, which come as late as a field's first use."""
    import edfio

    try:
        with explained("read", path), warnings.catch_warnings(action="error", category=UserWarning):
            with path.open("rb") as file:
                header = file.read(256)
            if header.startswith(b"\xffBIOSEMI"):
                raise UserError(f"{path} is BDF, with 24-bit samples. Convert it to EDF.")
            # edfio only warns of a truncated file. It also warns, once, of a record count of -1,
            # which EDF allows and which a recorder leaves if it is not stopped cleanly.
            harmless = 1 if header[236:244].strip() == b"-1" else 0
            with warnings.catch_warnings(record=True, action="always") as caught:
                edf = edfio.read_edf(path, header_encoding="latin-1")
            if len(faults := [each for each in caught if each.category is UserWarning]) > harmless:
                raise ValueError(faults[0].message)
            yield edf
    except (ValueError, LookupError, ArithmeticError, UnboundLocalError, UserWarning) as error:
        cause = str(error).partition(". ")[0]  # the rest describes a repair that is not used
        raise UserError(f"{path} is not a valid EDF file ({cause:.200}).") from error


def _stages(
    path: Path,
    signal_start: datetime.time,
    count: int,
    options: EdfOptions,
    label_map: LabelMap,
    report: ImportReport,
) -> HostArray:
    if path.suffix.lower() in TABLES:
        seconds, start = count * options.window_seconds, signal_start
        listed = read_stage_list(path, options.stage_seconds, seconds, label_map, report)
        annotations = listed or read_stage_table(path, label_map, report)
    else:
        with _opened(path) as edf:
            annotations, start = edf.annotations, edf.starttime
    # Only the time of day is compared, since anonymised files often have false dates.
    lead = (_seconds(signal_start) - _seconds(start) + DAY / 2) % DAY - DAY / 2
    if lead:
        report.changed("hypnograms moved to their signal's start time", f"{path} by {-lead:+g} s")
    centres = lead + (np.arange(count) + 0.5) * options.window_seconds
    return label_map.labels(path, annotations, centres, options.window_seconds, report)


def _seconds(time: datetime.time) -> float:
    return time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6


def _choose_channels(
    path: Path, edf: Any, wanted: Sequence[str], report: ImportReport
) -> dict[str, Any]:
    """Return the wanted signals, by the names that the dataset will give them.

    "C3=EEG" reads C3 and calls it EEG. "C3|C4" reads the first of these that the file has, and
    calls it C3.
    """
    chosen: dict[str, Any] = {}
    known = set(map(channel_key, edf.labels))
    for each in wanted or _first_eeg(path, edf):
        is_plain = channel_key(each) in known
        is_renamed = "=" in each and not is_plain
        listed, _, name = each.rpartition("=") if is_renamed else (each, "", "")
        labels = [listed] if is_plain else [label.strip() for label in listed.split("|")]
        if channel_key(name := name or labels[0]) in map(channel_key, chosen):
            raise UserError(f"--channel names {name!r} twice. Other names for it are 'A|B={name}'.")
        label = next((each for each in labels if channel_key(each) in known), listed)
        chosen[name] = _channel(path, edf, label)
        if label != labels[0]:
            report.changed("channels found by another name", f"{label} as {name} in {path}")
    taken = {id(each) for each in chosen.values()}
    report.left_out("channels", *(each.label for each in edf.signals if id(each) not in taken))
    return chosen


def _first_eeg(path: Path, edf: Any) -> list[str]:
    if not edf.labels:
        raise UserError(f"{path} has annotations but no signal. Give it as --hypnogram.")
    eeg = [label for label in edf.labels if "eeg" in label.lower()]
    if not eeg and len(edf.labels) > 1:
        raise UserError(
            f"{path} has no channel named EEG. Give --channel. {suggest('', edf.labels)}"
        )
    return [(eeg or edf.labels)[0]]


def _channel(path: Path, edf: Any, name: str) -> Any:
    near = [each for each in edf.signals if channel_key(each.label) == channel_key(name)]
    if not near:
        raise UserError(f"{path} has no channel {name!r}. {suggest(name, edf.labels)}")
    if len(found := [each for each in near if each.label == name] or near) > 1:
        raise UserError(
            f"{path} has {len(found)} channels named {name!r}: "
            f"{some(repr(each.label) for each in found)}. Rename all but one."
        )
    return found[0]


def _windows(
    path: Path,
    edf: Any,
    signals: Mapping[str, Any],
    settings: EdfSettings,
    unit: str | None,
    report: ImportReport,
) -> tuple[HostArray, list[str]]:
    """Return the signals as [window][sample][channel], and the unit of each channel."""
    import soxr

    if edf.reserved.startswith("EDF+D") and not edf.is_continuous:
        raise UserError(f"{path} has gaps (EDF+D). Convert it to continuous files first.")
    size = round(settings.rate * settings.window_seconds)
    count = int(edf.duration / settings.window_seconds + 1e-9)
    if count < 1:
        raise UserError(f"{path} lasts {edf.duration:g} s, which is less than one window.")
    if count * size * len(signals) > MOST_VALUES:
        raise UserError(
            f"{path} claims to last {edf.duration:g} s, which at {settings.rate:g} Hz is over the "
            f"limit of {MOST_VALUES:,} values. Lower --rate, or choose fewer channels."
        )
    for signal in signals.values():
        _check_signal(path, signal, settings.rate)
    report.count("windows", count)
    if (rest := edf.duration - count * settings.window_seconds) > 1e-6:
        report.left_out("ends shorter than a window", f"{rest:g} s of {path}")
    x, units = np.zeros((count * size, len(signals)), np.float32), []
    for index, signal in enumerate(signals.values()):
        place = f"{signal.label} in {path}"
        said = unit or signal.physical_dimension.strip()
        factor, own = _conversion(said, signal.label, place, report)
        values = signal.data * factor
        if signal.sampling_frequency != settings.rate:
            report.changed(f"signals resampled to {settings.rate:g} Hz", place)
            values = soxr.resample(values, signal.sampling_frequency, settings.rate)
        x[: len(values), index] = values[: len(x)]
        units.append(own)
    return x.reshape(count, size, -1), units


def _conversion(unit: str, label: str, place: str, report: ImportReport) -> tuple[float, str]:
    """Return the factor that converts a voltage to microvolts, or else 1, and the new unit."""
    voltage = re.fullmatch(r"(.*?) ?v(olts?)?", unit.lower())
    if voltage and voltage[1] in MICROVOLTS:
        if (factor := MICROVOLTS[voltage[1]]) != 1:
            report.changed("signals converted to microvolts", place)
        return factor, "uV"
    if voltage or not unit or re.search(r"\bE[EOMCK]G", label, re.IGNORECASE):
        what, cure = "signals with no known unit, kept as they are", "Give --unit, such as uV."
        report.warn(what, f"{place} has {unit!r}", cure=cure)
        return 1.0, ""
    return 1.0, unit


def _check_signal(path: Path, signal: Any, rate: float) -> None:
    if signal.sampling_frequency * MOST_UPSAMPLING < rate:
        raise UserError(
            f"{path} claims {signal.sampling_frequency:g} Hz for {signal.label!r}. Raising that to "
            f"{rate:g} Hz is over the limit of {MOST_UPSAMPLING:,} times."
        )
    # If a range is not a number, edfio silently returns the raw counts.
    if not all(abs(end) < 1e30 for end in (*signal.physical_range, *signal.digital_range)):
        raise UserError(f"{path} has no finite range for {signal.label!r}. Is it damaged?")
