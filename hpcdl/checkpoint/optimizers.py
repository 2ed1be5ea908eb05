"""What a worker has beyond the centre, which is mostly its optimiser's state.

One process keeps it in the checkpoint. Under MPI each worker writes a file of its own, so that
the server's memory and link do not limit how many there can be. A script's workers write one for
each checkpoint, since their schedulers and counters must match the centre.
"""

import re
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from hpcdl.checkpoint.hdf5 import is_whole, new_file
from hpcdl.checkpoint.model import NamedArrays, read_group
from hpcdl.checkpoint.run_dir import checkpoint_paths
from hpcdl.checkpoint.shards import open_shards, shards_of
from hpcdl.errors import UserError
from hpcdl.files import explained
from hpcdl.mpi.grouping import current_grouping
from hpcdl.native.backends.base import HostArray

FORMAT, VERSION = "hpcdl-worker", 2
FOLDER = "optimizers"
SHARED = "worker."  # before the name of a sharded array, in a folder of shards
_NAME = re.compile(r"(?:(\d+)-)?(\d+)-of-(\d+)\.h5")


class WorkerFile(NamedTuple):
    checkpoint: int  # 0 if it is simply the worker's newest
    worker: int  # its place among the workers
    workers: int

    def path(self, run: Path) -> Path:
        prefix = f"{self.checkpoint:06d}-" if self.checkpoint else ""
        return run / FOLDER / f"{prefix}{self.worker}-of-{self.workers}.h5"


def save_optimizer(
    state: NamedArrays, run: Path, index: int, workers: int, checkpoint: int = 0, shards: str = ""
) -> None:
    """A group's file only names the folder of `shards` that it has written."""
    with new_file(WorkerFile(checkpoint, index, workers).path(run), sealed=True) as file:
        file.attrs.update(format=FORMAT, version=VERSION, **({"shards": shards} if shards else {}))
        for name, values in state:
            file[f"worker/{name}"] = values
    with explained("write", run / FOLDER):
        for each in worker_files(run) if index == 0 else ():
            if not each.checkpoint and each.workers != workers:
                each.path(run).unlink()


def shard_name(number: int, rows: int) -> str:
    """Of an array in a worker's state that is one rank's part of a tensor of so many rows."""
    return f"shards/{number}-of-{rows}-rows"


def shard_rows(name: str) -> int | None:
    return int(name.split("-")[2]) if name.startswith("shards/") else None


def name_in_shards(name: str, rank: int) -> str:
    return f"{SHARED}{name}" if shard_rows(name) is not None else f"rank{rank}.{name}"


def _read_shards(folder: Path) -> dict[str, HostArray]:
    """In a group that has grown, the new ranks start from the first one's state."""
    own = main = open_shards(folder)
    main_folder = folder.with_name(folder.name.partition("-")[0])
    if not own.names(SHARED) and main_folder.is_dir():  # plain SGD has no sharded state at all
        main = open_shards(main_folder)
    grouping = current_grouping.get()
    prefix = name_in_shards("", grouping.own.index(grouping.rank) if grouping else 0)
    prefix = prefix if own.names(prefix) else name_in_shards("", 0)
    state = {name: own.read(prefix + name) for name in own.names(prefix)}
    return state | {name: main.read(SHARED + name, own_rows=True) for name in main.names(SHARED)}


def worker_files(run: Path) -> list[WorkerFile]:
    names = (_NAME.fullmatch(path.name) for path in (run / FOLDER).glob("*.h5"))
    return sorted(WorkerFile(*map(int, name.groups("0"))) for name in names if name)


def has_workers(checkpoint: Path) -> bool | None:
    """Whether all the workers' state of that very step was saved. None if none was meant to be."""
    with h5py.File(checkpoint, "r", locking=False) as file:
        if "worker" in file or "worker_files" not in file.attrs:  # before version 6 there was none
            return True
        wanted = int(file.attrs["worker_files"])
    files = worker_files(checkpoint.parents[1])
    found = sum(each.checkpoint == int(checkpoint.stem) for each in files)
    return found >= wanted if wanted else None


def find_optimizers(run: Path, checkpoint: Path, workers: int) -> tuple[list[Path], str]:
    """The file that each worker resumes from, if there are any, and what to tell the user."""
    with h5py.File(checkpoint, "r", locking=False) as file:
        is_inside = "worker" in file
    files = [each for each in worker_files(run) if each.checkpoint <= int(checkpoint.stem)]
    if is_inside:
        count, saved = 1, {0: checkpoint}
    elif files:
        newest = max(files, key=lambda each: (each.checkpoint, each.path(run).stat().st_mtime))
        count = newest.workers
        saved = {e.worker: e.path(run) for e in files if e._replace(worker=newest.worker) == newest}
    else:
        return [], "No optimiser state was saved, so the optimisers start afresh."
    paths = list(saved.values())
    chosen = [saved.get(index, paths[index % len(paths)]) for index in range(workers)]
    if len(paths) == count == workers:
        return chosen, "Each worker's optimiser state is restored."
    return chosen, (
        f"The optimiser state of {len(paths)} worker(s) was saved, and there are now {workers}, "
        "so each starts from one of those states."
    )


def final_state(run: Path) -> dict[str, HostArray]:
    """The first worker's, from the end of a script's run."""
    newest = next(iter(checkpoint_paths(run)), None)
    files = find_optimizers(run, newest, 1)[0] if newest and has_workers(newest) else []
    if not files:
        raise UserError(
            f"{run} is finished, but lacks the last checkpoint, which had the script's averaged "
            "and kept objects. Choose another `out` to train again."
        )
    return read_optimizer(files[0], may_hold_nan=True)


def read_optimizer(path: Path, may_hold_nan: bool = False) -> dict[str, HostArray]:
    if not is_whole(path):
        raise UserError(f"{path} is damaged")
    with h5py.File(path, "r", locking=False) as file:
        folder = shards_of(file)
    state = _read_shards(folder) if folder else dict(read_group(path, "worker"))
    if not may_hold_nan and any(np.isnan(values).any() for values in state.values()):
        raise UserError(f"{path} holds NaN")
    return state
