"""A native model's state as a worker's `Replica`."""

from hpcdl.easgd.equalising import Equalise, Equaliser
from hpcdl.native.backends.base import Array, Backend, HostArray


class ArrayReplica:
    """A state that is one array of a back end."""

    def __init__(self, ops: Backend, state: Array, parameter_size: int) -> None:
        self._ops, self._state, self._split = ops, state, parameter_size
        self.equalise: Equalise = Equaliser(ops)
        self._state_mirror = ops.transfer(state)
        self._payload = ops.zeros(state.shape)
        self._payload_mirror = ops.transfer(self._payload)
        self.inbox, self.is_on_gpu = self._payload_mirror.host, ops.device == "cuda"

    def on_device(self, payload: HostArray) -> Array:
        """Valid until the next call of any method."""
        self._payload_mirror.write(payload)
        return self._payload

    def load(self, state: HostArray) -> None:
        self._ops.copy(self._state, self.on_device(state))

    def subtract(self, move: HostArray) -> None:
        amount = self.on_device(move) if self.is_on_gpu else move
        self._ops.add(self._state[: self._split], amount[: self._split], -1.0)

    def move_towards(self, centre: HostArray, alpha: float) -> HostArray:
        state, other, split = self._state, self.on_device(centre), self._split
        self._ops.elastic_move(state[:split], other[:split], alpha)
        if split < state.size:
            self._ops.copy(other[split:], state[split:])
        return self._payload_mirror.read()

    def download(self) -> None:
        self._state_mirror.download()

    def is_downloaded(self) -> bool:
        return self._state_mirror.is_done()

    def downloaded(self) -> HostArray:
        self._state_mirror.wait()
        return self._state_mirror.host
