"""How a push and its pull are encoded: the key easgd.wire. Neither needs memory of its own."""

from collections.abc import Iterator

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.backends.reference import ReferenceBackend

PIECE = 1 << 16  # floats, which stay in the cache from one pass over them to the next


class Float32Codec:
    """The state as it is: `split` parameters, then statistics, and `exact` floats at the end."""

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        self.ops, self.size, self.split, self.averaged = ops, size, split, size - exact

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        """Returns the payload, which lies in `outbox`. That may be `state` itself."""
        if state is not outbox:
            outbox[...] = state
        return outbox

    def unpack(self, payload: HostArray, room: HostArray) -> HostArray:
        """The state: the payload itself, or else `room`, at whose start the payload may lie."""
        return payload

    def is_finite(self, payload: HostArray) -> bool:
        return self.ops.all_finite(payload)

    def rest(self, payload: HostArray) -> HostArray:
        """What follows the parameters."""
        return payload[len(payload) - (self.size - self.split) :]

    def elastic_move(self, centre: HostArray, payload: HostArray, alpha: float) -> None:
        """Moves the centre's parameters towards those pushed. The payload gets that move."""
        self.ops.elastic_move(centre, payload[: self.split], alpha)


class Bfloat16Codec(Float32Codec):
    """Parameters as bfloat16, two to a word. Statistics stay whole, as a mean can dwarf its spread.

    No error builds up. The pusher keeps its exact parameters, and the centre makes the very move
    that the pusher will subtract, rounding included.
    """

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        super().__init__(ops, size, split, exact)
        self._piece: HostArray = ops.zeros((PIECE,))
        self._parts = [slice(at, min(at + PIECE, split)) for at in range(0, split, PIECE)]

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        payload = outbox[: (self.split + 1) // 2 + self.size - self.split]
        for part in self._parts:  # only the first can overlap its own halves
            self.ops.narrow(
                state[part] if part.start else state[part].copy(), _halves(payload)[part]
            )
        self.rest(payload)[...] = state[self.split :]
        return payload

    def unpack(self, payload: HostArray, room: HostArray) -> HostArray:
        room[self.split :] = self.rest(payload)
        for part in reversed(self._parts):
            halves = _halves(payload)[part]
            self.ops.widen(halves if part.start else halves.copy(), room[part])
        return room

    def is_finite(self, payload: HostArray) -> bool:
        pieces = (piece for _, piece in self._widened(payload))
        return all(map(self.ops.all_finite, pieces)) and self.ops.all_finite(self.rest(payload))

    def elastic_move(self, centre: HostArray, payload: HostArray, alpha: float) -> None:
        for part, move in self._widened(payload):
            move -= centre[part]
            move *= alpha
            self.ops.narrow(move, _halves(payload)[part])
            self.ops.widen(_halves(payload)[part], move)
            centre[part] += move

    def _widened(self, payload: HostArray) -> Iterator[tuple[slice, HostArray]]:
        for part in self._parts:
            piece = self._piece[: part.stop - part.start]
            self.ops.widen(_halves(payload)[part], piece)
            yield part, piece


def _halves(payload: HostArray) -> HostArray:
    return payload.view(np.int16)


CODECS = {"float32": Float32Codec, "bfloat16": Bfloat16Codec}
