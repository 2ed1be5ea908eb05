"""The arithmetic of an exchange, in NumPy: 8-bit and 4-bit codes, and the centre's step."""

from typing import NamedTuple

import numpy as np

from hpcdl.native.backends.base import HostArray

CODED_BLOCK = 256  # numbers that share a scale


class Codes(NamedTuple):
    """Quantised numbers, each a signed integer of `bits` times the scale of its block.

    Their count is even. With 4 bits, a byte holds one number from each half of its block, as 16 *
    first + second + 8. A block with a NaN or an infinity has a scale that is not finite.
    """

    scales: HostArray
    bytes: HostArray  # uint8
    bits: int

    def part(self, numbers: slice) -> "Codes":
        """Returns the codes of a slice, which must start at the start of a block."""
        start, stop, bits = numbers.start, numbers.stop, self.bits
        scales = self.scales[start // CODED_BLOCK : -(-stop // CODED_BLOCK)]
        return Codes(scales, self.bytes[start * bits // 8 : stop * bits // 8], bits)


class OuterStep(NamedTuple):
    rate: float
    velocity_rate: float
    fresh: float  # the share of the velocity that this step replaces
    stale: float
    kept: float


def _blocks(x: HostArray, size: int = CODED_BLOCK) -> list[HostArray]:
    """Returns views with a row per block: one of the full blocks, and one of a shorter last one."""
    whole = len(x) - len(x) % size
    return [each for each in (x[:whole].reshape(-1, size), x[None, whole:]) if each.size]


def quantize(
    x: HostArray, reference: HostArray | None, codes: Codes, alpha: float = 1.0, both: bool = False
) -> None:
    """Quantises alpha * (x - reference) to d. Then reference += d, and if `both`, x -= d."""
    scales, coded = [], []
    for rows in _blocks(alpha * (x if reference is None else x - reference)):
        units = np.abs(rows).max(axis=1, keepdims=True) / (2 ** (codes.bits - 1) - 1)
        levels = np.rint(np.divide(rows, units, np.zeros_like(rows), where=units >= 1e-32))
        first, second = np.hsplit(levels, 2)
        coded.append((levels if codes.bits == 8 else 16 * first + second + 8).ravel())
        scales.append(units.ravel())
    codes.scales[...] = np.concatenate(scales)
    codes.bytes.view(np.int8)[...] = np.nan_to_num(np.concatenate(coded))
    dequantize(codes, None, rounded := np.empty_like(x))
    if reference is not None:
        reference += rounded
    if both:
        x -= rounded


def dequantize(codes: Codes, base: HostArray | None, out: HostArray) -> None:
    """out = base + the coded numbers"""
    levels = codes.bytes.view(np.int8)
    if codes.bits == 4:
        pairs = _blocks(levels, CODED_BLOCK // 2)
        levels = np.concatenate([np.hstack([rows >> 4, (rows & 15) - 8]).ravel() for rows in pairs])
    out[...] = (0 if base is None else base) + levels * codes.scales.repeat(CODED_BLOCK)[: len(out)]


def outer_step(
    centre: HostArray,
    velocity: HostArray | None,
    base: HostArray,
    pushed: HostArray,
    how: OuterStep,
) -> None:
    """Updates the centre for a worker that trained from `base` to `pushed`.

    `base` becomes the worker's new weights, and `pushed` what it must subtract to reach them.
    """
    change = pushed - base
    step = change - how.stale * (centre - base)
    centre += how.rate * step
    if velocity is not None:
        velocity += how.fresh * (step - velocity)
        centre += how.velocity_rate * velocity
    base[...] = centre + how.kept * change
    pushed -= base


def coded_elastic_move(centre: HostArray, base: HostArray, codes: Codes, alpha: float) -> None:
    """Does `elastic_move` on codes, which hold a worker's change from `base`.

    They are overwritten with the worker's pull towards the centre, which is also applied to `base`.
    """
    dequantize(codes, base, base)
    quantize(base, centre, codes, alpha, both=True)


def coded_outer_step(
    centre: HostArray, velocity: HostArray | None, base: HostArray, codes: Codes, how: OuterStep
) -> None:
    """Does `outer_step` on codes, in the same way as `coded_elastic_move`."""
    dequantize(codes, base, move := np.empty_like(base))
    outer_step(centre, velocity, base, move, how)
    quantize(move, None, codes, both=True)
    base += move  # the part of the move lost in rounding, which the worker will not make
