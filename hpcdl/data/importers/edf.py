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

from hpcdl.data.account import Account
from hpcdl.data.importers.common import Watcher, common_units, groups_of, import_each, round_sleep
from hpcdl.data.importers.hypnogram import LabelMap, hypnogram_for, is_hypnogram
from hpcdl.data.importers.signals import choose_channels, windows
from hpcdl.data.importers.stage_files import read_stage_list, read_stage_table
from hpcdl.data.importers.table import TABLES
from hpcdl.data.preprocessing import EdfSettings
from hpcdl.data.scaling import Moments
from hpcdl.data.writer import ShardWriter
from hpcdl.errors import UserError, import_extra
from hpcdl.files import explained
from hpcdl.native.backends.base import HostArray

DAY = 24 * 3600
_EDF = frozenset({".edf"})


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
    unit: str | None = None  # in place of what the files say
    stage_seconds: float = 30.0  # of each line, in a hypnogram that has only stages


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

    pairing = _Pairing(paths)

    with ShardWriter(out, classes=label_map.classes) as writer:
        account, channels = writer.account, options.channels
        wanted = tuple(channels) if "|" in "".join(channels) else ()

        def add(path: Path) -> None:
            nonlocal channels
            with _opened(path) as edf:
                chosen = choose_channels(path, edf, channels, account)
                settings = EdfSettings(tuple(chosen), options.rate, options.window_seconds, wanted)
                x, units = windows(path, edf, chosen, settings, options.unit, account)
                start = edf.starttime
            known_units = common_units(writer.units, units, path)
            y, kept = None, slice(0, len(x))
            if options.labelled:
                scoring = given.get(path) or pairing.hypnogram_of(path) or path
                y = _stages(scoring, start, len(x), options, label_map, account)
                kept = round_sleep(
                    np.isin(y, label_map.asleep), options.trim_wake, scoring, account
                )
            labels = None if y is None else y[kept]
            writer.append_recording(x[kept], labels, group=groups[path], source=str(path))
            if len(x[kept]) < len(x):
                (whole := Moments(x.shape[-1])).add(x)
                writer.was_trimmed_from(whole)
            writer.preprocessing, writer.units, channels = (
                settings,
                known_units,
                channels or [*chosen],
            )

        import_each(writer, recordings, add, watcher)
        if options.labelled and not given:
            cure = "Pair them with --hypnogram."
            account.warn("hypnograms that fit no signal file", *pairing.unused(), cure=cure)


class _Pairing:
    """Finds a signal file's hypnogram: in its own folder, or in one that has only hypnograms."""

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


def _stages(
    path: Path,
    signal_start: datetime.time,
    count: int,
    options: EdfOptions,
    label_map: LabelMap,
    account: Account,
) -> HostArray:
    if path.suffix.lower() in TABLES:
        seconds, start = count * options.window_seconds, signal_start
        listed = read_stage_list(path, options.stage_seconds, seconds, label_map, account)
        annotations = listed or read_stage_table(path, label_map, account)
    else:
        with _opened(path) as edf:
            annotations, start = edf.annotations, edf.starttime
    # By the time of day alone, since anonymised files often have false dates.
    lead = (_seconds(signal_start) - _seconds(start) + DAY / 2) % DAY - DAY / 2
    if lead:
        account.changed("hypnograms moved to their signal's start time", f"{path} by {-lead:+g} s")
    centres = lead + (np.arange(count) + 0.5) * options.window_seconds
    return label_map.labels(path, annotations, centres, options.window_seconds, account)


def _seconds(time: datetime.time) -> float:
    return time.hour * 3600 + time.minute * 60 + time.second + time.microsecond / 1e6
