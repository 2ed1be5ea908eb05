"""The lockstep strategies for groups, whose ranks each hold a shard of the centre.

A rank exchanges with the rank that has the same shard in every other group. The server only says
whether a round counts, so the centre moves in `commit`, once it has said so.
"""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_intdigest

from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.gradients import GradientMember
from hpcdl.easgd.peers import PIECE, PeerMember
from hpcdl.easgd.rounds import Rounds
from hpcdl.easgd.strategy import Replica
from hpcdl.native.backends.base import HostArray


class Holder(PeerMember):
    held: HostArray  # its shard of the centre, as of the last commit
    velocity: HostArray | None = None
    has_result = False  # of a round that the server may yet call off

    def start(self, state: HostArray) -> None:
        self.held[...], self.has_result = state, False
        self.replica.load(self.held)

    def commit(self) -> None:
        if self.has_result:
            self._move_centre()
        self.has_result = False

    def follow_first(self) -> None:
        """Takes the first peer's centre where it differs, as the groups' first weights may."""
        hashes = self.gather(np.array([xxh3_64_intdigest(self.held.data)], np.uint64))
        differs = bool((hashes != hashes[0]).any())
        for start in range(0, len(self.held), PIECE) if differs else ():
            piece = self.held[start : start + PIECE]
            with self._with_peers():
                self._check_peers()
                piece[...] = self.peers.broadcast(piece, 0)
        if self.any_in_group(differs):
            self.replica.load(self.held)

    @abstractmethod
    def _move_centre(self) -> None: ...


class HeldGradients(Holder, GradientMember):
    """Unless it `may_go_back`, as no other group can be lost, it needs no second copy."""

    def __init__(
        self, replica: Replica, codec: Float32Codec, outbox: HostArray, may_go_back: bool
    ) -> None:
        super().__init__(replica, codec, outbox)
        self.held = codec.ops.zeros((codec.size,)) if may_go_back else outbox

    def _move_centre(self) -> None:
        self.held[...] = self.centre()


class HeldRounds(Holder):
    """It is both halves of `rule`, with a sum among the peers between them."""

    def __init__(
        self, replica: Replica, codec: Float32Codec, outbox: HostArray, rule: Rounds
    ) -> None:
        super().__init__(replica, codec, outbox)
        exact = codec.uncompressed()
        self._centre = rule.centre(outbox, exact, 1)
        self._centre.total = outbox  # nothing else uses that from a round's end to its commit
        self._own = rule.member(replica, exact, outbox)
        self._own.share_memory(self._centre)
        self.held, self.velocity = self._centre.state, self._centre.velocity
        self._samples: list[int] = []

    def begin_round(self) -> None:
        self._own.begin_round()

    def end_round(self, samples: int | None, equalise: Callable[[HostArray], None]) -> bool:
        """Sums the groups' changes. Returns whether this rank's own was finite.

        Args:
            samples: What its whole group has trained on, or None if that had no lease.
            equalise: Does so in place to the matrices of a total, with the rest of the group.
        """
        own, total, split = self._own, self._centre.total, self.codec.split
        is_finite, self.distance = own.begin_sum(samples is not None), own.distance
        counts = self.gather(np.array([-1 if samples is None else samples], np.int64)).ravel()
        self._samples = counts[counts >= 0].tolist()
        if self.peers.rank != np.argmax(counts >= 0):
            own.drop_exact()
        self.sum_compressed(total[:split])
        self.sum(total[split:])
        if self._centre.matrices:
            equalise(total)
        return is_finite

    def _move_centre(self) -> None:
        self._centre.step(self._samples)
