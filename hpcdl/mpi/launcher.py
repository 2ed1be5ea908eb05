"""Reads this process's rank from its launcher, and finds mpiexec. Nothing here initialises MPI."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from hpcdl.errors import HpcdlError, UserError

# Slurm's variables come last: under mpiexec in an allocation they count its proxies, not its
# ranks. SLURM_NTASKS cannot be used, because it is also set in the batch script itself.
VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
# Launchers that give a rank but no size.
RANK_ONLY_VARIABLES = ("PMIX_RANK", "PALS_RANKID")
LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
LAUNCHER_NAMES = ("mpiexec", "mpirun", "prterun", "orterun", "srun")
ULFM_VARIABLE = "OMPI_MCA_mpi_ft_enable"
PR_SET_PDEATHSIG = 1
DEFAULT_RESTARTS = 3
# Launchers kill every rank once one has failed, so the others wait for rank 0's message.
QUIET_RANK_SECONDS = 1.0
NO_MPI = (
    "no MPI library was found. Load your cluster's MPI module, or point MPI4PY_LIBMPI at its "
    "libmpi. On your own machine, run this in the hpcdl checkout: pip install '.[mpich]'"
)


class Launch(NamedTuple):
    rank: int
    size: int | None  # None if the launcher does not tell, so that only MPI knows


class RunGroup(NamedTuple):
    """The ranks that train one run together, in a job that trains several runs side by side."""

    launch: Launch  # this rank's place within the group
    communicator: Any
    rank_in_job: int
    cores_on_node: dict[int, list[int]]  # for each of the job's ranks here that computes


current_run_group: ContextVar[RunGroup | None] = ContextVar("current_run_group", default=None)


def run_launch() -> Launch:
    """This rank's place in its run, which may use only some of the job's ranks."""
    return group.launch if (group := current_run_group.get()) else current_launch()


@contextmanager
def crashing_alone() -> Iterator[None]:
    """An exception in the block ends its run in good order, if other runs train beside that."""
    try:
        yield
    except Exception as error:
        if isinstance(error, HpcdlError) or not current_run_group.get():
            raise
        traceback.print_exception(error)
        crash = HpcdlError(f"{type(error).__name__}: {error}")
        crash.blames_settings = crash.is_crash = True
        raise crash from error


def _in_interactive_shell() -> bool:
    """A command typed into `srun --pty bash` inherits Slurm's variables, but is not a task."""
    task = os.environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    has_launcher = any(name in os.environ for name in LOCAL_RANK_VARIABLES[:-1])
    return not has_launcher and os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/")


def current_launch() -> Launch:
    """This process's place in the job. Without a launcher it is rank 0 of 1."""
    if _in_interactive_shell():
        return Launch(0, 1)
    for size, rank in VARIABLES:
        if os.environ.get(size, "").isdecimal():
            return Launch(int(os.environ.get(rank, 0)), int(os.environ[size]))
    for rank in RANK_ONLY_VARIABLES:
        if rank in os.environ:
            return Launch(int(os.environ[rank]), None)
    return Launch(0, 1)


def must_launch(ranks: int, option: str = "-n") -> bool:
    """Whether this process has to start the ranks, rather than being one of them already."""
    launched = current_launch().size
    if launched not in (ranks, 1, None):
        raise UserError(f"{option} asks for {ranks} ranks, but the launcher started {launched}.")
    return launched == 1 and ranks > 1


def check_ranks_per_run(ranks: int | None, ranks_per_run: int) -> None:
    if ranks_per_run < 1 or (ranks or 0) % ranks_per_run:
        raise UserError(
            f"the job's ranks cannot be split into runs of {ranks_per_run} ranks each, because it "
            f"has {ranks}. Start a multiple of that many ranks."
        )


def rank_on_node() -> int:
    names = (name for name in LOCAL_RANK_VARIABLES if name in os.environ)
    return next((int(os.environ[name]) for name in names), 0)


def under_ulfm() -> bool:
    return os.environ.get(ULFM_VARIABLE, "0").lower() not in ("0", "false")


def load_mpi() -> Any:
    """mpi4py's MPI module, not yet initialised unless the caller's own program did that."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(NO_MPI) from error
    return MPI


def mpi_vendor() -> str:
    return str(load_mpi().get_vendor()[0])


def srun_plugin() -> str:
    """The value of srun's --mpi that fits the library in use."""
    if "CRAY MPICH" in (build := load_mpi().Get_library_version()):
        return "cray_shasta"
    return "pmix" if mpi_vendor() == "Open MPI" or "--with-pmi=pmix" in build else "pmi2"


def _has_ulfm(mpiexec: str) -> bool:
    with suppress(OSError, subprocess.SubprocessError):
        report = subprocess.check_output([Path(mpiexec).with_name("ompi_info")], timeout=60)
        return b"FT MPI support: yes" in report
    return False


def mpiexec_command(ranks: int, survive_deaths: bool = False) -> list[str]:
    """The launcher that belongs to the MPI library in use, with the flags that it needs."""
    vendor = mpi_vendor()
    # mpi4py prefers a wheel's library to the system's, so a wheel's launcher must come first too.
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", "")]
    if library := os.environ.get("MPI4PY_LIBMPI"):
        folders.insert(0, str(Path(library).parent.parent / "bin"))
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join(folders))
    if mpiexec is None:
        raise UserError(f"{vendor}'s mpiexec is not on PATH. Add it, or start hpcdl with srun.")
    flags = []
    if vendor == "Open MPI":
        # The server mostly sleeps, so one rank more than there are cores is the usual case.
        flags = ["--oversubscribe", "--bind-to", "none"]
        flags += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        flags += ["--with-ft", "ulfm"] if survive_deaths and _has_ulfm(mpiexec) else []
    return [mpiexec, *flags, "-n", str(ranks)]


def mpiexec_stays_here() -> bool:
    """Whether no scheduler or host file gives mpiexec other hosts to start ranks on."""
    marks = "NODELIST", "NODEFILE", "HOSTFILE", "HOST_FILE", "_HOSTS"
    return not any(name.upper().endswith(marks) for name in os.environ)


def has_mpiexec() -> bool:
    with suppress(UserError):
        return bool(mpiexec_command(1))
    return False


def hpcdl_command(*arguments: str) -> list[str]:
    # -P: a folder named hpcdl in the working directory must not stand in for the package.
    return [sys.executable, "-P", "-m", "hpcdl", *arguments]


def end_with_parent() -> None:
    """Asks Linux to kill this process when its parent exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def terminal_width() -> int | None:
    """The width of the terminal that stderr ends up on, if it does.

    A launcher gives its ranks pipes, so on Linux this looks at the launcher's own stderr.
    """
    if sys.stderr.isatty():
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    with suppress(OSError, ValueError):
        if current_launch().size == 1 or Path("/proc/self/fd/2").is_file():
            return None
        process = Path("/proc", str(os.getppid()))
        while not (process / "comm").read_text().startswith(LAUNCHER_NAMES):
            parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            process = Path("/proc", parent)
        if str((process / "fd/2").readlink()).startswith(("/dev/pts/", "/dev/tty")):
            descriptor = os.open(process / "fd/2", os.O_WRONLY | os.O_NOCTTY)
            try:
                return os.get_terminal_size(descriptor).columns or 80
            finally:
                os.close(descriptor)
    return None
