"""An import loses and changes nothing without a line in its report."""

import csv
import re
import tempfile
from contextvars import copy_context
from pathlib import Path

import edfio
import h5py
import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hpcdl import UserError
from hpcdl.cli import hpcdl
from hpcdl.data.dataset import Dataset
from hpcdl.data.import_report import accepts_warnings
from hpcdl.data.importers.arrays import ArrayOptions, import_arrays
from hpcdl.data.importers.audio import Utterance, import_audio, read_manifest
from hpcdl.data.importers.common import Watcher
from hpcdl.data.importers.csv import import_csv
from hpcdl.data.importers.edf import EdfOptions, import_edf
from hpcdl.data.importers.hdf5 import open_hdf5
from hpcdl.data.importers.images import import_images
from hpcdl.data.importers.npz import open_npz
from hpcdl.data.preprocessing import AudioSettings
from tests.data.test_importers import contents, import_npz
from tests.data.test_media import GREY, save, stages, write_night

TONE = np.sin(np.arange(4000) / 3) / 2


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


SET = Path("set")


def import_report(path=SET):
    return Dataset(path).manifest.import_report


def lines(path=SET):
    return "\n".join(import_report(path).lines())


def refused_unless_accepted(importer, words):
    with pytest.raises(UserError, match=f"{re.escape(words)}.*--accept-warnings"):
        importer()
    assert not SET.exists()
    accepting(importer)
    assert words in import_report().warnings()[0]


def accepting(importer):
    (context := copy_context()).run(accepts_warnings.set, True)
    context.run(importer)


