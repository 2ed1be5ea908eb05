"""Rounds: the outer step against PyTorch, and slow, late and lost workers in the simulator."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.easgd.compression import Float32Codec, Int4Codec
from hpcdl.easgd.equalising import Equaliser, Matrix, matrices_of, share_out
from hpcdl.easgd.rounds import Rounds
from hpcdl.engine.protocol.actions import Late
from hpcdl.engine.protocol.messages import Equalise, Round, Sum
from hpcdl.engine.protocol.rounds import tree_over
from hpcdl.native.backends import host_backend
from hpcdl.state import StateLayout
from tests.easgd.test_centre import towards
from tests.engine.test_server import climb, plan
from tests.simulator import Simulation, steps_in
from tests.support import assert_close


def with_singular_values(random, rows, columns, values):
    u, _, v = np.linalg.svd(random.normal(size=(rows, columns)), full_matrices=False)
    return (u * values @ v).astype(np.float32), u, v


@pytest.mark.parametrize("shape", [(7, 19), (40, 9), (16, 16)])
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e20])
def test_equalising_keeps_the_directions_and_levels_their_lengths(ops, random, shape, size):
    values = np.geomspace(1, 0.05, min(shape))
    matrix, u, v = with_singular_values(random, *shape, size * values)
    change = np.concatenate([np.ones(16, np.float32), matrix.ravel(), np.zeros(32, np.float32)])
    Equaliser(ops)(change, [place := Matrix(16, *shape), Matrix(place.stop, 4, 8)])
    after = u.T @ (place.view(change) / size) @ v.T
    assert_close(after, np.diag(np.diag(after)), 2e-3)
    np.testing.assert_allclose(np.diag(after), np.sqrt(np.mean(values**2)), rtol=0.45)
    assert np.linalg.norm(after) == pytest.approx(np.linalg.norm(values), rel=1e-4)
    assert (change[:16] == 1).all() and not change[place.stop :].any()


def test_only_tensors_with_two_real_sides_are_matrices():
    shapes = {"bias": (5,), "row": (1, 9), "filters": (4, 3, 2, 2), "places": (1, 6, 8)}
    layout = StateLayout.of(shapes, {"statistics": (3, 3)})
    assert matrices_of(layout) == (Matrix(32, 4, 12), Matrix(80, 6, 8))


def test_matrices_are_shared_out_by_their_work():
    small, large = Matrix(0, 8, 8), Matrix(0, 16, 16)  # which is eight times the work
    assert share_out([large, *[small] * 8], 2) == [[large], [small] * 8]
    assert share_out([large], 3) == [[large]]


@pytest.mark.parametrize("has_helpers", [False, True])
def test_the_centre_takes_nesterovs_step_for_the_equalised_mean(random, monkeypatch, has_helpers):
    monkeypatch.setattr(
        "hpcdl.engine.protocol.rounds.LEAST_SHARED_FLOPS", 1 if has_helpers else 1e9
    )
    matrices, targets = (Matrix(0, 4, 8), Matrix(48, 4, 4)), random.normal(size=(72, 64))

    def step(learner, epoch, batch):
        learner.state += 0.3 * (targets[batch] - learner.state)

    rule = Rounds(lr=1.5, momentum=0.6, matrices=matrices)
    options = {"start": np.zeros(64), "tau": 2, "per_node": 5, "ops": host_backend()}
    simulation = Simulation(plan(72), 12, step, rounds=rule, **options).run()
    centre = torch.zeros(64, requires_grad=True)
    oracle = torch.optim.SGD([centre], lr=1.5, momentum=0.6, nesterov=True)
    for first in 0, 2, 4:
        ends = np.tile(centre.detach().numpy(), (12, 1))
        for end, learner in zip(ends, simulation.learners.values(), strict=True):
            for _, batch in learner.trained[first : first + 2]:
                end += 0.3 * (targets[batch] - end)
        change = ends.mean(0) - centre.detach().numpy()
        Equaliser(host_backend())(change, matrices)
        change[32:48] /= 1.5
        centre.grad = -torch.from_numpy(change)
        oracle.step()
    assert_close(simulation.server.centre.state, centre, 1e-3)
    helpers = {rank for rank, order in simulation.orders if isinstance(order, Equalise)}
    assert helpers == ({1, 2} if has_helpers else set())


@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=9), base=st.integers(2, 5))
def test_the_tree_reaches_every_rank_and_enters_each_node_once(sizes, base):
    firsts = np.cumsum([0, sizes[0] + 1, *sizes[1:]]).tolist()
    nodes = [range(*each) for each in pairwise(firsts)]
    node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
    edges = [(up, down) for up, children in tree_over(nodes, base).items() for down in children]
    assert sorted(down for _, down in edges) == list(range(1, firsts[-1]))
    entered = [node_of[down] for up, down in edges if node_of[up] != node_of[down]]
    assert sorted(entered) == sorted(set(node_of.values()) - {0})


def test_slow_workers_take_fewer_steps_so_that_nobody_waits():
    simulation = Simulation(plan(2000), 4, climb, tau=5, rounds=Rounds())
    simulation.run(lambda rank, order: 0.01 * steps_in(order) * (4 if rank > 2 else 1))
    assert simulation.server.train_seconds < 1.1 * 2000 * 0.01 / 2.5
    assert not any(isinstance(each, Late) for each in simulation.reports)
    # Each worker still sees the whole schedule.
    for learner in simulation.learners.values():
        progress = [step.progress for step in learner.steps]
        assert progress == sorted(progress) and progress[0] < 0.01 and progress[-1] > 0.99


def test_a_late_worker_is_left_out_and_comes_back_with_the_centre():
    def step(learner, epoch, batch):
        learner.state += 1e9 if (learner.rank, len(learner.trained)) == (1, 9) else 1

    def delay(rank, order):
        is_held = rank == 1 and isinstance(order, Round) and len(first.trained) == 10
        return 30 if is_held else 0.1 * steps_in(order)

    rule = Rounds(lr=1.0, momentum=0.0)
    simulation = Simulation(plan(3000), 6, step, tau=2, rounds=rule)
    first = simulation.learners[1]
    server = simulation.run(delay).server
    assert [each for each in simulation.reports if isinstance(each, Late)] == [Late(1)]
    assert server.samples == 3000 and server.train_seconds < 3000 * 0.1 / 6 + 10
    assert server.centre.state == pytest.approx(2 * server.exchanges, abs=2)
    assert len(first.trained) > 100


def test_a_loss_in_the_middle_of_a_sum_stops_the_run_with_nothing_lost():
    simulation = Simulation(plan(60), 6, climb, rounds=Rounds())
    server = simulation.server
    simulation.run(
        dies=lambda rank, order: (rank, server.samples) == (1, 12) and type(order) is Sum
    )
    assert server.fault == "rank 1 died in the middle of a sum"
    resumed = Simulation(plan(60), 2, climb, rounds=Rounds(), progress=server.progress()).run()
    assert (server.samples, resumed.server.samples) == (12, 60)


@pytest.mark.parametrize("wire", [Float32Codec, Int4Codec])
@pytest.mark.parametrize("workers", [2, 64])
@pytest.mark.parametrize("share", [0.1, 1.0])
def test_vectors_settle_however_much_a_round_learns(random, wire, workers, share):
    target = np.append(np.zeros(16), random.normal(size=16))
    rule = Rounds(matrices=(Matrix(0, 4, 4),))
    options = {"start": np.zeros(32), "wire": wire, "ops": host_backend(), "rounds": rule}
    simulation = Simulation(plan(60 * workers), workers, towards(target, share), **options).run()
    np.testing.assert_allclose(simulation.server.centre.state, target, atol=1e-3)
    for worker in simulation.workers.values():
        np.testing.assert_array_equal(worker.member.centre(), simulation.server.centre.state)
