"""Starts `torch.distributed` within each group, and carries hpcdl's own small collectives there."""

import atexit
import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, distributed

from hpcdl.errors import UserError
from hpcdl.mpi.grouping import Grouping
from hpcdl.torch.devices import collective_device, device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The server finds a stuck rank. NCCL's own time limit would end the whole job, and not one group.
NO_TIMEOUT = timedelta(days=20)


class Group(NamedTuple):
    """This rank's place in its group, with a channel that the script's collectives do not use."""

    rank: int = 0
    size: int = 1
    channel: Any = None

    def gather(self, row: Tensor) -> Tensor:
        """Every rank's row, on the CPU."""
        if self.size == 1:
            return row[None]
        rows = row.new_empty(self.size, *row.shape)
        distributed.all_gather([*rows], row, self.channel)
        return rows

    def counts(self, count: int, occasion: int = 0) -> list[int]:
        """Every rank's count. It raises a UserError if they come on different occasions."""
        counts, occasions = self.gather(torch.tensor([int(count), occasion])).T.tolist()
        if len({*occasions}) > 1:
            raise UserError("the ranks of a group must take the same steps, and leave at the same.")
        return list(counts)

    def share(self, data: bytes) -> list[bytes]:
        sizes = self.counts(len(data), occasion=-1)
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes) + 1)), dtype=torch.uint8)
        rows = zip(self.gather(padded), sizes, strict=True)
        return [row[:size].numpy().tobytes() for row, size in rows]

    def with_new_channel(self) -> "Group":
        channel = distributed.new_group(backend="gloo", timeout=NO_TIMEOUT)
        return self._replace(channel=channel)


class Address(NamedTuple):
    """What the ranks tell each other before they can connect."""

    host: str
    port: int  # on which a group's first rank listens
    card: str  # if NCCL can use it


_started: list[Group] = []


def own_group() -> Group:
    return _started[0] if _started else Group()


def is_started() -> bool:
    return bool(_started)


def group() -> distributed.ProcessGroup:
    """The process group of this rank's worker, for DDP or for your own collectives.

    It is also PyTorch's default group. Without `--group-size` it has this process alone.
    """
    if not _started:
        if distributed.is_initialized():
            raise UserError("leave out init_process_group, or give `hpcdl run` a --group-size.")
        _start(distributed.HashStore(), 0, 1, 0, bool(collective_device(device())))  # type: ignore[attr-defined]
    world: Any = distributed.group.WORLD
    return world  # type: ignore[no-any-return]


@cache
def mesh() -> "DeviceMesh":
    """The device mesh of `group`, for `fully_shard`."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group(), device().type)


class Rendezvous:
    """Made on every rank of a group, which then share their `address` and `connect`."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping, self._listener, port = grouping, None, 0
        if grouping.rank == grouping.own[0]:
            self._listener = socket.create_server(
                ("localhost" if grouping.is_on_one_node else "", 0)
            )
            port = self._listener.getsockname()[1]
        self.address = Address(socket.gethostname(), port, collective_device(device()))

    def connect(self, addresses: Sequence[Any]) -> None:
        """`addresses` are those of the whole job, by rank."""
        grouping = self._grouping
        own = [Address(*addresses[rank]) for rank in grouping.own]
        rank, (host, port, _) = grouping.own.index(grouping.rank), own[0]
        if grouping.is_on_one_node:
            host = "localhost"
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
        listener = self._listener.detach() if self._listener else None
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, len(own), not rank, NO_TIMEOUT, master_listen_fd=listener
        )
        has_own_cards = len({(each.host, each.card) for each in own if each.card}) == len(own)
        _start(store, rank, len(own), grouping.neighbours.index(grouping.rank), has_own_cards)


def _start(store: Any, rank: int, size: int, local_rank: int, uses_nccl: bool) -> None:
    backend, on_error = "cpu:gloo,cuda:nccl" if uses_nccl else "gloo", sys.excepthook
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=NO_TIMEOUT
    )
    sys.excepthook = on_error  # PyTorch's holds the message back until hpcdl's has ended the job
    _started.append(Group(rank, size).with_new_channel())
    atexit.register(distributed.destroy_process_group)
    # A script that was written for torchrun reads these, and starts and ends the group itself.
    os.environ["RANK"], os.environ["WORLD_SIZE"] = str(rank), str(size)
    os.environ["LOCAL_RANK"] = str(device().index if device().type == "cuda" else local_rank)
    for name in "init_process_group", "destroy_process_group":
        setattr(distributed, name, lambda *_, **__: None)