def output_of(*arguments):
    result = CliRunner().invoke(hpcdl, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def from_table(text, name="a.csv", labels=("y",), **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    import_csv(Path(name), SET, labels, **options)
    return contents(SET)


def test_the_import_and_inspect_give_the_same_report():
    Path("a.csv").write_text("Title\n,a,id,y\n0,1,x,cat\n\n1,2,x,dog\n,a,id,y\n2,3,x,cat\n")
    printed = output_of("import", "csv", "a.csv", "--label=y", "--drop=id", "-o", "set")
    expected = [
        "read: rows 3",
        "kept: 3 samples",
        "left out: columns: 1 (id)",
        "left out: unnamed first columns, taken for a row index: 1 (a.csv)",
        "left out: rows above the header: 1 (a.csv:1)",
        "left out: empty rows: 1 (a.csv:4)",
        "left out: rows that repeat the header: 1 (a.csv:6)",
    ]
    assert printed.splitlines()[-7:] == expected
    assert "\n".join(expected) in output_of("inspect", "set")


def test_clean_files_have_nothing_to_warn_of():
    from_table("a,b,y\n1.5,2,cat\n1e9,0.1,dog\n")
    np.savez("a.npz", x=np.random.default_rng(0).normal(size=(9, 3)), y=np.arange(9) % 2)
    import_npz([Path("a.npz")], Path("npz"))
    save(Image.fromarray(GREY), Path("images/cat/1.png"))
    import_images([Path("images")], Path("pixels"))
    soundfile.write("a.wav", TONE, 16_000)
    import_audio([Utterance(Path("a.wav"), "a")], Path("audio"), AudioSettings(0))
    assert [lines(Path(each)) for each in ("set", "npz", "pixels", "audio")] == [""] * 4
    write_night("a.edf", 4, annotations=[*stages(*"W14R"), edfio.EdfAnnotation(1, None, "Light")])
    import_edf([Path("a.edf")], Path("night"), EdfOptions())
    assert import_report(Path("night")).lines() == [
        "left out: channels: 2 (Temp, EEG Pz-Oz)",
        "left out: annotations that are no stage: 1 ('Light')",
        "changed: windows of stage 4, merged into N3: 1",
    ]


CODES = ["345.1", "345.10", "007", "7", "1e3", "+1", "E11.9", "a b", 'say "a"', "a,b", "é", "-0"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(CODES), min_size=2, max_size=9), st.sampled_from(",;\t"))
def test_every_row_and_the_spelling_of_its_label_come_back(labels, delimiter):
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "a.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([("a", "y"), *enumerate(labels)])
        import_csv(path, out := Path(folder, "set"), ["y"], task="classify")
        assert contents(out) == ([[row] for row in range(len(labels))], labels)
        assert lines(out) == ""


def test_classes_that_a_spreadsheet_has_respelt_are_merged_with_a_line():
    assert from_table("a,y\n1,3\n2,3.0\n3,4\n", task="classify")[1] == ["3", "3", "4"]
    assert lines() == "changed: classes merged: 1 ('3' and '3.0' as '3')"


def test_quotes_in_a_tsv_swallow_no_row():
    Path("a.tsv").write_text('path\ttext\na.wav\t"Go, he said\nb.wav\tplain\nc.wav\tand went."\n')
    texts = [each.text for each in read_manifest(Path("a.tsv"))]
    assert texts == ['"Go, he said', "plain", 'and went."']


def test_a_stray_quote_that_would_swallow_rows_is_refused():
    with pytest.raises(UserError, match="line 2: a cell runs on over 3 lines"):
        from_table('a,y\n1,"cat\n2,dog\n3,cat"\n4,dog\n')


@pytest.mark.parametrize(
    ("name", "encoding"), [("Dvořák", "cp1250"), ("кошка", "cp1251"), ("猫犬", "shift_jis")]
)
def test_text_in_an_old_encoding_never_passes_without_a_word(name, encoding):
    try:
        from_table(f"a,y\n1,{name}\n2,b\n".encode(encoding))
    except UserError as error:
        said = str(error)
    else:
        said = lines()
    assert "1252" in said


def test_values_that_float32_cannot_tell_apart_are_named():
    rows = [f"{1_700_000_000 + row},{row / 7},{1e9 + row % 3 - 1}" for row in range(60)]
    np.savez("a.npz", x=np.eye(60), y=1e9 + np.arange(60) / 7)
    options = ArrayOptions(sequence=True)
    refused_unless_accepted(
        lambda: import_arrays([Path("a.npz")], SET, open_npz, options),
        "targets that lose their precision in float32: 1 (",
    )
    Path("a.csv").write_text("\n".join(["time,a,y", *rows]))
    import_csv(Path("a.csv"), table := Path("table"), ["y"], task="regress")
    assert lines(table) == "changed: inputs stored with an offset, to keep their digits: 1 (time)"


def test_each_array_of_a_repeated_y_is_a_target():
    np.savez("a.npz", x=np.eye(3), u=[1, 2, 3], v=[4, 5, 6], notes=[0])
    output_of("import", "npz", "a.npz", "--y=u", "--y=v", "-o", "set")
    assert contents(SET)[1] == [[1, 4], [2, 5], [3, 6]]
    assert Dataset(SET).schema.targets == ("u", "v")
    assert lines() == "left out: arrays: 1 (notes)"


def test_a_file_that_is_skipped_leaves_only_the_line_that_says_so():
    np.savez("a.npz", x=np.eye(2), y=[0, 1])
    np.savez("b.npz", x=[[1, np.nan]], y=[0], notes=[0])
    import_npz([Path("a.npz"), Path("b.npz")], SET, Watcher(skipped=print))
    assert import_report().read == {"samples": 2, "files": 2}
    (line,) = import_report().lines()
    assert line.startswith("left out: bad files: 1 (b.npz")


def from_hdf5(*paths, **options):
    import_arrays(list(map(Path, paths)), SET, open_hdf5, ArrayOptions(**options))
    return contents(SET)


def test_hdf5_links_are_followed():
    with h5py.File("labels.h5", "w") as other, h5py.File("a.h5", "w") as file:
        other["labels"], file["raw/inputs"], file["X"] = [0, 1], np.eye(2), np.zeros((2, 2))
        file["x"] = h5py.SoftLink("/raw/inputs")
        file["y"], file["z"] = h5py.ExternalLink("labels.h5", "labels"), h5py.SoftLink("/gone")
    with pytest.raises(UserError, match=r"a.h5\[z\] is a link that leads nowhere"):
        from_hdf5("a.h5", x="z")
    assert from_hdf5("a.h5") == (np.eye(2).tolist(), ["0", "1"])


def test_hdf5_ranges_units_and_unwritten_chunks_are_obeyed():
    for name, unit in ("a.h5", "K"), ("b.h5", "degC"):
        with h5py.File(name, "w") as file:
            x = file.create_dataset("x", (4, 2), "f4", chunks=(2, 2))
            x[:2], x.attrs["units"], file["y"] = 300, unit, [0, 1, 0, 1]
    with pytest.raises(UserError, match="in 'degC', but the files before it have 'K'"):
        accepting(lambda: from_hdf5("a.h5", "b.h5"))
    with h5py.File("b.h5", "r+") as file:
        file["x"].attrs["valid_range"] = [-90, 60]
    with pytest.raises(UserError, match=r"sample 0 has the input nan"):
        accepting(lambda: from_hdf5("b.h5"))
    refused_unless_accepted(lambda: from_hdf5("a.h5"), "chunks that were never written")
    assert Dataset(SET).schema.units == ("K",)


def test_twelve_bits_in_a_file_of_sixteen_are_kept_or_refused():
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    save(Image.fromarray(levels), Path("in/a/1.png"))
    refused_unless_accepted(
        lambda: import_images([Path("in")], SET, grey=True),
        "images left with under 64 levels in 8 bits",
    )
    import_images([Path("in")], Path("deep"), grey=True, deep=True)
    np.testing.assert_allclose(np.array(contents(Path("deep"))[0][0]) * 257, levels, atol=0.01)
    assert lines(Path("deep")) == ""


def test_a_tiff_means_what_its_tags_say_and_its_other_pages_are_counted():
    grey = Image.fromarray(GREY)
    save(
        Image.fromarray(65535 - GREY.astype(np.uint16) * 257), Path("in/a/1.tif"), tiffinfo={262: 0}
    )
    save(grey.convert("RGB").convert("LAB"), Path("in/a/2.tif"))
    save(grey, Path("in/a/3.tif"), save_all=True, append_images=[grey, grey])
    refused_unless_accepted(
        lambda: import_images([Path("in")], SET, grey=True),
        "only an image's first is read: 2 (in/a/3.tif)",
    )
    assert np.abs(np.array(contents(SET)[0]) - GREY).max() <= 2


def features(name):
    import_audio([Utterance(Path(name), "a")], out := Path(f"{name}.set"), AudioSettings(0))
    with Dataset(out) as dataset:
        return dataset.inputs(np.arange(dataset.rows)), lines(out)


def test_channels_that_cancel_are_not_mixed():
    soundfile.write("mono.wav", TONE, 16_000, "FLOAT")
    soundfile.write("stereo.wav", np.c_[TONE, -TONE], 16_000, "FLOAT")
    x, said = features("stereo.wav")
    assert np.array_equal(x, features("mono.wav")[0])
    assert said.startswith("changed: files whose channels cancel")


def test_a_wav_file_may_have_extra_chunks_or_a_placeholder_size_but_not_be_truncated():
    soundfile.write("plain.wav", TONE, 16_000)
    plain = Path("plain.wav").read_bytes()
    tagged = plain[:36] + b"note\3\0\0\0abc\0" + plain[36:]
    Path("tagged.wav").write_bytes(tagged)
    Path("streamed.wav").write_bytes(plain[:40] + b"\xff" * 4 + plain[44:])
    expected = features("plain.wav")[0]
    for name in "tagged.wav", "streamed.wav":
        assert np.array_equal(features(name)[0], expected)
    Path("short.wav").write_bytes(tagged[:-2])
    with pytest.raises(UserError, match="is truncated: it has 7998 of 8000 bytes"):
        features("short.wav")


def test_a_flac_file_of_unknown_length_is_read_to_its_end():
    soundfile.write("whole.flac", TONE, 16_000)
    content = bytearray(Path("whole.flac").read_bytes())
    content[22:26] = bytes(4)  # the count of samples
    Path("streamed.flac").write_bytes(content)
    assert np.array_equal(features("streamed.flac")[0], features("whole.flac")[0])


def from_night(*names, **options):
    marks = [edfio.EdfAnnotation(30 * at, 30, name) for at, name in enumerate(names)]
    write_night("a.edf", len(names), annotations=marks)
    import_edf([Path("a.edf")], SET, EdfOptions(**options))
    return contents(SET)[1]


@pytest.mark.parametrize(
    "names",
    [
        ("Wake", "NREM1", "NREM2", "NREM3", "REM"),
        ("Wake|0", "Stage 1 sleep|1", "Stage 2 sleep|2", "Stage 3 sleep|3", "REM sleep|5"),
    ],
)
def test_other_names_of_the_stages_are_known(names):
    assert from_night(*names) == ["W", "N1", "N2", "N3", "REM"]


def test_stages_in_digits_need_a_map_which_keeps_the_order_of_the_classes():
    with pytest.raises(UserError, match=r"unknown stage '0', '4'. Give --map '0=CLASS'"):
        from_night(*"01234")
    names = from_night(*"01234", label_changes={"4": "REM", "0": "W", "1": "N1"})
    assert names == [*Dataset(SET).schema.classes] == ["W", "N1", "N2", "N3", "REM"]


def test_an_unknown_stage_is_refused():
    refused_unless_accepted(
        lambda: from_night("W", "Deep sleep", "N2"),
        "no known stage, on windows that have none: 1 ('Deep sleep' in a.edf)",
    )


def test_a_night_takes_the_hypnogram_in_its_own_folder():
    for folder, names in ("one", "W1"), ("two", "2R"):
        Path(folder).mkdir()
        write_night(f"{folder}/a-PSG.edf", 2)
        edfio.Edf([], annotations=stages(*names)).write(f"{folder}/a-Hypnogram.edf")
    import_edf(sorted(Path().glob("*/*.edf")), SET, EdfOptions())
    assert contents(SET)[1] == ["W", "N1", "N2", "REM"]
    Path("two/a-Hypnogram.edf").unlink()
    with pytest.raises(UserError, match=r"two/a-PSG\.edf gives no stage"):
        import_edf([*Path().glob("[ot]*/*.edf")], Path("again"), EdfOptions())


@pytest.mark.parametrize("unit", ["", "counts"])
def test_an_eeg_with_no_known_unit_is_refused_until_one_is_given(unit):
    signal = edfio.EdfSignal(TONE[:3000], 100, label="EEG", physical_dimension=unit)
    edfio.Edf([signal], annotations=stages("W")).write("a.edf")
    refused_unless_accepted(
        lambda: import_edf([Path("a.edf")], SET, EdfOptions()), "signals with no known unit"
    )
    import_edf([Path("a.edf")], given := Path("given"), EdfOptions(unit="mV"))
    assert not import_report(given).warnings()
    np.testing.assert_allclose(np.ravel(contents(given)[0]), 1000 * TONE[:3000], atol=0.02)
