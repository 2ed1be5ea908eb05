"""Each way that people save a file gives the clean file's result, or names line and cause."""

import os
import unicodedata

import click
import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

from hpcdl import UserError
from hpcdl.cli import hpcdl as command
from hpcdl.config import load_config
from hpcdl.data.dataset import Dataset
from hpcdl.files import open_text
from tests.data.test_media import GREY, save, tone, write_night
from tests.support import hpcdl, succeeded, write_dataset


def imported(folder, *arguments):
    """All that training sees of what the command line makes."""
    out = folder / f"set{len(list(folder.glob('set*')))}"
    command.main(["import", *map(str, arguments), "-o", str(out)], standalone_mode=False)
    with Dataset(out) as dataset:
        schema, rows = dataset.schema, np.arange(dataset.rows)
        y = [each.text for each in dataset.sequences]
        y += dataset.labels(rows).tolist() if schema.task in ("classify", "regress") else []
        x = dataset.inputs(rows).tolist()
        return x, y, schema.task, schema.classes, dataset.manifest.groups


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def in_header(change):
    return lambda text: change(text[: text.index("\n")]) + text[text.index("\n") :]


ANY_TEXT = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "stray spaces": lambda text: text.replace("\n", "  \n ").replace(",", " , "),
    "empty lines": lambda text: "\n" + text.replace("\n", "\n\n"),
}
ANY_TABLE = ANY_TEXT | {
    "semicolons": lambda text: text.replace(",", ";").replace(".5", ",5"),
    "tabs": lambda text: text.replace(",", "\t"),
    "header case": in_header(str.upper),
    "empty rows": lambda text: text.replace("\n", "\n,,\n"),
    "title": lambda text: f"Our study, 2024\n\n{text}",
    "Excel's hint": lambda text: "sep=;\n" + text.replace(",", ";"),
}


def table(folder):
    text = "width,height,who,kind\n1.5,-2,José,green tea\n1234.5,0.5,Ann Lee,café\n"
    return text, ["csv", "--label=kind", "--group=who"]


def unlabelled_table(folder):
    return "width,height,depth\n1.5,-2,3\n1234.5,0.5,1\n", ["csv", "--no-labels"]


def audio_manifest(folder):
    (folder / "wav").mkdir()
    for name, hertz in ("a", 440), ("é b", 880):
        soundfile.write(folder / f"wav/{name}.wav", tone(hertz, 8000, 0.05), 8000)
    return "path,text,speaker\nwav/a.wav,green tea,José\nwav/é b.wav,café,Ann Lee\n", ["audio"]


def hypnogram(folder):
    write_night(folder / "night.edf", windows=4)
    text = "onset,duration,stage\n0,30.5,éveil\n30.5,60,Sleep stage 2\n90.5,30,R\n"
    return text, ["edf", folder / "night.edf", "--rate=1", "--map=éveil=W", "--hypnogram"]


@pytest.mark.parametrize("kind", [table, unlabelled_table, audio_manifest, hypnogram])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, kind):
    text, arguments = kind(tmp_path)
    clean = imported(tmp_path, *arguments, saved(tmp_path / "a.csv", text))
    for name, change in ANY_TABLE.items():
        assert imported(tmp_path, *arguments, saved(tmp_path / "a.csv", change(text))) == clean, (
            name
        )


def test_a_config_reads_the_same_however_it_was_saved(tmp_path):
    text = '[loss]\nclass_weights = { "café noir" = 1.5, b = 2 }\n[[layers]]\ntype = "connected"\n'
    clean = load_config(saved(tmp_path / "a.toml", text), {})
    for name, change in ANY_TEXT.items():
        assert load_config(saved(tmp_path / "a.toml", change(text)), {}) == clean, name


def test_a_manifest_edited_on_windows_reads_the_same(tmp_path):
    path = write_dataset(tmp_path / "set", [[1]], ["café"]) / "manifest.json"
    clean, text = Dataset(path.parent).manifest, path.read_text("utf-8")
    for name in "byte-order mark", "UTF-16", "Windows-1252", "CRLF":
        saved(path, ANY_TEXT[name](text))
        assert Dataset(path.parent).manifest == clean, name


def test_paths_as_windows_takes_them_find_their_files(tmp_path):
    text, _ = audio_manifest(tmp_path)
    clean = imported(tmp_path, "audio", saved(tmp_path / "a.csv", text))
    for old, new in ("wav/", ".\\wav\\"), (".wav", ".WAV"), ("wav/é", "Wav\\É"):
        assert (
            imported(tmp_path, "audio", saved(tmp_path / "a.csv", text.replace(old, new))) == clean
        )
    with pytest.raises(UserError, match=r"line 2: .*C:/wav/a\.wav is on a Windows drive"):
        imported(tmp_path, "audio", saved(tmp_path / "a.csv", text.replace("wav/", "C:\\wav\\")))


