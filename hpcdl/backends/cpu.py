"""The C kernels of kernels/cpu. Products stay with NumPy, which hands them to its BLAS."""

import ctypes
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from hpcdl.backends.base import (
    ACTIVATIONS,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    LstmArrays,
    NormArrays,
    Padding,
    Transcripts,
    Window,
)
from hpcdl.backends.blas import numpy_sgemm
from hpcdl.backends.compiled import CompiledBackend, padding_arguments
from hpcdl.backends.reference import ReferenceBackend
from hpcdl.backends.signatures import Parameter, signatures

INSTRUCTION_SETS = ("generic", "avx2", "avx512")
FEW_ROWS, WIDE, SCRATCH_FLOATS = 32, 128, 1 << 17

# A convolution's tile of patches should fit the L2 cache, yet be tall enough for BLAS.
TILE_FLOATS, LEAST_TILE_ROWS, MOST_TILE_ROWS = 1 << 17, 256, 2048


def instruction_sets() -> list[str]:
    """The builds that are installed and that this processor can run, the fastest last."""
    generic = _library("generic")
    level = generic.vector_level() if generic else -1
    return [name for name in INSTRUCTION_SETS[: level + 1] if _library(name)]


@cache
def _library(instruction_set: str) -> Any:
    spec = importlib.util.find_spec(f"hpcdl.backends._kernels_{instruction_set}")
    sgemm = numpy_sgemm()
    if spec is None or sgemm is None:
        return None
    library = ctypes.CDLL(spec.origin)
    for name, parameters in signatures("cpu").items():
        getattr(library, name).argtypes = [_argument_type(each) for each in parameters]
    library.use_blas(*sgemm)
    return library


class _ArrayArgument:
    """Passes an array's address, in a third of the time that NumPy's `ndpointer` takes."""

    def __init__(self, dtype: np.dtype[np.generic]) -> None:
        self._dtype = dtype

    def from_param(self, array: Array) -> object:
        if array is None:
            return None
        if array.dtype != self._dtype:
            raise TypeError(f"expected an array of {self._dtype}, not of {array.dtype}")
        return ctypes.byref(ctypes.c_char.from_buffer(array))  # refuses one that is not contiguous


class _WindowArgument(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in Window._fields]

    @classmethod
    def from_param(cls, window: Window) -> "_WindowArgument":
        return cls(*window)


def _argument_type(parameter: Parameter) -> object:
    if parameter.is_array:
        return _ArrayArgument(parameter.dtype)
    if parameter.dtype.kind == "V":
        return _WindowArgument
    return np.ctypeslib.as_ctypes_type(parameter.dtype)


