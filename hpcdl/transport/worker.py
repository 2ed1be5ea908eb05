"""The loops of the other ranks: receive, call the worker or the leader, send."""

from abc import ABC, abstractmethod
from contextlib import closing

import numpy as np

from hpcdl.backends.base import HostArray
from hpcdl.easgd.actions import Answer, Send
from hpcdl.easgd.leader import Leader
from hpcdl.easgd.messages import Failed, Lease, Order, Reply, Stop
from hpcdl.easgd.worker import Worker
from hpcdl.mpi.link import Link, TransportError, next_caller
from hpcdl.mpi.tree import Tree
from hpcdl.mpi.waiting import Unreachable
from hpcdl.mpi.world import World
from hpcdl.transport.courier import Courier
from hpcdl.transport.serialization import pack, unpack


class Follower(ABC):
    def __init__(self, world: World, tree: Tree | None) -> None:
        self._world, self._tree, self._server = world, tree, world.link(0)

    def run(self) -> Failed | None:
        """Until the server dismisses this rank. Returns the run's failure, if there was one."""
        while True:
            try:
                if stop := self._take_one():
                    self._server.send(b"")
                    return stop.failure
            except TransportError as error:  # under ULFM
                dead = self._world.dead_ranks()
                if not dead or 0 in dead:
                    raise Unreachable("the server died") from error
                self._tree = None  # the server no longer uses one that has a gap
                self._note_deaths(dead)

    @abstractmethod
    def _take_one(self) -> Stop | None: ...

    def _note_deaths(self, dead: set[int]) -> None:  # noqa: B027
        pass

    def _calling_parent(self) -> Link | None:
        parent = self._tree and self._tree.parent
        return parent if parent and parent.has_header() else None


class WorkerRank(Follower):
    """Leases and pulls come from its hub, broadcasts down the tree, and the rest from rank 0."""

    def __init__(
        self, world: World, tree: Tree | None, worker: Worker, hub: int, repeatable: bool
    ) -> None:
        super().__init__(world, tree)
        self._worker = worker
        self._courier = Courier(
            world.link(hub) if hub else self._server, worker.inbox, world.allows_threads
        )
        if not repeatable:
            worker.poll = self._courier.early_pull
            worker.send = self._courier.send if worker.is_on_gpu else None
        self._links = list(dict.fromkeys([self._courier.hub, self._server]))

    def run(self) -> Failed | None:
        with closing(self._courier):
            return super().run()

    def _take_one(self) -> Stop | None:
        worker, courier, tree = self._worker, self._courier, self._tree
        # The GPU can go on to the next lease while the push for the last one is copied off it.
        if worker.is_downloading:
            self._server.wait_until(lambda: not worker.is_downloading or courier.has_come(Lease))
        if not (worker.is_downloading and courier.has_come(Lease)):
            worker.send_push()
        hub_is_next = worker.awaits_pull or courier.holds_order
        caller = self._links[0] if hub_is_next else self._server.wait_until(self._caller)
        if tree and caller is tree.parent:
            answer = worker.handle(unpack(tree.relay(worker.inbox), Order), worker.inbox)
            assert answer
            tree.gather(pack(answer.reply), answer.payload, total=worker.inbox)
            return None
        if caller is courier.hub:
            order, payload = courier.receive()
        else:
            header, payload = caller.receive(worker.inbox)
            order = unpack(header, Order)
        if isinstance(order, Stop):
            return order
        if answer := worker.handle(order, payload):
            courier.send(answer) if caller is courier.hub else caller.send(pack(answer.reply))
        return None

    def _caller(self) -> Link | None:
        return (
            next((link for link in self._links if link.has_header()), None)
            or self._calling_parent()
        )

    def _note_deaths(self, dead: set[int]) -> None:
        self._links = [link for link in self._links if link.rank not in dead]


class LeaderRank(Follower):
    """Its push waits for the server's grant without holding up the team."""

    def __init__(self, world: World, tree: Tree | None, leader: Leader) -> None:
        super().__init__(world, tree)
        self._leader, self._inbox = leader, np.zeros_like(leader.centre.state)
        self._offered: HostArray | None = None
        self._unperformed: list[Send | Answer] = []

    def _take_one(self) -> Stop | None:
        self._perform()
        tree, caller = self._tree, self._server.wait_until(self._caller)
        if tree and caller is tree.parent:
            self._leader.handle(unpack(tree.relay(self._inbox), Order), self._inbox)
            tree.gather(b"", None)
            return None
        header, payload = caller.receive(self._inbox)
        message: Order | Reply = unpack(header, Order | Reply)
        if isinstance(message, Stop):
            return message
        self._unperformed = self._leader.handle(message, payload)
        return None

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
