"""IDX, npz, HDF5, CSV and teacher data."""

import gzip
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import h5py
import hdf5plugin
import numpy as np
import pytest

from hpcdl import UserError
from hpcdl.cli import hpcdl
from hpcdl.data import teacher
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers import streams
from hpcdl.data.importers.arrays import ArrayOptions, import_arrays
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.csv import import_csv
from hpcdl.data.importers.hdf5 import open_hdf5
from hpcdl.data.importers.idx import import_idx
from hpcdl.data.importers.npz import open_npz
from hpcdl.data.labels import guess_task
from hpcdl.data.teacher import TeacherSettings, cached_teacher_data

X = np.arange(60, dtype=np.uint8).reshape(10, 2, 3)
Y = np.arange(10, dtype=np.uint8) % 3


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 20)


def contents(path):
    with Dataset(path) as dataset:
        rows = np.arange(dataset.rows)
        y = dataset.labels(rows)
        names = np.array(dataset.schema.classes)[y] if dataset.schema.classes else y
        return dataset.inputs(rows).tolist(), names.tolist()


def import_npz(paths, out, watcher=Watcher(), **options):
    import_arrays(paths, out, open_npz, ArrayOptions(**options), watcher)


def idx(array, code=0x08):
    return struct.pack(f">4B{array.ndim}I", 0, 0, code, array.ndim, *array.shape) + array.tobytes()


def from_idx(folder, images, labels):
    (folder / "images").write_bytes(images)
    (folder / "labels").write_bytes(labels)
    import_idx(folder / "images", folder / "labels", folder / "set")
    return contents(folder / "set")


@pytest.mark.parametrize(
    "images", [idx(X), gzip.compress(idx(X), mtime=0), idx(X.astype(">f8"), 0x0E)]
)
def test_idx_files_keep_their_pixels_and_labels(tmp_path, images):
    assert from_idx(tmp_path, images, idx(Y)) == (X.tolist(), list(map(str, Y)))


@pytest.mark.parametrize(
    ("images", "labels", "words"),
    [
        (idx(X)[:-1], idx(Y), "images is truncated"),
        (idx(X)[:9], idx(Y), "images is truncated"),
        (gzip.compress(idx(X), mtime=0)[:-5], idx(Y), "images is truncated or damaged"),
        (idx(X), gzip.compress(idx(Y), mtime=0)[:-12], "labels is truncated or damaged"),
        (idx(X) + b"!", idx(Y), "longer than its header"),
        (idx(X), idx(Y[:9]), "10 samples, but .* 9 labels"),
        (idx(Y), idx(X), "Give the images first"),
        (b"<html>", idx(Y), "not an IDX file"),
        (b"\0\0\x08\x03" + b"\xff" * 12, idx(Y), "over the limit"),
    ],
    ids=range(9),
)
def test_a_bad_idx_file_is_refused(tmp_path, images, labels, words):
    with pytest.raises(UserError, match=words):
        from_idx(tmp_path, images, labels)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "labels"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "named",
    [
        {"x": X, "y": Y},
        {"X": X.astype(">i2"), "Y": Y.astype(float)[:, None]},
        {"x": np.asfortranarray(X.astype(np.float16)), "y": Y.astype("S")},
        {"x": X, "y": np.eye(3)[Y]},
    ],
)
def test_npz_files_keep_their_arrays(tmp_path, save, named):
    save(tmp_path / "a.npz", **named)
    import_npz([tmp_path / "a.npz"], tmp_path / "set")
    assert contents(tmp_path / "set") == (X.tolist(), list(map(str, Y)))


def test_npz_files_keep_their_groups_and_targets(tmp_path):
    paths = [tmp_path / f"{name}.npz" for name in ("s1_a", "s2_a", "s1_b")]
    for path in paths:
        np.savez(path, signal=X, price=Y + 0.5)
    import_npz(paths, tmp_path / "set", x="signal", y="price", group=r"s(\d)")
    dataset = Dataset(tmp_path / "set")
    assert (dataset.schema.task, dataset.manifest.groups) == ("regress", ("1", "2"))
    assert dataset.groups().tolist() == [0] * 10 + [1] * 10 + [0] * 10


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ({"data": X, "y": Y}, "no array 'x'. It holds: data, y. Name one with --x"),
        ({"x": X.astype(object), "y": Y}, "unpickled"),
        ({"x": X, "y": Y[1:]}, "9 labels"),
        ({"x": np.where(X == 45, np.inf, X), "y": Y}, r"a.npz: sample 7 .* inf at \[1, 0\]"),
        ({"x": X[:0], "y": Y}, "no samples"),
        (None, "not a valid npz file"),
    ],
)
def test_a_bad_npz_file_is_refused(tmp_path, named, words):
    np.savez(tmp_path / "a.npz", **named) if named else (tmp_path / "a.npz").write_text("PK")
    with pytest.raises(UserError, match=words):
        import_npz([tmp_path / "a.npz"], tmp_path / "set")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


