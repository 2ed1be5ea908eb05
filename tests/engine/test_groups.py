"""The server of groups, as a state machine."""

import numpy as np
import pytest

from hpcdl.data.plans import CountedPlan
from hpcdl.easgd.compression import Float32Codec
from hpcdl.easgd.elastic import Elastic
from hpcdl.easgd.strategy import Centre
from hpcdl.engine.protocol.actions import Send
from hpcdl.engine.protocol.asynchronous import AsyncServer
from hpcdl.engine.protocol.groups import GroupRoundServer
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.membership import Membership
from hpcdl.engine.protocol.messages import (
    Awake,
    Failed,
    Gathered,
    Gone,
    LoopReport,
    Push,
    Ready,
    Revoke,
    Store,
    Stored,
)
from hpcdl.engine.protocol.pacing import Pace
from hpcdl.engine.protocol.scheduler import Scheduler
from hpcdl.engine.protocol.scoring import Scoring
from hpcdl.engine.transport.groups import merged
from hpcdl.native.backends import host_backend


def started(batches, longest_tau=2):
    centre = Centre(np.zeros(0, np.float32), Float32Codec(host_backend(), 0, 0), 2)
    parts = Ledger(CountedPlan(lambda epoch: batches), 1, 2), Membership([1, 3], None)
    server = GroupRoundServer(centre, *parts, Scoring({}, 1, dict, float), Pace(False), longest_tau)
    server.shards = "model-"
    server.start()
    server.handle(Gathered([Ready(1), Ready(3)]), None, 0.0)
    return server


def orders(actions):
    return [(each.rank, each.order) for each in actions if isinstance(each, Send)]


def push_both(server, now=1.0, seconds=1.0):
    pushes = (Push(rank, 2, 1.0, 0.1, compute_seconds=seconds) for rank in (1, 3))
    return [action for push in pushes for action in server.handle(push, None, now)]


def test_the_next_group_stores_the_final_model_if_the_main_one_is_lost():
    server = started(batches=4)
    assert orders(push_both(server)) == [(1, Store("model-1"))]
    assert orders(server.handle(Gone(1, "died"), None, 2.0)) == [(3, Store("model-1"))]
    assert not server.done
    server.handle(Stored(3), None, 3.0)
    assert server.done and not server.fault


def test_a_stop_drops_a_long_round_and_leaves_the_groups_ready_to_save():
    server = started(batches=20)
    push_both(server)
    server.interrupt("SIGUSR1")
    assert orders(server.stop_waiting()) == [(1, Revoke(1)), (3, Revoke(3))]
    assert server.stop_waiting() == push_both(server) == []
    for rank in 1, 3:
        server.handle(Awake(rank), None, 2.0)
    assert server.done and not server.fault and server.samples == 4
    assert sum(stop - start for _, start, stop in server.ledger.state().uncommitted) == 16


@pytest.mark.parametrize(("exchange_seconds", "tau"), [(0.01, 2), (0.35, 5), (9, 8)])
def test_rounds_grow_only_as_far_as_the_link_needs(exchange_seconds, tau):
    push_both(server := started(batches=100, longest_tau=8), now=1 + exchange_seconds)
    assert server.ledger.tau == tau


def test_a_groups_push_weighs_its_ranks_by_their_samples_and_compares_their_rates():
    push = merged([Push(1, 3, 1.0, 0.1), Push(2, 1, 5.0, 0.1, unused=2), Push(3, 0, None, 0.1)])
    assert (push.rank, push.samples, push.loss, push.unused) == (1, 4, 2.0, 2)
    loops = (LoopReport((0, 7), {"the rate": rate}) for rate in (0.1, 0.2))
    failure = merged([Push(rank, 1, 1.0, 0.1, loop=loop) for rank, loop in enumerate(loops, 1)])
    assert isinstance(failure, Failed) and "0.1 on rank 1, but 0.2 on rank 2" in failure.text


def test_a_lone_survivor_pulls_a_lost_workers_last_push_before_it_is_copied():
    codec, ledger = Float32Codec(host_backend(), 16, 16), Ledger(CountedPlan(lambda _: 20), 1, 2)
    centre = Elastic(alpha=0.5).centre(np.zeros(16, np.float32), codec, 2)
    server = AsyncServer(
        centre, Scheduler(ledger, Membership([1, 3], None)), Scoring({}, 1, dict, float)
    )
    server.start()
    server.handle(Gathered([Ready(1), Ready(3)]), None, 0.0)
    server.handle(Push(3, 2, 1.0, 0.1), np.full(16, 4, np.float32), 1.0)
    server.handle(Gone(3, "died"), None, 2.0)
    pull, *_ = server.handle(Push(1, 2, 1.0, 0.1), np.zeros(16, np.float32), 3.0)
    assert (centre.state[0], pull.payload[0], centre.copies) == (1, -1, True)
