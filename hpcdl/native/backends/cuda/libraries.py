"""Finds NVIDIA's libraries, in its wheels or the site's toolkit, in a version the driver can run.

They are called through ctypes, since each of NVIDIA's bindings supports one major version of CUDA,
and the version is known only on the node.
"""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hpcdl.errors import UserError


class LibraryError(RuntimeError):
    """A call to one of NVIDIA's libraries returned an error status."""


class Library:
    """`library.name(...)` calls a function that returns a status, and checks it."""

    def __init__(self, unchecked: ctypes.CDLL) -> None:
        self.unchecked = unchecked

    def __getattr__(self, function: str) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            if status := getattr(self.unchecked, function)(*arguments):
                raise LibraryError(f"{function} failed with status {status}")

        return call


def install_advice(driver: int | None) -> str:
    extra = "cuda12" if driver and driver < 13000 else "cuda"
    return f"In the hpcdl checkout, run: pip install '.[{extra}]'"


def load(name: str, driver: int | None) -> Library:
    """Loads a library. `driver` is the newest CUDA that the driver runs: 12040 means 12.4."""
    # NVIDIA's pathfinder knows more places, but takes the newest version, whatever the driver.
    if driver:
        file = f"lib{name}.so.{9 if name == 'cudnn' else driver // 1000}"
        wheels = (path for each in sys.path for path in Path(each).glob(f"nvidia/*/lib/{file}"))
        with suppress(OSError):
            return Library(ctypes.CDLL(file))
        for path in wheels:
            with suppress(OSError):
                for part in path.parent.glob(f"lib{name}-builtins.so.*"):  # NVRTC opens it by name
                    ctypes.CDLL(str(part))
                return Library(ctypes.CDLL(str(path)))
    try:
        from cuda import pathfinder

        return Library(ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path))
    except (ImportError, RuntimeError, OSError) as error:
        raise UserError(
            f"lib{name} was not found. {install_advice(driver)}, or load the site's CUDA module."
        ) from error


def require_match(name: str, major: int, driver: int | None) -> None:
    if driver and major > driver // 1000:
        raise UserError(
            f"the {name} that was found is for CUDA {major}, and the driver runs CUDA "
            f"{driver // 1000}.{driver % 1000 // 10} at most. {install_advice(driver)}"
        )
