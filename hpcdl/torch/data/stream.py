"""An iterable as one endless sequence, in which every worker finds the same item at each place.

Each worker reads all of it, and keeps its own items. So a place is one number, which holds for any
number of workers.
"""

import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import chain, islice
from typing import Any, NamedTuple

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.errors import UserError
from hpcdl.torch.data.probes import leaves, steady_facts
from hpcdl.torch.state.generators import Generators
from hpcdl.torch.state.kept import is_stateful
from hpcdl.torch.trees import to_arrays

PROBES = 4
MOST_COUNTING_SECONDS = 10.0
_END = object()


class Mark(NamedTuple):
    """A place that the stream can go to without reading up to it."""

    position: int
    passes: int
    in_pass: int
    generators: Mapping[str, Any]
    state: Any = None


class Stream:
    """It draws on its own copy of the `generators`, so that no worker's training changes it."""

    def __init__(self, items: Any, generators: Generators, seed: int) -> None:
        self._items, self._generators = items, generators
        self.length: int | None = None  # that each pass must have
        self.position = self.passes = self._in_pass = 0
        self._iterator: Iterator[Any] | None = None
        with generators.borrowed():
            Generators().seed(zlib.crc32(f"{seed} stream".encode()))
            self._states = generators.states()
        self._is_one_shot = isinstance(items, Iterator) and not is_stateful(items)
        self._uses_state, self.notices = True, list[str]()
        self._start = self._saved = self._mark()
        self.first, self.facts = self._peek() if self._is_one_shot else self._probe()

    def read(self, start: int, stop: int) -> list[Any]:
        with self._drawing():
            if start < self.position:
                self._go_to(self._saved if self._saved.position <= start else self._start)
            while self.position < start:
                self._next()
            return [self._next() for _ in range(stop - start)]

    def count(self) -> int:
        """Of a pass."""
        with suppress(TypeError):
            return len(self._items)
        count, limit = 0, time.monotonic() + MOST_COUNTING_SECONDS
        while not self._is_one_shot and not self.passes and time.monotonic() < limit:
            self.read(count, count := count + 1024)
        if not self.passes:
            raise UserError(
                f"the dataset is a {type(self._items).__name__} with no length, and its end was "
                "not found by reading it. Give a budget in steps, or give it a __len__."
            )
        with self._drawing():
            self._go_to(self._start)
        return self._first_length

    def tree(self) -> list[Any]:
        if self._uses_state:
            with self._drawing():
                self._saved = self._mark()
        return [self.position, *self._saved]

    def restore(self, tree: list[Any], most: int) -> None:
        """Goes to the saved place, or to `most` if that is earlier."""
        position, mark = min(tree[0], most), Mark(*tree[1:])
        if self._uses_state and 0 < mark.position <= position:
            self._saved = mark
            with self._drawing():
                self._go_to(mark)
        self.read(position, position)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        with self._generators.borrowed():
            self._generators.restore(self._states)
            yield
            self._states = self._generators.states()

    def _next(self) -> Any:
        for attempt in range(3):
            if self._iterator is None:
                self._open(self._start.state if attempt == 2 else None)
            assert self._iterator is not None
            if (item := next(self._iterator, _END)) is not _END:
                self.position, self._in_pass = self.position + 1, self._in_pass + 1
                return item
            self._end_pass()
        raise UserError(
            f"the dataset gave {self.position:,} items, and then no more even when it was begun "
            "again. Lower the budget, or give an iterable that can be read several times."
        )

    def _end_pass(self) -> None:
        if self._in_pass and self.length not in (None, self._in_pass):
            raise UserError(
                f"the dataset's length is {self.length:,}, but it gave {self._in_pass:,} items. "
                "Mend its __len__, or give a budget in steps."
            )
        if not self.passes:
            self._first_length = self._in_pass
        self.passes, self._in_pass, self._iterator = self.passes + bool(self._in_pass), 0, None

    def _open(self, state: Any) -> None:
        """As in torchdata, either the iterable or its iterator may keep the state."""
        if hasattr(self._items, "set_epoch"):
            self._items.set_epoch(self.passes)
        if state is not None and is_stateful(self._items):
            self._items.load_state_dict(deepcopy(state))
        self._iterator = iterator = iter(self._items)
        if state is not None and not is_stateful(self._items):
            iterator.load_state_dict(deepcopy(state))

    def _mark(self) -> Mark:
        holder: Any = next(filter(is_stateful, (self._items, self._iterator)), None)
        state = None if holder is None else deepcopy(holder.state_dict())
        return Mark(self.position, self.passes, self._in_pass, self._states, state)

    def _go_to(self, mark: Mark) -> None:
        if self._is_one_shot:
            raise UserError(
                "the dataset is an iterator, which cannot go back for the batches of a lost "
                "worker. Run the script again to resume."
            )
        self.position, self.passes, self._in_pass = mark[:3]
        self._generators.restore(mark.generators)
        self._open(mark.state)

    def _peek(self) -> tuple[Any, Fingerprint]:
        with self._drawing():
            head = [*islice(self._items, PROBES)]
        self._items, self._uses_state = chain(head, self._items), False
        facts = dict(enumerate(map(leaves, head)))
        return head[0] if head else self.read(0, 1), steady_facts(facts, facts)

    def _probe(self) -> tuple[Any, Fingerprint]:
        """Finds out whether it repeats itself, and whether its `state_dict` can be trusted."""

        def read_from(mark: Mark | None) -> dict[int, Any]:
            if mark:
                with self._drawing():
                    self._go_to(mark)
            return dict(enumerate(map(leaves, self.read(self.position, self.position + PROBES))))

        first = self.read(0, 1)[0]
        head = read_from(self._start)
        middle, tail = self._mark(), read_from(None)
        self._uses_state = _can_be_saved(middle.state) and read_from(middle) == tail
        again = read_from(self._start)
        with self._drawing():
            self._go_to(self._start)
        if again != head:
            self.notices.append(
                "The dataset gives other items each time it is read. Unless that is only "
                "augmentation, hpcdl cannot promise that each is trained exactly once. Seed it."
            )
        elif not self._uses_state:
            why = "no state_dict" if middle.state is None else "a state_dict that loses items"
            self.notices.append(f"The dataset has {why}, so a resume reads it again to its place.")
        return first, steady_facts(head, again)


def _can_be_saved(state: Any) -> bool:
    with suppress(UserError):
        return state is not None and bool(to_arrays(state))
    return False
