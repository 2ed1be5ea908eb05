"""A DDP script's habits in one process: all its state, its module's own methods, and its data."""

import importlib
import itertools
import random
import sys
from collections import Counter, deque

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import hpcdl
from hpcdl.checkpoint.run_dir import checkpoint_paths
from hpcdl.cluster.status import describe, status_of
from hpcdl.export.formats import export
from hpcdl.torch import elastic
from hpcdl.torch.data import stream
from hpcdl.torch.trees import from_bytes, to_bytes
from tests.support import events, extra, summary
from tests.torch.habits import (
    Loop,
    MasterSGD,
    Noisy,
    Placed,
    Shuffled,
    batch_scores,
    failing,
    one_cycle,
    signalling,
)
from tests.torch.models import accuracy, fit, points, small, step
from tests.torch.test_loop import TAU, assert_same, stop_at

OPTIONS = {"steps": 40, "overrides": TAU}


def indices(*loops):
    return [index for loop in loops for each in loop.trace for index in each["indices"]]


def rates(*loops):
    return [each["rate"] for loop in loops for each in loop.trace]


def assert_resumes_exactly(folder, make, dataset=Noisy, stop=None, **options):
    options = OPTIONS | options
    whole = make().train(folder / "whole", dataset(), **options)
    before = make().train(folder / "parts", dataset(), each=stop or signalling(15), **options)
    after = make().train(folder / "parts", dataset(), **options)
    assert (whole.error, after.error) == (None, None) and before.error and len(after.trace) < 30
    assert after.counter.seen == whole.counter.seen
    assert_same(after.model.state_dict(), whole.model.state_dict())
    assert_same(after.average.state_dict(), whole.average.state_dict())
    return before, after


def warm_then_cosine(optimizer, run):
    parts = schedulers.LinearLR(optimizer, 0.1), schedulers.CosineAnnealingLR(optimizer, 35)
    return schedulers.SequentialLR(optimizer, parts, [5])


def chained(optimizer, run):
    parts = schedulers.ExponentialLR(optimizer, 0.99), schedulers.MultiStepLR(optimizer, [9, 30])
    return schedulers.ChainedScheduler(parts)


@pytest.mark.parametrize("schedule", [None, one_cycle, warm_then_cosine, chained])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, schedule):
    assert_resumes_exactly(tmp_path, Loop, schedule=schedule)


def test_a_run_that_fails_goes_back_to_a_checkpoint_that_has_all_its_state(tmp_path):
    often = TAU | {"checkpoint.every_seconds": 0.02}
    assert_resumes_exactly(tmp_path, Loop, stop=failing(25), schedule=one_cycle, overrides=often)


def test_float32_state_of_bfloat16_weights_keeps_its_type(tmp_path):
    _, after = assert_resumes_exactly(tmp_path, lambda: Loop(MasterSGD, torch.bfloat16))
    assert {each["master"].dtype for each in after.optimizer.state.values()} == {torch.float32}


