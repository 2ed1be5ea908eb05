"""Gives each worker its share of the cores that the job is allowed to use."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from hpcdl.native.backends import host_backend

CPUS = Path("/sys/devices/system/cpu")
CGROUPS = Path("/sys/fs/cgroup")


def allowed_cores() -> list[int]:
    """The physical cores that this process may use. Hyperthreads do not speed up matmuls."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted({_first_sibling(cpu) for cpu in os.sched_getaffinity(0)})


def _first_sibling(cpu: int) -> int:
    with suppress(OSError, ValueError):
        siblings = (CPUS / f"cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    return cpu


def cpu_quota() -> float | None:
    """A container's limit, in cores, which the affinity mask does not show."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUPS / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None


def thread_count(mine: Sequence[int], on_node: Sequence[Sequence[int]]) -> int:
    """This rank's share. `on_node` has the cores of every computing rank here, itself included."""
    users = Counter(core for cores in on_node for core in cores)
    share = sum(1 / users[core] for core in mine)
    if quota := cpu_quota():
        share = min(share, quota / len(on_node))
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        share = min(share, int(asked))
    return max(1, int(share + 1e-6))


def limit_threads(threads: int) -> AbstractContextManager[object]:
    host_backend()  # the limit reaches only the libraries that are loaded
    limits: AbstractContextManager[object] = threadpool_limits(threads)
    return limits
