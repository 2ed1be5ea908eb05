"""The epoch plans, the batchers and augmentation."""

import os
import threading

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hpcdl import ShardWriter
from hpcdl.config import AugmentSettings
from hpcdl.data.augmentation import cut_out, mask_spectrum, shift_and_flip
from hpcdl.data.batchers import BATCHERS, Picks
from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Schema, Source
from hpcdl.data.plans import SamplePlan, UtterancePlan, WindowPlan
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends.base import Pick
from tests.simulator import Simulation
from tests.support import write_dataset


class Positions:
    """A dataset whose inputs and labels are their own row numbers."""

    def __init__(self, kind="samples", lengths=()):
        self.schema, self.lengths = Schema((1,), "classify", kind=kind), np.array(lengths, int)
        self.starts = np.cumsum([0, *lengths])
        self.sequences = [Source("", rows, text=str(item)) for item, rows in enumerate(lengths)]

    def inputs(self, rows, out=None):
        assert (np.diff(rows) > 0).all()
        self.thread = threading.current_thread()
        return rows[:, None].astype(np.float32)

    def labels(self, rows):
        return rows

    def weights(self, rows):
        return None

    def scaling_of(self, item, scaling):
        return scaling


def batcher_of(plan, dataset=None, **augment):
    dataset = dataset or Positions()
    kind = BATCHERS[dataset.schema.kind]
    return kind(dataset, plan, Scaling.identity(), AugmentSettings(**augment))


def epoch_of(plan, epoch, dataset=None):
    batcher = batcher_of(plan, dataset)
    batches = [batcher.batch(epoch, i).y.copy() for span in plan.spans(epoch) for i in span]
    batcher.close()
    return batches


@given(st.integers(1, 600), st.integers(1, 200), st.integers(1, 800), st.integers(0, 3))
@example(2999, 7, 700, 1)  # several pools, with several rows in each block
@example(3000, 199, 1500, 2)
def test_an_epoch_has_every_sample_once(samples, size, pool, epoch):
    batches = epoch_of(SamplePlan(samples, 1, size, seed=0, pool_bytes=pool), epoch)
    assert sorted(np.concatenate(batches)) == list(range(samples))
    assert all(len(batch) == size for batch in batches[:-1])


@pytest.mark.parametrize("pool", [100, 10_000])
def test_the_order_depends_on_seed_and_epoch_alone(pool):
    def order(seed, epoch):
        return np.concatenate(epoch_of(SamplePlan(500, 1, 10, seed, pool), epoch)).tolist()

    assert order(0, 1) == order(0, 1)
    assert order(0, 0) != order(0, 1) != order(1, 1)

    plan = SamplePlan(500, 1, 10, 0, pool)
    batcher = batcher_of(plan)
    backwards = [batcher.batch(1, index).y.tolist() for index in reversed(range(plan.batches))]
    assert [each for batch in reversed(backwards) for each in batch] == order(0, 1)


