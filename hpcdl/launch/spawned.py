"""What each rank of `hpcdl.train(ranks=...)` runs. spawning.py is the other end."""

import pickle
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from hpcdl.engine.protocol.messages import Failed
from hpcdl.errors import HpcdlError
from hpcdl.files import written_whole
from hpcdl.launch.preemption import listen
from hpcdl.launch.spawning import FAILURE, QUESTION, REQUEST, STOP
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_launch
from hpcdl.mpi.waiting import wait_until
from hpcdl.training.loop import run


def _write(path: Path, value: object) -> None:
    with written_whole(path) as draft:
        draft.write_bytes(msgspec.json.encode(value))


def _ask(folder: Path, validation: dict[str, Any]) -> bool:
    _write(folder / QUESTION, validation)
    wait_until(lambda: not (folder / QUESTION).exists())
    return (folder / STOP).exists()


def main(folder: Path, is_restart: bool) -> int:
    listen()
    with (folder / REQUEST).open("rb") as file:
        sys.path[:] = pickle.load(file)
        request, has_callback, quiet, registered = pickle.load(file)
    for (module, name), entries in registered.items():
        getattr(import_module(module), name).update(entries)
    callback = partial(_ask, folder) if has_callback else None
    try:
        run(replace(request, callback=callback, resume=request.resume or is_restart), quiet)
    except HpcdlError as error:
        if not current_launch().rank:
            _write(folder / FAILURE, Failed.of(error))
        return error.exit_status
    return 0


if __name__ == "__main__":
    heartbeat.report_exit(status := main(Path(sys.argv[1]), "--resume" in sys.argv[2:]))
    sys.exit(status)
