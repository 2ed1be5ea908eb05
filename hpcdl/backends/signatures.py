"""Kernels' parameter types, read from their source so that no launch can disagree with them."""

import re
import struct
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from hpcdl.backends.base import Window

WINDOW_LAYOUT = struct.Struct(f"{len(Window._fields)}i")

_DEFINITION = re.compile(r"^KERNEL (void|int) (\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"(?:const )?(float|short|int|long|Window) (\*?)\w+")
_TYPES = {
    "float": "f4",
    "short": "i2",
    "int": "i4",
    "long": "i8",
    "Window": f"V{WINDOW_LAYOUT.size}",
}


class Parameter(NamedTuple):
    dtype: np.dtype[Any]
    is_array: bool


def source_folder(side: Literal["cpu", "cuda"]) -> Path:
    return Path(str(files("hpcdl.kernels")), side)


def sources(side: Literal["cpu", "cuda"]) -> list[Path]:
    """Every file that the side's kernels are built from."""
    folder = source_folder(side)
    return [folder.parent / "shared.h", *sorted(folder.glob("*.[ch]*"))]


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
    return Parameter(np.dtype(_TYPES[match[1]]), is_array=bool(match[2]))
