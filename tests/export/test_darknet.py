"""Darknet's files: written for OpenCV's reader, read as it reads them, and fuzzed."""

import struct
import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hpcdl import UserError, load, train
from hpcdl.data.preprocessing import ImageSettings
from hpcdl.export.darknet.reading import import_darknet, read_model_spec
from hpcdl.export.formats import export
from hpcdl.native.stored import layers_of, load_model
from hpcdl.study.trained import TrainedModel
from tests.export.models import (
    CLASSES,
    assert_agree,
    inputs_for,
    layer,
    made_up,
    recipe,
    saved,
    softmax,
)
from tests.support import blobs, hpcdl, refusal, succeeded, write_dataset

AWKWARD = [
    layer("dropout"),
    layer("conv2d", filters=3, size=4, stride=2, activation="leaky"),
    layer("batchnorm", activation="tanh"),
    layer("avgpool", size=2, stride=1),
    layer("maxpool", size=3, stride=2),
    layer("conv2d", filters=5, size=2, padding=1, batchnorm=True, activation="logistic"),
    layer("flatten"),
    layer("batchnorm", activation="relu"),
    layer("dropout"),
    layer("batchnorm"),
    layer("connected", activation="tanh"),
]
POOLED = [layer("conv2d", filters=2), layer("avgpool"), layer("flatten")]
CASES = {
    "mlp": (recipe("mlp"), (6, 5), {"normalise": "global"}),
    "colour mlp": (recipe("mlp"), (4, 5, 3), {"normalise": "feature"}),
    "teacher": (recipe("teacher"), (7,), {"task": "regress", "normalise": "feature"}),
    "cnn": (recipe("cnn"), (33, 49, 3), {"preprocessing": ImageSettings(33, 49)}),
    "cifar": (recipe("cifar"), (16, 16), {"normalise": "global"}),
    "awkward": (AWKWARD, (13, 16, 2), {}),
    "awkward targets": (AWKWARD, (13, 16, 1), {"task": "regress"}),
    "pooled targets": (POOLED, (5, 4, 3), {"task": "regress"}),
}
CFG = """[net]
height=6
width=8
channels=3

[convolutional]
batch_normalize=1
filters=4
size=3
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[dropout]
probability=.25

[connected]
output=5
activation=linear

[softmax]
"""
FLOATS = 4 * 4 + 4 * 27 + 5 + 5 * 48
HEADERS = {"0.2": struct.pack("<3iQ", 0, 2, 5, 77), "0.1": struct.pack("<4i", 0, 1, 0, 77)}


def opencv(stem, x):
    """For inputs with their channels last."""
    net = cv2.dnn.readNetFromDarknet(f"{stem}.cfg", f"{stem}.weights")
    net.enableWinograd(False)
    images = x[:, None, None] if x.ndim == 2 else x.reshape(*x.shape[:3], -1)
    net.setInput(np.ascontiguousarray(np.moveaxis(images, -1, 1), np.float32))
    return net.forward().reshape(len(x), -1)


def answers(trained, x):
    return trained.predict(x) if trained.schema.task == "regress" else softmax(trained.outputs(x))


def imported(folder, cfg=CFG, floats=None, header=HEADERS["0.2"], **options):
    """A network of someone else's, in `folder` as net.cfg and net.weights."""
    if floats is None:
        floats = np.random.default_rng(0).normal(0, 0.4, FLOATS)
        floats[12:16] = [0.5, 1, 2, 3]  # variances
    (folder / "net.cfg").write_bytes(cfg if isinstance(cfg, bytes) else cfg.encode())
    (folder / "net.weights").write_bytes(header + np.array(floats, "<f4").tobytes())
    import_darknet(folder / "net.cfg", folder / "net.weights", folder / "read", **options)
    return folder / "read"


def pictures(count):
    return np.random.default_rng(0).integers(256, size=(count, 6, 8, 3), dtype=np.uint8)


