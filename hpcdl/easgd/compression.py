"""How a push and its pull are encoded: the key easgd.wire."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np

from hpcdl.native.backends.base import HostArray
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.backends.reference.exchanges import CODED_BLOCK, Codes, OuterStep

PIECE = 1 << 15  # floats, which stay in the cache from one pass over them to the next


class Float32Codec:
    """The state as it is: `split` parameters, then statistics, and `exact` floats at the end.

    A member, which is a worker or a leader, packs its pushes and unpacks its pulls. Its hub works
    on a push in place. `base` is what the hub knows of that member's parameters, if it keeps that.
    """

    sends_changes: ClassVar = False

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        self.ops, self.size, self.split, self.averaged = ops, size, split, size - exact
        self._words = split  # the floats of a payload that hold the parameters
        self._parts = [slice(at, min(at + PIECE, split)) for at in range(0, split, PIECE)]

    @property
    def payload_size(self) -> int:
        return self._words + self.size - self.split

    @property
    def for_sums(self) -> "Int8Codec | None":
        """Itself, if it narrows the sums of a round."""
        return self if isinstance(self, Int8Codec) else None

    def rest(self, payload: HostArray) -> HostArray:
        """What follows the parameters. It always travels whole, as a mean can dwarf its spread."""
        return payload[self._words : self.payload_size]

    def start(self, state: HostArray) -> None:
        """Before the first `pack` or `follow`, with the state that both ends have."""

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        """Returns the payload, which lies in `outbox`. That may be `state` itself."""
        if state is not outbox:
            outbox[...] = state
        return outbox

    def unpack(self, payload: HostArray, room: HostArray) -> HostArray:
        """A pull's move: the payload itself, or else `room`, at whose start the payload may lie."""
        return payload

    def follow(self, payload: HostArray, room: HostArray) -> HostArray:
        """The same for the state that the other end has packed."""
        return self.unpack(payload, room)

    def is_finite(self, payload: HostArray) -> bool:
        return self.ops.all_finite(payload)

    def pushed(self, payload: HostArray, base: HostArray) -> Iterator[tuple[slice, HostArray]]:
        """The member's parameters, piece by piece. Each piece may be overwritten."""
        return ((part, payload[part]) for part in self._parts)

    def elastic_move(
        self, centre: HostArray, payload: HostArray, alpha: float, base: HostArray
    ) -> None:
        """Moves the centre's parameters towards those pushed. The payload gets that move."""
        self.ops.elastic_move(centre, payload[: self.split], alpha)

    def outer_step(
        self,
        centre: HostArray,
        velocity: HostArray | None,
        payload: HostArray,
        base: HostArray,
        how: OuterStep,
    ) -> None:
        """The same for the centre's optimiser. `base` becomes where the member restarts."""
        for part, pushed in self.pushed(payload, base):
            own = None if velocity is None else velocity[part]
            self.ops.outer_step(centre[part], own, base[part], pushed, how)
            self._reply(pushed, payload, part)

    def _reply(self, move: HostArray, payload: HostArray, part: slice) -> None:
        """Puts a piece from `pushed` back into the payload."""

    @cached_property
    def _piece(self) -> HostArray:
        piece: HostArray = self.ops.zeros((PIECE,))
        return piece


class Bfloat16Codec(Float32Codec):
    """Parameters as bfloat16, two to a word.

    No error builds up. The pusher keeps its exact parameters, and the centre makes the very move
    that the pusher will subtract, rounding included.
    """

    def __init__(self, ops: ReferenceBackend, size: int, split: int, exact: int = 0) -> None:
        super().__init__(ops, size, split, exact)
        self._words = (split + 1) // 2

    def pack(self, state: HostArray, outbox: HostArray) -> HostArray:
        payload = outbox[: self.payload_size]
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
        pieces = (piece for _, piece in self.pushed(payload, NO_BASE))
        return all(map(self.ops.all_finite, pieces)) and self.ops.all_finite(self.rest(payload))

    def pushed(self, payload: HostArray, base: HostArray) -> Iterator[tuple[slice, HostArray]]:
        for part in self._parts:
            piece = self._piece[: part.stop - part.start]
            self.ops.widen(_halves(payload)[part], piece)
            yield part, piece

    def _reply(self, move: HostArray, payload: HostArray, part: slice) -> None:
        self.ops.narrow(move, _halves(payload)[part])

    def elastic_move(
        self, centre: HostArray, payload: HostArray, alpha: float, base: HostArray
    ) -> None:
        for part, move in self.pushed(payload, base):
            move -= centre[part]
            move *= alpha
            self._reply(move, payload, part)
            self.ops.widen(_halves(payload)[part], move)
            centre[part] += move


def _halves(payload: HostArray) -> HostArray:
    return payload.view(np.int16)


class Int8Codec(Float32Codec):
    """Parameters as their change from a base that both ends keep, in small integers.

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

    def follow(self, payload: HostArray, room: HostArray) -> HostArray:
        self.ops.dequantize(self._codes(payload), self._base, self._base)
        room[self.split :] = self.rest(payload)
        room[: self.split] = self._base
        return room

    def is_finite(self, payload: HostArray) -> bool:
        return all(map(self.ops.all_finite, (payload[: self._blocks], self.rest(payload))))

    def pushed(self, payload: HostArray, base: HostArray) -> Iterator[tuple[slice, HostArray]]:
        codes = self._codes(payload)
        for part in self._parts:
            piece = self._piece[: part.stop - part.start]
            self.ops.dequantize(codes.part(part), base[part], piece)
            yield part, piece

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
        how: OuterStep,
    ) -> None:
        self.ops.coded_outer_step(centre, velocity, base, self._codes(payload), how)

    # In a round, each rank of the tree sends on the sum of its own share and its children's.

    def pack_sum(self, total: HostArray) -> HostArray:
        self.ops.add(self._unsent, total[: self.split])
        self.ops.quantize(self._unsent, None, self._codes(self.room), both=True)
        self.rest(self.room)[...] = total[self.split :]
        return self.room

    def add_sum(self, payload: HostArray, total: HostArray) -> None:
        self.ops.dequantize(self._codes(payload), total[: self.split], total[: self.split])
        total[self.split :] += self.rest(payload)

    @cached_property
    def room(self) -> HostArray:
        """For one payload."""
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


NO_BASE: HostArray = np.zeros(0, np.float32)
CODECS = {"float32": Float32Codec, "bfloat16": Bfloat16Codec, "int8": Int8Codec, "int4": Int4Codec}
