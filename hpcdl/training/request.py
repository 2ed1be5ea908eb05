"""What a user asks to train, before any of it has been checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.config import ConfigSource
from hpcdl.engine.job import Callback
from hpcdl.engine.protocol.messages import Split
from hpcdl.native.backends.base import HostArray


@dataclass(frozen=True)
class Fold:
    """Which of one dataset's items to train on, and which to score."""

    train: HostArray
    scored: dict[Split, HostArray]


@dataclass(frozen=True)
class Request:
    config: ConfigSource
    data: Path
    out: Path
    valid: Path | None
    test: Path | None
    overrides: Mapping[str, Any]
    resume: bool = False
    init_from: Path | None = None
    fold: Fold | None = None  # in place of `valid` and `test`
    is_in_study: bool = False
    callback: Callback | None = None