@pytest.mark.parametrize("name", CASES)
def test_opencv_and_our_reader_agree_with_what_was_exported(name, tmp_path):
    layers, shape, options = CASES[name]
    model = made_up(layers, shape, **options)
    x = inputs_for(model, 3)
    truth, source = answers(TrainedModel(model), x), saved(model, tmp_path)
    like = write_dataset(tmp_path / "data", x) if shape[2:] == (1,) else None
    for stem, seen in (tmp_path / "new", model.samples), (tmp_path / "old", 2**31 - 1):
        cfg, weights, *_ = export(source, "darknet", stem, old_header=stem.name == "old")
        assert_agree(opencv(stem, x / 255 if name == "cnn" else x), truth)
        import_darknet(cfg, weights, stem, like=like)
        assert_agree(answers(load(stem), x), truth)
        assert load_model(stem / "best.h5").samples == seen
        assert load(stem).classes == (() if "task" in options else CLASSES)


@pytest.mark.parametrize(
    ("layers", "shape", "options", "cause"),
    [
        (recipe("sleep-features"), (9,), {"kind": "recordings"}, "takes recordings"),
        (recipe("mlp"), (9,), {"clip": 3.0}, "data.clip is set"),
        (recipe("cnn"), (16, 16), {"normalise": "feature"}, "layers.0 needs each pixel scaled"),
        ([layer("conv1d", filters=2), layer("connected")], (9, 2), {}, "layers.0 is a Conv1d"),
        ([layer("maxpool", size=2), layer("connected")], (8, 8), {}, "pooling along one axis"),
        ([layer("maxpool"), layer("connected")], (4, 6, 3), {}, "not square"),
    ],
)
def test_what_darknet_cannot_express_is_refused(layers, shape, options, cause, tmp_path):
    with pytest.raises(UserError, match=f"{cause}.*--format onnx"):
        export(saved(made_up(layers, shape, **options), tmp_path), "darknet", tmp_path / "m")


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_a_foreign_network_is_read_as_opencv_reads_it_and_exported_again(header, tmp_path):
    run, x = imported(tmp_path, header=header), pictures(4)
    truth = opencv(tmp_path / "net", x / 255)
    assert_agree(answers(load(run), x), truth)
    Image.fromarray(x[0]).save(tmp_path / "one.png")
    assert load(run).predict(tmp_path / "one.png") == [str(truth[0].argmax())]
    cfg, *_ = export(run, "darknet", tmp_path / "again")
    assert cfg.read_text().count("[convolutional]") == 1
    assert_agree(opencv(tmp_path / "again", x / 255), truth)


@pytest.mark.parametrize("count", ["i", "q"])
@pytest.mark.parametrize("with_shift", [False, True])
def test_layouts_that_opencv_does_not_know_are_read_too(count, with_shift, tmp_path, random):
    """Transposed weights, a connected layer's batchnorm, and both forms of [batchnorm]."""
    cfg = "[net]\ninputs=2\n[connected]\noutput=3\nbatch_normalize=1\n[batchnorm]\n[cost]"
    weight, x = random.normal(size=(2, 3)), random.normal(size=(4, 2))
    first, second = random.uniform(0.5, 2, (2, 4, 3))
    second[0] *= with_shift

    def normalised(x, bias, scale, mean, variance):
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias

    floats = np.concatenate([first[0], *weight, *first[1:], *second[not with_shift :]])
    run = imported(tmp_path, cfg, floats, struct.pack(f"<3i{count}", 0, 1001, 0, 9))
    logistic = 1 / (1 + np.exp(-normalised(x @ weight, *first)))
    assert_agree(load(run).predict(x), normalised(logistic, *second))


