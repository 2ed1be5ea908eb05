"""How a push and its pull are encoded: the key easgd.wire."""

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.backends.reference import ReferenceBackend


class Float32Codec:
    """The state as it is: `split` parameters, then running statistics."""

    def __init__(self, ops: ReferenceBackend, size: int, split: int) -> None:
        self.ops, self.split = ops, split

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        """Returns the payload, which lies in `outbox`."""
        outbox[...] = state
        return outbox

    def unpack(self, payload: HostArray) -> HostArray:
        """Valid until the next call."""
        return payload

    def elastic_move(
        self, centre: HostArray, pushed: HostArray, alpha: float, payload: HostArray
    ) -> None:
        """Moves the centre's parameters towards those unpacked. The payload gets that move."""
        self.ops.elastic_move(centre, pushed, alpha)


class Bfloat16Codec(Float32Codec):
    """Parameters as bfloat16, two to a word. Statistics stay whole, as a mean can dwarf its spread.

    No error builds up. The pusher keeps its exact parameters, and the centre makes the very move
    that the pusher will subtract, rounding included.
    """

    def __init__(self, ops: ReferenceBackend, size: int, split: int) -> None:
        super().__init__(ops, size, split)
        self._unpacked: HostArray = ops.zeros((size,))
        self._words = (split + 1) // 2

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        payload = outbox[: self._words + len(state) - self.split]
        self.ops.narrow(state[: self.split], self._halves(payload))
        payload[self._words :] = state[self.split :]
        return payload

    def unpack(self, payload: HostArray) -> HostArray:
        self.ops.widen(self._halves(payload), self._unpacked[: self.split])
        self._unpacked[self.split :] = payload[self._words :]
        return self._unpacked

    def elastic_move(
        self, centre: HostArray, pushed: HostArray, alpha: float, payload: HostArray
    ) -> None:
        move = pushed
        move -= centre
        move *= alpha
        self.ops.narrow(move, self._halves(payload))
        self.ops.widen(self._halves(payload), move)
        centre += move

    def _halves(self, payload: HostArray) -> HostArray:
        return payload.view(np.int16)[: self.split]


CODECS = {"float32": Float32Codec, "bfloat16": Bfloat16Codec}
