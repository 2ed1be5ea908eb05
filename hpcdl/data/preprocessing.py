"""Import settings, which datasets and models store so that new files are treated the same way."""

from typing import Literal

from msgspec import Struct


class _Tagged(Struct, frozen=True, tag_field="importer"):
    pass


class ArraySettings(_Tagged, frozen=True, tag="arrays"):
    key: str  # the name of the array of inputs
    rate: float | None = None  # in Hz, where the files gave one
    transpose: bool = False


class ImageSettings(_Tagged, frozen=True, tag="images"):
    height: int
    width: int
    grey: bool = False
    deep: bool = False  # float32 from 0 to 255, which keeps all of 16 bits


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
    wanted: tuple[str, ...] = ()  # the --channel options, if any of them listed alternatives


Preprocessing = ArraySettings | ImageSettings | AudioSettings | EdfSettings
