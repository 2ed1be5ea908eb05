"""Finds the objects that a script works with, so that it need not list them."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

MOST_DEPTH, MOST_ITEMS = 5, 256  # a longer container holds data, and is not looked into
PLAIN = str, bytes, int, float, type(None)
_LEAVES = *PLAIN, Tensor, np.ndarray, type, ModuleType
_FOREIGN = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")).resolve()


@cache
def is_users(file: str) -> bool:
    """Whether this source file is neither Python's, nor hpcdl's, nor an installed package's."""
    path = Path(file).resolve()
    is_installed = {"site-packages", "dist-packages"} & {*path.parts} or file.startswith("<frozen")
    return not is_installed and not any(map(path.is_relative_to, _FOREIGN))


def user_modules() -> dict[str, Path]:
    modules = ((name, each) for name, each in [*sys.modules.items()] if type(each) is ModuleType)
    files = {name: vars(module).get("__file__") for name, module in modules}
    return {k: Path(v) for k, v in files.items() if v and v.startswith("/") and is_users(v)}


def variables() -> dict[str, Any]:
    """Those of the user's functions that are running, nearest first, and then of their modules."""
    found: dict[str, Any] = {}
    frame, spaces = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if is_users(frame.f_code.co_filename):
            spaces.append(frame.f_globals)
            is_global = frame.f_locals is frame.f_globals
            for name, value in () if is_global else frame.f_locals.items():
                found.setdefault(f"{name} in {frame.f_code.co_name}()", value)
    for space in [*spaces, *(vars(sys.modules[name]) for name in user_modules())]:
        prefix = f"{space.get('__name__')}.".removeprefix("__main__.")
        found |= {prefix + k: v for k, v in [*space.items()] if not k.startswith("__")}
    return found


def reachable(roots: Mapping[str, Any], depth: int = MOST_DEPTH) -> Iterator[tuple[str, Any]]:
    """Each object once, by its shortest path."""
    queue, seen = deque((name, each, 0) for name, each in roots.items()), {}
    while queue:
        name, each, level = queue.popleft()
        if id(each) not in seen and not issubclass(type(each), PLAIN):
            seen[id(each)] = each
            yield name, each
            if level < depth and not issubclass(type(each), _LEAVES):
                queue.extend((name + path, part, level + 1) for path, part in _parts(each))


def attributes(holder: Any) -> dict[str, Any]:
    """Without running any of its code."""
    with suppress(AttributeError, TypeError):
        if type(found := object.__getattribute__(holder, "__dict__")) is dict:
            return found
    return {}


def _parts(holder: Any) -> list[tuple[str, Any]]:
    kind = type(holder)
    if kind is FunctionType:
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        with suppress(ValueError):  # a variable has no value yet
            return [(f".{name}", cell.cell_contents) for name, cell in cells]
    if kind is MethodType:
        return [(".self", holder.__self__)]
    if kind is partial:
        return _parts({"function": holder.func, **dict(enumerate(holder.args)), **holder.keywords})
    if issubclass(kind, dict) and len(holder) <= MOST_ITEMS:
        return [(f"[{k!r}]", v) for k, v in [*dict.items(holder)] if type(k) in (str, int)]
    if issubclass(kind, list | tuple) and len(holder) <= MOST_ITEMS:
        return [(f"[{index}]", each) for index, each in enumerate(holder)]
    return [(f".{name}", each) for name, each in [*attributes(holder).items()]]