@pytest.mark.parametrize("layout", [(10, 6), (10, 6, 1), (10, 1, 6)])
def test_per_night_files_are_recordings_trimmed_around_sleep(tmp_path, layout):
    stages = [0, 0, 0, 0, 2, 0, 1, 0, 0, 0]
    for name in "SC4001", "SC4002", "SC4011":
        np.savez(tmp_path / name, x=X.reshape(layout), y=stages, fs=100, header={"a": 1})
    options = {"sequence": True, "group": r"SC4(\d\d)", "trim_wake": 2}
    import_npz(sorted(tmp_path.glob("*.npz")), tmp_path / "set", **options)
    dataset = Dataset(tmp_path / "set")
    assert (dataset.lengths.tolist(), dataset.groups().tolist()) == ([7, 7, 7], [0, 0, 1])
    assert dataset.schema.preprocessing.rate == 100
    expected = X.reshape(10, 6, 1)[2:9].tolist(), list(map(str, stages[2:9]))
    assert contents(tmp_path / "set") == tuple(3 * each for each in expected)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"x": X, "y": Y, "fs": 200}, "b.npz has fs = 200.0, but the files before it have 100"),
        ({"x": X[:, :1], "y": Y, "fs": 100}, "b.npz: these rows have x"),
        (
            {"x": np.where(X == 59, np.nan, X), "y": Y, "fs": 100},
            "b.npz: sample 9 has the input nan",
        ),
    ],
)
def test_a_mismatched_file_is_named_and_skipped_only_on_request(tmp_path, bad, words):
    paths, good = [tmp_path / f"{name}.npz" for name in "abc"], {"x": X / 1, "y": Y, "fs": 100}
    for path, named in zip(paths, (good, bad, good), strict=True):
        np.savez(path, **named)
    with pytest.raises(UserError, match=words):
        import_npz(paths, tmp_path / "set", sequence=True)
    skipped = []
    import_npz(paths, tmp_path / "set", Watcher(skipped=skipped.append), sequence=True)
    assert len(skipped) == 1
    assert words in skipped[0]
    assert [each.name[-5:] for each in Dataset(tmp_path / "set").sequences] == ["a.npz", "c.npz"]


def write_table(file):
    table = np.zeros(10, [("values", ">f4", (2, 3)), ("stage", "u1")])
    table["values"], table["stage"] = X, Y
    file["group/table"] = table
    return {"x": "/group/table:values", "y": "group/table:stage"}


def write_matlab(file):
    file["x"], file["y"] = X.T.astype(float), Y[None].astype(float)
    file["x"].attrs["MATLAB_class"] = file["y"].attrs["MATLAB_class"] = "double"
    return {}


def write_netcdf(file):
    file["x"], file["y"] = (X.astype(np.int16) - 7) * 2, Y
    file["x"].attrs.update(scale_factor=[0.5], add_offset=[7.0], _FillValue=[-999])
    return {}


def write_compressed(file):
    file.create_dataset("X", data=X.T.astype(">i4"), **hdf5plugin.Blosc())
    file["Y"] = np.array(list(map(str, Y)), h5py.string_dtype())
    return {"transpose": True}


@pytest.mark.parametrize("write", [write_table, write_matlab, write_netcdf, write_compressed])
def test_hdf5_from_other_tools_is_read(tmp_path, write):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        options = ArrayOptions(**write(file))
    import_arrays([tmp_path / "a.h5"], tmp_path / "set", open_hdf5, options)
    assert contents(tmp_path / "set") == (X.tolist(), list(map(str, Y)))


def test_a_bad_hdf5_file_is_refused(tmp_path):
    def refused(words, **options):
        with pytest.raises(UserError, match=words):
            import_arrays([tmp_path / "a.h5"], tmp_path / "set", open_hdf5, ArrayOptions(**options))

    with h5py.File(tmp_path / "a.h5", "w") as file:
        write_netcdf(file)
        file["x"][4, 1, 2], file["z"] = -999, np.ones(10, complex)
    refused(r"sample 4 has the input nan at \[1, 2\]")
    refused("holds complex128, not numbers or text", x="z")
    refused("no array 'data'. It holds: x, y, z", x="data")
    (tmp_path / "a.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:1000])
    refused("not a valid HDF5 file")
    (tmp_path / "a.h5").write_bytes(b"CDF\1" + bytes(99))
    refused("classic netCDF")


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([0, 1, 2], "classify"),
        ([-1.0, 1.0] * 9, "classify"),
        (list(range(1000)) * 2, "classify"),
        ([10, 20, 30] * 9, "classify"),
        ([0.5, 1.0], "regress"),
        (list(range(100)), "regress"),
        (list(range(18, 90)) * 9, "regress"),
        ([[1, 2], [3, 4]], "regress"),
    ],
)
def test_the_task_is_guessed_from_the_labels(labels, task):
    assert guess_task([np.array(labels)]) == task


