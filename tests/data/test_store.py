"""The shard store."""

import errno
import json
import re
import shutil
import tracemalloc

import h5py
import numpy as np
import pytest

from hpcdl import ShardWriter, UserError
from hpcdl.config import DataSettings
from hpcdl.data.dataset import Dataset
from hpcdl.data.fitting import fit_inputs
from hpcdl.data.splitting import hold_out
from tests.support import FULL_DISK, blobs, hpcdl, refusal, run, succeeded, train, write_dataset


def everything(dataset):
    rows = np.arange(len(dataset))
    return dataset.inputs(rows), dataset.labels(rows)


def test_shards_hold_the_input_in_order_for_any_hdf5_tool(tmp_path, random):
    x = random.integers(256, size=(101, 3, 2), dtype=np.uint8)
    y = np.array(["10", "9", "cat"])[random.integers(3, size=101)]
    with ShardWriter(tmp_path / "set", shard_bytes=200) as writer:
        for piece in np.split(np.arange(101), [1, 1, 70]):
            writer.append(x[piece], y[piece], group=piece // 50, source="a" if 1 in piece else "b")

    manifest = json.loads((tmp_path / "set/manifest.json").read_text())
    assert (manifest["version"], manifest["schema"]["classes"]) == (3, ["9", "10", "cat"])
    assert [tuple(each.values()) for each in manifest["sources"]] == [
        ("b", 1),
        ("a", 69),
        ("b", 31),
    ]
    files = [h5py.File(tmp_path / "set" / shard["file"]) for shard in manifest["shards"]]
    stored = {name: np.concatenate([file[name] for file in files]) for name in ("x", "y", "group")}
    assert len(files) == 8
    assert stored["x"].dtype == np.uint8
    assert (stored["x"] == x).all()
    assert (np.array(manifest["schema"]["classes"])[stored["y"]] == y).all()
    assert [manifest["groups"][i] for i in stored["group"]] == [str(i // 50) for i in range(101)]


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        (np.ones((2, 4)), [0, 1], r"x \[4\] float32.* x \[3\] float32"),
        (np.ones((2, 3)), [0], "2 inputs but 1 labels"),
        (np.ones((2, 3)), None, "those before them"),
        ([[1, 1, 1], [1, 1, np.nan]], [0, 1], r"sample 3 has the input nan at \[2\]"),
        (np.full((2, 3), 1e300), [0, 1], "not a finite float32"),
        (np.ones((2, 3), complex), [0, 1], "real number"),
        (np.ones((2, 3)), [0, np.nan], "label nan"),
    ],
)
def test_bad_samples_are_named_and_leave_nothing(tmp_path, x, y, words):
    with pytest.raises(UserError, match=words), ShardWriter(tmp_path / "set", shard_bytes=1) as out:
        out.append(np.ones((2, 3)), [0, 1])
        out.append(x, y)
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_leaves_no_half_written_dataset(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((9000, 9)), y=np.arange(9000) % 2)
    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # the full disk would truncate cached bytecode too
    arguments = "import", "npz", "a.npz", "--skip-bad", "-o", "set"
    result = hpcdl(*arguments, cwd=tmp_path, before=FULL_DISK, env=env)
    assert "File too large" in refusal(result)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


def test_given_classes_keep_their_order(tmp_path):
    with ShardWriter(tmp_path / "set", classes=["wake", "rem", "deep"]) as writer:
        writer.append(np.ones((2, 1)), [2, 0])
        writer.append(np.ones((1, 1)), ["rem"])
        with pytest.raises(UserError, match="label 3, which is not a class"):
            writer.append(np.ones((1, 1)), [3])
    dataset = Dataset(tmp_path / "set")
    assert dataset.schema.classes == ("wake", "rem", "deep")
    assert everything(dataset)[1].tolist() == [2, 0, 1]


def test_nothing_is_overwritten_and_nothing_empty_is_written(tmp_path):
    write_dataset(tmp_path / "set", *blobs(5))
    with pytest.raises(UserError, match="already exists"):
        ShardWriter(tmp_path / "set")
    with pytest.raises(UserError, match="no samples"):
        ShardWriter(tmp_path / "empty").close()
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_writing_takes_bounded_memory(tmp_path):
    tracemalloc.start()
    with ShardWriter(tmp_path / "set", shard_bytes=1 << 20) as writer:
        for _ in range(100):
            writer.append(np.ones((100, 1000), np.float32), np.arange(100) % 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 << 20 < 40e6 < sum(f.stat().st_size for f in (tmp_path / "set").iterdir())


def test_a_test_set_takes_the_models_class_numbers_and_column_order(tmp_path):
    options = {"features": ["a", "b"]}
    schema = Dataset(write_dataset(tmp_path / "a", np.eye(3, 2), list("xyz"), **options)).schema
    test = Dataset(write_dataset(tmp_path / "b", [[1, 2]], ["z"], features=["B", "a"]))
    assert [each.tolist() for each in everything(test.conformed(schema))] == [[[2, 1]], [2]]
    with pytest.raises(UserError, match="classes that the training data lacks: w"):
        Dataset(write_dataset(tmp_path / "c", [[1, 2]], ["w"])).conformed(schema)
    with pytest.raises(UserError, match=r"shape \[3\]"):
        Dataset(write_dataset(tmp_path / "d", [[1, 2, 3]], ["x"])).conformed(schema)


def test_holding_out_keeps_each_group_on_one_side(tmp_path):
    x = np.arange(100.0)[:, None]
    dataset = Dataset(write_dataset(tmp_path / "set", x, x, group=np.arange(100) % 10))
    kept, held = (everything(part)[0].ravel() for part in hold_out(dataset, 0.3, seed=1))
    assert sorted([*kept, *held]) == list(range(100))
    assert len(held) == 30
    assert not set(kept % 10) & set(held % 10)


@pytest.mark.parametrize(("mode", "axes"), [("feature", 0), ("auto", (0, 1, 2)), ("global", None)])
def test_scaling_comes_from_the_selected_samples_alone(tmp_path, random, mode, axes):
    x = (random.normal(size=(50, 2, 4, 3)) + 1e4).astype(np.float32)
    x[40:] = 0
    part = Dataset(write_dataset(tmp_path / "set", x)).select(np.arange(40))
    scaling = fit_inputs(part, DataSettings(normalise=mode))
    np.testing.assert_allclose(scaling.mean, x[:40].mean(axes, float), rtol=1e-7)
    np.testing.assert_allclose(scaling.deviation, x[:40].std(axes, float), rtol=1e-6)


def test_a_newer_format_is_refused(tmp_path):
    path = write_dataset(tmp_path / "set", *blobs(5)) / "manifest.json"
    path.write_text(path.read_text().replace('"version": 3', '"version": 99'))
    with pytest.raises(UserError, match=r"version 99.*Upgrade"):
        Dataset(tmp_path / "set")


def test_a_read_only_dataset_opens_on_a_file_system_with_no_locks(data, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source, library = tmp_path / "no_locks.c", tmp_path / "no_locks.so"
    source.write_text(f"#include <errno.h>\nint flock() {{ errno = {errno.ENOLCK}; return -1; }}")
    succeeded(run(["cc", "-shared", "-fPIC", source, "-o", library]))
    env, copy = {"LD_PRELOAD": str(library)}, shutil.copytree(data, tmp_path / "data")
    for path in copy.rglob("*.h5"):
        path.chmod(0o444)

    before = "import h5py, sys; h5py.File(sys.argv[4] + '/shard-00000.h5')"
    assert "unable to lock" in train(copy, tmp_path / "run", env=env, before=before).stderr
    stamps = {path: path.stat().st_mtime_ns for path in copy.rglob("*")}
    succeeded(train(copy, tmp_path / "run", ranks=3, env=env, splits=["valid"]))
    assert stamps == {path: path.stat().st_mtime_ns for path in copy.rglob("*")}


def test_each_bad_shard_among_hundreds_is_named_before_training(data, tmp_path):
    folder = write_dataset(tmp_path / "train", *blobs(200), shard_bytes=1)
    shutil.copy(data / "small.toml", tmp_path)
    missing, truncated, zeroed = (folder / f"shard-{number:05}.h5" for number in (17, 117, 199))
    missing.unlink()
    truncated.write_bytes(truncated.read_bytes()[:-9])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    message = refusal(train(tmp_path, tmp_path / "run", ranks=3))
    assert "shard-00017.h5 is missing" in message
    assert re.search(r"shard-00117\.h5 has [\d,]+ bytes instead of", message)
    assert "shard-00199.h5 cannot be read" in message
    assert not (tmp_path / "run").exists()


def test_checksums_find_a_flipped_bit(tmp_path):
    store = Dataset(write_dataset(tmp_path / "set", *blobs(500))).store
    store.check(checksums=True)
    shard = tmp_path / "set/shard-00000.h5"
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match="does not match its checksum"):
        store.check(checksums=True)


def test_recordings_are_stored_end_to_end_with_their_own_statistics(tmp_path, random):
    nights = [random.normal(size=(length, 3)) + length for length in (7, 1, 30)]
    labels = [np.arange(len(night)) % 3 - 1 for night in nights]
    with ShardWriter(tmp_path / "set", shard_bytes=100) as writer:
        writer.append_recording(nights[0], labels[0], group="ann")
        writer.append_recording(nights[1], labels[1], group="bo")
        writer.append_recording(nights[2][:9], labels[2][:9], group="ann")
        writer.append_recording(nights[2][9:], labels[2][9:], continues=True)
        with pytest.raises(UserError, match="holds recordings, so it cannot take samples"):
            writer.append(nights[0], labels[0])
    dataset = Dataset(tmp_path / "set")
    assert (len(dataset), dataset.samples, dataset.schema.classes) == (3, 38, ("0", "1"))
    assert dataset.sequences[2].deviation == pytest.approx(nights[2].std(axis=0))
    ann = dataset.select(np.flatnonzero(dataset.groups() == 0))
    rows = ann.rows_of(0, 2)
    np.testing.assert_allclose(ann.inputs(rows), np.concatenate(nights[::2]), rtol=1e-6)
    assert (ann.labels(rows) == np.concatenate(labels[::2])).all()


@pytest.mark.parametrize("good_first", [0, 3, 5])
def test_a_failed_source_is_rolled_back_across_shards(tmp_path, good_first):
    x = np.arange(40.0)[:, None]
    with ShardWriter(tmp_path / "set", shard_bytes=40) as writer:
        writer.append(x[:good_first], ["a"] * good_first, source="first") if good_first else None
        with pytest.raises(UserError), writer.transaction():
            writer.append(-x[:17], ["stray"] * 17, source="bad")
            writer.append([[np.nan]], ["a"], source="bad")
        writer.append(x[good_first:9], ["a"] * (9 - good_first), source="last")
    dataset = Dataset(tmp_path / "set")
    assert (everything(dataset)[0] == x[:9]).all()
    assert dataset.schema.classes == ("a",)
    assert len(list((tmp_path / "set").glob("*.h5"))) == 2