def test_what_is_read_is_evaluated_and_fine_tuned_on_other_classes(tmp_path):
    (tmp_path / "net.names").write_text("cat\r\ncrane\r\ndog\r\ncrane\r\neel\r\n\r\n")
    run, x = imported(tmp_path), pictures(40)
    assert load(run).classes == ("cat", "crane", "dog", "crane (2)", "eel")
    truth = np.array(load(run).classes)[opencv(tmp_path / "net", x / 255).argmax(axis=1)]
    assert load(run).evaluate(write_dataset(tmp_path / "same", x, truth))["accuracy"] == 1
    other, tuned = write_dataset(tmp_path / "other", x, ["a", "b"] * 20), tmp_path / "tuned"
    overrides = {"train.epochs": 1, "optimizer.lr": 1e-9, "train.device": "cpu"}
    train(run / "config.toml", other, tuned, overrides=overrides, init_from=run, quiet=True)
    before, after = (load_model(each / "best.h5") for each in (run, tuned))
    assert_agree(layers_of(after)[0].weight.value, layers_of(before)[0].weight.value)
    assert (after.spec.schema.classes, after.spec.input_scaling.deviation) == (("a", "b"), 255)


def test_the_first_layers_alone_are_read_when_asked(tmp_path):
    with pytest.raises(UserError, match="ends after layer 0: with --partial"):
        imported(tmp_path, floats=np.full(124, 2))
    layers = layers_of(
        load_model(imported(tmp_path, floats=np.full(124, 2), partial=True) / "best.h5")
    )
    assert (layers[0].weight.value == 2).all()
    assert 0 < np.abs(layers[3].weight.value).max() < 1


