"""What a file claims is refused before memory is taken for it."""

import gzip
import hashlib
import io
import json
import struct
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager

import edfio
import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

from hpcdl import UserError
from hpcdl.config import load_config
from hpcdl.data.dataset import Dataset
from hpcdl.native.architecture import Architecture
from tests.data.test_media import GREY, tone
from tests.data.test_untidy import imported, saved
from tests.support import blobs, refusal, train, write_dataset


@contextmanager
def refused_in_little_memory(words):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=words):
            yield
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def overwrite(path, place, new):
    old = path.read_bytes()
    return saved(path, old[:place] + new + old[place + len(new) :])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (1 << 20) + "\n", "limit is 1 MiB"),
        ("\n" + "a." * 9999 + "a = 1", "line 2 has a key that is over the limit of 32 dots"),
        ("[" + '"a=,#".' * 9999 + "a]", "line 1 has a key that is over the limit of 32 dots"),
        ("a = {" + '\'.\' . "\\"" .' * 9999 + "a = 1}", "line 1 has a key that is over the limit"),
        ("a = " + "{a = [" * 99_999, "nested over the limit of 64 levels"),
        ("model.options.a = " + "[[], " * 65 + "]" * 65, "model.options is nested over the limit"),
        ("train.epochs = 0x" + "f" * 9999, "train.epochs is over the limit of 2,147,483,647"),
        ("train.device = 0x" + "f" * 9999, "train.device must be one of"),
    ],
    ids=range(8),
)
def test_a_config_over_a_limit_is_refused(tmp_path, text, words):
    with refused_in_little_memory(words):
        load_config(saved(tmp_path / "a.toml", text), {})


def test_an_override_that_is_nested_too_deeply_is_refused():
    with refused_in_little_memory("^--set: model.options is nested over the limit of 64"):
        load_config({}, {"model.options" + ".a" * 9999: 1})


def test_dots_and_brackets_in_comments_lists_and_strings_are_no_nesting(tmp_path):
    marks = ".[{" * 99
    text = f'schedule.steps = {[0.5] * 99} # {marks}\nvalidation.metric = "\\"{marks}"'
    assert len(load_config(saved(tmp_path / "a.toml", text), {}).schedule.steps) == 99


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([{"type": "flatten"}] * 1000, "over the limit of 1,000"),
        ([{"type": "lstm", "size": 1, "levels": 10**9}], "over the limit of 1,000"),
        ([{"type": "connected", "size": 70_000}] * 2, "over the limit of 4,294,967,296"),
        ([{"type": "conv1d", "filters": 1, "padding": 10**9, "along": "input"}], "268,435,456"),
        ([{"type": "maxpool", "size": 2000}] * 2, "over the limit of 1,048,576 steps"),
    ],
)
def test_a_model_over_a_limit_is_refused(layers, words):
    with refused_in_little_memory(words):
        Architecture([*layers, {"type": "connected"}], (7,), 3, "utterances")


def test_a_model_too_large_for_the_machine_is_refused(data, tmp_path):
    before = "import resource; resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))"
    env = {"OPENBLAS_NUM_THREADS": "1"}  # each thread reserves memory of its own
    result = train(data, tmp_path / "run", "layers.0.size=100000000", before=before, env=env)
    assert "need at least 15.6 GiB to train, and there are 4.0" in refusal(result)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_idx_file_that_claims_too_much_is_refused(tmp_path, pack):
    images = saved(tmp_path / "x", pack(struct.pack(">4B2I", 0, 0, 8, 2, 1, 1 << 30)))
    labels = saved(tmp_path / "y", struct.pack(">4BIB", 0, 0, 8, 1, 1, 0))
    with refused_in_little_memory("x is truncated"):
        imported(tmp_path, "idx", images, labels)


def test_an_npz_file_whose_directory_backs_a_false_claim_is_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "u1", "fortran_order": False, "shape": (1, 1 << 30)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(9999))
        member = archive.getinfo("x.npy")
        member.file_size = member.compress_size = header.tell() + (1 << 30)
    with refused_in_little_memory(r"a\.npz.* (is truncated|is not a valid)"):
        imported(tmp_path, "npz", tmp_path / "a.npz", "--no-labels")


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"shape": (10**12, 4)}, "were never written"),
        ({"shape": (10**12, 4), "chunks": (1, 4)}, "were never written"),
        ({"shape": (10**9, 4), "chunks": (5 * 10**8, 4)}, "chunks of .* over the limit"),
    ],
)
def test_an_hdf5_file_that_claims_too_much_is_refused(tmp_path, layout, words):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", dtype="u1", **layout)
        if array.chunks == (1, 4):
            array[0] = 1
    with refused_in_little_memory(words):
        imported(tmp_path, "hdf5", tmp_path / "a.h5", "--no-labels")