def test_a_scaler_and_a_group_that_the_loop_adds_are_restored(tmp_path):
    def train(out, stop=None):
        model, _ = small()
        optimizer = torch.optim.Adam(model[2].parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
        with elastic(model, optimizer, points(), 10, out=out, quiet=True, **OPTIONS) as run:
            model[0].requires_grad_(False)
            for x, y, _ in run:
                if run.step == 5:
                    group = {"params": model[0].requires_grad_().parameters(), "lr": 0.003}
                    optimizer.add_param_group(group)
                optimizer.zero_grad()
                scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
                scaler.step(optimizer), scaler.update()
                stop_at(stop)(run.step)
        return model.state_dict(), scaler.get_scale()

    with pytest.raises(hpcdl.Interrupted):
        train(tmp_path / "parts", 15)
    assert_same(train(tmp_path / "parts"), train(tmp_path / "whole"))


def test_a_schedule_that_the_script_has_changed_takes_over_at_the_same_step(tmp_path):
    def cosine(peak):
        def schedule(optimizer, run):
            optimizer.param_groups[0]["lr"] = peak
            return schedulers.CosineAnnealingLR(optimizer, run.steps)

        return schedule

    Loop().train(tmp_path / "a", schedule=cosine(0.02), steps=20)
    extended = Loop().train(tmp_path / "a", schedule=cosine(0.01), steps=50)
    whole = Loop().train(tmp_path / "b", schedule=cosine(0.01), steps=50)
    assert rates(extended) == pytest.approx(rates(whole)[20:])
    assert summary(tmp_path / "a/after-step-20")["steps"] == 20


def test_a_break_between_the_optimiser_and_its_scheduler_loses_no_step(tmp_path):
    def train(stop=None):
        (model, optimizer), seen = small(), []
        scheduler = schedulers.ExponentialLR(optimizer, 0.5)
        with elastic(model, optimizer, points(), 10, out=tmp_path, steps=9, quiet=True) as run:
            for x, y, _ in run:
                seen.append(optimizer.param_groups[0]["lr"])
                step(model, optimizer, x, y)
                if run.step == stop:
                    break
                scheduler.step()
        return seen

    assert train(4) + train() == [0.02 * 0.5**number for number in range(9)]


def test_a_rate_from_the_loops_own_count_is_refused_when_that_begins_again(tmp_path):
    def train(stop=None):
        model, optimizer = small()

        def before(count):
            optimizer.param_groups[0]["lr"] = 0.001 * (count + 1)
            stop_at(stop)(count)

        fit(model, optimizer, tmp_path, before=before, overrides=TAU)

    with pytest.raises(hpcdl.Interrupted):
        train(10)
    with pytest.raises(hpcdl.UserError, match=r"count of its own.*run\.step"):
        train()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda loop, data: prune.l1_unstructured(loop.model[2], "weight", 0.5), "2.weight has"),
        (lambda loop, data: loop.model.append(nn.LayerNorm(3)), "3.bias, 3.weight has been added"),
        (
            lambda loop, data: torch.optim.SGD(loop.model.parameters()).step(),
            "optimiser, SGD, that",
        ),
        (lambda loop, data: data.append(data[0]), "length has changed from 50 to 51"),
    ],
)
def test_a_change_that_cannot_be_saved_is_refused_by_name(tmp_path, change, words):
    loop, data = Loop(), list(points(50))
    loop.average.update_parameters = lambda model: None
    loop.train(tmp_path, data, each=lambda run: run.step == 5 and change(loop, data), **OPTIONS)
    assert loop.error.startswith("2 ") and words in loop.error


class Levelled:
    level = 0

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.ones(8), 0, self.level


def test_a_dataset_that_the_loop_changes_reaches_the_batches_and_the_resume(tmp_path):
    def train(stop):
        data = Levelled()

        def each(run):
            run.step == 5 and setattr(data, "level", 1)
            signalling(stop)(run)

        return Loop().train(tmp_path, data, each=each, num_workers=1, **OPTIONS)

    assert indices(train(15), train(99)) == [0] * 24 + [1] * 136


class Tempered(nn.Module):
    """It has extra state, leaves a layer out of its state dict, and keeps that in eval mode."""

    def __init__(self):
        super().__init__()
        self.linear, self.teacher = nn.Linear(8, 3), nn.BatchNorm1d(8).requires_grad_(False)
        self.calls, self.modes = 0, []
        self.train()

    def forward(self, x):
        self.calls += self.training
        assert self.modes[-1] == self.training and not self.teacher.training
        return self.linear(self.teacher(x)) / (1 + self.calls / 10)

    def train(self, mode=True):
        self.modes.append(mode)
        super().train(mode).teacher.eval()
        return self

    def state_dict(self, *arguments, **keywords):
        state = super().state_dict(*arguments, **keywords)
        return {key: value for key, value in state.items() if "teacher" not in key}

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_modules_own_methods_decide_its_mode_and_its_state(tmp_path):
    options = {"validate": accuracy, "overrides": TAU}
    whole, parts = small(Tempered), small(Tempered)
    fit(*whole, tmp_path / "whole", **options)
    with pytest.raises(hpcdl.Interrupted):
        fit(*small(Tempered), tmp_path / "parts", before=stop_at(30), **options)
    fit(*parts, tmp_path / "parts", **options)
    assert whole[0].calls == 63
    assert_same(parts[0].state_dict(), whole[0].state_dict())
    assert_same(hpcdl.torch.load(tmp_path / "parts", "final"), whole[0].state_dict())
    with safe_open(
        export(tmp_path / "parts", "safetensors", tmp_path / "out", "final")[0], "pt"
    ) as file:
        assert file.keys() == ["linear.bias", "linear.weight"]
        assert file.metadata()["extra_state"] == '{"_extra_state": {"calls": 63}}'


