"""The epoch plan and the sample batcher."""

import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl.data.batcher import SampleBatcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.plan import SamplePlan
from tests.support import write_dataset


class Positions:
    """A dataset whose samples are their own positions."""

    def inputs(self, positions, out=None):
        assert (np.diff(positions) > 0).all()
        self.thread = threading.current_thread()
        return positions

    labels = inputs


def epoch_of(plan, epoch, dataset=None):
    batcher = SampleBatcher(dataset or Positions(), plan)
    batches = [batcher.batch(epoch, i).y.copy() for span in plan.spans(epoch) for i in span]
    batcher.close()
    return batches


@given(st.integers(1, 3000), st.integers(1, 200), st.integers(1, 4000), st.integers(0, 3))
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
    batcher = SampleBatcher(Positions(), plan)
    backwards = [batcher.batch(1, index).x.tolist() for index in reversed(range(plan.batches))]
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
    batcher = SampleBatcher(dataset, SamplePlan(100, 1, 10, 0, pool_bytes=20))
    batcher.batch(0, 0)
    batcher.prefetch(0, 4).result()
    assert dataset.thread is not threading.current_thread()
    dataset.thread = None
    batcher.batch(0, 1), batcher.batch(0, 4), batcher.batch(0, 5)
    assert dataset.thread is None


@pytest.mark.parametrize("pool_bytes", [8 << 20, 64 << 20])
def test_case_10_shuffled_rows_are_read_in_large_pieces(tmp_path, monkeypatch, pool_bytes):
    """The speed itself is in benchmarks/reading.py."""
    rows = 400_000
    x = np.zeros((rows, 100), np.uint8)
    dataset = Dataset(write_dataset(tmp_path / "set", x, np.arange(rows, dtype=float)))
    pieces, plain = [], os.preadv

    def counted(descriptor, buffers, offset):
        pieces.extend(len(each) for each in buffers if each.shape[1:] == x.shape[1:])
        return plain(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", counted)
    order = np.concatenate(epoch_of(SamplePlan(rows, 100, 128, 0, pool_bytes), 0, dataset)).ravel()
    assert (np.sort(order) == np.arange(rows)).all()
    assert abs(np.corrcoef(order, np.arange(rows))[0, 1]) < 0.02
    assert np.mean(pieces) > 250
    assert sum(pieces) < 1.1 * rows
