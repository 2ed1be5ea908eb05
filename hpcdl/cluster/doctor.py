"""`hpcdl doctor`: checks what a run depends on, and says how to fix what is wrong."""

import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpcdl.cluster import slurm
from hpcdl.cluster.findings import Finding
from hpcdl.cluster.node_checks import check_cpu, check_folder, check_gpu
from hpcdl.errors import UserError, some
from hpcdl.mpi.launcher import current_launch, hpcdl_command, load_mpi, mpiexec_command, srun_plugin
from hpcdl.text import printable

LAUNCH_SECONDS = 60


def examine(folder: Path, links_only: bool = False) -> list[Finding] | None:
    """Runs every check. Under a launcher, only rank 0 gets the findings, and the others None."""
    launch = current_launch()
    if launch.size == 1:
        return [*_check_mpi(), check_cpu(), check_gpu(0), *check_folder(folder)]
    try:
        library = _library()
        from hpcdl.cluster.rank_checks import check_ranks

        findings = check_ranks(launch, folder, links_only)
    except UserError as error:
        failure = Finding("launcher", "failed", "the ranks did not start", str(error))
        return None if launch.rank else [failure]
    return findings and _merged(findings if links_only else [library, *findings])


def _library() -> Finding:
    mpi = load_mpi()
    vendor, version = mpi.get_vendor()
    return Finding("MPI", "ok", f"{vendor} {'.'.join(map(str, version))}")


def _check_mpi() -> Iterator[Finding]:
    try:
        yield _library()
        command = mpiexec_command(2)
    except UserError as error:
        yield Finding("MPI", "failed", "hpcdl can only train in one process", str(error))
        return
    ours, first = Path(command[0]), shutil.which("mpirun")
    if first and Path(first).resolve().parent != ours.resolve().parent:
        cure = f"Put {ours.parent} first on PATH, or start runs with `hpcdl train -n N`."
        yield Finding("launcher", "warning", f"{first} may belong to another MPI", cure)
    yield from _try_two_ranks(command)
    if (plugins := slurm.mpi_plugins()) is not None:
        flag = f"srun --mpi={srun_plugin()}"
        if srun_plugin() in plugins:
            yield Finding("Slurm", "ok", f"{flag} matches this MPI")
        else:
            cure = "Start ranks with mpiexec in job scripts, as `hpcdl submit` will."
            yield Finding("Slurm", "warning", f"there is no {flag}", cure)


def _try_two_ranks(mpiexec: list[str]) -> Iterator[Finding]:
    command = [*mpiexec, *hpcdl_command("doctor", "--json", "--links-only")]
    output = f"no answer in {LAUNCH_SECONDS} s"
    try:
        trial = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=LAUNCH_SECONDS
        )
        output = " ".join(trial.stderr.decode(errors="replace").split())[:300]
        findings = msgspec.json.decode(trial.stdout, type=list[Finding])
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError):
        cure = "Load the module of the MPI that mpi4py uses. A login node may also forbid this."
        yield Finding("launcher", "failed", f"{mpiexec[0]} did not start two ranks: {output}", cure)
        return
    if all(each.topic != "launcher" for each in findings):
        yield Finding("launcher", "ok", mpiexec[0])
    yield from findings


def _merged(findings: list[Finding]) -> list[Finding]:
    """Hosts with the same finding share one line."""
    hosts: dict[Finding, dict[str, None]] = defaultdict(dict)
    for each in findings:
        hosts[replace(each, hosts=())] |= dict.fromkeys(each.hosts)
    topics = list(dict.fromkeys(each.topic for each in findings))
    merged = [replace(finding, hosts=tuple(names)) for finding, names in hosts.items()]
    return sorted(merged, key=lambda each: topics.index(each.topic))


def describe(findings: list[Finding]) -> Iterator[str]:
    width = max(13, *(len(each.topic) + 2 for each in findings))
    for each in findings:
        where = f" ({some(each.hosts, 4)})" if each.hosts else ""
        yield printable(f"{each.verdict:<9}{each.topic:<{width}}{each.detail}{where}")
        if each.cure:
            yield printable(f"{'':<{9 + width}}{each.cure[0].upper()}{each.cure[1:]}")