def test_paths_with_accents_work_in_an_ascii_locale(tmp_path):
    saved(tmp_path / "a.csv", audio_manifest(tmp_path)[0])
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = hpcdl("import", "audio", "a.csv", "-o", "set", cwd=tmp_path, env=env)
    assert "2 utterances" in succeeded(result)


def test_a_hypnogram_table_gives_each_window_its_stage(tmp_path):
    text, arguments = hypnogram(tmp_path)
    assert imported(tmp_path, *arguments, saved(tmp_path / "a.csv", text))[1][1:] == [0, 2, 2, 4]
    for old, new, words in (",R", ",5", "the stage '5' is unknown"), ("90.5", "1:30", "seconds"):
        with pytest.raises(UserError, match=f"a.csv, line 4: .*{words}"):
            imported(tmp_path, *arguments, saved(tmp_path / "a.csv", text.replace(old, new)))
    with pytest.raises(UserError, match=r"line 2: .* no thousands mark, not '0' and '1\.800'"):
        imported(tmp_path, *arguments, saved(tmp_path / "a.csv", "onset;duration;stage\n0;1.800;W"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,y\n1,é\n".encode() + "2,é\n".encode("cp1252"), "line 2 has UTF-8, and line 3 has"),
        ("a,y\n1,é\0\n", "not a text file: line 2"),
        (b"a,y\n1,b\n2,\x81\n", "line 3 is not UTF-8, Windows-1252"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "not a text file: line 1"),
        ("a,y\n1,b\n".encode("utf-16-le"), "line 1 is not .* with a byte-order mark"),
        ('a,y\n1,b\n2,"c\n3,d\n', "line 3: .* Is a quote left open"),
        ('a,y\n1,"b\n2,c\n3,"d\n', "line 2: .* Is a quote left open"),
        pytest.param('"a,y\n' + "1,b\n" * 40_000, "line 1: .* Is a quote left open", id="header"),
        ('a,y\n1,"b\nc"\nx,d\n', "line 4, column 'a'"),
        ("a;y\n5;b\n1.234;c\n", "line 3, column 'a': '1.234' .* --decimal"),
        ("a,y\n1,1.5\n2,inf\n3,2.5\n", "line 3, column 'y': 'inf' .* --task classify"),
        ("a,y\n1,0\n2,#DIV/0!\n3,1\n", "line 3, column 'y': the value is missing"),
    ],
)
def test_an_ambiguous_table_is_not_guessed_at(tmp_path, content, words):
    with pytest.raises(UserError, match=f"a.csv.*{words}"):
        imported(tmp_path, "csv", "--label=y", saved(tmp_path / "a.csv", content))


def test_a_word_among_numbered_classes_is_a_class(tmp_path):
    path = saved(tmp_path / "a.csv", "a,y\n1,0\n2,1\n3,1\n4,REM\n")
    assert imported(tmp_path, "csv", "--label=y", path)[3] == ("0", "1", "REM")


def test_a_first_row_of_data_is_not_taken_for_the_header(tmp_path):
    for header in "0,1,2", "400.5,401,402":
        path = saved(tmp_path / "a.csv", f"{header}\n1,2,3\n")
        assert imported(tmp_path, "csv", "--no-labels", path)[0] == [[1, 2, 3]]
    with pytest.raises(UserError, match="line 1 has numbers where the header should be"):
        imported(tmp_path, "csv", "--no-labels", saved(path, "5.1,3.5,4\n1,2,3\n"))


def test_a_row_may_be_longer_than_the_longest_cell(tmp_path):
    values = [f"{index:0100}" for index in range(1400)]
    path = saved(tmp_path / "a.csv", f"y,c{',c'.join(values)}\nb,{','.join(values)}\n")
    assert imported(tmp_path, "csv", "--label=y", path)[0] == [list(range(1400))]


def test_a_folder_of_images_reads_the_same_however_it_was_saved(tmp_path):
    def folder(name, mode, file="a.png", label="café"):
        save(Image.fromarray(GREY).convert(mode), tmp_path / name / label / file)
        return tmp_path / name

    clean = imported(tmp_path, "images", folder("clean", "RGB"))
    for mode in "L", "LA", "P", "RGBA", "CMYK", "I", "F":
        assert imported(tmp_path, "images", folder(mode, mode, "A.TIF")) == clean, mode
    cluttered = folder("mac", "RGB", label="cafe\u0301")
    for name in "._a.png", "Icon\r", "desktop.ini", ".git/a", "@eaDir/a", "../__MACOSX/a":
        os.renames(saved(tmp_path / "clutter", "no image"), cluttered / "cafe\u0301" / name)
    assert imported(tmp_path, "images", cluttered) == clean

    save(Image.fromarray(GREY / np.float32(100)), tmp_path / "F/café/A.TIF")
    with pytest.raises(UserError, match=r"A\.TIF has the pixel 0\.1 in row 0, column 1"):
        imported(tmp_path, "images", tmp_path / "F")


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


