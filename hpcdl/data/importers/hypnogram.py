"""Sleep stages from a hypnogram's annotations."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hpcdl.data.account import Account
from hpcdl.errors import UserError, some
from hpcdl.native.backends.base import HostArray

UNSCORED, UNMARKED = "", -2
# Rechtschaffen and Kales' stages, with 3 and 4 merged, and the AASM's.
STAGES = {"w": "W", "wake": "W", "awake": "W", "r": "REM", "rem": "REM"}
STAGES |= {
    f"{kind}{n}": f"N{min(n, 3)}" for kind in ("", "n", "nrem", "nrem ") for n in range(1, 5)
}
STAGES |= {"?": UNSCORED, "movement time": UNSCORED, "movement": UNSCORED, "unscored": UNSCORED}
ORDER = ("W", "N1", "N2", "N3", "N4", "REM")  # weights may go by position, so others come last
_PREFIX = re.compile(r"^(sleep[ _-])?stage[ _-]*")
_CODE = re.compile(r"( sleep)?\|\d$")  # as in the National Sleep Research Resource's "REM sleep|5"
_LIKE_A_STAGE = re.compile(r"^\d$|^[ns]\d$|\bn?rem\b|wake|sws|(light|deep|slow.wave) sleep")

Annotation: TypeAlias = tuple[float, float | None, str]  # onset and duration in seconds, and text


def _key(annotation: str) -> str:
    return _CODE.sub("", _PREFIX.sub("", annotation.strip().lower()))


class LabelMap:
    """`changes` maps annotations to classes, or to UNSCORED, over the usual stages."""

    def __init__(self, changes: Mapping[str, str]) -> None:
        self._names = STAGES | {_key(text): name for text, name in changes.items()}
        names = dict.fromkeys(filter(None, self._names.values()))
        self.classes = (*(n for n in ORDER if n in names), *(n for n in names if n not in ORDER))
        self._given = set(map(_key, changes))
        awake = {"W", *(name for key, name in self._names.items() if STAGES.get(key) == "W")}
        awake |= {name for name in names if STAGES.get(name.lower()) == "W"}
        self.asleep = [place for place, name in enumerate(self.classes) if name not in awake]

    def knows(self, annotation: str) -> bool:
        return _key(annotation) in self._names

    def labels(
        self,
        path: Path,
        annotations: Sequence[Annotation],
        centres: HostArray,
        window: float,
        account: Account,
    ) -> HostArray:
        """The class at each window's centre, in seconds on the annotations' clock, or else -1."""
        self._check_codes(path, {text for *_, text in annotations})
        labels, events = np.full(len(centres), UNMARKED), []
        account.count("annotations", len(annotations))
        for onset, duration, text in annotations:
            windows = labels[
                slice(*np.searchsorted(centres, [onset, onset + (duration or window)]))
            ]
            if (name := self._names.get(_key(text))) is None:
                events.append((text, duration, windows))
                continue
            label, place = self.classes.index(name) if name else -1, f"{path} at {onset:g} s"
            if clashes := ((windows != UNMARKED) & (windows != label)).sum():
                what = "windows with two stages, of which the later is taken"
                account.warn(what, place, count=clashes, cure="Mend the hypnogram.")
            if name and not len(windows):
                account.left_out("stages that cover no window's centre", place)
            if name and len(windows) and _key(text)[-1:] == "4" and name == "N3":
                account.changed("windows of stage 4, merged into N3", count=len(windows))
            windows[...] = label
        _count_unmarked(path, labels, events, window, account)
        labels = labels.clip(-1)
        if labels.max() < 0:
            texts = some(sorted({text for _, _, text in annotations})) or "none"
            raise UserError(
                f"{path} gives no stage for any window of the signal. Its annotations: {texts}. "
                "Give --hypnogram, --map or --no-labels."
            )
        return labels

    def _check_codes(self, path: Path, texts: set[str]) -> None:
        codes = {text for text in texts if text.strip().isdecimal()}
        has_names = any(self._names.get(_key(text)) for text in texts - codes)
        stages = {text for text in texts if _PREFIX.match(text.strip().lower())}
        stages |= codes if any(map(self.knows, codes)) and not has_names else set()
        unknown = sorted(text for text in stages if not self.knows(text))
        # With 0 for wake and no 5, many sites mean REM by 4.
        if "0" in stages and "4" in stages and not {"4", "5"} & (self._given | stages - {"4"}):
            unknown.append("4")
        if unknown:
            maps = " ".join(f"--map '{text}=CLASS'" for text in unknown[:8])
            raise UserError(
                f"{path} has the unknown stage {some(map(repr, unknown))}. Give {maps}."
            )


def _count_unmarked(
    path: Path,
    labels: HostArray,
    events: Sequence[tuple[str, float | None, HostArray]],
    window: float,
    account: Account,
) -> None:
    """`events` are the other annotations, each with its duration and its part of `labels`."""
    for text, count in Counter(text for text, *_ in events).items():
        account.left_out("annotations that are no stage", repr(text), count=count)
    suspects = {
        text
        for text, duration, windows in events
        if (windows == UNMARKED).any()
        and ((duration or 0) >= window or _LIKE_A_STAGE.search(_key(text)))
    }
    account.warn(
        "annotations that are no known stage, on windows that have none",
        *(f"{text!r} in {path}" for text in sorted(suspects)),
        cure="Give --map 'ANNOTATION=CLASS', or 'ANNOTATION=' if it is not to be scored.",
    )
    marked = np.flatnonzero(labels != UNMARKED)
    if not suspects and len(marked) and (gaps := int(np.ptp(marked)) + 1 - len(marked)):
        cure = "They are not scored. Does each stage have its duration?"
        account.warn("windows in gaps of the hypnogram", path, count=gaps, cure=cure)


def is_hypnogram(path: Path) -> bool:
    return re.search(r"hypnogram|sleepscoring", path.name, re.IGNORECASE) is not None


def hypnogram_for(signals: Path, candidates: Sequence[Path]) -> Path | None:
    """The one named as `signals` is, up to the last character before any "-PSG".

    In Sleep-EDF that character is the scorer's: SC4001E0-PSG goes with SC4001EC-Hypnogram. It may
    differ only if it is a letter, or night1 would be paired with night2.
    """
    stem = re.sub(r"[-_ .]*psg$", "", signals.stem.lower())
    exact, near = [], []
    for path in candidates:
        other = re.sub(r"[-_ .]*(hypnogram|sleepscoring).*", "", path.stem.lower())
        if other == stem:
            exact.append(path)
        elif stem == f"{other[:-1]}0" and other[-1:].isalpha():
            near.append(path)
    if len(found := exact or near) > 1:
        raise UserError(f"{signals} matches {some(map(str, found))}. Choose with --hypnogram.")
    return found[0] if found else None
