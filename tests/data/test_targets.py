"""Labels, masks, fields, weights and categories, as people store them."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from hpcdl import ShardWriter, UserError
from hpcdl.config import AugmentSettings
from hpcdl.data.batchers import SampleBatcher
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.arrays import ArrayOptions, import_arrays
from hpcdl.data.importers.edf import EdfOptions, import_edf
from hpcdl.data.importers.hdf5 import open_hdf5
from hpcdl.data.importers.images import import_images
from hpcdl.data.importers.like import import_like
from hpcdl.data.plans import SamplePlan
from hpcdl.data.scaling import Scaling
from tests.data.test_import_report import (  # noqa: F401
    SET,
    from_table,
    import_report,
    in_scratch,
    lines,
    refused_unless_accepted,
)
from tests.data.test_importers import import_npz
from tests.data.test_media import save, stored, write_night
from tests.support import write_dataset

NAN = np.nan
MASK = np.array([[0, 0, 1, 1], [0, 2, 2, 1]], np.uint8)


def labels(path=SET):
    return Dataset(path).all_labels()


def test_words_that_repeat_and_named_codes_become_one_hot_inputs():
    text = "colour,size,zip,y\nred,1,07,a\n blue,2,10,b\n,3,07,a\nred,4,10,b\n"
    x, _ = from_table(text, categorical=["ZIP"])
    schema = Dataset(SET).schema
    assert schema.features == ("colour=", "colour=blue", "colour=red", "size", "zip=07", "zip=10")
    assert x == [[0, 0, 1, 1, 1, 0], [0, 1, 0, 2, 0, 1], [1, 0, 0, 3, 1, 0], [0, 0, 1, 4, 0, 1]]
    assert (
        "made one-hot: 2 (colour into 3, zip into 2)" in lines() and not import_report().warnings()
    )


@pytest.mark.parametrize("cells", ["a b c d", "1 1 oops oops", "5% 5% 7% 7%", "2020-01-01 " * 4])
def test_names_typos_and_quantities_are_not_taken_for_categories(cells):
    with pytest.raises(UserError, match="--categorical 'a'"):
        from_table("a,y\n" + "".join(f"{cell},u\n" for cell in cells.split()))


def test_categories_are_matched_by_name_whichever_the_other_table_has():
    from_table("c,n,y\nred,1,a\nblue,2,b\nred,3,a\nblue,4,b\n")
    model = Dataset(SET).schema
    Path("new.csv").write_text("N,C\n5,red\n6,green\n")
    import_like(model, Path("new.csv"), Path("new"))
    new = Dataset("new").conformed(model, labelled=False)
    assert new.inputs(np.arange(2)).tolist() == [[0, 1, 5], [0, 0, 6]]
    assert new.unknown_categories == ("C=green",)
    numbers = write_dataset("numbers", np.ones((2, 2)), ["a", "b"], features=["c", "n"])
    with pytest.raises(UserError, match="whether 'c' has numbers or categories"):
        Dataset(numbers).conformed(model)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x,p,q\n1,yes,0\n2,TRUE,1.0\n3,n,No\n4,NA,\n", {"labels": "pq", "task": "multilabel"}),
        ("x,y\n1,p\n2,q | p\n3,\n4,NA\n", {"separator": "|"}),
    ],
)
def test_several_labels_come_as_columns_or_as_a_list(text, options):
    from_table(text, allow_missing=True, **options)
    assert (Dataset(SET).schema.task, Dataset(SET).schema.targets) == ("multilabel", ("p", "q"))
    np.testing.assert_array_equal(labels(), [[1, 0], [1, 1], [0, 0], [NAN, NAN]])


@pytest.mark.parametrize(
    ("cells", "expected"), [("1,,2,1", [0, -1, 1, 0]), ("1.5,N/A,2,3", [[1.5], [NAN], [2], [3]])]
)
def test_missing_labels_are_kept_only_on_request_and_counted(cells, expected):
    text = "x,y\n" + "".join(f"1,{cell}\n" for cell in cells.split(","))
    with pytest.raises(UserError, match=r"line 3.*--allow-missing"):
        from_table(text)
    from_table(text, allow_missing=True)
    np.testing.assert_array_equal(labels(), expected)
    assert "labels that are missing: 1" in lines()


@pytest.mark.parametrize(
    "y", [["a", None, "b"], ["a", "", "b"], [1.0, NAN, 2.0], np.ma.masked_equal([1, 9, 2], 9)]
)
def test_the_writer_knows_each_way_to_leave_a_class_out(y):
    write_dataset(SET, np.ones(3), y, task="classify", allow_missing=True)
    assert labels().tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("x,w,y\n1,1,a\n2,-1,b\n", {"weight": "w"}, "line 3, column 'w': the weight is below 0"),
        (
            "x,w,y\n1,,a\n",
            {"weight": "w", "allow_missing": True},
            "column 'w': the value is missing",
        ),
        ("x,y\n1,2\n", {"task": "multilabel"}, "line 2, column 'y': 2 is neither 0 nor 1"),
        ("c,x,y\na,1,p\na,2,q\nTotal,3,\n", {"separator": "|"}, "line 4 holds totals"),
        ("x,y\n1,2\n", {"weight": "y"}, "the same column"),
        ("x,y\n1,2\n", {"categorical": ["y"]}, "which is not an input"),
        ("x,y\n1,2\n", {"separator": "|", "task": "regress"}, "--separator needs"),
        ("x,x=a,y\na,1,2\n", {"categorical": ["x"]}, "names a column and a category"),
    ],
)
def test_bad_options_for_a_table_are_refused(text, options, words):
    with pytest.raises(UserError, match=words):
        from_table(text, **options)
    assert not SET.exists()


def test_weights_stay_with_their_rows_and_are_no_input():
    x, _ = from_table("x,w,y\n1,0.5,a\n2,0,b\n", weight="w")
    np.savez("a.npz", x=np.ones((2, 3)), y=[0, 1], W=[[0.5], [0]])
    import_npz([Path("a.npz")], Path("npz"), weight="w")
    assert x == [[1], [2]]
    for path in SET, "npz":
        assert Dataset(path).weights(np.arange(2)).tolist() == [0.5, 0]


def test_fields_become_named_channels_and_fill_values_are_missing(random):
    u, v = random.normal(size=(2, 5, 3, 4)).astype(np.float32)
    v[0, 1, 2] = -999
    with h5py.File("a.nc", "w") as file:
        file.update(x=u, u=u, v=v)
        file["v"].attrs["_FillValue"] = -999
    import_arrays([Path("a.nc")], SET, open_hdf5, ArrayOptions(y=["u", "v"], allow_missing=True))
    schema, v[0, 1, 2] = Dataset(SET).schema, NAN
    assert (schema.target_shape, schema.targets[:3]) == ((3, 4, 2), ("u[0]", "v[0]", "u[1]"))
    np.testing.assert_array_equal(labels().reshape(5, 3, 4, 2), np.stack([u, v], -1))


@pytest.mark.parametrize(
    ("y", "task"),
    [([[1, 1], [0, 1]], "multilabel"), ([[1, 0], [0, 1]], "classify"), ([MASK] * 2, "segment")],
)
def test_the_writer_tells_labels_from_classes_and_masks(y, task):
    assert Dataset(write_dataset(SET, np.ones((2, 2, 4)), y)).schema.task == task


def with_masks(*masks):
    for number, mask in enumerate(masks):
        save(Image.fromarray(MASK * 100), Path(f"in/images/{number}.jpg"))
        save(mask, Path(f"in/masks/{number}{'_Mask' * (number % 2)}.png"))


def test_masks_beside_images_are_paired_and_read_as_their_numbers():
    palette = Image.fromarray(MASK).convert("P")
    palette.putpalette([9, 0, 0, 0, 99, 0, 0, 0, 255])
    grey = Image.fromarray(MASK)
    with_masks(grey, palette, grey.convert("RGB"), Image.fromarray(MASK.astype(np.uint16)))
    save(grey, Path("in/masks/stray.png"))
    import_images([Path("in")], SET, ignore="2")
    assert (Dataset(SET).schema.task, Dataset(SET).schema.classes) == ("segment", ("0", "1"))
    assert labels().tolist() == [np.where(MASK == 2, -1, MASK.astype(int)).tolist()] * 4
    assert "masks that fit no image: 1" in lines() and not import_report().warnings()


def test_colours_are_classes_and_scaling_invents_none():
    colours = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
    with_masks(Image.fromarray(colours[MASK]), Image.new("RGB", (4, 2)))
    import_images([Path("in/images")], SET, size=(4, 8), masks=Path("in/masks"))
    assert Dataset(SET).schema.classes == ("0", "#0000ff", "#ff0000")
    assert labels()[0, ::2, ::2].tolist() == np.array([0, 2, 1])[MASK].tolist()


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [
        ("0.png", (3, 3), "3 x 3 pixels, but its image is 4 x 2"),
        ("1.png", (4, 2), "has none"),
        ("0.jpg", (4, 2), "is a JPEG"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(name, size, words):
    save(Image.fromarray(MASK), Path("in/images/0.png"))
    save(Image.new("L", size), Path("in/masks", name))
    with pytest.raises(UserError, match=words):
        import_images([Path("in")], SET)


@pytest.mark.parametrize("task", ["regress", "segment"])
def test_augmentation_moves_a_target_with_its_image(random, task):
    images = random.integers(1, 6, size=(40, 5, 7))
    with ShardWriter(SET, task=task) as writer:
        writer.append(images, images)
    settings, plan = AugmentSettings(shift=2, flip=True), SamplePlan(40, 140, 40, 0)
    batch = SampleBatcher(Dataset(SET), plan, Scaling.identity(), settings).batch(0, 0)
    y = batch.y + 1 if task == "segment" else np.nan_to_num(batch.y).reshape(40, 5, 7)
    assert (y == batch.x).all() and not batch.x.all()


@pytest.mark.parametrize(
    "text",
    [
        "W\nN1\n?\nR\n",
        '\ufeffStage\r\nwake\r\n1\r\n?\r\n"REM"\r\n\r\n',
        "W;\r\r\n1.0;\r\r\n?;\r\r\nR;\r\r\n",
    ],
)
def test_a_hypnogram_may_have_one_stage_on_each_line(text):
    write_night(Path("a-PSG.edf"), windows=4)
    Path("a-Hypnogram.txt").write_bytes(text.encode())
    import_edf([Path("a-PSG.edf")], SET, EdfOptions(window_seconds=15))
    assert stored(SET)[2] == [0, 0, 1, 1, -1, -1, 4, 4] and not import_report().warnings()


def test_a_list_of_stages_is_not_shifted_or_stretched_in_silence():
    write_night(Path("a.edf"), windows=4)
    options = EdfOptions(hypnograms=[stages := Path("stages.txt")])
    for text, words in ("W\nW\n\nN1\n", "line 3 is empty"), ("0\n2\n5\n", "--map '0=CLASS'"):
        stages.write_text(text)
        with pytest.raises(UserError, match=words):
            import_edf([Path("a.edf")], SET, options)
    stages.write_text("N2\n" * 6)
    refused_unless_accepted(lambda: import_edf([Path("a.edf")], SET, options), "6 stages for 4")


def test_a_channel_is_found_by_any_of_its_names_in_new_files_too():
    write_night(Path("a.edf"), windows=2)
    Path("b.edf").write_bytes(Path("a.edf").read_bytes().replace(b"EEG Pz-Oz", b"O1-A2    "))
    import_edf([Path("a.edf"), Path("b.edf")], SET, EdfOptions(["Pz-Oz|O1-A2"], labelled=False))
    x, schema = Dataset(SET).inputs(np.arange(4)), Dataset(SET).schema
    assert (x[:2] == x[2:]).all() and "O1-A2 as Pz-Oz in b.edf" in lines()
    import_like(schema, Path("b.edf"), Path("new"))
    assert (Dataset("new").conformed(schema, False).inputs(np.arange(2)) == x[:2]).all()
