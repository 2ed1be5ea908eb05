"""The other ranks' end: it takes orders, hands them to a worker or a leader, and sends replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from hpcdl.engine.protocol.actions import Answer, Send
from hpcdl.engine.protocol.asynchronous import AsyncWorker
from hpcdl.engine.protocol.gradients import GradientWorker
from hpcdl.engine.protocol.groups import GroupRoundWorker
from hpcdl.engine.protocol.leader import Leader
from hpcdl.engine.protocol.messages import Expel, Lease, Order, Pull, Reply, Start, Stop, Waiting
from hpcdl.engine.protocol.worker import Worker
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.mpi.link import Link, TransportError, next_caller
from hpcdl.mpi.peers import Peers
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable, sleep_until_killed
from hpcdl.mpi.world import World
from hpcdl.native.backends.base import HostArray

_Received: TypeAlias = tuple[Order, HostArray | None]


class _Client:
    def __init__(self, world: World, tree: Tree | None) -> None:
        self._world, self._tree, self._server = world, tree, world.link(0)
        self._dead: set[int] = set()
        self.stop = Stop(None)  # the server's, once that has come

    def acknowledge(self) -> None:
        """The server waits for this after its `stop`."""
        with self._surviving_deaths():
            self._world.watchdog.settle(self._server)
            self._server.send(b"")

    @contextmanager
    def _surviving_deaths(self) -> Iterator[None]:
        try:
            yield
        except TransportError as error:  # under ULFM
            self._dead = self._world.dead_ranks()
            if not self._dead or 0 in self._dead:
                raise Unreachable("the server died") from error
            self._tree = None  # the server no longer uses one that has a gap

    def _calling_parent(self) -> Link | None:
        parent = self._tree.parent if self._tree else None
        return parent if parent and parent.has_header() else None


class WorkerClient(_Client, ABC):
    """Iterating gives each lease to train on. The exchanges, and all else, happen in between.

    Broadcasts come down the tree. At the end, `acknowledge`.
    """

    def __init__(self, world: World, tree: Tree | None, worker: Worker) -> None:
        super().__init__(world, tree)
        self.worker, self.inbox = worker, worker.replica.inbox

    def __iter__(self) -> Iterator[Lease]:
        worker = self.worker
        while True:
            with self._surviving_deaths():
                caller = self._next_caller()
                order, payload = self._receive(caller)
                if isinstance(order, Stop):
                    self.stop = order
                    return
                if isinstance(order, Expel):
                    sleep_until_killed()
                worker.receive(order, payload)
                if worker.leases:
                    yield worker.leases[0]
                while worker.sends:
                    send = worker.sends.pop(0)
                    self._world.link(send.rank).send(pack(send.order), send.payload)
                if answer := worker.answer():
                    self._reply(caller, answer)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _next_caller(self) -> Link: ...

    def _receive(self, caller: Link) -> _Received:
        if self._tree and caller is self._tree.parent:
            return unpack(self._tree.relay(self.inbox), Order), self.inbox
        header, payload = caller.receive(self.inbox)
        return unpack(header, Order), payload

    def _reply(self, caller: Link, answer: Answer) -> None:
        if self._tree and caller is self._tree.parent:
            self._tree.gather(pack(answer.reply))
        else:
            self._server.send(pack(answer.reply))


class LockstepClient(WorkerClient):
    """Orders come from the server, and in a round's sum also from other workers."""

    def __init__(self, world: World, tree: Tree | None, worker: Worker) -> None:
        super().__init__(world, tree, worker)
        self._peers: Peers | None = None
        if isinstance(worker, GradientWorker | GroupRoundWorker):
            worker.join = self._join

    def close(self) -> None:
        if self._peers and isinstance(self.worker, GradientWorker | GroupRoundWorker):
            self._peers.close()
            self.worker.member.close()

    def _next_caller(self) -> Link:
        ranks = {0, self.worker.awaited} - self._dead
        links = [self._world.link(rank) for rank in sorted(ranks)]
        return self._server.wait_until(
            lambda: next(filter(Link.has_header, links), None) or self._calling_parent()
        )

    def _join(self, ranks: Sequence[int]) -> Peers:
        waiting = pack(Waiting(self._world.rank))
        self._peers = Peers.of(self._world, ranks, lambda: self._server.send(waiting))
        return self._peers


