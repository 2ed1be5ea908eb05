"""More epochs, frozen layers, accumulated gradients, and ranks and a callback from Python."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import hpcdl
from hpcdl import UserError
from hpcdl.checkpoint.model import ModelSpec, read_group
from hpcdl.config import OptimizerSettings
from hpcdl.data.batchers import Batch
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends.reference import ReferenceBackend
from hpcdl.native.inference import NativeInference
from hpcdl.native.layers.base import Capacity
from hpcdl.native.stored import architecture_of
from hpcdl.native.trainer import Trainer
from tests.checkpoint.test_resume import finished
from tests.support import (
    ROOT,
    assert_close,
    blobs,
    events,
    python,
    succeeded,
    summary,
    train,
    write_dataset,
)
from tests.torch.models import fit, small

HIDDEN = {"type": "connected", "size": 9, "batchnorm": True, "activation": "relu"}
CONFIGS = {
    "layers": {"layers": [HIDDEN, {"type": "connected", "size": 5}, {"type": "connected"}]},
    "module": {"model": {"name": "three"}},
}
LEVEL = {
    "train.device": "cpu",
    "schedule.kind": "constant",
    "schedule.warmup": 0,
    "train.epochs": 2,
}
each_kind = pytest.mark.parametrize("kind", CONFIGS)


@hpcdl.register_model("three")
def three(schema, norm=True):
    first = nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9) if norm else nn.Identity(), nn.ReLU())
    return nn.Sequential(first, nn.Linear(9, 5), nn.Linear(5, schema.outputs))


def trained(kind, data, out, settings=None, **options):
    """The final model's tensors."""
    options = {
        "valid": data / "test",
        "overrides": LEVEL | (settings or {}),
        "quiet": True,
    } | options
    hpcdl.train(CONFIGS[kind], data / "train", out, **options)
    return {k: v for group in ("state", "frozen") for k, v in read_group(out / "final.h5", group)}


@each_kind
def test_an_extended_run_is_the_longer_run_and_keeps_what_it_had(kind, data, tmp_path):
    run, longer = tmp_path / "run", {"train.epochs": 4}
    trained(kind, data, run)
    before = {name: (run / name).read_bytes() for name in ("summary.json", "best.h5", "final.h5")}
    for settings, resume in ({}, True), (longer, False), ({"train.epochs": 1}, True):
        with pytest.raises(UserError, match=r"finished run.*above 2"):
            trained(kind, data, run, settings, resume=resume)
    with pytest.raises(UserError, match=r"batch\.size is 9"):
        trained(kind, data, run, longer | {"batch.size": 9}, resume=True)
    extended = trained(kind, data, run, longer, resume=True)
    np.testing.assert_equal(extended, trained(kind, data, tmp_path / "whole", longer))
    assert summary(run)["samples"] == 4004
    assert {name: (run / "after-epoch-2" / name).read_bytes() for name in before} == before


@each_kind
def test_a_run_with_no_last_checkpoint_is_extended_from_its_models(kind, data, tmp_path):
    run, frozen = tmp_path / "run", {"train.epochs": 3, "optimizer.lr": 1e-12}
    first = trained(kind, data, run)
    shutil.rmtree(run / "checkpoints")
    other = tmp_path / "other"
    shutil.copytree(data / "test", other / "test")
    write_dataset(other / "train", *blobs(1001, 5))
    with pytest.raises(UserError, match="--data is other data"):
        trained(kind, other, run, frozen, resume=True)
    with pytest.raises(ZeroDivisionError):
        trained(kind, data, run, frozen, resume=True, callback=lambda _: 1 / 0)
    shutil.rmtree(run / "checkpoints")
    assert_close(trained(kind, data, run, frozen, resume=True)["1.weight"], first["1.weight"])
    assert summary(run)["samples"] == 3003
    assert summary(run)["valid"]["accuracy"] >= summary(run / "after-epoch-2")["valid"]["accuracy"]


def test_a_run_that_patience_stopped_gets_new_patience(data, tmp_path):
    settings = {"train.epochs": 30, "validation.patience": 2}
    trained("layers", data, tmp_path, settings)
    stopped = summary(tmp_path)["epochs"]
    trained("layers", data, tmp_path, settings | {"train.epochs": 31}, resume=True)
    assert summary(tmp_path)["epochs"] >= stopped + 2


