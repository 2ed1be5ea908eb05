"""No damaged byte of a shard is trained on or scored."""

import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcdl
from hpcdl import UserError
from hpcdl.data.checksums import BLOCK, CHECKSUMS, CheckedFile
from hpcdl.data.dataset import Dataset
from tests.support import ROOT, blobs, refusal, train, write_dataset

DAMAGED = r"shard-00000\.h5.* is damaged or has been replaced"


def flip_bit(shard, array="x"):
    with h5py.File(shard) as file:
        place = file[array].id.get_offset() + file[array].nbytes // 8 * 4
    content = bytearray(shard.read_bytes())
    content[place] ^= 1
    shard.write_bytes(content)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("large") / "set", *blobs(2000))


@settings(max_examples=60)
@given(st.data())
def test_any_read_gives_the_right_bytes_or_an_error(large, tmp_path_factory, draws):
    folder = shutil.copytree(large, tmp_path_factory.mktemp("copy") / "set")
    (shard,) = Dataset(folder).manifest.shards
    edges = [k * BLOCK + near for k in (1, 2, 3) for near in (-1, 0, 1)]
    places = st.integers(0, shard.bytes - 1) | st.sampled_from([shard.bytes - 1, *edges])
    first, last, flipped = (draws.draw(places) for _ in range(3))
    first, last = sorted([first, last])
    content = bytearray((folder / shard.file).read_bytes())
    expected = content[first : last + 1]
    content[flipped] ^= 4
    (folder / shard.file).write_bytes(content)
    file, out = CheckedFile(folder, shard, 0), bytearray(len(expected))
    if first // BLOCK <= flipped // BLOCK <= last // BLOCK:
        with pytest.raises(OSError, match="damaged"):
            file.read(first, memoryview(out))
    else:
        file.read(first, memoryview(out))
        assert out == expected
    file.close()


@pytest.mark.parametrize("array", ["x", "y"])
def test_a_damaged_shard_is_neither_trained_on_nor_scored(tmp_path, array):
    rows = write_dataset(tmp_path / "rows", *blobs(50))
    config = {"layers": [{"type": "connected"}], "train": {"device": "cpu"}}
    hpcdl.train(config, rows, tmp_path / "run", quiet=True)
    flip_bit(rows / "shard-00000.h5", array)
    with pytest.raises(UserError, match=DAMAGED):
        hpcdl.load(tmp_path / "run").evaluate(rows)
    with pytest.raises(UserError, match=DAMAGED):
        hpcdl.train(config, rows, tmp_path / "again", quiet=True)


@pytest.mark.mpi
def test_damage_that_a_worker_meets_ends_the_run_with_the_shards_name(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    flip_bit(copy / "valid/shard-00003.h5")
    result = train(copy, tmp_path / "run", splits=["valid"], ranks=3)
    assert result.returncode not in (0, 75)
    assert "valid/shard-00003.h5" in refusal(result, result.returncode)


def test_a_shard_of_another_dataset_is_noticed_even_with_its_own_table(tmp_path):
    one, other = (write_dataset(tmp_path / str(seed), *blobs(50, seed)) for seed in (1, 2))
    for name in "shard-00000.h5", CHECKSUMS:
        shutil.copy(other / name, one / name)
    with pytest.raises(UserError, match=DAMAGED):
        Dataset(one).inputs(np.arange(3))


@pytest.mark.parametrize("table", [b"", b"wrong" * 99, None])
def test_a_table_that_is_damaged_or_lost_costs_no_data(tmp_path, monkeypatch, table):
    monkeypatch.setenv("HPCDL_CACHE", str(tmp_path / "cache"))
    x, y = blobs(50)
    path = write_dataset(tmp_path / "set", x, y) / CHECKSUMS
    path.unlink() if table is None else path.write_bytes(table)
    assert np.array_equal(Dataset(path.parent).inputs(np.arange(50)), x)


def test_a_dataset_of_version_1_is_checked_too(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v1/table", tmp_path / "table")
    flip_bit(folder / "shard-00000.h5")
    with pytest.raises(UserError, match=DAMAGED):
        Dataset(folder).inputs(np.arange(3))