CLEAN = "width,height,kind\n1.5,-2,café\n1234.25,0.125,tea\n"


def from_csv(folder, content, **options):
    (folder / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    import_csv(folder / "a.csv", folder / "set", options.pop("labels", ["kind"]), **options)
    return contents(folder / "set")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("kind", "KIND"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.25", '"1,234.25"').replace("-", "\u2212"),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        f"Drinks, by kind\nkind\n\n{CLEAN}",
        CLEAN.replace("café\n", "café\nwidth,height,kind\n"),
        ",width,height,kind\n0,1.5,-2,café\n1,1234.25,0.125,tea\n",
    ],
)
def test_csv_reads_the_same_as_people_save_it(tmp_path, content):
    assert from_csv(tmp_path, content) == ([[1.5, -2], [1234.25, 0.125]], ["café", "tea"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.replace("kind", "kinds"), "no column 'kind'. Did you mean 'kinds'"),
        (CLEAN.replace("tea", ""), "line 3, column 'kind': the value is missing"),
        (CLEAN.replace("-2", "inf"), "line 2, column 'height': 'inf' is not a finite"),
        (CLEAN.replace("-2", "tall"), "--drop 'height'"),
        (CLEAN.replace("-2", "1_0"), "'1_0' is not"),
        (CLEAN + "1,2\n", "line 4: the row has 2 cells"),
        (CLEAN.replace("width", "height"), "2 columns named 'height'"),
        ("a;kind\n1,234;x\n5;y\n", "line 2, column 'a': '1,234' .* --decimal"),
        ("width,kind\n", "no rows"),
        ("", "is empty"),
        (b"PK\3\4\0\0", "not a text file"),
    ],
)
def test_a_bad_csv_file_is_refused(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        from_csv(tmp_path, content)
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]


def test_csv_takes_several_targets_a_group_and_a_dropped_column(tmp_path):
    content = "id;who;a;u;v\nx1;ann;1,234;1;2\nx2;bo;5;3;4\n"
    options = {"labels": ["v", "u"], "drop": ["id"], "group": "who", "decimal": ","}
    assert from_csv(tmp_path, content, **options) == ([[np.float32(1.234)], [5]], [[2, 1], [4, 3]])
    assert Dataset(tmp_path / "set").manifest.groups == ("ann", "bo")


def test_teacher_data_is_seeded_standardised_and_cached(tmp_path, monkeypatch):
    settings = TeacherSettings(samples=5000, test_samples=20, inputs=4, outputs=3)
    folder = cached_teacher_data(settings)
    x, y = map(np.array, contents(folder / "train"))
    assert y.shape == (5000, 3)
    np.testing.assert_allclose([x.mean(axis=0), x.std(axis=0) - 1], 0, atol=1e-5)
    assert contents(folder / "test") != contents(folder / "valid")

    stamp = folder.stat().st_mtime_ns
    assert cached_teacher_data(settings).stat().st_mtime_ns == stamp
    assert cached_teacher_data(TeacherSettings(5000, 20, 4, 3, seed=1)) != folder
    monkeypatch.setenv("HPCDL_CACHE", str(tmp_path))
    assert contents(cached_teacher_data(settings) / "test") == contents(folder / "test")


def test_ranks_that_race_for_the_teacher_cache_get_one_whole_copy(tmp_path, monkeypatch, capsys):
    all_have_written, write = threading.Barrier(4, timeout=60), teacher._write
    monkeypatch.setattr(teacher, "_write", lambda *args: (write(*args), all_have_written.wait()))
    monkeypatch.setenv("HPCDL_CACHE", str(tmp_path))
    arguments = ["generate", "--samples=50", "--test-samples=5", "--inputs=4"]
    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(partial(hpcdl.main, standalone_mode=False), [arguments] * 4))
    (folder,) = (tmp_path / "teacher").iterdir()
    assert capsys.readouterr().out.count(str(folder)) == 4
    Dataset(folder / "train").store.check(checksums=True)
