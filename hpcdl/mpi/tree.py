"""Broadcast and gather over a tree of fan-out `base`: first across the nodes, then within each.

A payload therefore enters each node once. It moves in chunks, and a rank passes one on while the
next arrives.
"""

from mpi4py import MPI

from hpcdl.mpi.link import Link, Watch, chunks, unwatched
from hpcdl.native.backends.base import HostArray


def parent_of(rank: int, base: int) -> int | None:
    return (rank - 1) // base if rank else None


def children_of(rank: int, size: int, base: int) -> range:
    return range(base * rank + 1, min(base * rank + base + 1, size))


def split_levels(comm: MPI.Intracomm) -> list[MPI.Comm]:
    """Its communicators, from the top: the nodes' first ranks', if it is one, and its node's."""
    node = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    firsts = comm.Split(0 if node.rank == 0 else MPI.UNDEFINED, key=comm.rank)
    return [firsts, node] if node.rank == 0 else [node]


class Tree:
    """Its root is rank 0 of the top level."""

    def __init__(self, levels: list[MPI.Comm], base: int, watch: Watch = unwatched) -> None:
        above = parent_of(levels[0].rank, base)
        self.parent = None if above is None else Link(levels[0], above, watch)
        self.children = [
            Link(level, child, watch)
            for level in levels
            for child in children_of(level.rank, level.size, base)
        ]

    def broadcast(self, header: bytes, payload: HostArray | None = None) -> None:
        """On the root."""
        for child in self.children:
            child.send_header(header, 0 if payload is None else len(payload))
        if payload is not None:
            self._pass_down(payload)

    def relay(self, inbox: HostArray | None = None) -> bytes:
        """On the others: returns the broadcast header. A payload goes to the start of `inbox`."""
        assert self.parent
        header, floats = self.parent.receive_header()
        self.broadcast(header, inbox[:floats] if floats and inbox is not None else None)
        return header

    def _pass_down(self, payload: HostArray) -> None:
        for child in self.children:
            child.await_grant()
        if self.parent:
            self.parent.grant()
        sends: dict[Link, list[MPI.Request]] = {child: [] for child in self.children}
        for chunk in chunks(payload):
            if self.parent:
                self.parent.receive_chunk(chunk)
            for child in self.children:
                sends[child].append(child.start_chunk(chunk))
        for child in self.children:
            child.finish(sends[child])

    def awaited_child(self) -> Link | None:
        """One that has not yet begun to answer."""
        return next((child for child in self.children if not child.has_header()), None)

    def gather(self, header: bytes) -> bytes:
        """Joins the ranks' headers end to end, in a fixed order. The root gets them all."""
        header += b"".join(child.receive_header()[0] for child in self.children)
        if self.parent:
            self.parent.send_header(header)
        return header
