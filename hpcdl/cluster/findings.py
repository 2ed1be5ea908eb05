"""What `hpcdl doctor` says about one thing."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    topic: str
    verdict: Literal["ok", "warning", "failed"]
    detail: str
    cure: str = ""
    hosts: tuple[str, ...] = ()