@pytest.mark.parametrize(
    ("floats", "header", "cause"),
    [
        (
            np.ones(FLOATS - 1),
            HEADERS["0.2"],
            "1,492 bytes, but the cfg needs 1,496. It is truncated",
        ),
        (np.ones(FLOATS + 1), HEADERS["0.1"], "belongs to another cfg"),
        ([], HEADERS["0.2"][:14], "too short"),
        (np.full(FLOATS, np.nan), HEADERS["0.2"], "NaN, in layers.0.norm.bias"),
        (-np.ones(FLOATS), HEADERS["0.2"], "layers.0.norm.running_var"),
    ],
)
def test_bad_weights_are_refused_and_leave_nothing(floats, header, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        imported(tmp_path, floats=floats, header=header, partial=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["net.cfg", "net.weights"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[dropout]", "[gru]", r"line 17: \[gru\] is a section that hpcdl does not support"),
        ("leaky", "mish", r"line 11: activation=mish in \[convolutional\] is not supported"),
        ("pad=1", "groups=2", "line 10: groups=2 .* hpcdl has only groups=1"),
        ("filters", "filter", "line 8: filter=4 .* Did you mean 'filters'"),
        ("pad=1", "size=5", "line 9: size=3 .* another value on line 10"),
        ("height=6", "height=7", r"line 13: \[maxpool\] has windows that reach past the edge"),
        ("size=2", "size=3", "line 13: .* has no padded pooling"),
        ("size=3\npad=1", "size=9", r"line 6: \[convolutional\] .* window larger than its input"),
        ("stride=2", "stride=0", "line 15: stride=0 .* a whole number from 1"),
        (".25", "0,25", "line 18: .* with a decimal point"),
        (".25", "nan", "line 18: probability=nan"),
        ("output=5", "output=" + "9" * 5000, "line 21: output=9{40} in"),
        ("output=5", "output 5", "line 21: 'output 5' is not a"),
        ("[net]\n", "", r"line 1: 'height=6' is not the \[net\]"),
        ("channels=3", "", r"line 1: \[net\] needs height, width and channels"),
        ("[dropout]\nprobability=.25", "[softmax]", r"line 17: \[softmax\] is not the last"),
        (
            "[connected]\noutput=5\nactivation=linear",
            "",
            r"ends the network with an image of \[3, 4, 4\]",
        ),
        (CFG, "", "has no sections"),
        (CFG, "[net]\ninputs=3\n[softmax]", "no layers"),
        ("height=6", "height=2000000000", "line 1: .* over the limit of 268,435,456"),
        ("pad=1", "padding=99999", "line 6: .* over the limit of 268,435,456"),
        ("output=5", "output=200000000", "over the limit of 1,048,576"),
        ("output=5", "output=99999\n[connected]\noutput=99999", "over the limit"),
        ("output=5", "output=9999\n[connected]\noutput=9999", "but the cfg needs 401,"),
        ("[softmax]", "[dropout]\n" * 1000, "past the limit of 1,000 sections"),
        ("[softmax]", "#" * 2**20, "over the limit of 1,048,576 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_cfg_is_refused_with_its_line_before_any_allocation(old, new, cause, tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=cause):
            imported(tmp_path, CFG.replace(old, new))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "saved_as",
    [
        CFG.replace("\n", "\r\n").encode("utf-8-sig"),
        CFG.replace("\n", "\r").encode("utf-16"),
        f"# café\n; old\n{CFG}".encode("cp1252"),
        CFG.upper().replace("=", "\t= ").replace("\n", "\xa0 # why\n  ").encode(),
        CFG.replace("convolutional]", "conv]\ngroups=1\nstopbackward=1\nsize=3").encode(),
    ],
    ids=["windows", "utf-16", "cp1252", "typed", "needless keys"],
)
def test_a_cfg_reads_alike_however_it_was_saved(saved_as, tmp_path):
    (tmp_path / "clean.cfg").write_text(CFG)
    (tmp_path / "other.cfg").write_bytes(saved_as)
    assert (
        read_model_spec(tmp_path / "other.cfg").layers
        == read_model_spec(tmp_path / "clean.cfg").layers
    )


NAMES = "net conv connected maxpool avgpool local_avgpool batchnorm dropout softmax cost"
KEYS = "height width channels inputs filters size stride pad padding output probability groups"
VALUES = st.integers(-1, 9) | st.sampled_from(["", "nan", "1e99", ".5", "²", 2**31 - 1])
LINES = st.one_of(
    st.sampled_from([f"[{name}]" for name in NAMES.split()]),
    st.builds("{}={}".format, st.sampled_from([*KEYS.split(), "input_divisor"]), VALUES),
    st.just(""),
    st.text(max_size=4),
)


@settings(max_examples=100)
@given(
    edits=st.lists(st.tuples(st.integers(0, 23), LINES), max_size=4), tail=st.binary(max_size=24)
)
def test_any_cfg_and_weights_are_read_or_refused(edits, tail, tmp_path_factory):
    lines, folder = CFG.splitlines(), tmp_path_factory.mktemp("fuzz")
    for place, line in edits:
        lines[place] = line
    try:
        run = imported(folder, "\n".join(lines), header=tail or HEADERS["0.1"], partial=True)
    except UserError as error:
        assert str(folder / "net.") in str(error)
    else:
        trained = load(run)
        assert np.isfinite(trained.outputs(np.ones((2, *trained.schema.shape)))).all()


def test_the_commands_take_a_cfg_with_no_weights_to_a_run(tmp_path):
    cfg, read = tmp_path / "net.cfg", tmp_path / "read"
    cfg.write_text("[net]\ninputs=7\n[conn]\noutput=9\n[conn]\noutput=1000\nactivation=linear")
    assert "config.toml" in succeeded(hpcdl("import", "darknet", cfg, "-o", read))
    assert "already exists" in refusal(hpcdl("import", "darknet", cfg, "-o", read))
    data, run = write_dataset(tmp_path / "data", *blobs(300)), tmp_path / "run"
    overrides = {"batch.size": 16, "train.device": "cpu", "data.allow_leaks": True}
    summary = train(read / "config.toml", data, run, test=data, overrides=overrides, quiet=True)
    assert summary["test"]["accuracy"] > 0.9
    with pytest.raises(UserError, match=r"data names 3 outputs, but .* has 1,000"):
        read_model_spec(cfg, like=data)
