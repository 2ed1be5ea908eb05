"""ONNX against ONNX Runtime, npz against PyTorch, and the commands that write them."""

import hashlib
import json
import re

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from hpcdl import UserError, load
from hpcdl.data.batchers import Batch
from hpcdl.export.folding import folded
from hpcdl.export.formats import export
from hpcdl.native.architecture import Architecture
from hpcdl.native.layers.connected import Connected
from hpcdl.native.layers.registry import LAYERS
from hpcdl.native.stored import layers_of
from hpcdl.recipes import recipes
from hpcdl.study.inspection import inspect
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
from tests.native.test_network import (
    IMAGE_LAYERS,
    RESIDUAL_LAYERS,
    RESIDUAL_SPEECH_LAYERS,
    SIGNAL_LAYERS,
    SPEECH_LAYERS,
)
from tests.support import ROOT, hpcdl, refusal, succeeded
from tests.twin import Twin

RECORDINGS = {"kind": "recordings", "normalise": "recording"}
SPEECH = {"task": "transcribe", "kind": "utterances", "normalise": "recording"}
LONE_NORMS = [
    layer("batchnorm"),
    layer("conv2d", filters=3, size=4, batchnorm=True),
    layer("dropout"),
    layer("batchnorm", activation="leaky"),
    layer("flatten"),
    layer("batchnorm", activation="logistic"),
    layer("connected", size=5, activation="relu"),
    layer("batchnorm"),
    layer("connected"),
    layer("batchnorm"),
]
CASES = {
    "mlp": (recipe("mlp"), (6, 5), {"normalise": "global"}),
    "teacher": (recipe("teacher"), (7,), {"task": "regress", "normalise": "feature"}),
    "cnn": (recipe("cnn"), (33, 35, 3), {}),
    "mlp-muon": (recipe("mlp-muon"), (9,), {}),
    "resnet": (recipe("resnet"), (9, 8, 3), {}),
    "projections": (RESIDUAL_LAYERS, (7, 7, 2), {}),
    "projected time": (RESIDUAL_SPEECH_LAYERS, (3,), SPEECH),
    "cifar": (recipe("cifar"), (16, 16, 3), {}),
    "sleep": (recipe("sleep"), (400, 1), {"kind": "recordings"}),
    "sleep-features": (recipe("sleep-features"), (9,), RECORDINGS | {"clip": 1.5}),
    "speech": (recipe("speech"), (8,), SPEECH),
    "grey images": (IMAGE_LAYERS, (7, 6), {"normalise": "feature", "clip": 1.0}),
    "lone batchnorms": (LONE_NORMS, (5, 4, 2), {}),
    "windows": (SIGNAL_LAYERS, (7, 2), RECORDINGS | {"task": "regress"}),
    "pooled time": (SPEECH_LAYERS, (3,), SPEECH | {"normalise": "none"}),
}


def case(name):
    layers, shape, options = CASES[name]
    return made_up(layers, shape, **options)


def expected(model, x):
    """What hpcdl gives: scores, or targets in their own units."""
    trained = TrainedModel(model)
    return trained.predict(x) if model.spec.schema.task == "regress" else trained.outputs(x)


