"""`hpcdl.check_layer`: a layer's contract, and its gradients against finite differences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hpcdl.config import parse_table
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray, Padding
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.layers.base import Capacity, Layer, Pass, Slot, is_built_in
from hpcdl.native.layers.chain import Sequential
from hpcdl.native.layers.registry import build_layer

LANES, STEPS, OUTPUTS, DIRECTIONS = 4, 6, 3, 4
# The first suits float64 and kinks. The others are for a layer that rounds to float32 inside.
STEP_SIZES = 1e-7, 1e-9, 1e-5, 1e-3
TOLERANCE = 2e-3


def check_layer(
    layer: type[Layer] | str | Mapping[str, Any],
    shape: Sequence[int] = (5,),
    kind: str = "samples",
    **options: Any,
) -> dict[str, float]:
    """Checks that a layer keeps the rules, and compares its gradients with finite differences.

    Args:
        layer: A layer's class, its registered name, or its table from a config.
        shape: The shape of one input row.
        kind: The kind of data: "samples", "recordings" or "utterances".
        **options: The layer's options, as in a config.

    Returns:
        The relative error of the input's gradient, as "dx", and of each parameter's, by name.

    Raises:
        UserError: If the layer breaks a rule or has a wrong gradient. The message names the fault.
    """
    slot = Slot("layer", tuple(shape), OUTPUTS, kind)
    if isinstance(layer, type):
        return _checked(layer(parse_table(layer.Options, options, "layer."), slot))
    table = {"type": layer} if isinstance(layer, str) else layer
    return _checked(build_layer({**table, **options}, slot))


def own_layer_faults(chain: Sequential) -> Iterator[str]:
    """Checks each kind of the user's layers in `chain`, and yields a warning for each fault."""
    own = {
        (type(each), repr(each.options)): each
        for each in reversed([*chain.walk()])
        if not is_built_in(each)
    }
    for layer in own.values():
        parts = layer.walk() if isinstance(layer, Sequential) else ()
        if not all(each.exact_gradients for each in (layer, *parts)):
            continue
        try:
            _checked(type(layer)(layer.options, layer.slot))
        except UserError as error:
            yield f"{layer.slot.key}: {error} If that is intended, set exact_gradients = False."
        except Exception as error:  # training will show whether it also fails on its own back end
            yield f"{layer.slot.key} cannot be checked in float64 on NumPy: {error!r}."


class _Harness:
    """One layer in float64, on a batch that has padding if it is of sequences."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self._random = layer, np.random.default_rng(0)
        layer.ops, steps = ReferenceBackend(np.float64), 1
        self._batch = Pass(True, LANES, np.zeros(1, np.int32))
        if layer.slot.kind != "samples":
            steps = next(STEPS << n for n in range(20) if layer.output_steps(STEPS << n) > 1)
            padding = Padding(np.int32(steps) - np.arange(LANES, dtype=np.int32), steps)
            self._batch = self._batch._replace(
                rows=LANES * steps, padding=padding, reset=np.ones(LANES, np.int32)
            )
        for tensor in layer.tensors.values():
            tensor.value = np.full(
                tensor.shape, tensor.initialise(self._random, tensor.shape), float
            )
            if tensor.trainable:  # a gain of 1 or a weight of 0 would hide a fault
                tensor.value += 0.1 * (tensor.value.std() or 1) * self.noise(tensor.shape)
                tensor.gradient = np.zeros(tensor.shape)
        layer.allocate(Capacity(LANES, steps))
        self._output = layer.output_pass(self._batch)
        self.x = self.masked(self.noise((self._batch.rows, *layer.input_shape)))
        self._dy = self.masked(self.noise((self._output.rows, *layer.output_shape)), self._output)
        self.parameters = {name: each for name, each in layer.tensors.items() if each.trainable}

    def noise(self, shape: tuple[int, ...]) -> HostArray:
        return self._random.normal(size=shape)

    def masked(self, array: HostArray, at: Pass | None = None) -> HostArray:
        """Returns `array`, with its padding set to 0."""
        if padding := (at or self._batch).padding:
            self.layer.ops.clear_padding(array, padding)
        return array

    def forward(self, stale: float = 0.0) -> HostArray:
        y = np.full(self._dy.shape, stale)
        self.layer.forward(self.x, y, self._batch)
        return self.masked(y, self._output)

    def loss(self) -> float:
        return float(np.vdot(self.forward(), self._dy))

    def gradients(self, stale: float, with_dx: bool = True) -> dict[str, HostArray]:
        """Runs the backward pass, with its outputs set to `stale` beforehand."""
        for tensor in self.parameters.values():
            tensor.gradient[...] = stale
        dx = np.full(self.x.shape, stale) if with_dx else None
        self.layer.backward(self.x, self.forward(), self._dy.copy(), dx, self._batch)
        found = {name: each.gradient.copy() for name, each in self.parameters.items()}
        return found if dx is None else {"dx": self.masked(dx)} | found


def _checked(layer: Layer) -> dict[str, float]:
    harness, title = _Harness(layer), type(layer).__name__
    x, y = harness.x.copy(), harness.forward()
    rules = {
        "changes x": np.array_equal(x, harness.x),
        "gives values that are not finite": np.isfinite(y).all(),
        "is random, but is not seeded by batch.key": np.allclose(y, harness.forward()),
        "does not overwrite all of y": np.allclose(y, harness.forward(stale=7.0)),
    }
    for fault, holds in rules.items():
        if not holds:
            raise UserError(f"{title}.forward {fault}.")
    found = harness.gradients(stale=0.0)
    if not np.array_equal(x, harness.x):
        raise UserError(f"{title}.backward changes x.")
    for fault, again in (
        ("does not overwrite", harness.gradients(stale=7.0)),
        ("gives a different gradient when dx is None, for", harness.gradients(0.0, with_dx=False)),
    ):
        for name in again:
            if not np.allclose(found[name], again[name]):
                raise UserError(f"{title}.backward {fault} {name}.")

    floor = 1e-4 * max(float(np.linalg.norm(each)) for each in (y, *found.values())) + 1e-30
    errors = {name: _error(harness, name, gradient, floor) for name, gradient in found.items()}
    if wrong := [f"{k} by {error:.2g}" for k, error in errors.items() if not error < TOLERANCE]:
        raise UserError(
            f"{title}.backward differs from finite differences, as a share of the gradient: "
            f"{', '.join(wrong)}."
        )
    return errors


def _error(harness: _Harness, name: str, gradient: HostArray, floor: float) -> float:
    """Returns the relative error along random directions, so that size costs no extra passes."""
    values = harness.x if name == "dx" else harness.parameters[name].value
    directions = [harness.noise(values.shape) for _ in range(DIRECTIONS)]
    directions = [harness.masked(each) if name == "dx" else each for each in directions]
    claimed, start = np.array([np.vdot(gradient, each) for each in directions]), values.copy()

    def loss_at(move: HostArray) -> float:
        values[...] = start + move
        return harness.loss()

    best = np.inf
    for step in STEP_SIZES:
        changes = [loss_at(step * each) - loss_at(-step * each) for each in directions]
        seen = np.array(changes) / (2 * step)
        size = max(float(np.linalg.norm(seen)), float(np.linalg.norm(gradient)), floor)
        if (best := min(best, float(np.linalg.norm(claimed - seen) / size))) < TOLERANCE:
            break
    values[...] = start
    return best
