"""A module as a worker's `Replica`. On the host it needs no memory but the worker's outbox."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from hpcdl.easgd.equalising import ITERATIONS, Equalise, Equaliser, Matrix
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.muon import newton_schulz
from hpcdl.torch.tensors import ModuleTensors, evaluating

TINY = 1e-37
PIECE = 1 << 22  # floats in one copy to or from a GPU, so that a batch's can get in between


class ModuleReplica:
    """Its tensors are copied to and from `flat`, which on a CPU is the outbox itself."""

    is_on_gpu = False

    def __init__(self, tensors: ModuleTensors, outbox: HostArray, flat: Tensor | None = None):
        self._tensors, self.inbox, self._host = tensors, outbox, torch.from_numpy(outbox)
        self._flat = self._host if flat is None else flat
        self._views = tensors.views(self._flat)
        is_shard = tensors.layout != tensors.whole_layout  # whose rank is short of memory
        self.equalise: Equalise = Equaliser(host_backend(), 1 if is_shard else None)
        self._parameter_views = [self._views[name] for name in tensors.parameter_names]

    def load(self, state: HostArray) -> None:
        with self._uploaded(state):
            self._tensors.scatter(self._views)
        self._tensors.complete()

    def subtract(self, move: HostArray) -> None:
        with self._uploaded(move):
            for parameter, amount in self._pairs():
                parameter -= amount.to(parameter.device)
        self._tensors.complete()

    def move_towards(self, centre: HostArray, alpha: float) -> HostArray:
        with self._uploaded(centre):
            for parameter, move in self._pairs():
                move.sub_(parameter.to(move.device)).mul_(alpha)
                parameter += move.to(parameter.device)
            self._tensors.gather(self._views, [*self._views][len(self._parameter_views) :])
        self._tensors.complete()
        self._to_host()
        return self.downloaded()

    def download(self) -> None:
        self._tensors.gather(self._views)
        self._to_host()

    def is_downloaded(self) -> bool:
        return True

    def downloaded(self) -> HostArray:
        return self.inbox

    def hold(self, snapshot: HostArray) -> None:
        """For `showing`, until the next payload."""
        with self._uploaded(snapshot):
            pass

    @contextmanager
    def showing(self) -> Iterator[None]:
        """The module is in eval mode, and has swapped its weights for the snapshot's."""
        self._swap()
        try:
            with evaluating(self._tensors.module):
                yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, view in self._views.items():
            held = {name: view.clone()}
            self._tensors.gather(self._views, [name])
            self._tensors.scatter(held)
        self._tensors.complete()
        self._mark_used()

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._tensors.parameters(), self._parameter_views, strict=True)

    @contextmanager
    def _uploaded(self, state: HostArray) -> Iterator[None]:
        self.inbox[...] = state  # NumPy skips this if it is the same memory
        self._to_device()
        yield
        self._mark_used()

    def _to_device(self) -> None:
        pass

    def _to_host(self) -> None:
        pass

    def _mark_used(self) -> None:
        pass


class StagedReplica(ModuleReplica):
    """`flat` is on the GPU. The steps' stream only fills or reads it, and a second one moves it."""

    is_on_gpu = True

    def __init__(self, tensors: ModuleTensors, outbox: HostArray, streams: Any = torch.cuda):
        self._streams, self._device = streams, tensors.device
        super().__init__(tensors, outbox, torch.zeros(len(outbox), device=self._device))
        self._side = streams.Stream(self._device)
        # Blocking, so that a rank that waits for its GPU sleeps instead of spinning.
        self._used, self._copied = streams.Event(), streams.Event(blocking=True)
        self._mark_used()
        self.equalise = self._equalise_on_device

    def _equalise_on_device(self, change: HostArray, matrices: Iterable[Matrix]) -> None:
        flat = torch.from_numpy(change).to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            for matrix in (each.view(flat) for each in matrices):
                x = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
                unit = x / (largest := x.abs().max()).clamp(min=TINY)
                bound = (unit @ unit.T).norm().sqrt().clamp(min=TINY)
                orthogonal = newton_schulz(unit[None] / bound, ITERATIONS)[0]
                x.copy_(orthogonal * (largest * unit.norm() / orthogonal.norm().clamp(min=TINY)))
        torch.from_numpy(change).copy_(flat)

    def is_downloaded(self) -> bool:
        return bool(self._copied.query())

    def downloaded(self) -> HostArray:
        self._copied.synchronize()
        return self.inbox

    def _to_device(self) -> None:
        self._copy(self._flat, self._host)
        self._copied.synchronize()  # the steps that are queued run on meanwhile

    def _to_host(self) -> None:
        self._mark_used()
        self._copy(self._host, self._flat)

    def _mark_used(self) -> None:
        self._used.record(self._streams.current_stream(self._device))

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._side.wait_event(self._used)
        with self._streams.stream(self._side):
            for to, piece in zip(target.split(PIECE), source.split(PIECE), strict=True):
                to.copy_(piece, non_blocking=True)
        self._copied.record(self._side)


def replica_of(tensors: ModuleTensors, outbox: HostArray, cleanup: ExitStack) -> ModuleReplica:
    if tensors.device.type == "cpu":
        return ModuleReplica(tensors, outbox)
    # Pinned where it lies, since it may be memory that the server shares.
    runtime, address = torch.cuda.cudart(), outbox.ctypes.data
    torch.cuda.check_error(runtime.cudaHostRegister(address, outbox.nbytes, 0))
    cleanup.callback(lambda: runtime.cudaHostUnregister(outbox.ctypes.data))  # keeps it alive
    return StagedReplica(tensors, outbox)
