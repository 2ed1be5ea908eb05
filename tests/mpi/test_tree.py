"""The broadcast tree."""

import sys

import pytest

from hpcdl.mpi.launcher import mpi_vendor, mpiexec_command
from tests.support import ROOT, run, succeeded


@pytest.mark.parametrize(("ranks", "nodes"), [(40, 7), (10, 1), (10, 10)])
@pytest.mark.mpi
def test_broadcast_and_gather_hold_for_every_size_and_base(ranks, nodes):
    if mpi_vendor() != "MPICH":  # no other can pretend to have nodes; test_slurm.py has real ones
        ranks, nodes = min(ranks, 13), 1
    command = [sys.executable, "-m", "mpi4py", ROOT / "tests/mpi/tree_program.py", nodes]
    # MPICH then treats one host as that many nodes.
    env = {"MPIR_CVAR_NUM_CLIQUES": str(nodes), "OPENBLAS_NUM_THREADS": "1"}
    printed = succeeded(run([*mpiexec_command(ranks), *command], env=env, timeout=280))
    assert printed == f"checked {ranks}\n"
