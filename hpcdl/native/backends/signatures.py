"""The kernels' parameter types, read from their source so that every launch matches them."""

import re
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hpcdl.native.backends.base import BFLOAT16, Array, Window

WINDOW_LAYOUT = struct.Struct(f"{len(Window._fields)}i")

_DEFINITION = re.compile(r"^KERNEL (void|int) (\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"(?:const )?(real|float|double|char|short|int|long|Window) (\*?)\w+")
_TYPES: dict[str, Any] = {
    "real": "f4",
    "float": "f4",
    "double": "f8",
    "char": "u1",
    "short": BFLOAT16,
    "int": "i4",
    "long": "i8",
    "Window": f"V{WINDOW_LAYOUT.size}",
}


class Parameter(NamedTuple):
    dtype: np.dtype[Any]
    is_array: bool
    is_real: bool = False  # `dtype` in the float32 build, and bfloat16 in the other

    def dtype_in(self, is_bfloat16: bool) -> np.dtype[Any]:
        return BFLOAT16 if self.is_real and is_bfloat16 else self.dtype


def needs_bfloat16(parameters: Sequence[Parameter], arguments: Sequence[Array]) -> bool:
    """Returns whether these arguments need the bfloat16 build of a kernel."""
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.is_real:
            return bool(argument.dtype == BFLOAT16)
    return False


def source_folder(side: Literal["cpu", "cuda"]) -> Path:
    """In a checkout it lies beside the package.

    It has no __init__.py, as it would then hide the package `kernels` that Transformers imports.
    """
    installed = Path(__file__).parents[2] / "kernels"
    return (installed if installed.is_dir() else installed.parents[1] / "kernels") / side


def sources(side: Literal["cpu", "cuda"]) -> list[Path]:
    """Returns every file that the side's kernels are built from."""
    folder = source_folder(side)
    return [folder.parent / "shared.h", *sorted(folder.glob("*.[ch]*"))]


@cache
def signatures(side: Literal["cpu", "cuda"]) -> dict[str, list[Parameter]]:
    return {
        name: [_parameter(text) for text in parameters.split(",") if text != "void"]
        for path in sources(side)
        for _, name, parameters in _DEFINITION.findall(path.read_text())
    }


def _parameter(text: str) -> Parameter:
    match = _PARAMETER.fullmatch(text.strip())
    if match is None:
        raise TypeError(f"a kernel cannot take the parameter {text.strip()!r}")
    return Parameter(np.dtype(_TYPES[match[1]]), bool(match[2]), match[1] == "real")