class _Tape:
    """Stands in for the library, and notes each call with its arguments already converted."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.calls: list[Callable[[], object]] = []

    def __getattr__(self, kernel: str) -> Callable[..., None]:
        def note(*arguments: object) -> None:
            pairs = zip(getattr(self._library, kernel).argtypes, arguments, strict=True)
            unchecked = self._library[kernel]
            self.calls.append(partial(unchecked, *(kind.from_param(each) for kind, each in pairs)))

        return note

    def __call__(self) -> None:
        for call in self.calls:
            call()


class CpuBackend(CompiledBackend, ReferenceBackend):
    def __init__(self, instruction_set: str) -> None:
        super().__init__()
        self._kernels = _library(instruction_set)
        self.description = f"C kernels, {instruction_set}"
        self._scratch = self.zeros((SCRATCH_FLOATS,))

    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        getattr(self._kernels, kernel)(*arguments)

    def _numpy(self, function: Callable[..., object], *arguments: Array) -> None:
        if isinstance(self._kernels, _Tape):
            self._kernels.calls.append(partial(function, *arguments))
        else:
            function(*arguments)

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Walking the layers in Python would take a third of a small network's step."""
        library, self._kernels = self._kernels, (tape := _Tape(self._kernels))
        try:
            ops()
        finally:
            self._kernels = library
        return tape

    def copy(self, target: Array, source: Array) -> None:
        self._numpy(np.copyto, target, source)

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        a, (rows, columns) = a.T if transpose_a else a, out.shape
        if transpose_b and rows <= FEW_ROWS and min(b.shape) >= WIDE and out.size <= SCRATCH_FLOATS:
            # With AVX-512, OpenBLAS takes a third less time over this product's transpose.
            turned = self._scratch[: out.size].reshape(columns, rows)
            self._numpy(np.matmul, b, a.T, turned)
            self._numpy(np.copyto, out, turned.T)
        else:
            self._numpy(np.matmul, a, b.T if transpose_b else b, out)

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        kind = ACTIVATIONS.index(activation)
        self._kernels.bias_backward(delta, y, bias_gradient, *y.shape, kind)

    def batchnorm_forward(
        self,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        training: bool,
        padding: Padding | None = None,
    ) -> None:
        running = norm.running_mean, norm.running_variance
        arrays = x, y, norm.scale, norm.shift, *running, norm.mean, norm.inverse_deviation
        settings = ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON
        rows = *padding_arguments(len(x), padding), *x.shape
        self._kernels.batchnorm_forward(*arrays, *rows, *settings)

    def batchnorm_backward(
        self,
        delta: Array,
        x: Array,
        y: Array,
        norm: NormArrays,
        activation: Activation,
        padding: Padding | None = None,
    ) -> None:
        gradients = norm.scale_gradient, norm.shift_gradient
        arrays = delta, x, y, norm.scale, norm.mean, norm.inverse_deviation, *gradients
        rows = *padding_arguments(len(x), padding), *x.shape
        self._kernels.batchnorm_backward(*arrays, *rows, ACTIVATIONS.index(activation))

    def conv_workspace(self, window: Window) -> Array:
        rows = min(max(TILE_FLOATS // window.patch_size, LEAST_TILE_ROWS), MOST_TILE_ROWS)
        return self.zeros((rows, window.patch_size))

    def conv_forward(
        self, x: Array, weight: Array, y: Array, window: Window, workspace: Array
    ) -> None:
        self._kernels.conv_forward(x, weight, y, workspace, window, len(weight), len(workspace))

    def conv_backward(
        self,
        x: Array,
        weight: Array,
        dy: Array,
        weight_gradient: Array,
        dx: Array | None,
        window: Window,
        workspace: Array,
    ) -> None:
        arrays = x, weight, dy, weight_gradient, dx, workspace
        self._kernels.conv_backward(*arrays, window, len(weight), len(workspace))

    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        lanes, size = lstm.hidden.shape
        self._kernels.lstm_forward(
            *(lstm.gates, lstm.weight, lstm.transposed, lstm.recurrent),
            *(lstm.input_bias, lstm.hidden_bias),
            *(lstm.hidden, lstm.cell, lstm.old_hidden, lstm.old_cell, y, padding.lengths, reset),
            *(padding.steps, lanes, size, size * reverse, y.shape[1], reverse),
        )

    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        lanes, size = lstm.hidden.shape
        self._kernels.lstm_backward(
            *(lstm.gates, lstm.weight, lstm.old_cell, lstm.hidden_delta, lstm.cell_delta, dy),
            *(padding.lengths, padding.steps, lanes, size, size * reverse, dy.shape[1], reverse),
        )

    def ctc_loss(
        self,
        scores: Array,
        padding: Padding,
        transcripts: Transcripts,
        weights: Array,
        losses: Array,
        delta: Array,
        workspace: Array,
    ) -> None:
        lanes, most_labels = transcripts.labels.shape
        arrays = scores, *transcripts, padding.lengths, weights, losses, delta, workspace
        self._kernels.ctc_loss(*arrays, padding.steps, lanes, scores.shape[1], most_labels)

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        self._kernels.clip_norm(gradients, scalars, gradients.size, limit)

    def all_finite(self, x: Array) -> bool:
        return bool(self._kernels.all_finite(x, x.size))

    def narrow(self, x: Array, halves: Array) -> None:
        self._kernels.narrow(x, halves, x.size)

    def widen(self, halves: Array, x: Array) -> None:
        self._kernels.widen(halves, x, x.size)
