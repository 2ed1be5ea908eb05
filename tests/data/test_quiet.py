"""A night is normalised by its quietest stretch, which no label helps to find."""

import numpy as np
import onnxruntime
import pytest

import hpcdl
from hpcdl.data.dataset import Dataset
from hpcdl.data.importers.arrays import ArrayOptions, import_arrays
from hpcdl.data.importers.npz import open_npz
from hpcdl.export.formats import export


def test_trimmed_and_whole_nights_and_onnx_all_use_the_quietest_stretch(tmp_path, random):
    x = random.normal(size=(1500, 3)).astype(np.float32) * 50
    x[400:1241] = x[400:1241] / 50 + 7
    np.savez(night := tmp_path / "a.npz", x=x, y=(np.arange(1500) // 500) % 2)
    options = ArrayOptions(sequence=True, trim_wake=60)
    import_arrays([night], data := tmp_path / "data", open_npz, options)
    hpcdl.train("sleep-features", data, tmp_path / "run", overrides={"train.epochs": 1}, quiet=True)
    model = hpcdl.load(tmp_path / "run")
    trimmed = Dataset(data).scaling_of(0, model.spec.input_scaling)
    assert trimmed.mean == pytest.approx(x[400:1240].mean(axis=0), abs=0.01)
    assert trimmed.deviation == pytest.approx(x[400:1240].std(axis=0), abs=0.01)
    with model.opened(x) as whole:
        assert np.array_equal(whole.scaling_of(0, model.spec.input_scaling).mean, trimmed.mean)

    export(tmp_path / "run", "onnx", tmp_path / "m.onnx", padded=True)
    lengths = np.array([1500, 1000, 841, 840, 9])
    given = {"x": np.stack([x] * len(lengths)), "lengths": lengths}
    scores = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["scores"], given)[0]
    for lane, length in zip(scores, lengths, strict=True):
        assert lane[:length] == pytest.approx(model.outputs(x[:length]), abs=1e-4)