@hpcdl.register_model("tempered")
def tempered(schema):
    model = Tempered()
    model.linear, model.teacher = nn.Linear(7, schema.outputs), nn.BatchNorm1d(7)
    return model.train()


def test_a_registered_model_is_loaded_with_its_extra_state(data, tmp_path):
    config = {"model": {"name": "tempered"}, "train": {"steps": 12}, "validation": {"every": 5}}
    result = hpcdl.train(config, data / "train", tmp_path, valid=data / "test", quiet=True)
    assert [each["step"] for each in events(tmp_path, "evaluation")] == [5, 10, 12]
    assert hpcdl.load(tmp_path).module.calls == result["best_step"]


@pytest.mark.parametrize("name", ["brier", "accuracy_error", "distinct_words", "lossless"])
def test_a_metrics_direction_is_asked_for_and_the_run_then_resumes(tmp_path, name):
    scores = iter([3, 3, 1, 2, 2])
    options = {"validate": lambda model: {name: next(scores)}}
    with pytest.raises(hpcdl.UserError, match=r"validation\.mode"):
        fit(*small(), tmp_path, **options)
    run, _ = fit(*small(), tmp_path, overrides={"validation.mode": "min"}, **options)
    assert run.summary["valid"] == {name: 1} and run.summary["samples"] == 609


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_a_run_with_no_finite_score_fails(tmp_path, score):
    with pytest.raises(hpcdl.HpcdlError, match="no validation gave a finite accuracy"):
        fit(*small(), tmp_path, validate=lambda model: {"accuracy": score})
    assert summary(tmp_path)["status"] == "failed" and not (tmp_path / "best.h5").exists()


@pytest.mark.parametrize("has", [(), ("backward",), ("step",)])
def test_a_run_that_trains_nothing_fails_and_the_mended_script_starts_afresh(tmp_path, has):
    model, optimizer = small()
    with (
        pytest.raises(hpcdl.HpcdlError, match="nothing was trained"),
        elastic(model, optimizer, points(), 10, 3, tmp_path, quiet=True) as run,
    ):
        for x, _, _ in run:
            "backward" in has and model(x).sum().backward()
            "step" in has and optimizer.step()
    assert len(fit(*small(), tmp_path)[1]) == 609


class FromFile:
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 203

    def __getitem__(self, index):
        return torch.ones(8), int(self.path.read_text()[index]), index


def test_a_finished_run_is_refused_once_its_data_or_code_has_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "objective.py").write_text("SCALE = 1")
    monkeypatch.setitem(sys.modules, "objective", importlib.import_module("objective"))
    (labels := tmp_path / "labels").write_text("0" * 203)
    held = points()
    for name, data in ("file", FromFile(labels)), ("held", held):
        fit(*small(), tmp_path / name, data, epochs=1)
        assert fit(*small(), tmp_path / name, data, epochs=1)[1] == []
    labels.write_text("01" + "0" * 201)
    held.tensors[0][1, 0] += 1e-3
    for name, data in ("file", FromFile(labels)), ("held", held):
        with pytest.raises(hpcdl.UserError, match="the training data has changed"):
            fit(*small(), tmp_path / name, data, epochs=1)
    module.write_text("SCALE = 3")
    with pytest.raises(hpcdl.UserError, match="the module objective has changed"):
        fit(*small(), tmp_path / "held", epochs=1)


def test_one_changed_label_keeps_a_run_from_resuming(tmp_path):
    fit(*small(), tmp_path, after=lambda count: count == 5)
    (data := points()).tensors[1][1] += 1
    with pytest.raises(hpcdl.UserError, match=r"all of dataset\.tensors\[1\] has other values"):
        fit(*small(), tmp_path, data)


def hugging_face(kind):
    extra("datasets")
    import datasets

    x, y, index = (each.tolist() for each in points(300).tensors)
    table = datasets.Dataset.from_dict({"x": x, "y": y, "index": index})
    if kind != "table":
        table = table.to_iterable_dataset(3)
    return (table.shuffle(0, buffer_size=20) if kind == "shuffled" else table).with_format("torch")


