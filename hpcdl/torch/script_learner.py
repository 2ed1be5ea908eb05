"""A worker's learner for a script. It does all but the steps, which the script's loop takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from hpcdl.easgd.gradients import GradientMember
from hpcdl.engine.job import Job, is_yes
from hpcdl.engine.protocol.messages import Lease, LoopReport, Means, Note, Split, Validated
from hpcdl.engine.protocol.worker import BatchResult, Step, Tally
from hpcdl.errors import UserError
from hpcdl.native.backends.base import HostArray
from hpcdl.torch.averaging import ModuleAverager
from hpcdl.torch.batches import Portion
from hpcdl.torch.data.watch import DatasetWatch
from hpcdl.torch.devices import generator_of
from hpcdl.torch.guard import ModelGuard, RateGuard
from hpcdl.torch.learner import ModuleLearner, check_same
from hpcdl.torch.script import Script
from hpcdl.torch.state.generators import Generators
from hpcdl.torch.state.loop_state import Inventory, LoopState
from hpcdl.torch.steps import StepLog
from hpcdl.torch.trees import from_arrays, from_bytes, to_bytes

Logger = Callable[[dict[str, float], int], object]


class ScriptLearner(ModuleLearner):
    """`begin` it as the loop starts, by when the script has made all that it trains with."""

    precision = "script"

    def __init__(self, script: Script, job: Job, worker: int | None, cleanup: ExitStack) -> None:
        check_same(script.shared_facts, job)
        super().__init__(script.tensors, script.optimizers, job, cleanup)
        self._script, self._source, self.job = script, script.source, job
        wanted, device = job.config.train.device, script.tensors.device
        if wanted not in ("auto", device.type):
            raise UserError(
                f'train.device is "{wanted}", but the script has put its model on the '
                f"{device.type} device. hpcdl.torch.device() gives each rank its own."
            )
        self._identity, mode = [worker, job.processes], job.choice().mode
        self._is_exact = mode == "gradients" or len(job.workers) == 1
        self._rates = RateGuard(is_async=not self._is_exact and mode not in ("rounds", "sync"))
        self._source.open(job, cleanup)
        self._watch = DatasetWatch(self._source.watched())
        self.member: GradientMember | None = None
        self.loggers: list[Logger] = []
        self.reads: set[str] = set()  # the attributes of the run that the script has ever read
        self.finishes = self.has_begun = False
        self._saved: dict[str, Any] = {}
        self._step: Step | None = None  # that the loop is taking
        self._place: tuple[int, int] | None = None  # of the lease's last step, if that was taken
        self._follows_progress, self._logged_step = True, 0

    def averager(self, member: GradientMember) -> ModuleAverager:
        self.member = member
        return super().averager(member)

    def begin(self, roots: Mapping[str, Any]) -> None:
        """Finds the script's state among `roots`, and restores it if the run resumes."""
        script, job, tensors = self._script, self.job, self._tensors
        inventory = Inventory(roots, script.optimizers, tensors)
        self._optimizers = inventory.optimizers
        self._state = LoopState(inventory, tensors, job)
        self._is_first_step = self.has_begun = True
        self.log = StepLog(tensors, self._optimizers, self._cleanup)
        for each in self._optimizers:
            self._cleanup.callback(each.register_step_post_hook(self._check_masters).remove)
        self._guard = ModelGuard(tensors, self._optimizers, job, self._cleanup)
        self._generators = Generators.of({"cuda": generator_of(tensors.device), **roots})
        saved, self._saved = self._saved, {}
        if saved:
            self._state.restore(saved, knows_steps="steps" in self.reads)
            self._watch.adopt(saved.get("dataset", {}))
        if "rates" in saved:
            self._rates.restore(saved["rates"])
        if job.processes > 1:  # so that all ranks go on alike after the run
            self._cleanup.enter_context(self._generators.borrowed())
        if saved and saved.get("identity", [0, 1]) == self._identity:
            self._generators.restore(saved["random"])
        elif job.processes > 1 or job.position.step:
            # Each rank has most likely set the same seeds, and would draw the same noise.
            self._generators.branch(self._identity, job.position.step)

    def note_read(self, name: str) -> None:
        self.reads.add(name)
        if self._step:
            self.log.note_read(name)

    def batches(self, lease: Lease, step: int) -> list[Portion]:
        self._end_step()
        self._check_dataset()
        portions = self._source.portions(lease, step)
        self._watch.settle()
        return portions

    def begin_step(self, step: Step) -> None:
        if step.has_new_weights and (self._is_first_step or not self._is_exact):
            self._state.masters.follow()
        if self._is_exact:  # no later exchange moves the weights
            self._state.masters.keys = set()
        self._step, self._is_first_step = step, False
        self._state.schedules.begin_step(step, self._is_exact)

    def begin_batch(self, portion: Portion, number: int, count: int) -> None:
        """The loop is about to train on this one of a step's portions."""
        self.arm(ends_step := number == count - 1)
        self.log.begin_batch(portion.samples, number == 0, ends_step)

    def weigh(self, count: int) -> None:
        """Gives this process's gradients that weight in the step, in place of its samples."""
        if self.member:
            self.member.samples = count

    def share(self, data: bytes) -> list[bytes]:
        """Within a step of averaged gradients: that of every process that is sharing."""
        return [*filter(None, self.member.share(data))] if self.member else [data]

    def cut_step_short(self) -> bool:
        is_taken = self.log.cut_step_short()
        self._state.schedules.end_step(counts_anyway=False)
        self._step = self._place = None
        return is_taken

    def results(self) -> Iterator[BatchResult]:
        self._end_step()
        return self.log.results()

    def report(self) -> LoopReport:
        self._guard.check()
        self._rates.check()
        self._check_dataset()
        state, follows_progress = self._state, self._follows_progress and bool(self._place)
        facts: dict[str, str | float] = {
            f"the model's {name}": "trained" if trains else "frozen"
            for name, trains in state.toggled().items()
        }
        facts |= {f"{owner}.{name}": repr(v) for (owner, name), v in self._watch.changed.items()}
        if self._is_exact or not (follows_progress or state.schedules.is_stretched):
            facts |= {f"the learning rate of {k}": float(v) for k, v in self.log.rates.items()}
        place, self._place, self._follows_progress = self._place, None, True
        keeps_state = bool(state.schedules.schedulers or state.found.by_name)
        is_paced = follows_progress and not keeps_state and not self._script.kept
        return LoopReport(place, facts, is_paced, self.log.has_stepped, keeps_state, self.finishes)

    def score(self, split: Split, start: int, stop: int) -> Tally:
        validation, settings = self._script.validation, self.job.config.validation
        assert validation
        # A worker's noise must not depend on which pieces happened to fall to it.
        noise = self._generators.borrowed() if validation.is_shared else nullcontext()
        with self._passing_on() as changes, self._replica.showing(), noise:
            sums = validation.sums(self._script.model, start, stop, settings)
        return Tally(np.zeros(0), [], sums, changes=bytes(changes))

    def validated(self, news: Validated) -> tuple[bool, bytes]:
        self._log(news.step, {f"valid/{name}": value for name, value in news.metrics.items()})
        facts = {"epochs": news.epochs, "step": news.step, "best": news.is_best}
        with self._passing_on() as changes:
            callback = self._script.callback
            answer = callback and callback(facts | {"metrics": dict(news.metrics)})
        return is_yes(answer), bytes(changes)

    def take_notes(self, notes: Iterable[Note]) -> None:
        for note in notes:
            if isinstance(note, Means):
                self._log(note.step, {f"train/{name}": v for name, v in note.values.items()})
                continue
            changes = from_bytes(note.data)
            self._watch.adopt(changes["dataset"])
            if changes["rates"]:
                self._state.adopt(changes["rates"])
                self._rates.excuse()

    def restore_private_state(self, state: dict[str, HostArray]) -> None:
        """From a checkpoint before the loop begins, and from another worker after that."""
        tree = from_arrays(state)
        if self.has_begun:
            self._state.restore(tree, knows_steps="steps" in self.reads)
            return
        self._saved = tree
        self._script.restore_kept(tree)
        known = len(self._source.notices)
        self._source.restore(tree.get("source"))
        self.notices += self._source.notices[known:]
        self._watch.settle()

    def _tree(self) -> dict[str, Any]:
        if not self.has_begun:
            return self._saved
        self._end_step()
        self._check_dataset()
        place = self._source.tree()
        self._watch.settle()
        return self._state.tree() | {
            "identity": self._identity,
            "kept": {name: each.state_dict() for name, each in self._script.kept.items()},
            "random": self._generators.states(),
            "source": place,
            "dataset": self._watch.changed,
            "rates": self._rates.tree(),
        }

    def _end_step(self) -> None:
        if not (step := self._step):
            return
        state, (has_stepped, early_reads) = self._state, self.log.last_step()
        state.schedules.end_step(counts_anyway=self._is_exact or has_stepped)
        self._step, self._place = None, (step.epoch, step.number) if has_stepped else None
        self._follows_progress &= "progress" in early_reads
        rates = [each for each in self.log.rates.values() if not isinstance(each, Tensor)]
        if has_stepped:
            is_explained = bool(early_reads or state.schedules.schedulers or self._script.kept)
            self._rates.note(rates, is_explained, bool(self.reads - {"steps"}))

    def _check_masters(self, *_: object) -> None:
        if not self._is_exact:
            self._state.masters.check()

    def _check_dataset(self) -> None:
        if self._watch.has_changed() and self._source.stop_processes():
            self.notices.append(
                "the loop has changed the dataset, which the loader's processes cannot see. So "
                "each worker now reads its batches itself."
            )

    @contextmanager
    def _passing_on(self) -> Iterator[bytearray]:
        """Gives what the block has changed in rates and dataset, for the other workers."""
        changes, rates, dataset = bytearray(), self._state.rates(), dict(self._watch.changed)
        yield changes
        self._check_dataset()
        if new_rates := self._state.changes_since(rates):
            self._rates.excuse()
        if new_rates or dataset != self._watch.changed:
            changes += to_bytes({"rates": new_rates, "dataset": self._watch.changed})

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        self._logged_step = max(step, self._logged_step)  # W&B drops a step that comes late
        for logger in self.loggers:
            logger(dict(metrics), self._logged_step)
