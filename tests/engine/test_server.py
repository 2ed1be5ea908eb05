"""The server and worker state machines, in the simulator."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.config import EasgdSettings
from hpcdl.data.plans import SamplePlan
from hpcdl.easgd.elastic import elastic_strength
from hpcdl.easgd.rounds import Rounds
from hpcdl.engine.protocol.clock import Clock
from hpcdl.engine.protocol.gradients import Sharing
from hpcdl.engine.protocol.messages import Lease, Score
from hpcdl.engine.protocol.scoring import Evaluated
from hpcdl.errors import UserError
from tests.simulator import Simulation

STRATEGIES = (
    {},
    {"synchronous": True},
    {"rounds": Rounds()},
    {"sharing": Sharing(None)},
    {"sharing": Sharing(None, apart=True)},
)


def plan(batches, pool=10**6):
    return SamplePlan(batches, row_bytes=1, batch_size=1, seed=0, pool_bytes=pool)


def climb(learner, epoch, batch):
    learner.state += 1


def evaluations(simulation, split):
    return [r for r in simulation.reports if isinstance(r, Evaluated) and r.split == split]


@given(
    batches=st.integers(1, 60),
    pool=st.integers(1, 70),
    workers=st.integers(1, 9),
    epochs=st.integers(1, 3),
    tau=st.integers(1, 7),
    strategy=st.sampled_from(STRATEGIES),
    tester=st.booleans(),
    overlap=st.none() | st.booleans(),
    per_node=st.integers(0, 4),
    local_exchanges=st.integers(1, 3),
    longest_tau=st.integers(1, 9),
    score_every=st.integers(0, 3),
    seed=st.integers(0, 1000),
)
def test_every_batch_counts_once_whatever_the_delays(
    batches, pool, workers, seed, strategy, **options
):
    options |= strategy
    sizes, random = {"valid": 2500, "test": 7}, np.random.default_rng(seed)
    simulation = Simulation(plan(batches, pool), workers, climb, alpha=0.1, sizes=sizes, **options)
    simulation.run(lambda rank, order: random.lognormal(sigma=2) / 1e4)  # so that none is late

    trained = sorted(each for learner in simulation.learners.values() for each in learner.trained)
    assert trained == [(e, b) for e in range(options["epochs"]) for b in range(batches)]
    assert simulation.server.samples == len(trained)
    for split, size in sizes.items():
        assert {each.metrics["samples"] for each in evaluations(simulation, split)} == {size}
    assert simulation.server.membership.idle == set(simulation.learners)
    leases = [order for _, order in simulation.orders if isinstance(order, Lease)]
    assert [lease.progress for lease in leases] == pytest.approx(
        [lease.step / len(trained) for lease in leases]
    )


def test_asynchronous_exchange_follows_the_rule():
    simulation = Simulation(plan(2), 2, climb, start=(10.0,), alpha=0.25).run()
    # Both workers reach 11. The first push moves the centre by 1/4, the second by 0.75/4.
    assert simulation.server.centre.state == [10.4375]
    assert [each.state[0] for each in simulation.learners.values()] == [10.75, 10.8125]


@pytest.mark.parametrize("synchronous", [False, True])
def test_the_centre_copies_a_lone_worker(synchronous):
    simulation = Simulation(plan(9), 1, climb, tau=2, synchronous=synchronous).run()
    assert simulation.server.centre.state == [9]


@pytest.mark.parametrize("synchronous", [False, True])
def test_statistics_are_averaged_and_feel_no_elastic(synchronous):
    def step(learner, epoch, batch):
        learner.state[1] = 10 * learner.rank

    # The third worker gets no batch, and its untouched statistics must not count.
    options = {"start": (0.0, 1.0), "statistics": 1, "alpha": 0.1, "synchronous": synchronous}
    simulation = Simulation(plan(2), 3, step, **options).run()
    assert simulation.server.centre.state[1] == 15
    assert [each.state[1] for each in simulation.learners.values()] == [10, 20, 1]


def exact_moments(workers, rate, alpha, steps, step_first):
    """The centre's mean and variance on f(x) = x^2 / 2 from x = 1, with unit gradient noise.

    The workers' mean and the centre form a linear system of two variables.
    """
    elastic = np.array([[1 - alpha, alpha], [workers * alpha, 1 - workers * alpha]])
    descent, noise = np.diag([-rate, 0]), np.array([rate / np.sqrt(workers), 0])
    if step_first:
        update, noise = elastic @ (np.eye(2) + descent), elastic @ noise
    else:
        update = elastic + descent
    mean, covariance = np.ones(2), np.zeros((2, 2))
    for _ in range(steps):
        mean, covariance = update @ mean, update @ covariance @ update.T + np.outer(noise, noise)
    return mean[1], covariance[1, 1]


def test_the_recursion_gives_the_closed_form_for_the_papers_order():
    moments = exact_moments(4, 0.1, 0.225, 10, step_first=False)
    assert moments == pytest.approx((0.4739769294, 0.0081613700), abs=1e-10)


@pytest.mark.parametrize(("workers", "alpha"), [(4, 0.225), (2, 0.45), (7, 0.1)])
def test_synchronous_rounds_meet_the_exact_oracle(workers, alpha):
    # The update is linear. So coordinate 0 runs without noise and gives the mean, and each other
    # coordinate takes one unit of noise at one step of one worker and gives its share of variance.
    rate, steps = 0.1, 10

    def step(learner, epoch, batch):
        gradient = learner.state.copy()
        gradient[1 + epoch * workers + batch] += 1
        learner.state -= rate * gradient

    start = np.eye(1 + steps * workers)[0]
    options = {"start": start, "epochs": steps, "alpha": alpha, "synchronous": True}
    centre = Simulation(plan(workers), workers, step, **options).run().server.centre.state
    expected = exact_moments(workers, rate, alpha, steps, step_first=True)
    assert (centre[0], (centre[1:] ** 2).sum()) == pytest.approx(expected, rel=1e-12)


def test_unstable_synchronous_alpha_is_refused():
    assert elastic_strength(EasgdSettings(mode="sync"), 9) == pytest.approx(0.1)
    assert elastic_strength(EasgdSettings(mode="sync", alpha=0.2), 8) == 0.2
    assert elastic_strength(EasgdSettings(alpha=0.2), 100) == 0.2
    with pytest.raises(UserError, match="9 workers diverge"):
        elastic_strength(EasgdSettings(mode="sync", alpha=0.2), 9)


@pytest.mark.parametrize("pool", [20, 10**6])
def test_fast_workers_do_not_wait_for_a_slow_one(pool):
    simulation = Simulation(plan(200, pool), 2, climb, epochs=2)
    simulation.run(lambda rank, order: 4.0 if rank == 2 else 1.0)
    assert simulation.server.train_seconds <= 400 / 1.25 + 4


def test_each_pool_of_a_large_dataset_goes_to_about_one_worker():
    simulation = Simulation(plan(400, pool=10), 4, climb, epochs=3, tau=2)
    simulation.run(lambda rank, order: rank)
    reads = sum(len({(e, b // 10) for e, b in w.trained}) for w in simulation.learners.values())
    assert reads <= 1.05 * 3 * 40


@pytest.mark.parametrize("synchronous", [False, True])
def test_a_slow_tester_skips_snapshots_and_holds_nothing_up(synchronous):
    options = {"sizes": {"valid": 10}, "score_every": 1, "synchronous": synchronous}
    simulation = Simulation(plan(100), 2, climb, tester=True, **options)
    simulation.run(lambda rank, order: 20.0 if isinstance(order, Score) else 1.0)
    assert simulation.server.train_seconds == 50
    assert 3 <= len(evaluations(simulation, "valid")) <= 6


def test_the_best_model_is_the_snapshot_that_was_scored():
    def rise_then_fall(learner, epoch, batch):
        learner.state += 1 if epoch < 2 else -1

    sizes = {"valid": 3000, "test": 5}
    simulation = Simulation(plan(10), 1, rise_then_fall, epochs=4, sizes=sizes).run()
    assert [each.metrics["score"] for each in evaluations(simulation, "valid")] == [10, 20, 10, 0]
    assert [each.metrics["score"] for each in evaluations(simulation, "test")] == [20]
    assert (simulation.server.chosen.state, simulation.server.final.state) == ([20], [0])


def test_test_data_never_chooses_the_model():
    def fall(learner, epoch, batch):
        learner.state -= 1

    simulation = Simulation(plan(10), 1, fall, epochs=3, tester=True, sizes={"test": 5}).run()
    assert [each.metrics["score"] for each in evaluations(simulation, "test")] == [-10, -20, -30]
    assert simulation.server.chosen is simulation.server.final


@pytest.mark.parametrize("synchronous", [False, True])
@pytest.mark.parametrize("place", [0, 1], ids=["parameter", "statistic"])
def test_a_push_that_is_not_finite_never_touches_the_centre(synchronous, place):
    def step(learner, epoch, batch):
        learner.state[place] += np.inf if learner.rank == 2 and len(learner.trained) == 3 else 1

    options = {"start": (0.0, 0.0), "statistics": 1, "alpha": 0.2, "synchronous": synchronous}
    server = Simulation(plan(50), 3, step, **options).run().server
    assert np.isfinite(server.centre.state).all()
    assert "on rank 2 at step 8" in server.failure.text


def recording_commits(ledger, committed):
    plain = ledger.commit

    def commit(rank, unused):
        lease = ledger.lease_of(rank)
        committed.extend((lease.epoch, each) for each in range(lease.start, lease.stop))
        plain(rank, unused)

    ledger.commit = commit


def run_fault_schedule(seed, seen):
    """Three jobs that may crash at any message, then jobs until the run ends. All have faults."""
    random = np.random.default_rng(seed)
    batches, pool, epochs = random.integers(1, (30, 40, 4)).tolist()
    progress, committed, sizes = None, [], {"valid": 1500, "test": 2100}

    def delay(rank, order):
        return float(random.choice([random.lognormal(), 25, 60, np.inf], p=[0.94, *[0.02] * 3]))

    for messages in [*random.integers(25, size=3).tolist(), *[None] * 200]:
        simulation = Simulation(
            plan(batches, pool),
            int(random.integers(1, 8)),
            climb,
            epochs=epochs,
            tau=int(random.integers(1, 5)),
            alpha=0.1,
            tester=random.random() < 0.3,
            **random.choice(
                [*STRATEGIES, STRATEGIES[2], *[{"per_node": int(random.integers(1, 4))}] * 3]
            ),
            overlap=random.random() < 0.5,
            sizes=sizes,
            progress=progress,
            silent_seconds=20,
        )
        server = simulation.server
        recording_commits(server.ledger, committed)
        simulation.run(delay, messages, dies=lambda rank, order: random.random() < 0.01)
        progress = server.progress()
        seen.update(
            getattr(each, "how", type(each).__name__).split(",")[0] for each in simulation.reports
        )
        seen.update(["halted" if server.fault else "finished" if server.done else "crashed"])
        if server.done and not server.fault:
            break
    assert sorted(committed) == list(np.ndindex(epochs, batches)), seed
    assert progress.centre.samples == len(committed), seed
    assert {k: v.metrics["samples"] for k, v in server.scoring.latest.items()} == sizes, seed


def test_crashes_deaths_stalls_late_pushes_and_restarts_lose_nothing():
    seen = Counter()
    for seed in range(1600):
        run_fault_schedule(seed, seen)
    assert seen["finished"] == 1600
    faults = "crashed", "halted", "died", "was silent for 20 s", "Returned", "lost its leader"
    faults += ("Late",)
    assert min(seen[each] for each in faults) > 120, seen


def test_a_late_push_never_reaches_the_centre():
    def step(learner, epoch, batch):
        learner.state += 1e9 if learner.rank == 2 and len(learner.trained) == 1 else 1

    def delay(rank, order):
        return 30 if rank == 2 and isinstance(order, Lease) and order.step < 2 else 1

    simulation = Simulation(plan(100), 2, step, silent_seconds=10).run(delay)
    assert simulation.server.centre.state < 100
    assert [each.rank for each in simulation.losses] == [2]
    assert (simulation.server.samples, simulation.server.membership.lost) == (100, set())
    assert len(simulation.learners[2].trained) > 30


def test_the_centre_copies_the_last_worker_alive():
    simulation = Simulation(plan(100), 2, climb)
    simulation.run(dies=lambda rank, order: rank == 2 and isinstance(order, Lease))
    assert simulation.server.centre.state > 99


@pytest.mark.parametrize("messages", range(0, 60, 7))
def test_early_stopping_and_the_best_model_survive_a_restart(messages):
    def rise_then_fall(learner, epoch, batch):
        learner.state += 1 if epoch < 2 else -1

    options = {"epochs": 99, "sizes": {"valid": 3000}, "patience": 3}
    before = Simulation(plan(10), 1, rise_then_fall, **options).run(messages=messages)
    progress = before.server.progress()
    server = Simulation(plan(10), 1, rise_then_fall, progress=progress, **options).run().server
    assert (server.samples, server.chosen.state, server.chosen.epochs) == (50, [20], 2)


def test_a_step_knows_how_many_came_before_it():
    simulation = Simulation(plan(7), 1, climb, epochs=2, tau=3).run()
    assert [step.number for step in simulation.learners[1].steps] == list(range(14))


@given(
    strategy=st.sampled_from(STRATEGIES),
    workers=st.integers(2, 4),
    tau=st.integers(1, 5),
    steps=st.integers(1, 30),
    every=st.integers(1, 9),
    messages=st.integers(0, 40),
)
def test_a_budget_in_steps_is_met_exactly_across_a_resume(
    strategy, workers, tau, steps, every, messages
):
    def simulation(progress=None):
        options = {"tau": tau, "sizes": {"valid": 1}, "clock": Clock(steps, every), **strategy}
        return Simulation(plan(2 * workers), workers, climb, progress=progress, **options)

    first = simulation().run(lambda rank, order: rank, messages=messages)
    second = simulation(first.server.progress()).run(lambda rank, order: rank)
    assert second.server.ledger.is_complete and second.server.samples == steps * workers
    scored = {each.snapshot.steps for each in evaluations(simulation().run(), "valid")}
    assert scored == {*range(every, steps, every), steps} if strategy else steps in scored
