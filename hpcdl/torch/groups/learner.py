"""The learner of a script, on one rank of a group."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace as changed

from hpcdl.checkpoint.model import MODEL, VELOCITY, share_frozen, shared_frozen
from hpcdl.checkpoint.optimizers import name_in_shards, save_optimizer, shard_rows
from hpcdl.checkpoint.shards import FOLDER, checkpoint_folder
from hpcdl.easgd.gradients import GradientMember
from hpcdl.easgd.held import Holder
from hpcdl.engine.job import Job
from hpcdl.engine.protocol.messages import Lease, Validated
from hpcdl.engine.protocol.worker import Step
from hpcdl.errors import HpcdlError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.averaging import ModuleAverager
from hpcdl.torch.batches import Portion
from hpcdl.torch.groups.gradients import GroupAverager, GroupGradients
from hpcdl.torch.groups.group import own_group
from hpcdl.torch.groups.storage import Part, ShardReader, write_shards
from hpcdl.torch.groups.tensors import GroupTensors
from hpcdl.torch.script import Script
from hpcdl.torch.script_learner import ScriptLearner
from hpcdl.torch.trees import from_bytes, to_bytes

AT_STEP, AT_TOTAL = 1, 2  # the occasions on which a group's ranks compare counts


class GroupScriptLearner(ScriptLearner):
    _tensors: GroupTensors

    def __init__(self, script: Script, job: Job, worker: int, cleanup: ExitStack) -> None:
        self._group, self._worker = own_group(), worker
        super().__init__(script, job, worker * self._group.size + self._group.rank, cleanup)
        self._writer = ThreadPoolExecutor(1, "hpcdl-checkpoint")
        self._writers = self._group.with_new_channel()
        self._writing: Future[None] | None = None
        self._has_stored_frozen = bool(worker) or not self._tensors.frozen_names

    def averager(self, member: GradientMember) -> ModuleAverager:
        self.member = member
        self._averager = GroupAverager(
            self._tensors, self._optimizers, member, False, self._cleanup
        )
        return self._averager

    def begin(self, roots: Mapping[str, Any]) -> None:
        super().begin(roots)
        self._gradients = GroupGradients(
            self._script.model,
            self._tensors,
            self._optimizers,
            self.log.note_gradient,
            self._cleanup,
        )

    def batches(self, lease: Lease, step: int) -> list[Portion]:
        if self._script.trainer:  # its batch size is that of one device
            rank, size, _ = self._group
            lease = changed(lease, part=lease.part * size + rank, parts=lease.parts * size)
        return super().batches(lease, step)

    def begin_step(self, step: Step) -> None:
        super().begin_step(step)
        self.weigh(sum(each.samples for each in step.batches))

    def weigh(self, count: int) -> None:
        counts = self._group.counts(count, AT_STEP)
        self._weight = count * len(counts) / max(sum(counts), 1)
        super().weigh(sum(counts))

    def begin_batch(self, portion: Portion, number: int, count: int) -> None:
        super().begin_batch(portion, number, count)
        self._gradients.is_armed = number == count - 1
        self._gradients.weight = self._weight if portion.samples or self._script.trainer else 0.0

    def share(self, data: bytes) -> list[bytes]:
        groups = super().share(to_bytes(self._group.share(data)))
        return [each for group in groups for each in from_bytes(group)]

    def validated(self, news: Validated) -> tuple[bool, bytes]:
        return (False, b"") if self._group.rank else super().validated(news)

    def total(self, count: int) -> int:
        return sum(self._group.counts(count, AT_TOTAL))

    def equalise(self, change: HostArray) -> None:
        self._tensors.equalise(change, self._replica.equalise)

    def store_frozen(self) -> None:
        """The first rank writes each tensor as the group gathers it."""
        if self._has_stored_frozen:
            return
        self._has_stored_frozen, tensors = True, iter(self._tensors.frozen())
        if not self._group.rank:
            share_frozen(lambda: tensors, shared_frozen(self.job.folder, self.job.fingerprint))
        for _ in tensors:  # all of them, if the file was there already
            pass

    def load_centre(self, name: str, holder: Holder) -> None:
        reader = ShardReader(self.job.folder / FOLDER / name)
        self._tensors.read(reader, MODEL, holder.held)
        if holder.velocity is not None:
            self._tensors.read(reader, VELOCITY, holder.velocity)

    def store_centre(self, name: str, holder: Holder) -> None:
        if not self.total((folder := self.job.folder / FOLDER / name).exists()):
            write_shards(folder, self._parts(MODEL, holder.held), self._group)

    def begin_checkpoint(
        self, number: int, is_main: bool, holder: Holder | None, is_last: bool
    ) -> None:
        self.finish_checkpoint()
        parts = {}
        for name, values in self.private_state():
            rows = shard_rows(name)
            # With averaged gradients, every group's optimiser is the main one's.
            if rows is None or is_main or not self._is_exact:
                parts[name_in_shards(name, self._group.rank)] = Part(values, rows)
        if is_main and holder:
            parts |= self._parts(MODEL, holder.held)
            parts |= {} if holder.velocity is None else self._parts(VELOCITY, holder.velocity)
        for name, (values, rows) in () if is_last else parts.items():
            parts[name] = Part(values.copy(), rows)
        self._writing = self._writer.submit(self._write, number, is_main, parts)

    def finish_checkpoint(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except HpcdlError as error:
            self.notices.append(f"a checkpoint was not saved: {error}.")

    def _write(self, number: int, is_main: bool, parts: dict[str, Part]) -> None:
        name, run = checkpoint_folder(number, None if is_main else self._worker), self.job.folder
        write_shards(run / FOLDER / name, parts, self._writers)
        if not self._group.rank:
            save_optimizer((), run, self._worker, len(self.job.workers), number, shards=name)

    def _parts(self, prefix: str, state: HostArray) -> dict[str, Part]:
        layout, whole = self._tensors.layout, self._tensors.whole_layout
        names = whole.parameters if prefix == VELOCITY else whole.tensors
        return {
            prefix + name: Part(layout.values(state, name), whole.split_tensors.get(name))
            for name in names
            if name in whole.split_tensors or not self._group.rank
        }

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        if not self._group.rank:
            super()._log(step, metrics)
