"""The result of one of `hpcdl doctor`'s checks."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    topic: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    cure: str = ""
    hosts: tuple[str, ...] = ()
