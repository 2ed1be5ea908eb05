"""Elastic averaging (Zhang, Choromanska and LeCun, 2015).

A worker moves towards the centre by the share `alpha` of their distance, and the centre makes the
opposite move.
"""

from dataclasses import dataclass

from hpcdl.config import EasgdSettings, SettingError
from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.pushes import AsyncCentre, AsyncStrategy, Node
from hpcdl.native.backends.base import HostArray


def elastic_strength(settings: EasgdSettings, workers: int) -> float:
    """The alpha to use: the config's, if it is stable, or the mode's default."""
    if settings.mode != "sync":
        return settings.alpha or 0.5
    alpha = settings.alpha or 0.9 / workers
    # A round multiplies the centre's distance from the workers' mean by 1 - (workers + 1) alpha.
    if workers > 1 and (workers + 1) * alpha >= 2:
        raise SettingError(
            "easgd.alpha",
            f"is {alpha}, at which synchronous rounds of {workers} workers diverge. Keep it below "
            f"{2 / (workers + 1):.3g}, or leave it unset for {0.9 / workers:.3g}.",
        )
    return alpha


@dataclass(frozen=True, kw_only=True)
class Elastic(AsyncStrategy):
    def centre(self, state: HostArray, codec: Float32Codec, members: int) -> AsyncCentre:
        return ElasticCentre(state, codec, members, self.alpha)

    def node(self, workers: int, codec: Float32Codec, outbox: HostArray) -> Node:
        return ElasticNode(self.centre(outbox, codec.uncompressed(), workers), codec, outbox)

    def describe(self, workers: int) -> str:
        return f"alpha {self.alpha:.3g}"


class ElasticCentre(AsyncCentre):
    def __init__(self, state: HostArray, codec: Float32Codec, members: int, alpha: float) -> None:
        super().__init__(state, codec, members)
        self._alpha = alpha

    @property
    def copies(self) -> bool:
        """The elastic would throw away half of a lone member's progress."""
        return self.members == 1

    def _exchange(self, parameters: HostArray, payload: HostArray, base: HostArray) -> None:
        self._codec.elastic_move(parameters, payload, self._alpha, base)


class ElasticNode(Node):
    """The server's pull moves the node's centre at once, and each worker at its next exchange.

    If it moved the centre alone, the workers would just drag that back.
    """

    def __init__(self, centre: AsyncCentre, codec: Float32Codec, outbox: HostArray) -> None:
        super().__init__(centre, codec, outbox)
        self._moves_due: dict[int, HostArray] = {}  # workers that are due the same share a buffer
        self._buffers = [codec.ops.zeros((codec.split,)) for _ in range(centre.members + 1)]

    def remove_worker(self, worker: int) -> None:
        super().remove_worker(worker)
        self._moves_due.pop(worker, None)

    def exchange(self, worker: int, payload: HostArray) -> bool:
        parameters, due = payload[: self._codec.split], self._moves_due.pop(worker, None)
        if due is not None:
            self._codec.ops.add(parameters, due, -1.0)
        if not super().exchange(worker, payload):
            return False
        if self.centre.copies:
            parameters[...] = 0
        if due is not None:
            self._codec.ops.add(parameters, due)
        return True

    def _move(self, move: HostArray) -> None:
        super()._move(move)
        in_use = {id(due): due for due in self._moves_due.values()}
        for due in in_use.values():
            self._codec.ops.add(due, move)
        spare = next(each for each in self._buffers if id(each) not in in_use)
        spare[...] = move
        self._moves_due = dict.fromkeys(self._workers, spare) | self._moves_due
