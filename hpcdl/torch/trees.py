"""State dicts as named arrays, with nothing pickled: JSON in "tree", which points to the rest."""

import json
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcdl.checkpoint.optimizers import shard_name
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.groups.sharding import (
    from_rows,
    is_by_rows,
    is_dtensor,
    local,
    own_rows,
    replicated,
    whole,
)

_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    each.__name__: each for each in (tuple, set, frozenset)
}


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def storable(tensor: Tensor) -> Tensor:
    """In a type that NumPy has too."""
    tensor = real(tensor)
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.float() if is_narrow else tensor


def as_array(tensor: Tensor) -> HostArray:
    """With no loss, and on the CPU mostly with no copy."""
    return storable(local(tensor).cpu()).numpy()


def as_tensor(values: HostArray, dtype: str) -> Tensor:
    """The opposite of `as_array`."""
    tensor, kind = torch.from_numpy(values), getattr(torch, dtype)
    if not isinstance(kind, torch.dtype):
        raise UserError(f"PyTorch {torch.__version__} has no type {dtype}.")
    return (torch.view_as_complex(tensor) if kind.is_complex else tensor).to(kind)


def to_arrays(tree: Any, title: str = "the state") -> dict[str, HostArray]:
    """The arrays may share memory with the tree's tensors.

    Raises:
        UserError: If the tree has an object of another kind than Python's and NumPy's plain ones.
    """
    arrays: dict[str, HostArray] = {}

    shards: dict[str, HostArray] = {}  # numbered apart, as ranks may differ in their other arrays

    def pointer(values: HostArray) -> int:
        arrays[f"tensors/{len(arrays)}"] = values
        return len(arrays) - 1

    def encoded(node: Any) -> Any:
        match node:
            case None | str() | int() | float():
                return node
            case Tensor() if is_dtensor(node) and is_by_rows(node):
                shards[name := shard_name(len(shards), len(node))] = as_array(node)
                return {"$shard": [name, dtype_name(node), [*node.shape]]}
            case Tensor() if is_dtensor(node):
                return {"$replicated": encoded(whole(node))}
            case Tensor():
                return {"tensor": pointer(as_array(node.to_dense())), "dtype": dtype_name(node)}
            case np.ndarray() if node.dtype.kind in "biufc":
                return {"$array": pointer(node)}
            case np.generic():
                return encoded(node.item())
            case bytes():
                return {"$bytes": pointer(np.frombuffer(node, np.uint8))}
            case PurePath():
                return str(node)
            case torch.dtype():
                return {"$dtype": str(node).removeprefix("torch.")}
            case list():
                return [*map(encoded, node)]
            case deque():
                return {"$deque": [[*map(encoded, node)], node.maxlen]}
            case tuple() | set() | frozenset():
                kind = "tuple" if isinstance(node, tuple) else type(node).__name__
                return {f"${kind}": [*map(encoded, node)]}
            case Mapping():
                kind = "$counter" if isinstance(node, Counter) else "$dict"
                return {kind: [[encoded(key), encoded(value)] for key, value in node.items()]}
        raise UserError(
            f"{title} has a {type(node).__name__} in it, which cannot be saved. Use tensors, "
            "arrays, numbers and strings, in lists and dicts."
        )

    text = json.dumps(encoded(tree))  # msgspec has neither infinity nor integers of 128 bits
    return {"tree": np.frombuffer(text.encode(), np.uint8), **arrays, **shards}


def from_arrays(arrays: Mapping[str, HostArray]) -> Any:
    def decoded(node: dict[str, Any]) -> Any:
        if node.keys() == {"tensor", "dtype"}:
            return as_tensor(arrays[f"tensors/{node['tensor']}"], node["dtype"])
        match [*node.items()]:
            case [("$shard", (name, dtype, shape))]:
                rows = as_tensor(arrays[name], dtype)
                return from_rows(own_rows(rows) if len(rows) == shape[0] else rows, shape)
            case [("$replicated", tensor)]:
                return replicated(tensor)
            case [("$array", number)]:
                return arrays[f"tensors/{number}"]
            case [("$bytes", number)]:
                return arrays[f"tensors/{number}"].tobytes()
            case [("$dtype", name)]:
                return getattr(torch, name)
            case [("$deque", (items, most))]:
                return deque(items, most)
            case [("$dict", items)]:
                return dict(items)
            case [("$counter", items)]:
                return Counter(dict(items))
            case [(kind, items)] if kind[:1] == "$":
                return _COLLECTIONS[kind[1:]](items)
        return node

    if "tree" not in arrays:
        raise UserError("it could not be saved")
    return json.loads(arrays["tree"].tobytes(), object_hook=decoded)


def to_bytes(tree: Any, title: str = "the state") -> bytes:
    return pack(to_arrays(tree, title))


def from_bytes(data: bytes) -> Any:
    """Anything after what `to_bytes` gave is ignored."""
    return from_arrays(unpack(data, dict[str, np.ndarray]))


def are_same(one: Any, other: Any) -> bool:
    return one is other or to_bytes(one) == to_bytes(other)
