"""How a push and its pull are encoded: the key easgd.wire."""

from functools import cached_property
from typing import ClassVar

import numpy as np

from hpcdl.native.backends.base import HostArray
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.backends.reference.exchanges import CODED_BLOCK, Codes, OuterStep

NO_BASE: HostArray = np.zeros(0, np.float32)


class Float32Codec:
    """Sends the state as it is: `split` parameters, then statistics, then `exact` floats.

    A member, which is a worker or a leader, packs its pushes and unpacks its pulls. The rank that
    it pushes to works on a push in place. `base` is that rank's record of the member's parameters,
    if it keeps one.
    """

    sends_changes: ClassVar = False

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        self.ops, self.size, self.split, self.averaged = ops, size, split, size - exact
        self._words = split  # the floats of a payload that hold the parameters

    @property
    def payload_size(self) -> int:
        return self._words + self.size - self.split

    def uncompressed(self) -> "Float32Codec":
        return Float32Codec(self.ops, self.size, self.split, self.size - self.averaged)

    def rest(self, payload: HostArray) -> HostArray:
        """What follows the parameters. It always travels whole, as a mean can dwarf its spread."""
        return payload[self._words : self.payload_size]

    def start(self, state: HostArray) -> None:
        """Takes the state that both ends have, before the first `pack`."""

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        """Returns the payload, which lies in `outbox`. That may be `state` itself."""
        if state is not outbox:
            outbox[...] = state
        return outbox

    def unpack(self, payload: HostArray, room: HostArray) -> HostArray:
        """Returns a pull's move: the payload itself, or `room`, at whose start that may lie."""
        return payload

    def is_finite(self, payload: HostArray) -> bool:
        return self.ops.all_finite(payload)

    def read_push(self, payload: HostArray, base: HostArray, into: HostArray) -> None:
        """Writes the member's parameters to `into`, which may be `base`."""
        into[...] = payload[: self.split]

    def elastic_move(
        self, centre: HostArray, payload: HostArray, alpha: float, base: HostArray
    ) -> None:
        """Moves the centre's parameters towards those pushed, and leaves the move in `payload`."""
        self.ops.elastic_move(centre, payload[: self.split], alpha)

    def outer_step(
        self,
        centre: HostArray,
        velocity: HostArray | None,
        payload: HostArray,
        base: HostArray,
        step: OuterStep,
    ) -> None:
        """The same for the centre's optimiser. `base` becomes where the member restarts."""
        self.ops.outer_step(centre, velocity, base, payload[: self.split], step)

    def pack_sum(self, total: HostArray) -> HostArray:
        """The payload for a sum of changes or gradients. It is valid until the next call."""
        return total

    def add_sum(self, payload: HostArray, total: HostArray) -> None:
        self.ops.add(total, payload)


class Int8Codec(Float32Codec):
    """Sends parameters as their change from a base that both ends keep, in small integers.

    Both add to the base only what was sent, so what rounding left out goes with the next change.
    That is error feedback. A payload is the blocks' scales, the integers, and then the rest.
    """

    sends_changes: ClassVar = True
    bits: ClassVar[int] = 8

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        super().__init__(ops, size, split, exact)
        self._blocks = -(-split // CODED_BLOCK)
        self._words = self._blocks + -(-split * self.bits // 32)

    def start(self, state: HostArray) -> None:
        self._base = self.ops.zeros((self.split,))
        self._base[...] = state[: self.split]

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        self.ops.quantize(state[: self.split], self._base, self._codes(self.room))
        self.rest(self.room)[...] = state[self.split :]
        outbox[: self.payload_size] = self.room
        return outbox[: self.payload_size]

    def unpack(self, payload: HostArray, room: HostArray) -> HostArray:
        self.room[...] = payload[: self.payload_size]
        self.ops.dequantize(self._codes(self.room), None, room[: self.split])
        self.ops.add(self._base, room[: self.split], -1.0)
        return room

    def is_finite(self, payload: HostArray) -> bool:
        return all(map(self.ops.all_finite, (payload[: self._blocks], self.rest(payload))))

    def read_push(self, payload: HostArray, base: HostArray, into: HostArray) -> None:
        self.ops.dequantize(self._codes(payload), base, into)

    def elastic_move(
        self, centre: HostArray, payload: HostArray, alpha: float, base: HostArray
    ) -> None:
        self.ops.coded_elastic_move(centre, base, self._codes(payload), alpha)

    def outer_step(
        self,
        centre: HostArray,
        velocity: HostArray | None,
        payload: HostArray,
        base: HostArray,
        step: OuterStep,
    ) -> None:
        self.ops.coded_outer_step(centre, velocity, base, self._codes(payload), step)

    def pack_sum(self, total: HostArray) -> HostArray:
        self.ops.add(self._unsent, total[: self.split])
        self.ops.quantize(self._unsent, None, self._codes(self.room), both=True)
        if not self.ops.all_finite(self.room[: self._blocks]):  # GradScaler goes on after that
            self._unsent[...] = 0
        self.rest(self.room)[...] = total[self.split :]
        return self.room

    def add_sum(self, payload: HostArray, total: HostArray) -> None:
        self.ops.dequantize(self._codes(payload), total[: self.split], total[: self.split])
        total[self.split :] += self.rest(payload)

    @cached_property
    def room(self) -> HostArray:
        """Memory for one payload."""
        room: HostArray = self.ops.zeros((self.payload_size,))
        return room

    @cached_property
    def _unsent(self) -> HostArray:
        unsent: HostArray = self.ops.zeros((self.split,))
        return unsent

    def _codes(self, payload: HostArray) -> Codes:
        integers = payload[self._blocks :].view(np.uint8)[: self.split * self.bits // 8]
        return Codes(payload[: self._blocks], integers, self.bits)


class Int4Codec(Int8Codec):
    bits: ClassVar[int] = 4


CODECS = {"float32": Float32Codec, "int8": Int8Codec, "int4": Int4Codec}
