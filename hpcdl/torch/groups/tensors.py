"""A module's tensors on one rank of a group, whose flat state has only that rank's rows."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from hpcdl.checkpoint.fingerprint import FROZEN, Fingerprint
from hpcdl.checkpoint.model import MODEL, Model
from hpcdl.checkpoint.shards import open_shards
from hpcdl.easgd.equalising import Equalise, Matrix, matrix_sides
from hpcdl.native.backends.base import HostArray
from hpcdl.state import rows_of
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.sharding import complete_rows, copy_from_first, is_dtensor, local, own_rows
from hpcdl.torch.state_dicts import OTHER_STATE
from hpcdl.torch.tensors import ModuleTensors, checksum


class GroupTensors(ModuleTensors):
    """DDP's parameters are split by rows too, so that they cross the network only once.

    Buffers and scalars are whole on every rank, and the first rank's count.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._group = own_group()
        self.layout = self.whole_layout.shard(self._group.rank, self._group.size)
        self._split = {name for name in self.parameter_names if self[name].ndim}
        # Whether or not the script has given them to DDP, the ranks must start alike.
        copy_from_first([self[name].detach() for name in self._split_but_whole])

    def complete(self) -> None:
        super().complete()
        complete_rows([self[name].detach() for name in self._split_but_whole])
        others = [name for name in self.layout.tensors if name not in self._split]
        copy_from_first([self[name].detach() for name in others if name != OTHER_STATE])

    def fingerprint(self, has_frozen: bool = True) -> Fingerprint:
        """After the first call, no collective is needed to see that a frozen tensor has changed."""
        facts = super().fingerprint(has_frozen=False)
        for name, (own, of_whole) in self._checksums.items() if has_frozen else ():
            facts[FROZEN + name] = of_whole if checksum(local(self[name])) == own else 0
        return facts

    def state_of(self, model: Model) -> HostArray:
        rank, size, _ = self._group
        if not model.shards:
            return self.whole_layout.take_shard(model.state_as(self.whole_layout), rank, size)
        self.read(open_shards(model.shards), MODEL, state := np.zeros(self.layout.size, np.float32))
        return state

    def read(self, reader: Any, prefix: str, state: HostArray) -> None:
        """Fills a flat state from a `ShardReader`. The velocity has only the parameters."""
        for name in self.layout.tensors if prefix == MODEL else reader.names(prefix):
            self.layout.assign(state, name, reader.read(prefix + name, name in self._split))

    def equalise(self, change: HostArray, on_device: Equalise) -> None:
        """The ranks take one whole matrix each at a time, so none needs room for more."""
        rank, size = self._group.rank, self._group.size
        shapes = {name: self.whole_layout.tensors[name][1] for name in self.parameter_names}
        matrices = {k: Matrix(0, *sides) for k, v in shapes.items() if (sides := matrix_sides(v))}
        names = sorted(matrices, key=lambda name: matrices[name].flops)
        views = self.views(torch.from_numpy(change))
        for turn in (names[start : start + size] for start in range(0, len(names), size)):
            parts = [views[name].reshape(-1) for name in turn]
            sent = [len(each) for each in parts] + [0] * (size - len(turn))
            meta = torch.empty(shapes[turn[rank]] if rank < len(turn) else 0, device="meta")
            received = [meta[rows_of(len(meta), each, size)].numel() for each in range(size)]
            rows, matrix = torch.cat(parts), torch.empty(meta.numel())
            distributed.all_to_all_single(matrix, rows, received, sent, self._group.channel)
            on_device(matrix.numpy(), [matrices[name] for name in turn[rank:][:1]])
            distributed.all_to_all_single(rows, matrix, sent, received, self._group.channel)
            for part, values in zip(parts, rows.split(sent), strict=False):
                part.copy_(values)

    def _exchanged(self, name: str, tensor: Tensor) -> Tensor:
        return own_rows(tensor) if name in self._split else tensor.detach()

    @property
    def _split_but_whole(self) -> list[str]:
        return [k for k in self.parameter_names if k in self._split and not is_dtensor(self[k])]

    @cached_property
    def _checksums(self) -> dict[str, tuple[int, int]]:
        """Of this rank's part of each frozen tensor, and of all of it."""
        tensors = {name: self[name] for name in self.frozen_names}
        return {name: (checksum(local(each)), checksum(each)) for name, each in tensors.items()}