@pytest.mark.parametrize(
    ("place", "claim", "words"),
    [
        (0, b"\xffBIOSEMI", "is BDF"),
        (236, b"99999999", "indicates 99999999 data records, but file contains 30"),
        (244, b"99999999", "over the limit of 1,073,741,824 values"),
        (244, b"99999   ", "over the limit of 1,000 times"),
        (360, b"-1,0    ", "could not convert .*-1,0"),
        (360, b"nan     ", "no finite range for 'EEG'"),
    ],
)
def test_an_edf_file_that_claims_too_much_is_refused(tmp_path, place, claim, words):
    edfio.Edf([edfio.EdfSignal(tone(1, 100, 30), 100, label="EEG")]).write(tmp_path / "a.edf")
    with refused_in_little_memory(words):
        imported(tmp_path, "edf", overwrite(tmp_path / "a.edf", place, claim), "--no-labels")


@pytest.mark.parametrize(
    ("name", "place", "claim", "words"),
    [
        ("a.wav", 24, struct.pack("<I", 7), "claims a rate of 7 Hz"),
        ("a.wav", 40, struct.pack("<I", 1 << 30), "is truncated"),
        ("a.flac", 22, struct.pack(">I", 1 << 31), "at most 600 s"),
        ("a.flac", 22, struct.pack(">I", 599 * 48_000), "is truncated|is not a valid"),
    ],
)
def test_audio_that_claims_too_much_is_refused(tmp_path, name, place, claim, words):
    soundfile.write(tmp_path / name, tone(440, 48_000, 0.01), 48_000)
    overwrite(tmp_path / name, place, claim)
    with refused_in_little_memory(f"line 2: .*({words})"):
        imported(tmp_path, "audio", saved(tmp_path / "a.csv", f"path,text\n{name},a\n"))


@pytest.mark.parametrize("side", [12_000, 1 << 30])
def test_an_image_that_claims_too_much_is_refused(tmp_path, side):
    Image.fromarray(GREY).save(path := tmp_path / "a.png")
    header = overwrite(path, 16, struct.pack(">2I", side, side)).read_bytes()[12:29]
    overwrite(path, 29, struct.pack(">I", zlib.crc32(header)))
    with refused_in_little_memory("a.png claims a size over the limit"):
        imported(tmp_path, "images", path, "--no-labels")


def test_a_table_with_an_endless_line_is_refused(tmp_path):
    path = saved(tmp_path / "a.csv", "a,y\n" + "1," * (1 << 21) + "1")
    with refused_in_little_memory("line 2 is over the limit"):
        imported(tmp_path, "csv", "--label=y", path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"rows": 9', f'"rows": {10**12}', "rows do not fit in its bytes"),
        ('"shape": [7]', f'"shape": [{10**12}]', "rows do not fit in its bytes"),
        ('"shape": [7]', '"shape": [-7, -1]', "its shape holds nothing"),
        ('"file": "', '"file": "../', "not a file in its folder"),
        ('"classes": [', '"classes": ["a", ', "classes and their counts do not match"),
        ('"groups": []', '"groups": ["a"]', "shard-00000.h5 cannot be read"),
        ('"float32"', '"uint8"', "does not have the shape and type"),
        ('"groups"', f'"a": {"[" * 99_999}', "is damaged"),
    ],
    ids=range(8),
)
def test_a_manifest_that_claims_too_much_is_refused(tmp_path, old, new, words):
    path = write_dataset(tmp_path / "set", *blobs(9)) / "manifest.json"
    fields = json.loads(path.read_text())
    del fields["checksum"]  # as another tool would
    saved(path, json.dumps(fields).replace(old, new))
    with refused_in_little_memory(words):
        Dataset(path.parent).store.check()


def test_a_class_number_beyond_the_classes_never_reaches_a_kernel(tmp_path):
    with h5py.File(write_dataset(tmp_path / "set", *blobs(9)) / "shard-00000.h5", "r+") as file:
        file["y"][4] = 3
    manifest = json.loads((path := tmp_path / "set/manifest.json").read_text())
    content = (tmp_path / "set/shard-00000.h5").read_bytes()
    manifest["shards"][0]["sha256"] = hashlib.sha256(content).hexdigest()  # as another tool would
    del manifest["checksum"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="y points beyond the 3 names"):
        Dataset(tmp_path / "set").labels(np.arange(9))