def session(model, folder, **options):
    (path,) = export(saved(model, folder), "onnx", folder / "model.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, settings)


def example(number):
    text = (ROOT / "docs" / "export.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number]


def test_every_recipe_is_a_case():
    assert set(recipes()) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_onnx_runtime_agrees_at_any_batch_size_and_length(name, tmp_path, capfd):
    model = case(name)
    runtime = session(model, tmp_path)
    for batch, steps in (1, 23), (3, 10), (2, 3):
        if model.spec.schema.kind == "samples":
            x = inputs_for(model, batch)
            truth = expected(model, x)
        else:
            x = inputs_for(model, batch, steps)
            truth = np.stack([expected(model, each) for each in x])
        first, *others = runtime.run(None, {"x": x})
        assert_agree(first, truth)
        for probabilities in others:
            assert_agree(probabilities, softmax(truth))
    assert not capfd.readouterr().err  # where the runtime warns


@pytest.mark.parametrize("name", ["sleep-features", "speech", "windows", "pooled time"])
def test_padding_does_not_affect_the_outputs(name, tmp_path):
    model, lengths = case(name), np.array([7, 18, 1, 10])
    x = inputs_for(model, 4, 21)
    x[np.arange(21) >= lengths[:, None]] = np.nan
    y, *_, frames = session(model, tmp_path, padded=True).run(None, {"x": x, "lengths": lengths})
    for lane, length in enumerate(lengths):
        assert_agree(y[lane, : frames[lane]], expected(model, x[lane, :length]))
        assert not y[lane, frames[lane] :].any()


def test_a_night_with_flat_and_nearly_flat_features_is_normalised_alike(tmp_path):
    model = case("sleep-features")
    x = inputs_for(model, 1500)
    x[:, 0], x[:, 1] = -23.0259, -23 + 1e-5 * x[:, 1]
    assert_agree(session(model, tmp_path).run(None, {"x": x[None]})[0][0], expected(model, x))


def test_onnx_has_the_names_and_no_needless_operator(tmp_path):
    facts = session(case("cnn"), tmp_path).get_modelmeta().custom_metadata_map
    assert (facts["task"], json.loads(facts["classes"])) == ("classify", list(CLASSES))
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    body = ["Transpose", *["Conv", "Relu", "MaxPool"] * 4, "Transpose", "Flatten", "Gemm"]
    assert kinds == ["Sub", "Div", *body, "Softmax", "Identity", "Identity"]
    facts = session(case("speech"), tmp_path, force=True).get_modelmeta().custom_metadata_map
    assert (facts["alphabet"], json.loads(facts["classes"])) == (" abé", ["", *" abé"])


def test_only_batchnorms_with_no_linear_product_before_them_stay():
    tables = folded(case("lone batchnorms")).spec.layers
    assert [index for index, each in enumerate(tables) if each["type"] == "batchnorm"] == [0, 4, 6]
    assert not any(each.get("batchnorm") for each in tables)


@pytest.mark.parametrize("keep_batchnorm", [False, True])
@pytest.mark.parametrize("name", ["mlp", "cnn", "sleep", "speech", "lone batchnorms", "windows"])
def test_npz_loads_into_the_twin(name, keep_batchnorm, tmp_path):
    model = case(name)
    export(saved(model, tmp_path), "npz", tmp_path / "m.npz", keep_batchnorm=keep_batchnorm)
    facts, arrays = json.loads((tmp_path / "m.json").read_text()), np.load(tmp_path / "m.npz")
    schema, x = model.spec.schema, inputs_for(model, 5)
    architecture = Architecture(
        facts["layers"], schema.shape, model.spec.task().outputs, schema.kind
    )
    assert any("running_var" in key for key in arrays) == (keep_batchnorm or "lone" in name)
    normalised = model.spec.input_scaling.for_utterance(x).apply(x)
    (outputs,) = Twin.exported(architecture, arrays).eval()(Batch(normalised))
    assert_agree(outputs.detach().numpy(), TrainedModel(model).outputs(x))


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = made_up(recipe("cnn"), (32, 32, 3))
    for format in "onnx", "npz":
        export(saved(model, tmp_path), format, tmp_path / f"model.{format}")
    images = inputs_for(model, 3).astype(np.uint8)
    for number in 0, 1:
        exec(example(number), names := {"images": images})
        assert_agree(torch.as_tensor(names["scores"]).detach().numpy(), expected(model, images))


@pytest.fixture
def own_layers():
    before, names = dict(LAYERS), {}
    exec((ROOT / "examples/my_layers.py").read_text(), names)
    LAYERS["doubled"] = type("Doubled", (Connected,), {"forward": lambda *_: None})
    yield names
    LAYERS.clear()
    LAYERS.update(before)


@pytest.mark.parametrize("format", ["onnx", "darknet"])
@pytest.mark.parametrize("kind", ["sine", "residual", "doubled"])
def test_a_layer_of_ones_own_is_refused_by_name(own_layers, kind, format, tmp_path):
    model = made_up([layer("connected", size=4), layer(kind)], (7,))
    with pytest.raises(UserError, match=f"best.h5: layers.1 is a {kind.title()}, which"):
        export(saved(model, tmp_path), format, tmp_path / "model")
    assert [each.name for each in tmp_path.iterdir()] == ["best.h5"]


def test_a_layer_of_ones_own_exports_through_its_hook(own_layers, tmp_path):
    exec(example(2), hooks := {"hpcdl": own_layers["hpcdl"]})
    for name in "Sine", "Residual":
        own_layers[name].to_onnx = hooks[name].to_onnx
    model = made_up([layer("sine", start=0.7), layer("residual"), layer("connected")], (7,))
    x = inputs_for(model, 3)
    assert_agree(session(model, tmp_path).run(None, {"x": x})[0], expected(model, x))
    export(tmp_path, "npz", tmp_path / "model.npz")
    assert {"0.gain", "1.0.norm.num_batches_tracked"} < set(np.load(tmp_path / "model.npz"))


def test_nothing_is_overwritten_without_force(tmp_path):
    source = saved(case("mlp"), tmp_path)
    (tmp_path / "v1.5.names").write_text("mine")
    with pytest.raises(UserError, match=r"v1\.5\.names already exists.*--force"):
        export(source, "darknet", tmp_path / "v1.5")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["best.h5", "v1.5.names"]
    export(source, "darknet", tmp_path / "v1.5.cfg", force=True)
    assert (tmp_path / "v1.5.names").read_text(encoding="utf-8").splitlines() == list(CLASSES)
    with pytest.raises(UserError, match="is a folder"):
        export(source, "onnx", tmp_path, force=True)
    with pytest.raises(UserError, match="--padded is for sequences"):
        export(source, "onnx", tmp_path / "model.onnx", padded=True)


def test_the_command_exports_and_refuses_another_formats_option(tmp_path):
    model = case("teacher")
    arguments = "export", saved(model, tmp_path), "--format", "onnx", "-o", tmp_path / "m.onnx"
    assert "for --format npz only" in refusal(hpcdl(*arguments, "--keep-batchnorm"))
    assert "m.onnx" in succeeded(hpcdl(*arguments))
    x = inputs_for(model, 4)
    (targets,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["targets"], {"x": x})
    assert_agree(targets, load(tmp_path).predict(x))


def test_a_model_that_claims_more_than_it_holds_is_refused(tmp_path):
    with h5py.File(saved(case("teacher"), tmp_path), "r+") as file:
        del file["class_weights"]
        file.create_dataset("class_weights", (2**40,), "f4", chunks=(8,))
    path = tmp_path / "best.h5"
    rest = path.read_bytes()[512:]
    path.write_bytes(hashlib.sha256(rest).hexdigest().encode().ljust(512, b"\0") + rest)
    with pytest.raises(UserError, match="class_weights claims 4,398,046,511,104 bytes"):
        inspect(tmp_path)


def test_inspect_gives_each_tensors_mean_and_variance(tmp_path):
    model = made_up([layer("connected", size=2, batchnorm=True), layer("connected")], (2,))
    first = layers_of(model)[0].values()
    first["weight"][...], first["norm.weight"][...] = [[1, 2], [3, 6]], [0.5, 1.5]
    facts, lines = inspect(saved(model, tmp_path))
    assert facts["tensors"][0] == {"layer": 0, "name": "weight", "mean": 3, "variance": 3.5}
    rows = [line.split() for line in lines]
    assert ["0", "connected", "scales", "1", "0.25"] in rows
    assert [row[2] for row in rows if row[:2] == ["1", "connected"]][-2:] == ["weights", "biases"]