@pytest.mark.parametrize(("kind", "write"), [("npz", np.savez), ("hdf5", write_hdf5)])
def test_arrays_read_the_same_in_any_byte_order_and_number_type(tmp_path, kind, write):
    def result(dtype):
        x, y = np.arange(12).reshape(6, 2), np.arange(6) % 2
        write(tmp_path / "a.npz", x=x.astype(dtype), y=y.astype(dtype))
        return imported(tmp_path, kind, tmp_path / "a.npz")

    clean = result("f4")
    for dtype in (order + code for order in "<>" for code in "bBhHiIqQefdg"):
        assert result(dtype) == clean, dtype


def test_a_nan_is_located_in_the_file_and_not_in_what_is_kept_of_it(tmp_path):
    x = np.zeros((6, 2, 5))
    x[4, 1, 3] = np.nan
    np.savez(tmp_path / "a.npz", x=x, y=[0, 0, 0, 1, 1, 1], fs=5)
    with pytest.raises(UserError, match=r"a\.npz: sample 4 has the input nan at \[1, 3\]"):
        imported(tmp_path, "npz", tmp_path / "a.npz", "--sequence", "--trim-wake=0")


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({}, "sample 1 has the input nan at .*the file's fill value"),
        ({"NAME": "This is a netCDF dimension but not a netCDF variable. 2"}, "no array 'x'"),
        ({"MATLAB_class": np.bytes_("categorical")}, "is a MATLAB categorical array"),
        ({"MATLAB_class": "double", "MATLAB_empty": 1}, "holds no samples"),
        ({"scale_factor": "half"}, "has a scale, offset, range or fill value that does not fit"),
    ],
)
def test_hdf5_numbers_that_are_no_data_are_not_taken_for_it(tmp_path, attributes, words):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), "f4", fillvalue=9.969209968386869e36)[0] = 1
        file["x"].attrs.update(attributes)
    with pytest.raises(UserError, match=words):
        imported(tmp_path, "hdf5", tmp_path / "a.h5", "--no-labels")


def test_an_edf_file_whose_records_were_never_counted_is_read(tmp_path):
    write_night(path := tmp_path / "a.edf", windows=2)
    clean, content = imported(tmp_path, "edf", path, "--no-labels"), path.read_bytes()
    saved(path, content[:236] + b"-1      " + content[244:])
    assert imported(tmp_path, "edf", path, "--no-labels") == clean
    with pytest.raises(UserError, match=r"not a valid EDF file \(Incomplete data record"):
        imported(tmp_path, "edf", saved(path, path.read_bytes()[:-2]), "--no-labels")


@pytest.mark.parametrize(
    ("encoding", "said"), [("utf-8", ""), ("utf-8-sig", ""), ("cp1252", "1252"), ("utf-16", "16")]
)
def test_an_encoding_other_than_utf_8_is_named_once(tmp_path, capsys, encoding, said):
    path = saved(tmp_path / "a.csv", "a,y\n1,é\n2,b\n\x1a".encode(encoding))
    assert imported(tmp_path, "csv", "--label=y", path)[3] == ("b", "é")
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == (1 if said else 0)
    assert all(f"{said}. If it is not, give --encoding" in note for note in notes)


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis", "utf-16-le", "utf-8-sig"])
def test_a_given_encoding_is_used_for_that_command_alone(tmp_path, encoding):
    path = saved(tmp_path / "a.csv", "a,y\n1,да\n2,нет\n".encode(encoding))
    given = f"--encoding={encoding.removesuffix('-sig')}"
    assert imported(tmp_path, "csv", "--label=y", given, path)[3] == ("да", "нет")
    assert imported(tmp_path, "csv", "--label=y", saved(path, "a,y\n1,é\n"))[3] == ("é",)


def test_a_wrong_or_unknown_encoding_is_refused(tmp_path):
    path = saved(tmp_path / "a.csv", "a,y\n1,é\n".encode("cp1252"))
    with pytest.raises(UserError, match="is not text in utf-8"):
        imported(tmp_path, "csv", "--label=y", "--encoding=utf8", path)
    for name in "klingon", "rot13":
        with pytest.raises(click.BadParameter, match="is not an encoding"):
            imported(tmp_path, "csv", "--label=y", f"--encoding={name}", path)


@pytest.mark.parametrize("start", ["ID3", "BMI,", "GIF89a"])
def test_utf_8_is_recognised_whatever_comes_first_and_wherever_the_sample_ends(tmp_path, start):
    text = start + "猫" * 50_000
    with open_text(saved(tmp_path / "a.csv", text)) as file:
        assert file.read() == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("start", [0, (1 << 16) - 1, 300_000])
def test_text_is_decoded_wherever_its_first_accent_is(tmp_path, random, encoding, start):
    for length in 1, 3, 50, 200_000:
        text = "a" * start + "é" + "".join(random.choice(list("éü€“° a,\n"), length - 1))
        with open_text(saved(tmp_path / f"{length}", text.encode(encoding))) as file:
            assert file.read() == text