@pytest.mark.parametrize("pool", [5000, 33_000, 200_000])
def test_input_sorted_by_class_is_mixed_as_well_as_by_a_full_shuffle(pool, random):
    def imbalance(order):
        batches = order[: len(order) // 100 * 100].reshape(-1, 100) // 10_000
        return np.std([np.bincount(batch, minlength=10) for batch in batches])

    order = np.concatenate(epoch_of(SamplePlan(100_000, 1, 100, 0, pool), 0))
    assert imbalance(order) < 1.05 * imbalance(random.permutation(100_000))


def test_prefetch_reads_on_another_thread_and_only_once():
    dataset = Positions()
    batcher = batcher_of(SamplePlan(100, 1, 10, 0, pool_bytes=20), dataset)
    batcher.batch(0, 0)
    batcher.prefetch(0, 4).result()
    assert dataset.thread is not threading.current_thread()
    dataset.thread = None
    batcher.batch(0, 1), batcher.batch(0, 4), batcher.batch(0, 5)
    assert dataset.thread is None


@pytest.mark.parametrize("pool_bytes", [8 << 20, 64 << 20])
def test_shuffled_rows_are_read_in_large_pieces(tmp_path, monkeypatch, pool_bytes):
    """The speed itself is in benchmarks/reading.py."""
    rows = 400_000
    x = np.zeros((rows, 100), np.uint8)
    dataset = Dataset(write_dataset(tmp_path / "set", x, np.arange(rows, dtype=float)))
    pieces, plain = [], os.preadv

    def counted(descriptor, buffers, offset):
        wanted = buffers[1].obj  # between the ends of its first and last blocks
        pieces.extend([len(wanted)] if np.shape(wanted)[1:] == x.shape[1:] else [])
        return plain(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", counted)
    order = np.concatenate(epoch_of(SamplePlan(rows, 100, 128, 0, pool_bytes), 0, dataset)).ravel()
    assert (np.sort(order) == np.arange(rows)).all()
    assert abs(np.corrcoef(order, np.arange(rows))[0, 1]) < 0.02
    assert np.mean(pieces) > 250
    assert sum(pieces) < 1.1 * rows


LENGTHS = st.lists(st.integers(1, 90), min_size=1, max_size=12)


def served(plan, dataset, workers, epochs, tau, seed):
    """Each worker's batches, in its order, as the real ledger leases them out."""
    random = np.random.default_rng(seed)
    simulation = Simulation(plan, workers, lambda *_: None, epochs=epochs, tau=tau)
    simulation.run(lambda rank, order: random.lognormal())
    for learner in simulation.learners.values():
        batcher = batcher_of(plan, dataset)
        yield (batcher.batch(*each) for each in learner.trained)
        batcher.close()


@given(
    lengths=LENGTHS,
    lanes=st.integers(1, 7),
    steps=st.integers(1, 25),
    segment=st.none() | st.integers(1, 6),
    pool=st.sampled_from([30, 10**6]),
    workers=st.integers(1, 5),
    tau=st.integers(1, 4),
    seed=st.integers(0, 99),
)
def test_windows_lose_nothing_and_carry_state_only_along_a_recording(
    lengths, lanes, steps, segment, pool, workers, tau, seed
):
    dataset, seen = Positions("recordings", lengths), []
    plan = WindowPlan(dataset.lengths, 1, lanes, steps, segment, seed, pool_bytes=pool)
    for batches in served(plan, dataset, workers, 2, tau, seed):
        next_rows = [None] * plan.lanes
        for batch in batches:
            assert batch.samples > 0
            x, y = batch.x.reshape(-1, plan.lanes), batch.y.reshape(-1, plan.lanes)
            for lane, length in enumerate(batch.lengths):
                assert (x[length:, lane] == 0).all() and (y[length:, lane] == -1).all()
                rows = y[:length, lane].tolist()
                if rows:
                    assert x[:length, lane].tolist() == rows == list(range(rows[0], rows[-1] + 1))
                    assert not set(rows[1:]) & set(dataset.starts)
                    follows = next_rows[lane] == rows[0] and rows[0] not in dataset.starts
                    assert batch.reset[lane] or follows
                    next_rows[lane] = rows[-1] + 1
                seen += rows
    assert sorted(seen) == sorted(2 * list(range(sum(lengths))))


def test_a_stream_is_parallel_lanes_whose_state_is_never_reset():
    dataset = Positions("recordings", [120])
    plan = WindowPlan(dataset.lengths, 1, 3, 10, segment=None, seed=0, pool_bytes=60)
    batcher = batcher_of(plan, dataset)
    batches = [batcher.batch(0, index) for span in plan.spans(0) for index in span]
    assert [batch.y[:3].tolist() for batch in batches] == [
        [t, 40 + t, 80 + t] for t in (0, 10, 20, 30)
    ]
    assert [batch.reset.tolist() for batch in batches] == [[True] * 3] + [[False] * 3] * 3


@pytest.mark.parametrize("segment", [8, None])
def test_two_long_recordings_keep_many_workers_busy(segment):
    plan = WindowPlan(np.array([200_000, 150_001]), 1, 15, 20, segment, seed=0)
    simulation = Simulation(plan, 32, lambda *_: None, tau=2).run()
    batches = plan.spans(0)[-1].stop
    assert batches < 1.01 * 350_001 / (15 * 20)
    assert simulation.server.train_seconds < 1.15 * batches / 2 / 32


def test_a_leading_skip_leaves_out_at_most_so_many_steps():
    dataset, firsts = Positions("recordings", [50, 2]), set()
    plan = WindowPlan(dataset.lengths, 1, 2, 7, 3, seed=0, skip=4)
    for epoch in range(40):
        rows = np.sort(np.concatenate(epoch_of(plan, epoch, dataset)))
        rows = rows[rows >= 0].tolist()
        assert rows in ([*range(rows[0], 50), *last] for last in ([51], [50, 51]))
        firsts.add(rows[0])
    assert firsts == {0, 1, 2, 3, 4}


def test_a_time_shift_moves_a_recordings_whole_signal_alike(tmp_path):
    signal = np.arange(600.0).reshape(30, 20, 1)
    with ShardWriter(tmp_path / "set") as writer:
        writer.append_recording(signal, np.arange(30))
    plan, shifts = WindowPlan(np.array([30]), 1, 2, 5, 1, seed=0), set()
    batcher = batcher_of(plan, Dataset(tmp_path / "set"), time_shift=0.1)
    for epoch in range(30):
        moves = set()
        for batch in (batcher.batch(epoch, index) for index in range(3)):
            inner = (batch.y > 0) & (batch.y < 29)
            moves |= set((batch.x - signal[batch.y])[inner].ravel())
        assert len(moves) == 1
        shifts |= moves
    assert shifts == {-2, -1, 0, 1, 2}


@given(
    LENGTHS, st.integers(1, 7), st.sampled_from([100, 10**6]), st.integers(1, 4), st.integers(0, 9)
)
def test_every_utterance_comes_once_whole_and_with_its_text(lengths, size, pool, workers, seed):
    dataset, seen = Positions("utterances", lengths), []
    plan = UtterancePlan(dataset.lengths, 1, size, seed, pool)
    for batches in served(plan, dataset, workers, 2, 2, seed):
        for batch in batches:
            x = batch.x.reshape(batch.lengths.max(), -1)
            assert not batch.lengths[len(batch.texts) :].any()
            for lane, item in enumerate(map(int, batch.texts)):
                assert batch.lengths[lane] == lengths[item]
                padding = [0] * (len(x) - lengths[item])
                assert x[:, lane].tolist() == [*range(*dataset.starts[item : item + 2]), *padding]
                seen.append(item)
    assert sorted(seen) == sorted(2 * list(range(len(lengths))))


def test_utterances_are_bucketed_by_length_yet_reshuffled_on_every_pass(random):
    lengths = random.integers(50, 600, 1600)
    passes = [
        UtterancePlan(lengths, 1, 16, seed=0).order(epoch, 0).reshape(-1, 16) for epoch in (0, 1)
    ]
    for batches in passes:
        longest = lengths[batches].max(axis=1)
        assert 16 * longest.sum() < 1.15 * lengths.sum()
        assert abs(np.corrcoef(longest, range(100))[0, 1]) < 0.3
    assert not set(map(frozenset, passes[0])) & set(map(frozenset, passes[1]))


def test_images_are_shifted_and_flipped(random):
    image = np.arange(1, 31, dtype=np.float32).reshape(5, 3, 2)
    picks = Picks.of(image[None], np.zeros(400, int), [Scaling.identity()])
    shift_and_flip(picks.table, AugmentSettings(shift=1, flip=True), random)
    images = picks.gathered()
    framed = [np.pad(each, [(1, 1), (1, 1), (0, 0)]) for each in (image, image[:, ::-1])]
    expected = {
        each[y : y + 5, x : x + 3].tobytes() for each in framed for y, x in np.ndindex(3, 3)
    }
    assert {each.tobytes() for each in images} == expected


def test_masks_zero_whole_frames_and_whole_bands(random):
    settings, widths = (
        AugmentSettings(time_masks=1, frequency_masks=1, frequency_mask_width=3),
        set(),
    )
    for _ in range(300):
        sources, scaling = np.arange(20), Scaling(np.zeros(8), np.ones(8))
        mask_spectrum(sources, scaling.deviation, settings, random)
        frames = Picks.of(np.ones((20, 8), np.float32), sources, [scaling]).gathered()
        kept = frames.any(axis=1), frames.any(axis=0)
        assert (frames == np.outer(*kept)).all()
        widths.add((20 - kept[0].sum(), 8 - kept[1].sum()))
    assert widths == set(np.ndindex(5, 4))


def test_augmentation_and_dropout_follow_the_batch_and_not_the_rank(tmp_path, random):
    dataset = Dataset(write_dataset(tmp_path / "set", random.normal(size=(40, 4, 4)), [0] * 40))
    one, other = (
        batcher_of(SamplePlan(40, 1, 8, 0), dataset, shift=2, flip=True) for _ in range(2)
    )
    keys = {one.batch(*each).key for each in np.ndindex(2, 5)}
    assert len(keys) == 10
    assert all(map(np.array_equal, one.batch(1, 3), other.batch(1, 3)))


def test_cutout_has_its_middle_at_any_pixel(random):
    table = np.zeros((500, len(Pick)), np.int32)
    cut_out(table, 3, (4, 6), random)
    squares = {tuple(row) for row in table[:, Pick.CUT_TOP :].tolist()}
    assert squares == {(y - 1, x - 1, 3) for y in range(4) for x in range(6)}
