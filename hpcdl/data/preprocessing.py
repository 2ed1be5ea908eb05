"""How raw files became rows. A dataset and its models keep this, so new files get the same."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from hpcdl.errors import UserError


class _Tagged(Struct, frozen=True, tag_field="importer"):
    pass


class ArraySettings(_Tagged, frozen=True, tag="arrays"):
    key: str  # of the inputs
    rate: float | None = None  # in Hz, where the files gave one
    transpose: bool = False


class ImageSettings(_Tagged, frozen=True, tag="images"):
    height: int
    width: int
    grey: bool = False


class AudioSettings(_Tagged, frozen=True, tag="audio"):
    rate: int
    features: Literal["log-mel", "mfcc"] = "log-mel"
    bands: int = 40
    coefficients: int = 13  # MFCC only
    frame_ms: float = 25.0
    hop_ms: float = 10.0


class EdfSettings(_Tagged, frozen=True, tag="edf"):
    channels: tuple[str, ...]
    rate: float
    window_seconds: float = 30.0


Preprocessing = ArraySettings | ImageSettings | AudioSettings | EdfSettings


def check_alike(path: Path, mine: Preprocessing | None, models: Preprocessing | None) -> None:
    """Features of one shape can still differ in meaning, which would show only as bad scores."""
    rates = [getattr(each, "rate", None) for each in (mine, models)]
    if all(rates) and rates[0] != rates[1]:
        raise UserError(
            f"{path} is sampled at {rates[0]:g} Hz, but the training data at {rates[1]:g}. "
            f"Resample it, as with --rate {rates[1]:g}."
        )
    if not (isinstance(mine, AudioSettings) and isinstance(models, AudioSettings)):
        return
    for name, value in msgspec.structs.asdict(models).items():
        if getattr(mine, name) != value:
            raise UserError(
                f"{path} was imported with {name} {getattr(mine, name)}, but the training data "
                f"with {value}. Import it again with --{name.replace('_', '-')} {value}."
            )
