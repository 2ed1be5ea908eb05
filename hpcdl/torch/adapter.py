"""A run for a library's trainer, which goes through its own epochs on every worker."""

import math
import time
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from hpcdl.engine.job import Job
from hpcdl.errors import UserError
from hpcdl.torch.batches import Portion
from hpcdl.torch.loop import Run
from hpcdl.torch.script import Script
from hpcdl.torch.trees import from_bytes, to_bytes

SIGNS_OF_LIFE = 8  # in the time that a rank may be silent


class TrainerRun(Run):
    """It stands in for the trainer's `DataLoader`: iterating gives one epoch of this worker.

    Its length is known before it is entered, as trainers size their schedulers by that.
    """

    def __init__(self, script: Script, quiet: bool) -> None:
        super().__init__(script, quiet)
        self.script, self._leased = script, self._all_steps()
        self._unused: list[Portion] = []  # of the step that the trainer has fetched
        self._is_first_epoch, self._is_in_step, self._told_at = True, False, 0.0
        self.has_ended = False

    @property
    def trains(self) -> bool:
        """Once it is entered. The server does not, nor any rank if the run was finished already."""
        return self.worker < self.workers and not self._was_finished

    @property
    def steps_per_epoch(self) -> int:
        """A stream under a budget in steps has one epoch."""
        config, part = self.script.config, self.script.source.part()
        if part.is_stream and config.train.steps:
            return config.train.steps
        return math.ceil(part.batches / (1 if config.batch.total else self.workers))

    @property
    def steps_done_in_epoch(self) -> int:
        """As the run resumes."""
        left = self._position.steps_left_in_epoch
        return self.steps_per_epoch - left if left <= self.steps_per_epoch else self._position.step

    @property
    def first_epoch(self) -> int:
        return self._position.epoch

    def __len__(self) -> int:
        return self.steps_per_epoch * self.script.data.accumulate

    def __iter__(self) -> Iterator[Any]:
        """Call `use_batch` before training on each, as trainers fetch a step's batches at once."""
        steps = self.steps_per_epoch - (self.steps_done_in_epoch if self._is_first_epoch else 0)
        self._is_first_epoch = False
        for _ in range(steps):
            self._is_in_step = False
            if not (portions := next(self._leased, None)):
                self.has_ended = True
                return
            # A trainer counts on the same number in each step, so a short one repeats some.
            repeats = (each._replace(samples=0) for each in cycle(portions))
            self._unused = [*portions, *islice(repeats, self._accumulate - len(portions))]
            self._is_in_step, self._has_samples = True, any(each.samples for each in portions)
            yield from [each.batch for each in self._unused]

    def begin(self) -> None:
        """Once the trainer has made its schedulers. It restores them if the run resumes."""
        self._begin()

    def use_batch(self) -> None:
        number = self._accumulate - len(self._unused)
        self._use(self._unused.pop(0), number, self._accumulate)

    def weigh(self, count: int) -> float:
        """Gives this worker's gradients that weight in the step, in place of its samples.

        Returns:
            Its weight against the mean of all workers.
        """
        if not (self._learner and self._learner.member and self._is_in_step):
            return 1.0
        self._learner.weigh(count := count if self._has_samples else 0)
        counts = self.share(count)
        return float(count * len(counts) / max(sum(counts), 1))

    def share(self, value: Any) -> list[Any]:
        """Every worker's value, in their order. Outside of training there is only its own."""
        if not (self._learner and self._learner.member and self._is_in_step):
            return [value]
        return [*map(from_bytes, self._learner.share(to_bytes(value)))]

    def keep_alive(self) -> None:
        """For a validation, which may take longer than a lease should."""
        member, seconds = (
            self._learner and self._learner.member,
            self.script.config.faults.silent_seconds,
        )
        if (
            member
            and self._is_in_step
            and time.monotonic() > self._told_at + seconds / SIGNS_OF_LIFE
        ):
            self._told_at = time.monotonic()
            member.peers.tell_server()

    def __exit__(self, *problem: Any) -> None:
        """A trainer that stops has finished, so its run is not resumed."""
        self._is_in_step = False
        if self._learner:
            self._learner.finishes = True
        super().__exit__(*problem)

    @property
    def _accumulate(self) -> int:
        return self.script.data.accumulate

    def _note_job(self, job: Job) -> None:
        super()._note_job(job)
        self.script.source.fix_length()


def refuse_any(trainer: str, *cases: tuple[object, str]) -> None:
    """Each case is whether it applies, and what cannot work, with its cure."""
    for text in (text for applies, text in cases if applies):
        raise UserError(f"{trainer} under hpcdl cannot use {text}")