def test_a_script_is_extended_by_more_epochs(tmp_path):
    first = fit(*small(), tmp_path, epochs=1)[0].summary["samples"]
    assert fit(*small(), tmp_path, epochs=2)[0].summary["samples"] == 2 * first
    assert summary(tmp_path / "after-epoch-1")["samples"] == first


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_frozen_layers_stay_and_a_run_is_extended_under_mpi(data, tmp_path):
    run, settings = tmp_path / "run", ("train.freeze=[0]", "batch.accumulate=3")
    finished(train(data, run, *settings, ranks=3), run)
    printed = finished(
        train(data, run, *settings, "train.epochs=4", ranks=3, resume=True), run, 4004
    )
    assert "Each worker's optimiser state is restored" in printed
    old, new = (
        dict(read_group(each / "final.h5", "state")) for each in (run / "after-epoch-3", run)
    )
    assert [name for name in old if (old[name] != new[name]).any()] == ["1.bias", "1.weight"]


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
@pytest.mark.parametrize("frozen", [[0], [1], [0, 2]])
@each_kind
def test_only_what_is_not_frozen_changes(kind, frozen, optimizer, data, tmp_path):
    first = trained(kind, data, tmp_path / "first", {"train.epochs": 1})
    settings = {"train.freeze": frozen, "optimizer.name": optimizer, "optimizer.weight_decay": 0.1}
    tuned = trained(kind, data, tmp_path / "run", settings, init_from=tmp_path / "first/final.h5")
    same = {name for name in first if (first[name] == tuned[name]).all()}
    assert same == {name for name in first if int(name[0]) in frozen}
    assert (
        hpcdl.load(tmp_path / "run").evaluate(data / "test") == summary(tmp_path / "run")["valid"]
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_frozen_convolution_with_its_pooling_gives_the_losses_of_scoring(
    precision, ops16, random
):
    layers = [
        {"type": "conv2d", "filters": 8, "batchnorm": True, "activation": "relu"},
        {"type": "maxpool"},
    ]
    identity, schema = Scaling.identity(), Schema((6, 6, 3), "classify", ("a", "b"))
    spec = ModelSpec((*layers, {"type": "connected"}), schema, identity, identity)
    x, y = random.normal(3, 2, (9, 6, 6, 3)).astype(np.float32), np.arange(9) % 2
    state, scorer = (
        architecture_of(spec).initial_state(0),
        NativeInference(spec, ReferenceBackend(), 1),
    )
    scorer.network.state[...] = state
    expected = nn.functional.cross_entropy(torch.tensor(scorer.samples(x)), torch.tensor(y))
    trainer = Trainer(spec, OptimizerSettings(), ops16, Capacity(9), 1, precision, freeze=[0])
    ops16.mirror(trainer.network.state).write(state)
    trainer.network.round_parameters()
    trainer.step(Batch(x, y), 0.1)
    assert trainer.take_losses() == [pytest.approx(expected.item(), 0.02)]


def test_the_layers_above_frozen_ones_learn_as_on_their_outputs(data, tmp_path):
    first = trained("layers", data, tmp_path / "first")
    settings = {
        "train.freeze": [0, 1],
        "train.epochs": 1,
        "batch.size": 2000,
        "optimizer.clip_norm": 1e-3,
    }
    tuned = trained(
        "layers", data, tmp_path / "run", settings, init_from=tmp_path / "first/final.h5"
    )
    x, y = blobs(1001)
    own = {name: torch.tensor(each) for name, each in first.items()}
    x = torch.tensor(hpcdl.load(tmp_path / "first").spec.input_scaling.apply(x)) @ own["0.weight"].T
    norm = (own[f"0.norm.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
    x = nn.functional.batch_norm(x, *norm).relu() @ own["1.weight"].T + own["1.bias"]
    head = [own[name].requires_grad_() for name in ("2.weight", "2.bias")]
    nn.functional.cross_entropy(nn.functional.linear(x, *head), torch.tensor(y)).backward()
    nn.utils.clip_grad_norm_(head, 1e-3)
    assert_close((first["2.weight"] - tuned["2.weight"]) / 0.05, head[0].grad, 5e-3)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("layers", {"train.freeze": [3]}, "the layers are 0 to 2"),
        ("layers", {"train.freeze": [0, 1, 2]}, "nothing to train"),
        ("layers", {"train.freeze": [1], "layers.1.batchnorm": True}, "only if all layers before"),
        ("module", {"train.freeze": ["0.5"]}, "names no parameter"),
        ("module", {"train.freeze": ["*"]}, "nothing to train"),
        ("module", {"batch.accumulate": 0}, "at least 1"),
    ],
)
def test_what_cannot_be_frozen_or_accumulated_is_refused(kind, settings, words, data, tmp_path):
    with pytest.raises(UserError, match=words):
        trained(kind, data, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", [*CONFIGS, pytest.param("cuda", marks=pytest.mark.cuda)])
def test_accumulated_batches_make_the_step_of_one_large_batch(kind, data, tmp_path, request):
    """1,001 samples leave a last step of two batches, one of them short."""
    settings = {
        "optimizer.name": "adam",
        "optimizer.lr": 0.01,
        "optimizer.clip_norm": 0.5,
        "schedule.kind": "cosine",
    }
    settings |= {"model.options.norm": False} if kind == "module" else {"layers.0.batchnorm": False}
    if kind == "cuda":
        request.getfixturevalue("cuda_environment")
        kind, settings = "layers", settings | {"train.device": "cuda", "train.epochs": 1}
    large = trained(kind, data, tmp_path / "a", settings | {"batch.size": 192})
    parts = trained(
        kind, data, tmp_path / "b", settings | {"batch.size": 32, "batch.accumulate": 6}
    )
    for name in large:
        assert_close(parts[name], large[name], 1e-4)
    losses = [events(tmp_path / each, "progress")[-1]["loss"] for each in "ab"]
    assert losses[0] == pytest.approx(losses[1], 1e-3)


def test_windows_of_recordings_are_accumulated_with_each_step_once(tmp_path):
    with hpcdl.ShardWriter(tmp_path / "nights") as writer:
        for seed in range(3):
            writer.append_recording(*blobs(101 + seed, seed))
    config = {
        "batch": {"size": 2, "length": 5, "accumulate": 3},
        "layers": [{"type": "lstm", "size": 4}, {"type": "connected"}],
    }
    assert (
        hpcdl.train(config, tmp_path / "nights", tmp_path / "run", overrides=LEVEL, quiet=True)[
            "samples"
        ]
        == 612
    )


def test_a_callback_sees_each_validation_and_only_true_stops_the_run(data, tmp_path):
    seen = []
    trained("layers", data, tmp_path / "a", callback=lambda each: seen.append(each) or 1)
    logged = events(tmp_path / "a", "evaluation")
    assert seen == [{key: each[key] for key in ("epochs", "best", "metrics")} for each in logged]
    trained(
        "layers", data, tmp_path / "b", {"train.epochs": 9}, callback=lambda e: e["epochs"] >= 2
    )
    assert summary(tmp_path / "b")["stopped_early"] and 2 <= summary(tmp_path / "b")["epochs"] < 3
    for options, words in (
        ({"callback": print, "valid": None}, "for validations"),
        ({"ranks": 0}, "from 1"),
        ({"callback": 3}, "a function"),
    ):
        with pytest.raises(UserError, match=words):
            trained("layers", data, tmp_path / "c", **options)


@pytest.mark.mpi
@pytest.mark.any_mpi
def test_ranks_get_the_callers_layers_and_its_callback_stays_with_it(data, tmp_path):
    program = (
        (ROOT / "examples/my_layers.py").read_text()
        + """
import sys
print("began")
seen, config = [], {"layers": [{"type": "sine", "start": 0.5}, {"type": "connected"}]}
options = {"valid": sys.argv[1], "ranks": 3, "quiet": True, "overrides": {"train.epochs": 99}}
options["overrides"]["data.allow_leaks"] = True
stop = lambda each: seen.append(each["epochs"]) or len(seen) == 2
summary = hpcdl.train(config, sys.argv[1], "run", callback=stop, **options)
print(summary["workers"], summary["stopped_early"], seen[:2], len(seen), seen[-1] <= 3)
try:
    hpcdl.train(config, "nothing", "other", **options)
except hpcdl.UserError as error:
    print(error)
"""
    )
    lines = succeeded(python(program, data / "train", cwd=tmp_path)).splitlines()
    assert (
        lines[:2] == ["began", "2 True [1.0, 2.0] 3 True"] and "nothing does not exist" in lines[2]
    )
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


@pytest.mark.slow
def test_ranks_get_the_callers_module_and_metric(data, tmp_path):
    program = """
        import sys, torch, hpcdl
        hpcdl.register_model("mine")(lambda schema: torch.nn.Linear(7, schema.outputs))
        hpcdl.register_metric("hit")(lambda outputs, targets: outputs.argmax(1) == targets)
        config, data = {"model": {"name": "mine"}}, sys.argv[1]
        config["data"] = {"allow_leaks": True}
        test = hpcdl.train(config, data, "run", test=data, ranks=2, quiet=True)["test"]
        print(test["hit"] == test["accuracy"] > 0.9)
    """
    assert succeeded(python(program, data / "train", cwd=tmp_path)) == "True\n"
