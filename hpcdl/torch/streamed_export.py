"""Writes a stored PyTorch model as safetensors, one tensor at a time.

The library's own writer needs all tensors in memory, which a model in shards may not fit.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hpcdl.checkpoint.model import Model
from hpcdl.errors import UserError
from hpcdl.torch.state_dicts import OTHER_STATE
from hpcdl.torch.trees import as_tensor, dtype_name, from_bytes

CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bfloat16": "BF16", "bool": "BOOL", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
ENTRY_BYTES = 256  # that the header keeps free for a tensor's type, shape and offsets


def write_safetensors(model: Model, metadata: dict[str, str], path: Path) -> None:
    """The format holds only tensors, so any other entries go into its metadata, as JSON."""
    assert model.spec.module
    keys = defaultdict(list)  # a tied tensor is written under each of its names
    for key, (name, dtype) in model.spec.module.state_keys().items():
        keys[name].append((key, dtype))
    other = {}
    if OTHER_STATE in model.layout.tensors:
        other = from_bytes(model.reader()(OTHER_STATE).tobytes())
    if plain := {key: value for key, value in other.items() if not isinstance(value, Tensor)}:
        text = json.dumps(plain, default=lambda v: v.tolist() if hasattr(v, "tolist") else list(v))
        metadata = metadata | {"extra_state": text}
    header: dict[str, object] = {"__metadata__": metadata}
    names = [*model.spec.module.state_keys(), *other]
    room = len(json.dumps([header, names])) + ENTRY_BYTES * len(names)
    room += -room % 8

    def add(key: str, tensor: Tensor) -> None:
        if not (code := CODES.get(dtype_name(tensor))):
            raise UserError(f"safetensors cannot hold {key}, which is of type {tensor.dtype}.")
        start = file.tell() - 8 - room
        file.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
        offsets = start, file.tell() - 8 - room
        header[key] = {"dtype": code, "shape": [*tensor.shape], "data_offsets": offsets}

    with path.open("wb") as file:
        file.seek(8 + room)
        for name, values in model.tensors():
            for key, dtype in keys[name]:
                add(key, as_tensor(np.array(values), dtype))
        for key in (key for key in other if key not in plain):
            add(key, other[key])
        file.seek(0)
        file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
