"""What the choice of a strategy can tell from a module and its optimisers, without running them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from hpcdl.engine.job import Traits
from hpcdl.torch.tensors import ModuleTensors

MEASURED_OPTIMIZERS = SGD, Adam, AdamW
TRAINED_RATIO = 1.4  # of a matrix's largest singular value, to a random one's
PROBED_MATRICES, LEAST_PROBED_SIDE, POWER_ITERATIONS = 16, 8, 8


def traits_of(
    tensors: ModuleTensors, optimizers: Sequence[Optimizer] = (), sample: Any = None
) -> Traits:
    """`sample` is one of the dataset's. If the model embeds it, each of its tokens costs a pass."""
    parameters, modules = tensors.parameters(), list(tensors.module.modules())
    tables = [each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    looked_up = sum(each.weight.numel() for each in tables)
    weights = sum(tensors[name].numel() for name in tensors.parameter_names)
    kinds = [type(each) for each in optimizers if type(each) not in MEASURED_OPTIMIZERS]
    cases = [
        (tensors.frozen_names, "some parameters are frozen"),
        (kinds, f"the optimiser is {kinds[0].__name__}" if kinds else ""),
        (len(optimizers) > 1, "there are several optimisers"),
        (any(each.dtype != torch.float32 for each in parameters), "not all weights are float32"),
        (any(each.sparse for each in tables), "some gradients are sparse"),
        (2 * looked_up > weights, "most weights are embeddings"),
    ]
    caveat = next((reason for applies, reason in cases if applies), None)
    if not caveat and _looks_trained(parameters):
        caveat = "the model is pretrained"
    tokens = max(_token_counts(sample), default=1) if tables else 1
    return Traits(caveat, least_flops=6.0 * (weights - looked_up) * tokens)


def _looks_trained(parameters: list[Tensor]) -> bool:
    """Training makes a few singular values stand out from those that a random matrix has."""
    matrices = [each.flatten(1) for each in parameters if each.ndim > 1]
    matrices = [each for each in matrices if min(each.shape) >= LEAST_PROBED_SIDE]
    for matrix in matrices[:: max(len(matrices) // PROBED_MATRICES, 1)]:
        vector = matrix.new_ones(matrix.shape[1]).cumsum(0).sin()
        for _ in range(POWER_ITERATIONS):
            vector = nn.functional.normalize(matrix.T @ (matrix @ vector), dim=0)
        random = matrix.norm() * sum(side**-0.5 for side in matrix.shape)
        if (matrix @ vector).norm() > TRAINED_RATIO * random:
            return True
    return False


def _token_counts(sample: Any) -> Iterable[int]:
    if isinstance(sample, Tensor):
        return [] if sample.is_floating_point() else [sample.numel()]
    if isinstance(sample, list) and sample and isinstance(sample[0], int):
        return [len(sample)]
    parts = sample.values() if isinstance(sample, Mapping) else sample
    is_nested = isinstance(sample, Mapping | tuple | list)
    return [count for each in parts for count in _token_counts(each)] if is_nested else []
