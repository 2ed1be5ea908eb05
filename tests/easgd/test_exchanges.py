"""Overlap, the wires, tau that follows the network, and leaders, in the simulator."""

from unittest import mock

import numpy as np
import pytest

from hpcdl.config import load_config
from hpcdl.easgd.compression import Int8Codec
from hpcdl.engine.protocol.ledger import Ledger
from hpcdl.engine.protocol.messages import Lease, Push, Relayed, Score
from hpcdl.recipes import recipe_path
from hpcdl.training.builder import assign_roles
from tests.engine.test_server import climb, evaluations, plan
from tests.simulator import Free, Simulation


class SlowServer(Free):
    def __init__(self, seconds):
        self.seconds = seconds

    def serving(self, hub, message):
        return self.seconds * (hub == 0 and isinstance(message, Push | Relayed))


def a_second_a_step(rank, order):
    return order.stop - order.start if isinstance(order, Lease) else 0.0


def lease_lengths(simulation):
    return [each.stop - each.start for _, each in simulation.orders if isinstance(each, Lease)]


def test_overlap_hides_the_exchanges():
    def seconds(overlap):
        simulation = Simulation(plan(400), 2, climb, overlap=overlap)
        return simulation.run(costs=SlowServer(0.4)).server.train_seconds

    assert (seconds(False), seconds(True)) == pytest.approx((280, 200), abs=2)


@pytest.mark.parametrize("per_node", [0, 2])
@pytest.mark.parametrize(("cost", "overlaps"), [(0.01, False), (0.2, True)])
def test_overlap_begins_by_itself_if_workers_wait(per_node, cost, overlaps):
    class SlowHubs(Free):
        def serving(self, hub, message):
            return cost * isinstance(message, Push)

    simulation = Simulation(plan(1000), 4, climb, overlap=None, per_node=per_node, longest_tau=9)
    server = simulation.run(costs=SlowHubs()).server
    assert (server.scheduler.overlaps, server.ledger.tau) == (overlaps, 1)
    assert server.train_seconds < 1.03 * 250


@pytest.mark.parametrize("overlap", [False, True])
def test_exchanges_conserve_the_sum_and_rounding_does_not_build_up(random, overlap):
    start, steps = random.uniform(1, 2, 33), random.normal(1e-4, 1e-4, (3000, 33))

    def step(learner, epoch, batch):
        learner.state += steps[batch]

    simulation = Simulation(plan(3000), 3, step, start=start, overlap=overlap)
    centre = simulation.run(lambda rank, order: random.lognormal()).server.centre.state
    total = centre + sum(each.state for each in simulation.learners.values())
    np.testing.assert_allclose(total, 4 * start + steps.sum(axis=0), atol=5e-5)
    np.testing.assert_allclose(centre, total / 4, atol=2**-7)


def test_the_8_bit_wire_quarters_the_parameters_and_keeps_the_statistics():
    def step(learner, epoch, batch):
        learner.state[-1] = 10_000.25

    simulation = Simulation(plan(9), 2, step, start=np.ones(113), statistics=1, wire=Int8Codec)
    assert simulation.run().server.centre.state[-1] == 10_000.25
    assert simulation.workers[1].member.push().nbytes == 112 + 4 * (1 + 1)  # and one scale


