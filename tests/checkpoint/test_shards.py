"""Folders of shards, from a stored run of two groups of two. Never change its files."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import hpcdl.torch
from hpcdl import UserError
from hpcdl.checkpoint.optimizers import read_optimizer, save_optimizer
from hpcdl.checkpoint.shards import StoredFile, write_manifest
from hpcdl.mpi.grouping import check_group_size, split_into_groups
from hpcdl.state import StateLayout
from hpcdl.torch.groups.group import Group
from hpcdl.torch.groups.storage import Part, write_shards
from tests.support import ROOT
from tests.torch.in_groups import SAMPLES, train

STORED = ROOT / "tests/fixtures/v6/stopped-groups"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def best_shards(run):
    return next(run.glob("shards/model-*"))


def test_a_stored_run_of_groups_resumes_in_one_process_to_its_stored_weights(stored):
    result = train(stored, "plain", {"batch.total": 27})
    expected = json.loads((STORED / "uninterrupted.json").read_text())
    assert result["samples"] == 2 * SAMPLES > result["worker_samples"]["1"]
    for name, values in expected.items():
        torch.testing.assert_close(result["weights"][name], torch.tensor(values))


def test_a_flipped_bit_in_any_file_changes_nothing_or_is_named(stored, random):
    expected, named = hpcdl.torch.load(stored), 0
    for path in best_shards(stored).iterdir():
        whole = path.read_bytes()
        for bit in random.integers(8 * len(whole), size=25):
            damaged = bytearray(whole)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            try:
                torch.testing.assert_close(hpcdl.torch.load(stored), expected, rtol=0, atol=0)
            except UserError as error:
                named += 1
                assert "is damaged" in str(error)
        path.write_bytes(whole)
    assert named > 90


def test_metadata_runs_no_code(stored):
    class Payload:
        def __reduce__(self):
            return shutil.rmtree, (str(stored),)

    (path := best_shards(stored) / ".metadata").write_bytes(pickle.dumps(Payload()))
    files = (each for each in path.parent.iterdir() if each.name != "manifest.json")
    write_manifest(path.parent, {each.name: StoredFile.of(each) for each in files})
    with pytest.raises(UserError, match=r"asks for shutil\.rmtree"):
        hpcdl.torch.load(stored)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_group_with_no_sharded_state_needs_nothing_of_a_main_group_that_was_lost(tmp_path):
    write_shards(tmp_path / "shards/000007-1", {"rank0.tree": Part(np.arange(3))}, Group())
    save_optimizer((), tmp_path, 1, 2, 7, shards="000007-1")
    assert read_optimizer(tmp_path / "optimizers/000007-1-of-2.h5")["tree"].tolist() == [0, 1, 2]


def test_a_model_that_is_copied_without_its_shards_says_so(stored, tmp_path):
    with pytest.raises(UserError, match="has its tensors in its run's shards/model-"):
        hpcdl.torch.load(shutil.copy(stored / "best.h5", tmp_path))


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_shards_make_up_the_whole_state(size, random):
    shapes = {"matrix": (5, 3), "one row": (1, 4), "scalar": (), "vector": (8,)}
    layout = StateLayout.of(shapes, {"mean": (5,)}, {"count": ((), "int64")})
    state, rebuilt = np.zeros((2, layout.size), np.float32)
    for name in layout.tensors:
        layout.view(state, name)[...] = random.normal(size=layout.tensors[name][1])
    for rank in range(size):
        layout.put_shard(rebuilt, layout.take_shard(state, rank, size), rank, size)
    np.testing.assert_array_equal(rebuilt, state)


def test_groups_stay_on_one_node_where_they_can():
    assert split_into_groups([(0, 2, 4), (1, 3)], 2) == ((1, 3), (2, 4))
    assert split_into_groups([(0, 1, 2, 3), (4, 5, 6)], 2) == ((1, 2), (3, 6), (4, 5))
    with pytest.raises(UserError, match="Start 5, or another multiple of 2 and one more"):
        check_group_size(4, 2)
