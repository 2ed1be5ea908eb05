"""The centre's optimiser and the integer wires, in every mode, in the simulator."""

import numpy as np
import pytest
import torch

from hpcdl.easgd.compression import Float32Codec, Int4Codec, Int8Codec
from hpcdl.engine.protocol.messages import Lease
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.backends.reference.exchanges import OuterStep
from tests.easgd.test_exchanges import a_second_a_step
from tests.engine.test_server import climb, plan
from tests.simulator import Simulation
from tests.support import assert_close

on_the_host = pytest.mark.parametrize("ops", ["numpy", "generic", "avx2", "avx512"], indirect=True)
each_integer_wire = pytest.mark.parametrize("wire", [Int8Codec, Int4Codec])
MODES = {
    "async": {},
    "overlap": {"overlap": True},
    "sync": {"synchronous": True},
    "leaders": {"per_node": 2},
}
each_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
OUTER = 1.0, 0.5


def towards(target, share):
    def step(learner, epoch, batch):
        learner.state += share * (target - learner.state)

    return step


@on_the_host
@each_integer_wire
@pytest.mark.parametrize("split", [16, 272, 2**15 + 48])
def test_a_change_is_sent_to_half_a_level_of_its_block_and_the_rest_whole(ops, random, wire, split):
    start = random.normal(1e2, 1, split + 16).astype(np.float32)
    sizes = 10.0 ** random.integers(-1, 3, split // 256 + 1).repeat(256)[:split]
    state = start + np.append(random.uniform(-1, 1, split) * sizes, np.ones(16)).astype(np.float32)
    sender, receiver = wire(ops, len(start), split), wire(ReferenceBackend(), len(start), split)
    sender.start(start)
    payload = sender.pack(outbox := state.copy(), outbox)  # in place, as a module's worker does
    assert payload.nbytes == split * wire.bits // 8 + 4 * (-(-split // 256) + 16)
    receiver.read_push(payload, start[:split], into=(received := np.empty(split, np.float32)))
    errors = np.abs(np.append(received, receiver.rest(payload)) - state)
    assert (errors[:split] <= sizes / (2**wire.bits - 2) + 1e-4).all()
    assert not errors[split:].any()


@on_the_host
@each_integer_wire
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_number_that_is_not_finite_shows_in_any_place(ops, wire, bad):
    for place in 0, 127, 255, 271, 272:
        codec, state = wire(ops, 288, 272), ops.zeros((288,))
        codec.start(state)
        assert codec.is_finite(codec.pack(state, ops.zeros((288,))))
        state[place] = bad
        assert not codec.is_finite(codec.pack(state, ops.zeros((288,))))


@on_the_host
def test_the_outer_step_follows_its_formula(ops, random):
    centre, velocity, base, pushed = arrays = random.normal(size=(4, 257)).astype(np.float32)
    step = pushed - base - 0.4 * (centre - base)
    velocity = 0.7 * velocity + 0.3 * step
    centre = centre + 0.1 * step + 0.2 * velocity
    restart = centre + 0.5 * (pushed - base)
    expected = np.array([centre, velocity, restart, pushed - restart])
    ops.outer_step(*arrays, OuterStep(0.1, 0.2, 0.3, 0.4, 0.5))
    assert_close(arrays, expected)


def test_rounds_are_pytorchs_nesterov_sgd_on_the_workers_mean_change(random):
    targets = random.normal(size=(24, 5))

    def step(learner, epoch, batch):
        learner.state += 0.3 * (targets[batch] - learner.state)

    options = {"start": np.zeros(5), "tau": 2, "synchronous": True, "outer": (0.7, 0.9)}
    simulation = Simulation(plan(24), 3, step, **options).run()
    centre = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    oracle = torch.optim.SGD([centre], lr=0.7, momentum=0.9, nesterov=True)
    for first in range(0, 8, 2):
        ends = []
        for learner in simulation.learners.values():
            x = centre.detach()
            for _, batch in learner.trained[first : first + 2]:
                x = x.lerp(torch.tensor(targets[batch]), 0.3)
            ends.append(x)
        centre.grad = centre.detach() - torch.stack(ends).mean(0)
        oracle.step()
    assert_close(simulation.server.centre.state, centre, 1e-12)


@each_integer_wire
@pytest.mark.parametrize("overlap", [False, True])
def test_integer_exchanges_conserve_the_sum(random, wire, overlap):
    start, steps = random.uniform(1, 2, 32), random.normal(1e-4, 1e-3, (600, 32))

    def step(learner, epoch, batch):
        learner.state += steps[batch]

    options = {"start": start, "wire": wire, "overlap": overlap, "ops": host_backend()}
    simulation = Simulation(plan(600), 3, step, **options)
    centre = simulation.run(lambda rank, order: random.lognormal()).server.centre.state
    total = centre + sum(each.state for each in simulation.learners.values())
    np.testing.assert_allclose(total, 4 * start + steps.sum(axis=0), atol=5e-5)


@each_mode
@each_integer_wire
@pytest.mark.parametrize("outer", [None, OUTER])
def test_changes_far_below_one_level_still_reach_the_centre(mode, wire, outer):
    pace = np.array([1.0] + [0.002] * 15)  # half a level is 0.004 of the largest in 8 bits

    def step(learner, epoch, batch):
        learner.state += pace

    def centre(wire):
        options = {"start": np.zeros(16), "wire": wire, "outer": outer, "alpha": 0.2}
        simulation = Simulation(plan(4000), 4, step, **options, **mode, ops=host_backend())
        return simulation.run().server.centre.state

    np.testing.assert_allclose(
        centre(wire), centre(Float32Codec), rtol=0.01 if wire.bits == 8 else 0.2
    )


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("workers", [2, 16])
@pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
def test_the_outer_optimiser_settles_however_much_a_lease_learns(random, mode, workers, share):
    target = random.normal(size=16)
    options = {"start": np.zeros(16), "outer": (1.0, 1 - workers**-0.5), "wire": Int4Codec}
    simulation = Simulation(
        plan(100 * workers), workers, towards(target, share), **options, **mode, ops=host_backend()
    )
    simulation.run(lambda rank, order: random.lognormal(sigma=0.3))
    np.testing.assert_allclose(simulation.server.centre.state, target, atol=0.01)


def test_with_an_outer_optimiser_no_one_waits_for_a_slow_worker():
    simulation = Simulation(plan(1300), 16, climb, outer=OUTER)
    simulation.run(lambda rank, order: a_second_a_step(rank, order) * (4 if rank <= 4 else 1))
    assert simulation.server.train_seconds <= 1300 / 13 + 4


@pytest.mark.parametrize("per_node", [0, 2])
@pytest.mark.parametrize("outer", [None, OUTER])
@pytest.mark.parametrize("lost", [{2}, {1, 2}, {1, 2, 3}])
def test_both_ends_keep_the_same_base_when_workers_are_lost_or_come_back(
    random, per_node, outer, lost
):
    target, stalled = random.normal(size=16), set()

    def delay(rank, order):
        if rank in lost - stalled and isinstance(order, Lease) and order.step > 8:
            stalled.add(rank)
            return 30
        return random.lognormal(sigma=0.3)

    options = {"wire": Int4Codec, "per_node": per_node, "outer": outer, "silent_seconds": 10}
    simulation = Simulation(
        plan(900), 4, towards(target, 0.1), start=np.zeros(16), **options, ops=host_backend()
    )
    server = simulation.run(delay).server
    assert ({each.rank for each in simulation.losses}, server.samples) == (lost, 900)
    np.testing.assert_allclose(server.centre.state, target, atol=1e-4)


@each_mode
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_reaches_neither_the_centre_nor_its_velocity(mode):
    def step(learner, epoch, batch):
        learner.state += np.nan if learner.rank == 2 and len(learner.trained) == 3 else 1

    options = {"start": np.zeros(16), "wire": Int8Codec, "outer": OUTER}
    server = Simulation(plan(90), 4, step, **options, **mode).run().server
    assert "on rank 2" in server.failure.text
    assert np.isfinite([server.centre.state, server.centre.velocity]).all()


def test_rounds_that_are_stopped_and_resumed_end_where_they_would_have():
    def simulation(**more):
        return Simulation(plan(60), 3, climb, synchronous=True, outer=OUTER, **more)

    resumed = simulation(progress=simulation().run(messages=9).server.progress()).run()
    assert resumed.server.centre.state == pytest.approx(simulation().run().server.centre.state)


@on_the_host
@each_integer_wire
@pytest.mark.parametrize("how", [0.3, OuterStep(0.2, 0.4, 0.1, 1 / 3, 0.45)])
def test_a_coded_push_is_answered_as_a_plain_one_to_within_a_level(ops, random, wire, how):
    base, centre, velocity, trained = random.normal(size=(4, 528)).astype(np.float32)
    member, hub = wire(ops, 528, 528), wire(ops, 528, 528)
    member.start(base)
    payload = member.pack(trained, np.empty_like(trained))
    hub.read_push(payload, base, into=(pushed := np.empty_like(trained)))
    plain = [each.copy() for each in (centre, velocity, pushed, base)]
    if isinstance(how, OuterStep):
        hub.outer_step(centre, velocity, payload, base, how)
        Float32Codec(ReferenceBackend(), 528, 528).outer_step(*plain, how)
    else:
        hub.elastic_move(centre, payload, how, base)
        ReferenceBackend().elastic_move(plain[0], plain[2], how)
    pull = member.unpack(payload, np.empty_like(trained))
    half_a_level = np.abs(plain[2]).max() / (2**wire.bits - 2) + 1e-5
    for ours, theirs in zip((centre, velocity, pull), plain, strict=False):
        assert np.abs(ours - theirs).max() <= half_a_level
    np.testing.assert_allclose(base, pushed - pull, atol=1e-5)  # so both ends keep the same base
