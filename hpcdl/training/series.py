"""Several runs in one job. Rank 0 decides what comes next, and the other ranks follow."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpcdl.easgd.messages import Failed
from hpcdl.errors import HpcdlError
from hpcdl.mpi.launcher import current_launch, load_mpi
from hpcdl.training.job import Request
from hpcdl.transport.serialization import pack, unpack


def in_step(requests: Iterator[Request], like: Request) -> Iterator[Request]:
    """Only rank 0 advances `requests`, while the others sleep. Its refusal is raised on all.

    The others get `like`, with the run's folder, as they are sent the rest when the run starts.
    """
    launch = current_launch()
    if launch.size == 1:
        yield from requests
        return
    load_mpi()
    from hpcdl.mpi.world import World

    while True:
        world, request = World(launch), None
        with world.ending_on_crash():
            answer: bytes | Failed | None
            if world.rank == 0:
                try:
                    request = next(requests, None)
                    answer = bytes(request.out) if request else None
                except HpcdlError as error:
                    answer = Failed(0, str(error), error.exit_status)
                world.tree(2).broadcast(pack(answer))
            else:
                answer = unpack(world.tree(2).relay(), bytes | Failed | None)
            world.close()
        if isinstance(answer, Failed):
            raise answer.error()
        if answer is None:
            return
        yield request or replace(like, out=Path(os.fsdecode(answer)))
