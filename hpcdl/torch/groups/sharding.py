"""A tensor that FSDP2 has sharded and one that DDP replicates, both as this rank's rows."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor, distributed, nn

from hpcdl.state import rows_of
from hpcdl.torch.groups.group import is_started, mesh, own_group

PIECE = 1 << 22  # values of each rank in one collective


def is_dtensor(tensor: Any) -> bool:
    """Importing the class takes a second, which a script without FSDP need not spend."""
    return type(tensor).__name__ == "DTensor"


def is_by_rows(tensor: Any) -> bool:
    """Whether a DTensor is sharded as `fully_shard` does by default, over the whole group."""
    first, *others = tensor.placements
    is_whole_group = tensor.device_mesh.size() == own_group().size
    return is_whole_group and not others and type(first).__name__ == "Shard" and first.dim == 0


def local(tensor: Any) -> Tensor:
    """What this process has of it, in the same memory."""
    own: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return own.detach()


def whole(tensor: Any) -> Tensor:
    """All ranks of the group call it together."""
    full: Tensor = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor
    return full


def own_rows(tensor: Tensor) -> Tensor:
    """A view of the rows that this rank exchanges. A scalar has none, and is exchanged whole."""
    group = own_group()
    if is_dtensor(tensor) or not tensor.ndim or group.size == 1:
        return local(tensor)
    return tensor.detach()[rows_of(len(tensor), group.rank, group.size)]


def from_rows(rows: Tensor, shape: Sequence[int], device_mesh: Any = None) -> Tensor:
    """The sharded tensor of which these are this rank's rows. It needs no collective."""
    if not is_started():
        return rows
    from torch.distributed.tensor import DTensor, Shard

    strides = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(
        rows, device_mesh or mesh(), [Shard(0)], shape=torch.Size(shape), stride=strides
    )


def replicated(tensor: Tensor) -> Tensor:
    if not is_started():
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, mesh())


def like(tensor: Tensor, parameter: Any) -> Tensor:
    """A tensor of an optimiser's state, sharded as its parameter is now."""
    if not is_dtensor(parameter):
        return whole(tensor)
    if tensor.shape != parameter.shape or (is_dtensor(tensor) and not is_by_rows(tensor)):
        return tensor
    return from_rows(own_rows(tensor).clone(), tensor.shape, parameter.device_mesh)


def gathered(tree: Any) -> Any:
    """With each sharded tensor whole and on the CPU, or empty on all but the group's first rank."""
    if is_dtensor(tree):
        tensor = whole(tree)
        return torch.empty(0) if own_group().rank else tensor.cpu()
    if isinstance(tree, dict):
        tree = copy(tree)
        tree.update({key: gathered(value) for key, value in tree.items()})
    return [*map(gathered, tree)] if type(tree) is list else tree


def take_whole_tensors(module: nn.Module) -> None:
    """Lets `load_state_dict` shard the tensors of an ordinary checkpoint."""

    def shard(_: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        for name, parameter in module.named_parameters(prefix[:-1], remove_duplicate=False):
            if name in state and is_dtensor(parameter):
                state[name] = like(state[name], parameter)

    module.register_load_state_dict_pre_hook(shard)


def complete_rows(tensors: Sequence[Tensor]) -> None:
    """Gives replicated tensors the rows that the other ranks have changed."""
    size = own_group().size
    for bucket in in_buckets(tensors, PIECE * size):
        parts = [[e[rows_of(len(e), rank, size)] for e in bucket] for rank in range(size)]
        counts = [[each.numel() for each in own] for own in parts]
        received = bucket[0].new_empty(size, sum(counts[0]))  # the first rank has the most
        sent = received.new_empty(received.shape[1])
        rank = own_group().rank
        sent[: sum(counts[rank])] = torch.cat([each.reshape(-1) for each in parts[rank]])
        distributed.all_gather([*received], sent)
        for row, own, sizes in zip(received, parts, counts, strict=True):
            _assign(own, row[: sum(sizes)])


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    for bucket in in_buckets(tensors, PIECE):
        flat = torch.cat([each.reshape(-1) for each in bucket])
        distributed.broadcast(flat.view(torch.uint8), 0)  # no back end has every type
        _assign(bucket, flat)


def average(tensors: Sequence[Tensor]) -> None:
    for bucket in in_buckets(tensors, PIECE):
        flat = torch.cat([each.reshape(-1) for each in bucket]) / own_group().size
        distributed.all_reduce(flat)
        _assign(bucket, flat)


def in_buckets(tensors: Sequence[Tensor], values: int) -> Iterator[list[Tensor]]:
    """Each has one type and one device, and is closed once it has so many values."""
    buckets: dict[object, tuple[list[Tensor], int]] = {}
    for each in (each for each in tensors if each.numel()):
        bucket, filled = buckets.pop(kind := (each.dtype, each.device), ([], 0))
        bucket.append(each)
        if (filled := filled + each.numel()) < values:
            buckets[kind] = bucket, filled
        else:
            yield bucket
    yield from (bucket for bucket, _ in buckets.values())


def _assign(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, values in zip(tensors, flat.split([e.numel() for e in tensors]), strict=True):
        tensor.copy_(values.view(tensor.shape))
