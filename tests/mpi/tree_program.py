"""Run under mpiexec: checks the tree for each size up to the world's, and each base from 2 to 8."""

import sys

import numpy as np
from mpi4py import MPI

from hpcdl.mpi import link
from hpcdl.mpi.tree import Tree, split_levels
from hpcdl.mpi.waiting import wait_until

link.CHUNK_BYTES = 16  # 11 floats then go in three chunks, the last one short
VALUES = np.arange(11, dtype=np.float32)


def check(tree, rank, size):
    inbox = np.full_like(VALUES, np.nan)
    if rank == 0:
        tree.broadcast(b"down", VALUES)
    else:
        assert tree.relay(inbox) == b"down"
        assert (inbox == VALUES).all()
    headers = tree.gather(bytes([rank]))
    assert rank or sorted(headers) == list(range(size))


def main(nodes):
    world = MPI.COMM_WORLD
    for size in range(1, world.size + 1):
        if world.rank < size:
            comm = world.Create_group(world.group.Incl(range(size)))
            levels = split_levels(comm)
            for base in range(2, 9):
                check(Tree(levels, base), comm.rank, size)
        wait_until(world.Ibarrier().Test)
    assert world.allreduce(len(levels) - 1) == nodes
    if world.rank == 0:
        print("checked", world.size)


if __name__ == "__main__":
    main(int(sys.argv[1]))
