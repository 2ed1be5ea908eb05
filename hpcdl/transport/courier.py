"""Carries a worker's push to its hub, the server or its leader, while the worker trains on."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeAlias

from hpcdl.backends.base import HostArray
from hpcdl.easgd.actions import Answer
from hpcdl.easgd.messages import Order, Pull, Start
from hpcdl.mpi.link import Link
from hpcdl.transport.serialization import pack, unpack

_Item: TypeAlias = tuple[Order, HostArray | None] | Exception


class Courier:
    """MPI moves a large message only while its rank is inside MPI, so a thread does that.

    From the push until its answer only that thread calls MPI, and so it passes on the orders too.
    A push that is in a mailbox needs no carrying.
    """

    def __init__(self, hub: Link, inbox: HostArray, allows_threads: bool) -> None:
        self.hub, self._inbox = hub, inbox
        self._thread = ThreadPoolExecutor(1, "hpcdl-courier") if allows_threads else None
        self._orders: SimpleQueue[_Item] = SimpleQueue()
        self._peeked: _Item | None = None
        self._is_away = False

    def send(self, answer: Answer) -> None:
        if (payload := self.hub.offer(pack(answer.reply), answer.payload)) is not None:
            self._is_away = True
            self._thread.submit(self._carry, payload) if self._thread else self._carry(payload)

    def receive(self) -> tuple[Order, HostArray | None]:
        """The hub's next order."""
        item, self._peeked = self._peeked or self._next(), None
        if isinstance(item, Exception):
            raise item
        return item

    def early_pull(self) -> tuple[Order, HostArray | None] | None:
        """The next order, if it is a pull and has come. Anything else is left to `receive`."""
        return self.receive() if self.has_come(Pull) else None

    @property
    def holds_order(self) -> bool:
        """One that has come, and that the link therefore no longer shows."""
        return self._peeked is not None

    def has_come(self, kind: type[Order]) -> bool:
        """Whether the next order is here, and of that kind."""
        if not self._peeked and (self._orders.qsize() if self._is_away else self.hub.has_header()):
            self._peeked = self._next()
        return isinstance(self._peeked, tuple) and isinstance(self._peeked[0], kind)

    def close(self) -> None:
        """Waits for the exchange that is under way."""
        if self._thread:
            self._thread.shutdown()

    def _next(self) -> _Item:
        if not self._is_away:
            return self._from_hub()
        item = self._orders.get()
        self._is_away = not (isinstance(item, Exception) or _ends_exchange(item[0]))
        return item

    def _carry(self, payload: HostArray) -> None:
        def is_granted() -> bool:
            while self.hub.has_header():
                self._pass_on()
            return self.hub.take_grant()

        try:
            self.hub.wait_until(is_granted)
            self.hub.deliver(payload)
            while not _ends_exchange(self._pass_on()):
                pass
        except Exception as error:
            self._orders.put(error)

    def _pass_on(self) -> Order:
        self._orders.put(item := self._from_hub())
        return item[0]

    def _from_hub(self) -> tuple[Order, HostArray | None]:
        header, payload = self.hub.receive(self._inbox)
        return unpack(header, Order), payload


def _ends_exchange(order: Order) -> bool:
    return isinstance(order, Pull | Start)
