"""A module's own `state_dict`, beside its parameters and buffers.

It may leave some of those out, rename them, or hold more, such as extra state. That rest is packed
into one tensor of a fixed size, which is exchanged and saved like a buffer.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hpcdl.checkpoint.model import AdapterSpec
from hpcdl.errors import UserError, some
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.groups.sharding import is_dtensor, local
from hpcdl.torch.trees import dtype_name, from_bytes, to_bytes

OTHER_STATE = "_other_state"
LEAST_BYTES = 1 << 15


def memory_of(tensor: Tensor) -> object:
    if is_dtensor(tensor):  # a rank may have no rows, but FSDP pads their storage
        own = local(tensor)
        address = own.untyped_storage().data_ptr()
        return (own.device, address, own.storage_offset()) if address else id(tensor)
    return (tensor.device, tensor.data_ptr()) if tensor.numel() else id(tensor)


def plain_name(name: str) -> str:
    """As it is without `torch.compile`."""
    return name.replace("_orig_mod.", "")


class StateDictView:
    """`tensors` are the module's parameters and buffers, each under its first name."""

    def __init__(
        self,
        module: nn.Module,
        tensors: Mapping[str, Tensor],
        aliases: Mapping[str, str],
        frozen: Collection[str],
    ) -> None:
        self._module, self._tensors, self._aliases = module, tensors, aliases
        self._by_memory = {memory_of(each): name for name, each in tensors.items()}
        self.keys: dict[str, tuple[str, str]] = {}  # with the tensor's name, and the key's type
        self._other_keys: list[str] = []
        constants = tuple(f"{name}." for name in frozen)  # as a quantised weight's scales
        for key, value in module.state_dict().items():
            if name := self._name_of(plain_name(key), value):
                self.keys[plain_name(key)] = name, dtype_name(value)
            elif not plain_name(key).startswith(constants):
                self._other_keys.append(key)
        size = len(self._other_bytes()) if self._other_keys else 0
        self.words = size and max(1 << (2 * size).bit_length(), LEAST_BYTES) // 2  # of 16 bits

    def packed(self) -> Tensor:
        if len(data := self._other_bytes()) > 2 * self.words:
            raise UserError(
                f"the model's {some(self._other_keys, 4)} has outgrown the {2 * self.words:,} "
                "bytes that are exchanged for it. Give it its full size before the run begins."
            )
        return torch.frombuffer(bytearray(data.ljust(2 * self.words, b"\0")), dtype=torch.int16)

    def load(self, words: HostArray) -> None:
        if not (data := np.ascontiguousarray(words).tobytes()).startswith(self._other_bytes()):
            state, saved = self._module.state_dict(), from_bytes(data)
            state.update({key: saved[plain_name(key)] for key in self._other_keys})
            self._module.load_state_dict(state, strict=False)

    def adapter(self) -> AdapterSpec | None:
        """If the module is a PEFT model, or has one in it."""
        owners = (each for each in self._module.modules() if "peft_config" in dir(each))
        if (owner := next(owners, None)) is None:
            return None
        from peft import get_peft_model_state_dict

        model: Any = getattr(owner, "_orig_mod", owner)
        name = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        # PEFT would gather sharded tensors, but only one rank asks. So it gets stand-ins for them.
        given, sharded = model.state_dict(), {}
        for key, value in (item for item in given.items() if is_dtensor(item[1])):
            given[key] = torch.empty(value.shape, device="meta")
            sharded[id(given[key])] = value
        state = get_peft_model_state_dict(model, given, name[0], save_embedding_layers=False)
        state = {key: sharded.get(id(value), value) for key, value in state.items()}
        config = model.peft_config[name[0]].to_dict() | {"inference_mode": True}
        plain = json.dumps(config, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
        tensors = {key: self._name_of("", value) or "" for key, value in state.items()}
        return AdapterSpec(json.loads(plain), tensors)

    def config(self) -> dict[str, Any] | None:
        """If the module is a model of Transformers."""
        model: Any = getattr(self._module, "_orig_mod", self._module)
        kinds = [each for each in type(model).__mro__ if not each.__name__.startswith("FSDP")]
        if not any(each.__name__ == "PreTrainedModel" for each in kinds):
            return None
        stored = json.loads(model.config.to_json_string(use_diff=True))
        dtype = dtype_name(next(model.parameters()))
        return {**stored, "architectures": [kinds[0].__name__], "dtype": dtype}

    def _name_of(self, key: str, value: Any) -> str | None:
        """Of the tensor that this entry is, perhaps in another type."""
        if not isinstance(value, Tensor):
            return None
        for name in self._by_memory.get(memory_of(value)), self._aliases.get(key, key):
            own = self._tensors.get(name or "")
            if own is not None and own.shape == value.shape:
                is_same = memory_of(own) == memory_of(value) and own.stride() == value.stride()
                if is_same or is_dtensor(own) or torch.equal(own.to(value), value):
                    return name
        return None

    def _other_bytes(self) -> bytes:
        state = self._module.state_dict()
        other = {plain_name(key): state.get(key) for key in self._other_keys}
        return to_bytes(other, f"the model's {some(other, 4)}")
