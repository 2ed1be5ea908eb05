"""An EDF file's channels: chosen by name, put in microvolts, resampled and cut into windows."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.account import Account
from hpcdl.data.alignment import channel_key
from hpcdl.data.preprocessing import EdfSettings
from hpcdl.errors import UserError, some, suggest
from hpcdl.native.backends.base import HostArray

MOST_VALUES = 1 << 30  # of one recording, once it is resampled
MOST_UPSAMPLING = 1000
# The header is read as Latin-1, so a micro sign or a mu in UTF-8 comes as two letters.
MICRO = ("u", "micro", "\xb5", "\u03bc", "\xe2\xb5", "\xee\xbc")
MICROVOLTS = {"": 1e6, "m": 1e3, "milli": 1e3, "n": 1e-3, "nano": 1e-3} | dict.fromkeys(MICRO, 1.0)


def choose_channels(
    path: Path, edf: Any, wanted: Sequence[str], account: Account
) -> dict[str, Any]:
    """The signals, by the dataset's names. "C3=EEG" reads C3, and calls it EEG.

    "C3|C4" reads the first of those that the file has, and calls it C3.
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
            account.changed("channels found by another name", f"{label} as {name} in {path}")
    taken = {id(each) for each in chosen.values()}
    account.left_out("channels", *(each.label for each in edf.signals if id(each) not in taken))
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
            f"{some(repr(each.label) for each in found)}. Rename some."
        )
    return found[0]


def windows(
    path: Path,
    edf: Any,
    signals: Mapping[str, Any],
    settings: EdfSettings,
    unit: str | None,
    account: Account,
) -> tuple[HostArray, list[str]]:
    """[window][sample][channel], and each channel's unit. A `unit` replaces the file's."""
    import soxr

    if edf.reserved.startswith("EDF+D") and not edf.is_continuous:
        raise UserError(f"{path} has gaps (EDF+D). Convert it to continuous files first.")
    size, count = (
        round(settings.rate * settings.window_seconds),
        int(edf.duration / settings.window_seconds + 1e-9),
    )
    if count < 1:
        raise UserError(f"{path} lasts {edf.duration:g} s, which is less than one window.")
    if count * size * len(signals) > MOST_VALUES:
        raise UserError(
            f"{path} claims to last {edf.duration:g} s, which at {settings.rate:g} Hz is over the "
            f"limit of {MOST_VALUES:,} values. Lower --rate, or choose fewer channels."
        )
    for signal in signals.values():
        _check_signal(path, signal, settings.rate)
    account.count("windows", count)
    if (rest := edf.duration - count * settings.window_seconds) > 1e-6:
        account.left_out("ends shorter than a window", f"{rest:g} s of {path}")
    x, units = np.zeros((count * size, len(signals)), np.float32), []
    for index, signal in enumerate(signals.values()):
        place = f"{signal.label} in {path}"
        said = unit or signal.physical_dimension.strip()
        factor, own = _conversion(said, signal.label, place, account)
        values = signal.data * factor
        if signal.sampling_frequency != settings.rate:
            account.changed(f"signals resampled to {settings.rate:g} Hz", place)
            values = soxr.resample(values, signal.sampling_frequency, settings.rate)
        x[: len(values), index] = values[: len(x)]
        units.append(own)
    return x.reshape(count, size, -1), units


def _conversion(unit: str, label: str, place: str, account: Account) -> tuple[float, str]:
    """The factor for the values, and their unit after it."""
    voltage = re.fullmatch(r"(.*?) ?v(olts?)?", unit.lower())
    if voltage and voltage[1] in MICROVOLTS:
        if (factor := MICROVOLTS[voltage[1]]) != 1:
            account.changed("signals converted to microvolts", place)
        return factor, "uV"
    if voltage or not unit or re.search(r"\bE[EOMCK]G", label, re.IGNORECASE):
        what, cure = "signals with no known unit, kept as they are", "Give --unit, such as uV."
        account.warn(what, f"{place} has {unit!r}", cure=cure)
        return 1.0, ""
    return 1.0, unit


def _check_signal(path: Path, signal: Any, rate: float) -> None:
    if signal.sampling_frequency * MOST_UPSAMPLING < rate:
        raise UserError(
            f"{path} claims {signal.sampling_frequency:g} Hz for {signal.label!r}. Raising that to "
            f"{rate:g} Hz is over the limit of {MOST_UPSAMPLING:,} times."
        )
    # Where a range is no number, edfio would give the raw counts without a word.
    if not all(abs(end) < 1e30 for end in (*signal.physical_range, *signal.digital_range)):
        raise UserError(f"{path} has no finite range for {signal.label!r}. Is it damaged?")