def as_tuple(samples):
    return torch.utils.data.default_collate([tuple(each.values()) for each in samples])


@pytest.mark.parametrize("kind", ["table", "streamed", "shuffled"])
def test_a_hugging_face_dataset_resumes_at_its_place(tmp_path, kind):
    parts = assert_resumes_exactly(tmp_path, Loop, lambda: hugging_face(kind), collate_fn=as_tuple)
    assert len(set(indices(*parts))) == 160
    log = (tmp_path / "parts/train.log").read_text()
    assert ("state_dict loses items" in log) == (kind == "shuffled")


def test_a_stream_with_a_state_dict_is_not_read_again(tmp_path):
    Loop().train(tmp_path, Placed(), each=signalling(30), **OPTIONS)
    Placed.reads = 0
    after = Loop().train(tmp_path, Placed(), **OPTIONS)
    assert indices(after)[-1] == 159 and Placed.reads < len(indices(after)) + 30


def loader_of(kind):
    return lambda: DataLoader(kind(90), 4, num_workers=2)


@pytest.mark.parametrize(
    "dataset",
    [lambda: Shuffled(90), lambda: Placed(90), loader_of(Shuffled), lambda: iter(Shuffled())],
)
def test_a_stream_begins_again_at_its_end_and_resumes_exactly(tmp_path, dataset):
    seen = indices(*assert_resumes_exactly(tmp_path, Loop, dataset))
    assert sorted(seen[:90]) == list(range(90)) and len(seen) == 160
    assert "step 40/40" in "".join(describe(status_of(tmp_path / "parts")))


