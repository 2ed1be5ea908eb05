"""Whatever a file holds, it is read or refused: no traceback, no warning and no draft left.

For a longer search, set HPCDL_FUZZ_EXAMPLES.
"""

import gzip
import io
import json
import os
import tempfile
import tomllib
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import edfio
import h5py
import numpy as np
import pytest
import soundfile
import tomli_w
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from hpcdl import ShardWriter, UserError
from hpcdl.config import load_config, to_toml
from hpcdl.data.dataset import Dataset
from hpcdl.native.architecture import Architecture
from hpcdl.recipes import recipe_path, recipes
from hpcdl.study.inspection import inspect_dataset
from tests.data.test_importers import X, Y, idx
from tests.data.test_media import GREY, stages, tone
from tests.data.test_untidy import imported, saved

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
search = settings(max_examples=int(os.environ.get("HPCDL_FUZZ_EXAMPLES", 20)))

NUMBERS = [0, -1, 1, 2, 999, 2**31 - 1, 2**31, 10**12, 2**63, 10**400, 0.5, 1e308]
VALUES = st.sampled_from([*NUMBERS, True, "", "a", "\0", "time", [], [0], [1] * 99, [[]], {}])
BYTES = st.binary(min_size=1, max_size=4) | st.sampled_from(
    [b"\0" * 4, b"\xff" * 8, b"\x7f\xff", b"-1", b"9999", b"1e99", b"nan ", b'"', b"\n", b",", b";"]
)


@contextmanager
def scratch(may_refuse=True):
    """Each search also has a case that must be read, or refusing everything would pass."""
    with tempfile.TemporaryDirectory() as name:
        with suppress(*[UserError] * may_refuse):
            yield Path(name)
        assert not list(Path(name).rglob("*.partial"))


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def write_hdf5(raw):
    with h5py.File(raw, "w") as file:
        file.create_dataset("x", data=X, compression="gzip").attrs["scale_factor"] = 2.0
        file["y"] = Y


NIGHT = edfio.Edf(
    [edfio.EdfSignal(tone(1, 4, 3), 4, label="EEG", physical_dimension="uV")],
    annotations=stages("W"),
)
FILES = {
    "csv": ('Title\n,a,b,y\n0,1.5,"1,234.5",é\n1,-2e3,4,"c\nd"\n'.encode(), "csv {} --label=y"),
    "semicolons": ("a;y\r\n1,5;2,5\r\n1.000,5;3\r\n".encode("utf-16"), "csv {} --label=y"),
    "idx": (idx(Y), "idx {} {}"),
    "gzip": (gzip.compress(idx(Y), mtime=0), "idx {} {}"),
    "npz": (written(lambda file: np.savez_compressed(file, x=X, y=Y, fs=1)), "npz {} --sequence"),
    "hdf5": (written(write_hdf5), "hdf5 {}"),
    "edf": (written(NIGHT.write), "edf {} --rate=8 --window=1"),
    "wav": (
        written(lambda f: soundfile.write(f, X[0] / 9, 8000, "FLOAT", format="WAV")),
        "audio {}.csv",
    ),
    "tiff": (
        written(lambda file: Image.fromarray(GREY).save(file, "TIFF")),
        "images {} --no-labels",
    ),
}


def import_file(kind, content, may_refuse):
    with scratch(may_refuse) as folder:
        saved(folder / "a.csv", "path,text\na,b\n")
        path = saved(folder / "a", bytes(content))
        x, *_ = imported(folder, *(each.format(path) for each in FILES[kind][1].split()))
        assert len(x) and np.isfinite(x).all()


@pytest.mark.parametrize("kind", FILES)
def test_the_files_are_read_before_they_are_damaged(kind):
    import_file(kind, FILES[kind][0], may_refuse=False)


@pytest.mark.parametrize("kind", FILES)
@search
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(kind, data):
    content = bytearray(FILES[kind][0])
    edits = st.lists(st.tuples(st.sampled_from(range(len(content))), BYTES), min_size=1, max_size=3)
    for place, new in data.draw(edits):
        content[place : place + len(new)] = new
    import_file(kind, content, may_refuse=True)


SOUND_HEADER = "{'descr': 'u1', 'fortran_order': False, 'shape': (6, 2)}"
SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 6, -1, -6, True, 2**64]), max_size=3).map(tuple)
TYPES = st.sampled_from(["u1", ">f2", "?", "<U1", "S0", "O", "2u1", "a,b", [("a", "u1")], (), 1])


@search
@given(
    st.builds(
        "{{'descr': {!r}, 'fortran_order': {}, 'shape': {}}}".format, TYPES, st.booleans(), SHAPES
    )
)
@example("{'descr': 'u1', 'fortran_order': False, 'shape': (12L,)}")  # from Python 2
@example("{'descr': (), 'fortran_order': False, 'shape': ()}")
@example("{'descr': 'u1', 'fortran_order': False, 'shape': (12, True)}")
@example("{[]: 1}")
@example(SOUND_HEADER)
def test_any_npy_header_is_read_or_refused(header):
    member = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + b"\xff" * 12
    with scratch(header != SOUND_HEADER) as folder:
        with zipfile.ZipFile(folder / "a", "w") as archive:
            archive.writestr("x.npy", member)
        imported(folder, "npz", folder / "a", "--y=x")


def test_a_zip_whose_names_do_not_decode_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr("é.npy", "")
    with pytest.raises(UserError, match="not a valid npz file"):
        imported(tmp_path, "npz", saved(path, path.read_bytes().replace("é".encode(), b"\xff\xff")))


def test_labels_that_are_not_unicode_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=np.frombuffer(b"\xff" * 40, "U1"))
    with pytest.raises(UserError, match=r"a\.npz\[y\] has text that is not Unicode"):
        imported(tmp_path, "npz", tmp_path / "a.npz")


def replace_some(tree, data):
    """Puts odd values at one or two places in nested tables and lists, if there is `data`."""
    if data is None:
        return tree

    def places(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            yield from places(child) if isinstance(child, dict | list) else ()

    for node, key in data.draw(
        st.lists(st.sampled_from(list(places(tree))), min_size=1, max_size=2)
    ):
        node[key] = data.draw(VALUES)
    return tree


@search
@given(st.sampled_from(list(recipes())), st.data())
@example("speech", None)
def test_a_config_with_odd_values_is_read_or_refused(recipe, data):
    table = replace_some(tomllib.loads(to_toml(load_config(recipe_path(recipe), {}))), data)
    inputs = {"speech": ((40,), "utterances"), "sleep": ((3000, 1), "recordings")}
    shape, kind = inputs.get(recipe.partition("-")[0], ((32, 32, 3), "samples"))
    with scratch(data is not None) as folder:
        config = load_config(saved(folder / "a.toml", tomli_w.dumps(table)), {})
        assert Architecture(config.layers, shape, 3, kind).least_steps() > 0


@search
@given(st.sampled_from(["append", "append_recording", "append_utterance"]), st.data())
@example("append", None)
def test_a_manifest_with_odd_values_gives_the_same_rows_or_is_refused(method, data):
    with scratch(data is not None) as folder:
        with ShardWriter(folder / "set") as writer:
            getattr(writer, method)(X[:, 0], "ab" if "utter" in method else Y, group="ann")
        path = folder / "set/manifest.json"
        saved(path, json.dumps(replace_some(json.loads(path.read_text()), data)))
        inspect_dataset(path.parent)
        with Dataset(path.parent) as dataset:
            assert dataset.inputs(np.arange(dataset.rows)).tolist() == X[:, 0].tolist()
