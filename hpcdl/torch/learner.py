"""What a worker does with a module, whoever's loop trains it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer

from hpcdl.checkpoint.fingerprint import IF_RECORDED, Fingerprint, first_difference
from hpcdl.checkpoint.model import NamedArrays
from hpcdl.easgd.gradients import GradientMember
from hpcdl.engine.job import Job
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.averaging import ModuleAverager
from hpcdl.torch.devices import hardware_of
from hpcdl.torch.numerics import deterministic
from hpcdl.torch.replica import ModuleReplica, replica_of
from hpcdl.torch.tensors import ModuleTensors
from hpcdl.torch.trees import to_arrays


class ModuleLearner(ABC):
    def __init__(
        self, tensors: ModuleTensors, optimizers: Sequence[Optimizer], job: Job, cleanup: ExitStack
    ) -> None:
        if job.config.train.repeatable:
            cleanup.enter_context(deterministic())
        self._tensors, self._cleanup = tensors, cleanup
        self._optimizers = optimizers
        self._averager: ModuleAverager | None = None
        self._spans_nodes = len(job.nodes) > 1
        self.hardware = hardware_of(tensors.device)
        self.notices: list[str] = []

    def replica(self, outbox: HostArray) -> ModuleReplica:
        self._replica = replica_of(self._tensors, outbox, self._cleanup)
        return self._replica

    def averager(self, member: GradientMember) -> ModuleAverager:
        # Between one node's CPUs a sum is all computing, and a thread for it would slow the pass.
        overlaps = self._spans_nodes or self._tensors.device.type != "cpu"
        self._averager = ModuleAverager(
            self._tensors, self._optimizers, member, overlaps, self._cleanup
        )
        return self._averager

    def arm(self, ends_step: bool) -> None:
        """Before each batch. Gradients that are still being accumulated need no average yet."""
        if self._averager:
            self._averager.is_armed = ends_step

    def load_snapshot(self, state: HostArray) -> None:
        self._replica.hold(state)

    def private_state(self) -> NamedArrays:
        try:
            yield from to_arrays(self._tree(), "an optimiser's state").items()
        except UserError as error:  # the centre must be saved all the same
            self.notices.append(f"{error} It will start afresh.")

    @abstractmethod
    def _tree(self) -> dict[str, Any]:
        """What a worker needs to resume, beside the weights."""


def check_same(fingerprint: Fingerprint, job: Job) -> None:
    theirs = {k: v for k, v in job.fingerprint.items() if not k.startswith(IF_RECORDED)}
    if difference := first_difference(fingerprint, theirs):
        raise UserError(
            f"it has not built what rank {int(bool(job.groups))} has: {difference}. All ranks "
            "must build the same model and dataset, so seed whatever is random in them, compute "
            "frozen parameters on the CPU, and leave out any split by rank."
        )