class Unseeded(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.tensor(np.random.default_rng().normal(size=8), dtype=torch.float32), 0, 0


class Boastful(Placed):
    def __len__(self):
        return 100


def test_what_a_stream_cannot_promise_is_said_at_the_start_or_refused(tmp_path, monkeypatch):
    assert Loop().train(tmp_path / "a", Unseeded(), steps=5).error is None
    assert "cannot promise that each is trained" in (tmp_path / "a/train.log").read_text()
    monkeypatch.setattr(stream, "MOST_COUNTING_SECONDS", 0.01)
    assert "Give a budget in steps" in Loop().train(tmp_path / "b", Unseeded(), epochs=1).error
    assert (
        "length is 100, but it gave 90"
        in Loop().train(tmp_path / "c", Boastful(90), epochs=2).error
    )
    assert (
        "gave 20 items, and then no more"
        in Loop().train(tmp_path / "d", iter(Placed(20)), steps=9).error
    )


class Buckets:
    """Batches of equal length, of which there are more in some epochs than in others."""

    def __init__(self):
        self.generator, self.epoch = random.Random(0), 0

    def __len__(self):
        return 30

    def __iter__(self):
        self.epoch += 1
        for length in range(3):
            own = self.generator.sample(range(length, 120, 3), 40)
            yield from (
                own[start : start + 2 + self.epoch] for start in range(0, 40, 2 + self.epoch)
            )


@pytest.mark.parametrize("processes", [0, 1])
def test_a_batch_sampler_gives_the_batches_of_a_plain_loader(tmp_path, processes):
    def loader():
        return DataLoader(points(120), batch_sampler=Buckets(), num_workers=processes)

    before = Loop().train(tmp_path, loader(), each=signalling(50), epochs=3, overrides=TAU)
    after = Loop().train(tmp_path, loader(), epochs=3)
    sampler = Buckets()
    assert before.error and after.error is None
    assert [each["indices"] for each in before.trace + after.trace] == [
        *sampler,
        *sampler,
        *sampler,
    ]


def test_a_loop_that_draws_its_own_batches_is_given_step_numbers(tmp_path):
    x, y, _ = points().tensors

    def train(out, stop=None):
        (model, optimizer), generator, seen = small(), torch.Generator().manual_seed(1), []
        with elastic(model, optimizer, None, out=out, quiet=True, **OPTIONS) as run:
            for number in run:
                seen.append((number, run.step, run.steps))
                rows = torch.randint(203, (5,), generator=generator)
                step(model, optimizer, x[rows], y[rows])
                stop_at(stop)(number)
        return model.state_dict(), seen

    weights, seen = train(tmp_path / "whole")
    assert seen == [(number, number, 40) for number in range(40)]
    with pytest.raises(hpcdl.Interrupted):
        train(tmp_path / "parts", 15)
    assert_same(train(tmp_path / "parts")[0], weights)
    assert train(tmp_path / "parts")[1] == []
    y[0] += 1
    with pytest.raises(hpcdl.UserError, match=r"the data in y in \w+\(\) has changed"):
        train(tmp_path / "parts")


def test_validation_comes_every_so_many_steps_and_weighs_batches_by_their_samples(tmp_path):
    options = {"validate": batch_scores, "valid": points(50)}
    loop = Loop().train(tmp_path, epochs=1, overrides={"validation.every_steps": 25}, **options)
    scores = events(tmp_path, "evaluation")
    assert [each["step"] for each in scores] == [25, 50, 60]
    expected = batch_scores(loop.model.eval(), points(50).tensors)["loss"].item()
    assert scores[-1]["metrics"]["loss"] == pytest.approx(expected)


def test_mlflow_gets_the_training_and_the_validations(tmp_path, monkeypatch):
    extra("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    (model, optimizer), options = small(), {"validate": accuracy, "quiet": True, "overrides": TAU}
    with elastic(model, optimizer, points(200), 10, 2, tmp_path / "run", **options) as run:
        started = mlflow.start_run()
        run.log_to(mlflow.log_metrics)
        for x, y, _ in run:
            run.log(loss=step(model, optimizer, x, y))
    mlflow.end_run()
    for name, steps in ("train/loss", range(4, 41, 4)), ("valid/accuracy", [20, 40]):
        history = mlflow.MlflowClient().get_metric_history(started.info.run_id, name)
        assert [each.step for each in history] == list(steps)


def test_frozen_weights_are_stored_once_and_any_checkpoint_can_be_read(tmp_path):
    def model():
        body = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 512)).requires_grad_(False)
        return nn.Sequential(body, nn.Linear(512, 3))

    (module, optimizer), run, live = small(model), tmp_path / "run", []
    keys = TAU | {"checkpoint.keep": "all", "checkpoint.every_seconds": 0.001}

    def after(count):
        live.extend(map(hpcdl.torch.load, checkpoint_paths(run)[:1] if count == 50 else []))

    fit(module, optimizer, run, after=after, validate=accuracy, overrides=keys)
    frozen = 4 * 512 * 521
    assert [path.name for path in run.rglob("*.h5") if path.stat().st_size > frozen] == [
        "frozen.h5"
    ]
    paths = checkpoint_paths(run)
    assert len(paths) > 3 and live[0].keys() == module.state_dict().keys()
    assert_same(hpcdl.torch.load(paths[0]), module.state_dict())
    export(paths[-1], "safetensors", tmp_path / "first.safetensors")
    (run / "best.h5").rename(tmp_path / "best.h5")
    with pytest.raises(hpcdl.UserError, match=r"frozen\.h5\. Put that file beside it"):
        hpcdl.torch.load(tmp_path / "best.h5")


@pytest.mark.parametrize("keep", [1, 3])
def test_so_many_checkpoints_stay_and_each_is_a_model(data, tmp_path, keep):
    keys = {"checkpoint.keep": keep, "checkpoint.every_seconds": 0.001, "train.steps": 300}
    result = hpcdl.train("mlp", data / "train", tmp_path, overrides=keys, quiet=True)
    newest, *_ = paths = checkpoint_paths(tmp_path)
    assert len(paths) == keep and result["steps"] == 300
    assert hpcdl.load(newest).evaluate(data / "test") == hpcdl.load(tmp_path).evaluate(
        data / "test"
    )


def test_a_tree_comes_back_with_its_types():
    tree = {1: (2**100, -np.inf), "$tuple": deque([b"a", {3}], 4), (1, 2): Counter(a=2), "n": None}
    assert from_bytes(to_bytes(tree)) == tree
    with pytest.raises(hpcdl.UserError, match="has a count in it"):
        to_bytes([itertools.count(), TensorDataset()])