class AsyncClient(WorkerClient):
    """Leases and pulls come from its hub, which is the server or its leader."""

    worker: AsyncWorker

    def __init__(
        self, world: World, tree: Tree | None, worker: AsyncWorker, hub: int, takes_turns: bool
    ) -> None:
        super().__init__(world, tree, worker)
        self._hub = world.link(hub) if hub else self._server
        self._links = list(dict.fromkeys([self._hub, self._server]))
        self._uplink = Uplink(self._hub, worker.replica.inbox, world.allows_threads)
        if not takes_turns:
            worker.poll = self._early_pull
            worker.send = self._send if worker.replica.is_on_gpu else None

    def close(self) -> None:
        """Waits for the exchange that is under way."""
        self._uplink.close()

    def _next_caller(self) -> Link:
        worker, uplink = self.worker, self._uplink
        # The GPU can go on to the next lease while the push for the last one is copied off it.
        if worker.is_downloading:
            self._server.wait_until(lambda: not worker.is_downloading or uplink.has_come(Lease))
        if not (worker.is_downloading and uplink.has_come(Lease)):
            worker.send_push()
        links = [link for link in self._links if link.rank not in self._dead]
        if worker.awaits_pull or uplink.holds_order:
            return links[0]
        return self._server.wait_until(
            lambda: next(filter(Link.has_header, links), None) or self._calling_parent()
        )

    def _receive(self, caller: Link) -> _Received:
        return self._uplink.receive() if caller is self._hub else super()._receive(caller)

    def _reply(self, caller: Link, answer: Answer) -> None:
        if caller is self._hub:
            self._uplink.send(answer)
        else:
            super()._reply(caller, answer)

    def _send(self, answer: Answer) -> None:
        with self._surviving_deaths():
            self._uplink.send(answer)

    def _early_pull(self) -> _Received | None:
        with self._surviving_deaths():
            return self._uplink.receive() if self._uplink.has_come(Pull) else None
        return None


class Uplink:
    """A worker's link to its hub. A thread sends the push while the worker trains on.

    MPI moves a large message only while its rank is inside MPI. From the push until its answer
    only that thread calls MPI, and so it passes on the orders too. A push in a mailbox needs none.
    """

    def __init__(self, hub: Link, inbox: HostArray, allows_threads: bool) -> None:
        self._hub, self._inbox = hub, inbox
        self._thread = ThreadPoolExecutor(1, "hpcdl-push") if allows_threads else None
        self._orders: SimpleQueue[_Received | Exception] = SimpleQueue()
        self._peeked: _Received | Exception | None = None
        self._is_away = False

    def send(self, answer: Answer) -> None:
        if (payload := self._hub.offer(pack(answer.reply), answer.payload)) is not None:
            self._is_away = True
            if self._thread:
                self._thread.submit(self._carry, payload)
            else:
                self._carry(payload)

    def receive(self) -> _Received:
        """The hub's next order."""
        item, self._peeked = self._peeked or self._next(), None
        if isinstance(item, Exception):
            raise item
        return item

    @property
    def holds_order(self) -> bool:
        """One that has come, and that the link therefore no longer shows."""
        return self._peeked is not None

    def has_come(self, kind: type[Order]) -> bool:
        """Whether the next order is here, and of that kind."""
        if not self._peeked and (self._orders.qsize() if self._is_away else self._hub.has_header()):
            self._peeked = self._next()
        return isinstance(self._peeked, tuple) and isinstance(self._peeked[0], kind)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def _next(self) -> _Received | Exception:
        if not self._is_away:
            return self._from_hub()
        item = self._orders.get()
        self._is_away = not (isinstance(item, Exception) or _ends_exchange(item[0]))
        return item

    def _carry(self, payload: HostArray) -> None:
        def is_granted() -> bool:
            while self._hub.has_header():
                self._pass_on()
            return self._hub.take_grant()

        try:
            self._hub.wait_until(is_granted)
            self._hub.deliver(payload)
            while not _ends_exchange(self._pass_on()):
                pass
        except Exception as error:
            self._orders.put(error)

    def _pass_on(self) -> Order:
        self._orders.put(item := self._from_hub())
        return item[0]

    def _from_hub(self) -> _Received:
        header, payload = self._hub.receive(self._inbox)
        return unpack(header, Order), payload


def _ends_exchange(order: Order) -> bool:
    return isinstance(order, Pull | Start)


class LeaderClient(_Client):
    """Its push waits for the server's grant without holding up the node's workers."""

    def __init__(self, world: World, tree: Tree | None, leader: Leader) -> None:
        super().__init__(world, tree)
        self._leader, self.inbox = leader, np.zeros(leader.node.centre.state.shape, np.float32)
        self._offered: HostArray | None = None
        self._unperformed: list[Send | Answer] = []

    def run(self) -> None:
        while True:
            with self._surviving_deaths():
                self._perform()
                tree, caller = self._tree, self._server.wait_until(self._caller)
                if tree and caller is tree.parent:
                    self._leader.handle(unpack(tree.relay(self.inbox), Order), self.inbox)
                    tree.gather(b"")
                    continue
                header, payload = caller.receive(self.inbox)
                message: Order | Reply = unpack(header, Order | Reply)
                if isinstance(message, Stop):
                    self.stop = message
                    self.acknowledge()
                    return
                self._unperformed = self._leader.handle(message, payload)

    def _perform(self) -> None:
        """If one fails, as its rank has died, the rest are left for the next call."""
        while self._unperformed:
            action = self._unperformed.pop(0)
            if isinstance(action, Answer):
                self._offered = self._server.offer(pack(action.reply), action.payload)
            else:
                self._world.link(action.rank).send(pack(action.order), action.payload)

    def _caller(self) -> Link | None:
        if self._offered is not None and self._server.take_grant():
            offered, self._offered = self._offered, None
            self._server.deliver(offered)
        rank = next_caller(self._world.exchanges)
        return self._calling_parent() if rank is None else self._world.link(rank)
