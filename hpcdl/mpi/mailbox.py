"""Memory that two ranks of one node share, so that a push between them need not be sent.

It is an unnamed file, which the second rank opens through /proc. Unlike MPI's shared windows, that
needs no room in /dev/shm, leaves nothing behind a killed job, and works on after a rank has died.
Where it cannot be done, there is no mailbox and MPI carries the push.
"""

import mmap
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from hpcdl.native.backends.base import HostArray

FLOAT_BYTES = 4


class Address(NamedTuple):
    path: str
    name: str  # in another container, that path would be some other process's file


@contextmanager
def new_mailbox() -> Iterator[Address | None]:
    """It can be opened until the block ends, and lasts while any rank has it."""
    name = f"hpcdl-{secrets.token_hex(8)}"
    try:
        descriptor = os.memfd_create(name)
    except (AttributeError, OSError):
        yield None
        return
    try:
        yield Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)
    finally:
        os.close(descriptor)


def open_mailbox(address: Address | None, floats: int) -> HostArray | None:
    try:
        if not address or address.name not in str(Path(address.path).readlink()):
            return None
        with Path(address.path).open("r+b") as file:
            file.truncate(floats * FLOAT_BYTES)
            return np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32)
    except OSError:
        return None


def unmap(mailbox: HostArray) -> None:
    """Its contents stay, but until this rank next touches them they count only as the other's."""
    cast(Any, mailbox.base).obj.madvise(mmap.MADV_DONTNEED)
