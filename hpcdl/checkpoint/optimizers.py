"""What a worker has beyond the centre, which is mostly its optimiser's state.

One process keeps it in the checkpoint. Under MPI each worker writes a file of its own, so that
the server's memory and link do not limit how many there can be.
"""

import re
from pathlib import Path

import h5py
import numpy as np

from hpcdl.checkpoint.hdf5 import is_whole, new_file
from hpcdl.checkpoint.model import NamedArrays, read_group
from hpcdl.errors import UserError
from hpcdl.files import explained
from hpcdl.native.backends.base import HostArray

FORMAT, VERSION = "hpcdl-worker", 1
FOLDER = "optimizers"
_NAME = re.compile(r"(\d+)-of-(\d+)\.h5")


def save_optimizer(state: NamedArrays, run: Path, index: int, workers: int) -> None:
    """`index` is the worker's place among the workers."""
    with new_file(run / FOLDER / f"{index}-of-{workers}.h5", sealed=True) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        for name, values in state:
            file[f"worker/{name}"] = values
    with explained("write", run / FOLDER):
        for (_, count), path in _saved(run).items() if index == 0 else ():
            if count != workers:
                path.unlink()


def find_optimizers(run: Path, checkpoint: Path, workers: int) -> tuple[list[Path], str]:
    """The file that each worker resumes from, if there are any, and what to tell the user."""
    with h5py.File(checkpoint, "r", locking=False) as file:
        saved = {(0, 1): checkpoint} if "worker" in file else _saved(run)
    if not saved:
        return [], "No optimiser state was saved, so the optimisers start afresh."
    _, count = max(saved, key=lambda key: saved[key].stat().st_mtime)
    paths = [saved[key] for key in sorted(saved) if key[1] == count]
    chosen = [saved.get((index, count), paths[index % len(paths)]) for index in range(workers)]
    if len(paths) == count == workers:
        return chosen, "Each worker's optimiser state is restored."
    return chosen, (
        f"The optimiser state of {len(paths)} worker(s) was saved, and there are now {workers}, "
        "so each starts from one of those states."
    )


def read_optimizer(path: Path) -> dict[str, HostArray]:
    if not is_whole(path):
        raise UserError(f"{path} is damaged")
    state = dict(read_group(path, "worker"))
    if any(np.isnan(values).any() for values in state.values()):
        raise UserError(f"{path} holds NaN")
    return state


def _saved(run: Path) -> dict[tuple[int, int], Path]:
    names = (_NAME.fullmatch(path.name) for path in (run / FOLDER).glob("*.h5"))
    return {(int(name[1]), int(name[2])): run / FOLDER / name[0] for name in names if name}
