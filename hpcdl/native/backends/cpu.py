"""The back end on the C kernels of kernels/cpu."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hpcdl.native.backends import winograd
from hpcdl.native.backends.base import (
    ACTIVATIONS,
    BFLOAT16,
    NORM_EPSILON,
    NORM_MOMENTUM,
    Activation,
    Array,
    LstmArrays,
    NormCall,
    Padding,
    Transcripts,
    Window,
)
from hpcdl.native.backends.compiled import CompiledBackend, padding_arguments
from hpcdl.native.backends.libraries import library
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.backends.reference.exchanges import Codes, OuterStep
from hpcdl.native.backends.signatures import needs_bfloat16, signatures

INSTRUCTION_SETS = ("generic", "avx2", "avx512")
BFLOAT16_BUILDS = ("bfloat16_widened", "bfloat16_paired")
MOST_SLICES = 32  # as in columns.h
GRADIENT_SLICES, SMALL_WEIGHT = 16, 1 << 14  # as in conv.c
LEAST_WINOGRAD_SPEEDUP = 1.2  # above 1, since the speedup is only an estimate


def instruction_sets() -> list[str]:
    """Returns the installed builds that this processor can run, with the fastest last."""
    generic = library("generic")
    level = generic.vector_level() if generic else -1
    return [name for name in INSTRUCTION_SETS[: level + 1] if library(name)]


def bfloat16_build() -> str | None:
    """Returns the fastest bfloat16 build that this processor can run, if there is one."""
    level = library("generic").bfloat16_level()
    return next((name for name in reversed(BFLOAT16_BUILDS[:level]) if library(name)), None)


def _rounded_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


def _is_dense(array: Array) -> bool:
    return bool(array.flags.c_contiguous and array.flags.writeable and array.size)


def _fits_matmul_kernel(a: Array, b: Array, out: Array) -> bool:
    return (
        a.dtype == b.dtype in (np.float32, BFLOAT16)
        and out.dtype in (np.float32, a.dtype)
        and a.ndim == b.ndim == 2
        and (len(a), b.shape[1], a.shape[1]) == (*out.shape, len(b))
        and not (np.may_share_memory(out, a) or np.may_share_memory(out, b))
    )


class CpuBackend(CompiledBackend, ReferenceBackend):
    emulates_bfloat16 = False

    def __init__(self, instruction_set: str, bfloat16_build: str | None = None) -> None:
        super().__init__()
        self._builds = [library(name) for name in (instruction_set, bfloat16_build) if name]
        self._signatures = signatures("cpu")
        self.description = f"C kernels, {instruction_set}"
        self.has_bfloat16 = bfloat16_build is not None
        self._multiplies_pairs = bfloat16_build == "bfloat16_paired"
        self._tape: list[Callable[[], object]] | None = None

    def _launch(self, kernel: str, threads: int, *arguments: Array | float) -> None:
        self._call(kernel, *arguments)

    def _call(self, kernel: str, *arguments: Array | float) -> None:
        build = self._builds[needs_bfloat16(self._signatures[kernel], arguments)]
        if self._tape is None:
            getattr(build, kernel)(*arguments)
        else:  # converting the arguments now saves doing so at each replay
            pairs = zip(getattr(build, kernel).argtypes, arguments, strict=True)
            self._run_or_record(build[kernel], *(kind.from_param(each) for kind, each in pairs))

    def _run_or_record(self, function: Callable[..., object], *arguments: Array) -> None:
        if self._tape is None:
            function(*arguments)
        else:
            self._tape.append(partial(function, *arguments))

    def _column_sums(self, rows: int, columns: int) -> Array:
        slices = min(math.ceil(rows / 64), MOST_SLICES)
        return self.temporary("sums", (slices, 2, _rounded_up(columns, 16)), np.float64)

    def replayable(self, ops: Callable[[], None]) -> Callable[[], None]:
        """Records the calls. Walking the layers in Python takes a third of a small model's step."""
        calls = self._tape = []
        try:
            ops()
        finally:
            self._tape = None

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def _copy_bytes(self, target: Array, source: Array) -> None:
        self._run_or_record(np.copyto, target, source)

    def matmul(
        self, a: Array, b: Array, out: Array, transpose_a: bool = False, transpose_b: bool = False
    ) -> None:
        left, right = a.T if transpose_a else a, b.T if transpose_b else b
        if not _fits_matmul_kernel(left, right, out) or not all(map(_is_dense, (a, b, out))):
            self._run_or_record(
                super().matmul, left, right, out
            )  # a user's layer may pass any arrays
            return
        results = (out, None) if out.dtype == a.dtype else (None, out)
        self._call("matmul", a, b, *results, *out.shape, len(right), transpose_a, transpose_b)

    def gram(self, x: Array, out: Array, of_columns: bool = False) -> None:
        for matrix, product in zip(x, out, strict=True):
            inner = matrix.shape[not of_columns]
            self._call("gram", matrix, product, len(product), inner, of_columns)

    def bias_backward(
        self, delta: Array, y: Array, bias_gradient: Array, activation: Activation
    ) -> None:
        arrays = delta, y, bias_gradient, self._column_sums(*y.shape)
        self._call("bias_backward", *arrays, *y.shape, ACTIVATIONS.index(activation))

    def _norm_forward(self, call: NormCall, training: bool) -> None:
        x, y, norm, activation, padding, window, choices = call
        self._call(
            "batchnorm_forward",
            *(x, y, choices, norm.scale, norm.shift, norm.running_mean, norm.running_variance),
            *(norm.mean, norm.inverse_deviation, self._column_sums(*x.shape)),
            *(*padding_arguments(window.images, padding), window),
            *(ACTIVATIONS.index(activation), training, NORM_MOMENTUM, NORM_EPSILON),
        )

    def _norm_backward(self, call: NormCall, dy: Array) -> None:
        x, y, norm, activation, padding, window, choices = call
        dx = dy if choices is None else x
        self._call(
            "batchnorm_backward",
            *(dx, dy, x, y, choices, norm.scale, norm.mean, norm.inverse_deviation),
            *(norm.scale_gradient, norm.shift_gradient, self._column_sums(*x.shape)),
            *(*padding_arguments(window.images, padding), window, ACTIVATIONS.index(activation)),
        )

    def _conv_forward(self, x: Array, weight: Array, y: Array, window: Window) -> None:
        if self._uses_winograd(window, weight):
            self._winograd("winograd_convolve", x, weight, y, window, len(weight), False)
        else:
            self._call("conv_forward", x, weight, y, window, len(weight))

    def _conv_backward(
        self, x: Array, weight: Array, dy: Array, dw: Array, dx: Array | None, window: Window
    ) -> None:
        filters = len(weight)
        if self._uses_winograd(window, weight):
            self._winograd("winograd_weight_gradient", x, dy, dw, window, filters)
            if dx is not None:
                backward = winograd.backward_window(window, filters)
                self._winograd("winograd_convolve", dy, weight, dx, backward, window.channels, True)
            return
        slices = self.temporary("slices", (GRADIENT_SLICES, min(weight.size, SMALL_WEIGHT)))
        self._call("conv_weight_gradient", x, dy, dw, slices, window, filters)
        if dx is not None:
            self._call("conv_input_gradient", dy, weight, dx, window, filters)

    def _uses_winograd(self, window: Window, weight: Array) -> bool:
        """Winograd computes in float32, so it must gain more where bfloat16 is twice as fast."""
        handicap = 2 if self._multiplies_pairs and weight.dtype == BFLOAT16 else 1
        return winograd.speedup(window, len(weight)) >= handicap * LEAST_WINOGRAD_SPEEDUP

    def _winograd(
        self, kernel: str, a: Array, b: Array, out: Array, w: Window, filters: int, *flags: bool
    ) -> None:
        tiles, columns, sizes = winograd.pieces(w, filters)
        scratch = [self.temporary(f"transformed {i}", (size,)) for i, size in enumerate(sizes)]
        wide = [
            self.temporary(f"widened {i}", each.shape) if each.dtype == BFLOAT16 else each
            for i, each in enumerate((a, b, out))
        ]
        if a.dtype == BFLOAT16:
            self.copy(wide[0], a)
            self.copy(wide[1], b)
        self._call(kernel, *wide, *scratch, w, filters, tiles, columns, *flags)
        if out.dtype == BFLOAT16:
            self.copy(out, wide[2])

    def _packed(self, weight: Array) -> Array:
        return self.temporary("packed", tuple(_rounded_up(side, 64) for side in weight.shape))

    def lstm_forward(
        self, lstm: LstmArrays, y: Array, padding: Padding, reset: Array | None, reverse: bool
    ) -> None:
        lanes, size = lstm.hidden.shape
        self._call(
            "lstm_forward",
            *(lstm.gates, lstm.weight, self._packed(lstm.weight), lstm.recurrent),
            *(lstm.input_bias, lstm.hidden_bias),
            *(lstm.hidden, lstm.cell, lstm.old_hidden, lstm.old_cell, y, padding.lengths, reset),
            *(padding.steps, lanes, size, size * reverse, y.shape[1], reverse),
        )

    def lstm_backward(self, lstm: LstmArrays, dy: Array, padding: Padding, reverse: bool) -> None:
        lanes, size = lstm.hidden.shape
        self._call(
            "lstm_backward",
            *(lstm.gates, lstm.weight, self._packed(lstm.weight), lstm.old_cell),
            *(lstm.hidden_delta, lstm.cell_delta, dy),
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
        self._call("ctc_loss", *arrays, padding.steps, lanes, scores.shape[1], most_labels)

    def clip_norm(self, gradients: Array, scalars: Array, limit: float) -> None:
        self._call("clip_norm", gradients, scalars, gradients.size, limit)

    def muon_direction(
        self,
        gradients: Array,
        velocity: Array,
        scalars: Array,
        starts: Array,
        directions: Array,
        momentum: float,
    ) -> None:
        arrays = gradients, velocity, scalars, starts, directions
        self._call("muon_direction", *arrays, len(starts), directions[0].size, momentum)

    def quantize(
        self,
        x: Array,
        reference: Array | None,
        codes: Codes,
        alpha: float = 1.0,
        both: bool = False,
    ) -> None:
        self._call("quantize", x, reference, *codes[:2], len(x), codes.bits, alpha, both)

    def dequantize(self, codes: Codes, base: Array | None, out: Array) -> None:
        self._call("dequantize", *codes[:2], base, out, len(out), codes.bits)

    def outer_step(
        self, centre: Array, velocity: Array | None, base: Array, pushed: Array, how: OuterStep
    ) -> None:
        self._call("outer_step", centre, velocity, base, pushed, len(centre), *how)

    def coded_elastic_move(self, centre: Array, base: Array, codes: Codes, alpha: float) -> None:
        self._call("coded_elastic_move", centre, base, *codes[:2], len(base), codes.bits, alpha)

    def coded_outer_step(
        self, centre: Array, velocity: Array | None, base: Array, codes: Codes, how: OuterStep
    ) -> None:
        arrays = centre, velocity, base, *codes[:2]
        self._call("coded_outer_step", *arrays, len(base), codes.bits, *how)

    def all_finite(self, x: Array) -> bool:
        return not x.size or bool(self._builds[0].all_finite(x, x.size))