@pytest.mark.parametrize(
    "options", [{"wire": Int8Codec}, {"overlap": True}, {"per_node": 2, "overlap": True}]
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_push_that_is_not_finite_is_kept_out_on_any_route(options):
    def step(learner, epoch, batch):
        learner.state += np.nan if learner.rank == 2 and len(learner.trained) == 3 else 1

    simulation = Simulation(plan(90), 4, step, start=np.zeros(16), **options).run()
    assert "on rank 2" in simulation.server.failure.text
    for hub in simulation.server, *(each.node for each in simulation.leaders.values()):
        assert np.isfinite(hub.centre.state).all()


def test_tau_grows_while_workers_wait_and_falls_when_they_do_not():
    costs = SlowServer(3.0)

    def delay(rank, order):
        if isinstance(order, Lease) and order.progress > 0.5:
            costs.seconds = 0.0
        return a_second_a_step(rank, order)

    simulation = Simulation(plan(20_000), 4, climb, tau=2, longest_tau=32, overlap=True)
    lengths = np.array(lease_lengths(simulation.run(delay, costs=costs)))
    leased = lengths.cumsum()
    assert 10 <= np.median(lengths[(leased > 2000) & (leased < 10_000)]) <= 14  # 4 times 3 seconds
    assert lengths[leased > 15_000].max() == 2


def test_tau_stays_within_its_limit():
    simulation = Simulation(plan(2000), 4, climb, tau=2, longest_tau=5)
    assert max(lease_lengths(simulation.run(a_second_a_step, costs=SlowServer(9.0)))) == 5


@pytest.mark.parametrize("options", [{"overlap": True}, {"per_node": 3, "local_exchanges": 3}])
def test_workers_with_leases_in_hand_still_score_each_epoch(options):
    simulation = Simulation(plan(200), 6, climb, epochs=4, sizes={"valid": 1500}, **options).run()
    assert [round(each.snapshot.epochs) for each in evaluations(simulation, "valid")] == [
        1,
        2,
        3,
        4,
    ]
    early = simulation.orders[: len(simulation.orders) // 2]
    assert {rank for rank, order in early if isinstance(order, Score)} <= {1, 2}


@pytest.mark.parametrize("local_exchanges", [1, 3])
def test_leaders_relieve_the_server(local_exchanges):
    options = {"per_node": 4, "local_exchanges": local_exchanges, "overlap": True}
    server = Simulation(plan(4800), 16, climb, **options).run(costs=SlowServer(0.2)).server
    assert server.exchanges == pytest.approx(4800 / 4 / local_exchanges, rel=0.1)
    assert server.train_seconds == pytest.approx(4800 / 16, rel=0.03)  # one server would need 960


def test_teams_train_on_while_their_leaders_queue_for_a_busy_server():
    simulation = Simulation(plan(16_000), 16, climb, per_node=2)
    server = simulation.run(a_second_a_step, costs=SlowServer(0.7)).server
    assert server.train_seconds == pytest.approx(1000, rel=0.05)  # a turn comes every 5.6 steps


def test_the_last_pushes_do_not_try_every_idle_worker():
    simulation = Simulation(plan(600), 300, climb)
    with mock.patch.object(Ledger, "lease", autospec=True, side_effect=Ledger.lease) as lease:
        simulation.run()
    assert 600 <= lease.call_count < 1200


def test_the_servers_pull_moves_a_whole_node():
    def step(learner, epoch, batch):  # the first node jumps once, and no one else moves
        learner.state += 90 * (learner.rank <= 8 and len(learner.trained) == 1)

    simulation = Simulation(plan(16 * 30), 16, step, start=(0.0, 0.0), per_node=8).run()
    # That node's nine states settle at 80. The two nodes and the centre then weigh the same.
    for each in simulation.server.centre, *simulation.learners.values():
        np.testing.assert_allclose(each.state, 80 / 3, rtol=0.01)


def test_a_slow_worker_does_not_hold_up_its_team():
    simulation = Simulation(plan(2000), 4, climb, per_node=2, overlap=True)
    simulation.run(lambda rank, order: 10.0 if rank == 2 else 1.0)
    assert simulation.server.train_seconds <= 2000 / 3.1 + 30


def test_a_late_push_never_reaches_a_local_centre():
    def step(learner, epoch, batch):
        learner.state += 1e9 if learner.rank == 2 else 1

    def delay(rank, order):
        return 30 if rank == 2 and isinstance(order, Lease) else 1

    simulation = Simulation(plan(300), 4, step, per_node=2, silent_seconds=10).run(delay)
    assert {each.rank for each in simulation.losses} == {2}
    assert len(simulation.losses) > 1  # as it is taken back, and is too slow again
    assert simulation.server.samples == 300
    assert all(each.node.centre.state < 300 for each in simulation.leaders.values())


def test_the_first_free_rank_of_a_node_leads_it_unless_it_is_alone():
    config = load_config(
        recipe_path("mlp"), {"easgd.mode": "hierarchical", "validation.tester": True}
    )
    roles = assign_roles(config, [[0, 3, 5, 7], [1, 4, 6], [2, 8]], has_scoring=True)
    assert roles == ((2, 4, 5, 6, 7), 8, {3: (5, 7), 1: (4, 6)})
