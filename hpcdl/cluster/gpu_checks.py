"""`hpcdl doctor --gpu`: checks every op on the card against NumPy, and times it.

The cases are the calls that a few small models make in a training step on the NumPy back end.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.cluster.findings import Finding
from hpcdl.config import LossSettings, OptimizerSettings, Precision
from hpcdl.data.batchers import Batch, Picks
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends import open_backend
from hpcdl.native.backends.base import Array, Backend, HostArray, LstmArrays, Pick
from hpcdl.native.backends.cuda.comparison import difference
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.layers.base import Capacity
from hpcdl.native.stored import architecture_of
from hpcdl.native.trainer import Trainer

LANES, WIDTH, STEPS, REPEATS = 32, 64, 32, 10
TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 3e-2}
OPS = (
    *("gather", "copy", "matmul", "bias_forward", "bias_backward", "conv_forward", "conv_backward"),
    *("batchnorm_forward", "batchnorm_backward", "batchnorm_pool_forward"),
    *("batchnorm_pool_backward", "pool_forward", "pool_backward", "dropout", "lstm_forward"),
    *("lstm_backward", "clear_padding", "shorten", "cross_entropy", "pointwise_loss", "ctc_loss"),
    *("clamp", "clip_norm", "sgd_step", "adam_step", "elastic_move", "add"),
    *("muon_direction", "gram", "matrix_quadratic", "batched_matmul", "muon_update"),
)
SCRATCH_ARGUMENT = {"ctc_loss": 6, "batchnorm_pool_backward": 0}  # back ends differ in these
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Call(NamedTuple):
    op: str
    before: Arguments
    after: list[HostArray]


def _converted(arguments: Arguments, convert: Callable[[HostArray], Array]) -> Arguments:
    """Converts each array. An array that is passed twice is converted only once."""
    done: dict[int, Array] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in done:
                done[id(value)] = convert(value)
            return done[id(value)]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(visit, value))
        return value

    return visit(arguments[0]), {name: visit(value) for name, value in arguments[1].items()}


def _arrays(op: str, arguments: Arguments) -> Iterator[Array]:
    """The arrays whose contents all back ends must agree on."""
    for place, value in enumerate([*arguments[0], *arguments[1].values()]):
        if isinstance(value, LstmArrays):
            yield from (value.gates, value.old_hidden, value.hidden, value.cell)
        elif place != SCRATCH_ARGUMENT.get(op):
            group = value if isinstance(value, tuple) else [value]
            yield from (each for each in group if hasattr(each, "dtype"))


class _Recorder(ReferenceBackend):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        plain = ReferenceBackend()  # so that an op which calls others is one call
        for op in OPS:
            setattr(self, op, partial(self._record, op, getattr(plain, op)))

    def _record(self, op: str, run: Callable[..., None], *arguments: Any, **options: Any) -> None:
        before = _converted((arguments, options), np.copy)
        run(*arguments, **options)
        after = list(_arrays(op, _converted((arguments, options), np.copy)))
        self.calls.append(_Call(op, before, after))


def _models() -> Iterator[tuple[Schema, list[dict[str, Any]], Batch, OptimizerSettings]]:
    random, classes = np.random.default_rng(0), ("a", "b", "c")
    fused = {"batchnorm": True, "activation": "leaky"}
    pool = random.integers(256, size=(LANES, STEPS // 2, STEPS // 2, 3), dtype=np.uint8)
    images = Picks.of(pool, random.permutation(LANES), [Scaling(np.full(3, 120), np.full(3, 70))])
    images.table[:, Pick.DOWN :] = random.integers(
        [-2, -2, 0, -2, -2, 0], [3, 3, 2, 9, 9, 6], (LANES, 6)
    )
    layers: list[dict[str, Any]] = [
        {"type": "conv2d", "filters": WIDTH, **fused},
        {"type": "maxpool", "size": 2},
        {"type": "conv2d", "filters": WIDTH, "size": 2, "activation": "tanh"},
        {"type": "maxpool", "size": 3, "stride": 1},
        {"type": "dropout"},
    ]
    batch = Batch(images, random.integers(3, size=LANES))
    yield Schema(pool.shape[1:], "classify", classes), layers, batch, OptimizerSettings()

    batch = Batch(random.normal(size=(LANES, WIDTH)), random.normal(size=(LANES, 1)))
    layers = [{"type": "connected", "size": 4 * WIDTH, **fused}]
    yield Schema((WIDTH,), "regress", targets=("y",)), layers, batch, OptimizerSettings(name="adam")

    batch = Batch(random.normal(size=(LANES, WIDTH // 2)), random.integers(3, size=LANES))
    layers = [{"type": "connected", "size": WIDTH // 2}] * 2
    yield Schema((WIDTH // 2,), "classify", classes), layers, batch, OptimizerSettings(name="muon")

    lengths = np.array([STEPS, *random.integers(STEPS // 2, STEPS, LANES - 1)])
    frames = random.normal(size=(STEPS * LANES, 5))
    layers = [
        {"type": "conv1d", "filters": WIDTH, "stride": 2, **fused},
        {"type": "lstm", "size": WIDTH, "bidirectional": True},
    ]
    batch = Batch(frames, lengths=lengths, texts=["ab"] * LANES)
    settings = OptimizerSettings(clip_norm=0.1, clip_delta=0.1)
    yield Schema((5,), "transcribe", classes, kind="utterances"), layers, batch, settings


def _calls(precision: Precision) -> list[_Call]:
    ops, identity = _Recorder(), Scaling.identity()
    for schema, layers, batch, settings in _models():
        spec = ModelSpec(
            (*layers, {"type": "connected"}), schema, identity, identity, longest_text=2
        )
        capacity = Capacity(LANES, len(batch.x) // LANES)
        trainer = Trainer(
            spec, settings, ops, capacity, 1, precision, LossSettings(label_smoothing=0.1)
        )
        trainer.network.state[...] = architecture_of(spec).initial_state(seed=0)
        trainer.network.round_parameters()
        trainer.step(batch, rate=0.1)
        ops.elastic_move(trainer.network.parameters, trainer.network.gradients, 0.5)
    return ops.calls


def _measure(ops: Backend, call: _Call) -> tuple[float, float]:
    """Returns the call's error, and the seconds that it takes on the GPU."""

    def uploaded(values: HostArray) -> Array:
        ops.mirror(array := ops.zeros(values.shape, values.dtype)).write(values)
        return array

    arguments = _converted(call.before, uploaded)
    run = partial(getattr(ops, call.op), *arguments[0], **arguments[1])
    run()
    results = (ops.mirror(each).read() for each in _arrays(call.op, arguments))
    error = max(difference([ours], [true]) for ours, true in zip(results, call.after, strict=True))

    def repeated() -> None:
        for _ in range(REPEATS):
            run()

    replay = ops.replayable(repeated)
    replay()  # a warm-up; the next replay is timed
    replay()
    return error, ops.replay_seconds()() / REPEATS


def check_every_op() -> list[Finding]:
    with closing(open_backend("cuda")) as ops:
        findings = [Finding("GPU", "ok", f"{ops.description}; {ops.software}")]
        findings.append(Finding("hpcdl", "ok", version("hpcdl")))
        for precision, tolerance in TOLERANCES.items():
            if precision == "bfloat16" and not ops.has_bfloat16:
                continue
            calls = _calls(precision)
            for op in OPS:
                errors, times = np.transpose([_measure(ops, c) for c in calls if c.op == op])
                detail = f"{precision:8}  error {errors.max():7.1e}  {times.max() * 1e6:7.1f} us"
                if errors.max() <= tolerance:
                    findings.append(Finding(op, "ok", detail))
                else:
                    cure = "Do not train on this GPU, and please send us this table."
                    findings.append(Finding(op, "failed", detail, cure))
        return findings + [
            Finding("fallback", "warning", "a plain kernel is in use", notice)
            for notice in ops.notices
        ]
