"""PyTorch's switches for precision and determinism, set for a block and then put back."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

# Since PyTorch 2.9 each of these has an `fp32_precision`, beside the two older switches.
_GPU_OPS = "cuda.matmul", "cudnn.conv", "cudnn.rnn"
_CPU_OPS = "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"


@contextmanager
def float32_products(tf32: bool = False) -> Iterator[None]:
    """Sets whether a GPU may round float32 inputs to TF32, as cuDNN does by default."""
    backends = torch.backends
    paths = (*_GPU_OPS, *_CPU_OPS) if hasattr(backends, "fp32_precision") else ()
    ops = {path: attrgetter(path)(backends) for path in paths}
    with ExitStack() as undo:
        for op in ops.values():
            undo.callback(setattr, op, "fp32_precision", op.fp32_precision)
        # The older switches cannot be read once a program has set the newer ones against them.
        matmul, cudnn = "highest", True
        with suppress(RuntimeError):
            matmul = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            cudnn = backends.cudnn.allow_tf32
        undo.callback(torch.set_float32_matmul_precision, matmul)
        undo.callback(setattr, backends.cudnn, "allow_tf32", cudnn)

        torch.set_float32_matmul_precision("highest")
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = tf32
        for path, op in ops.items():
            op.fp32_precision = "tf32" if tf32 and path in _GPU_OPS else "ieee"
        yield


@contextmanager
def scoring(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast and no TF32, whatever the caller has switched on."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), float32_products():
        yield


@contextmanager
def deterministic() -> Iterator[None]:
    """An op that has no deterministic form then raises an error that names it."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older PyTorch insists on it
    cudnn = torch.backends.cudnn
    with ExitStack() as undo:
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        # Timing the algorithms could choose another one in each run.
        for name, value in ("benchmark", False), ("deterministic", True):
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        yield


@contextmanager
def recurrent_layers_outside_autocast(module: nn.Module) -> Iterator[None]:
    """Keeps each RNN, LSTM and GRU in the type of its weights.

    Under autocast, cuDNN runs them in float16 even if bfloat16 was asked for (see PyTorch's
    AutocastRNN.cpp). Without loss scaling their small gradients would then be lost.
    """
    with ExitStack() as undo:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                undo.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(_without_autocast, layer, layer.forward)
        yield


def _without_autocast(
    layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    weight = next(layer.parameters())

    def cast(value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return value.to(weight.dtype)
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(weight.dtype)
        return tuple(map(cast, value)) if type(value) in (tuple, list) else value

    with torch.autocast(weight.device.type, enabled=False):
        return forward(*cast(arguments), **{name: cast(each) for name, each in keywords.items()})
