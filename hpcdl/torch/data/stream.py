"""An iterable as one endless sequence, in which every worker finds the same item at each place.

Each worker reads all of it, and keeps its own items. So a place is one number, which holds for any
number of workers.
"""

import time
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import chain, islice
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from hpcdl.checkpoint.fingerprint import Fingerprint
from hpcdl.errors import UserError
from hpcdl.torch.data.probes import leaves, steady_facts
from hpcdl.torch.state.generators import Generators
from hpcdl.torch.state.kept import is_stateful
from hpcdl.torch.trees import to_arrays

PROBES = 4  # items that ranks and starts compare
CHECKED = 16  # items after a mark, which show whether loading its state really leads there
MOST_COUNTING_SECONDS = 10.0
_END = object()


class Mark(NamedTuple):
    """A place that the stream can go to without reading up to it."""

    position: int
    passes: int
    in_pass: int
    generators: Mapping[str, Any]
    state: Any = None
    following: int | None = None  # a checksum of the next items


class Stream:
    """It draws on its own copy of the `generators`, so that no worker's training changes it."""

    def __init__(self, items: Any, generators: Generators, seed: int) -> None:
        self._items, self._generators = items, generators
        self.length: int | None = None  # that each pass must have
        self.position = self.epoch = 0  # after the last item that it gave, and that item's pass
        self._passes = self._in_pass = 0
        self._ahead: deque[tuple[Any, int]] = deque()  # each with its pass
        self._iterator: Iterator[Any] | None = None
        with generators.borrowed():
            Generators().seed(zlib.crc32(f"{seed} stream".encode()))
            self._states = generators.states()
        self._is_one_shot = isinstance(items, Iterator) and not is_stateful(items)
        self._is_repeatable, self.notices = True, list[str]()
        self._start = self._saved = self._mark()
        self.first, self.facts = self._peek() if self._is_one_shot else self._probe()

    def read(self, start: int, stop: int) -> list[Any]:
        with self._drawing():
            if start < self.position:
                self._go_before(start)
            while self.position < start:
                self._next()
            return [self._next() for _ in range(stop - start)]

    def count(self) -> int:
        """Of a pass."""
        with suppress(TypeError):
            return len(self._items)
        count, limit = 0, time.monotonic() + MOST_COUNTING_SECONDS
        while not self._is_one_shot and not self._passes and time.monotonic() < limit:
            self.read(count, count := count + 1024)
        if not self._passes:
            raise UserError(
                f"the dataset is a {type(self._items).__name__} with no length, and its end was "
                "not found by reading it. Give a budget in steps, or give it a __len__."
            )
        with self._drawing():
            self._go_to(self._start)
        return self._first_length

    def tree(self) -> list[Any]:
        if not self._ahead and _can_be_saved((mark := self._mark()).state):
            with self._drawing(), suppress(UserError):  # it may be at its very end
                self._saved = mark._replace(following=self._look_ahead())
        return [*self._saved] if self._saved.position else []

    def restore(self, tree: list[Any], position: int) -> None:
        if tree:
            self._saved = Mark(*tree)
            with self._drawing():
                self._go_before(position)
        self.read(position, position)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        with self._generators.borrowed():
            self._generators.restore(self._states)
            yield
            self._states = self._generators.states()

    def _go_before(self, position: int) -> None:
        """A shuffle buffer, for one, is mostly missing from a `state_dict`."""
        if 0 < self._saved.position <= position:
            self._go_to(self._saved)
            if self._look_ahead() == self._saved.following or not self._is_repeatable:
                return
            self.notices.append(
                "The dataset's state_dict loses items, so it is read again instead."
            )
        self._go_to(self._start)

    def _look_ahead(self) -> int:
        self._ahead.extend(self._pull() for _ in range(CHECKED))
        rounded = [f"{sum(map(sum, leaves(item).values())):.4g}" for item, _ in self._ahead]
        return xxh3_64_intdigest(" ".join(rounded).encode())

    def _next(self) -> Any:
        item, self.epoch = self._ahead.popleft() if self._ahead else self._pull()
        self.position += 1
        return item

    def _pull(self) -> tuple[Any, int]:
        for attempt in range(3):
            if self._iterator is None:
                self._open(self._start.state if attempt == 2 else None)
            assert self._iterator is not None
            if (item := next(self._iterator, _END)) is not _END:
                self._in_pass += 1
                return item, self._passes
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
        if not self._passes:
            self._first_length = self._in_pass
        self._passes, self._in_pass, self._iterator = self._passes + bool(self._in_pass), 0, None

    def _open(self, state: Any) -> None:
        """As in torchdata, either the iterable or its iterator may keep the state."""
        if hasattr(self._items, "set_epoch"):
            self._items.set_epoch(self._passes)
        if state is not None and is_stateful(self._items):
            self._items.load_state_dict(deepcopy(state))
        self._iterator = iterator = iter(self._items)
        if state is not None and not is_stateful(self._items):
            iterator.load_state_dict(deepcopy(state))

    def _mark(self) -> Mark:
        holder: Any = next(filter(is_stateful, (self._items, self._iterator)), None)
        state = None if holder is None else deepcopy(holder.state_dict())
        return Mark(self.position, self._passes, self._in_pass, self._states, state)

    def _go_to(self, mark: Mark) -> None:
        if self._is_one_shot:
            raise UserError(
                "the dataset is an iterator, which cannot go back for the batches of a lost "
                "worker. Run the script again to resume."
            )
        self.position, self._passes, self._in_pass = mark[:3]
        self._ahead.clear()
        self._generators.restore(mark.generators)
        self._open(mark.state)

    def _peek(self) -> tuple[Any, Fingerprint]:
        with self._drawing():
            head = [*islice(self._items, PROBES)]
        self._items = chain(head, self._items)
        facts = dict(enumerate(map(leaves, head)))
        return head[0] if head else self.read(0, 1), steady_facts(facts, facts)

    def _probe(self) -> tuple[Any, Fingerprint]:
        """Reads its start twice, to see whether it repeats itself."""
        readings = []
        for _ in range(2):
            items, has_state = self.read(0, PROBES), _can_be_saved(self._mark().state)
            readings.append(dict(enumerate(map(leaves, items))))
        with self._drawing():
            self._go_to(self._start)
        self._is_repeatable = readings[0] == readings[1]
        if not self._is_repeatable:
            self.notices.append(
                "The dataset gives other items each time it is read. Unless that is only "
                "augmentation, hpcdl cannot promise that each is trained exactly once. Seed it."
            )
        elif not has_state:
            self.notices.append("The dataset has no state_dict, so a resume reads up to its place.")
        return items[0], steady_facts(*readings)


def _can_be_saved(state: Any) -> bool:
    with suppress(UserError):
        return state is not None and bool(to_arrays(state))
    return False
