"""`elastic` in one process."""

import copy
import os
import random
import signal
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hpcdl
from hpcdl.cluster.status import describe, status_of
from hpcdl.data.plans import SamplePlan
from hpcdl.export.formats import export
from hpcdl.study.inspection import inspect
from hpcdl.torch import Muon, elastic
from hpcdl.torch.data.orders import Key, Order
from tests.support import blobs, events, extra, summary, write_dataset
from tests.torch.models import HUGE, Awkward, accuracy, fit, points, small, step

TAU = {"easgd.tau": 4}


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def stop_at(count):
    return lambda now: now == count and os.kill(os.getpid(), signal.SIGUSR1)


def test_a_lone_worker_gives_the_bits_of_the_bare_loop(tmp_path, device):
    model, optimizer = small(Awkward, device)
    run, seen = fit(model, optimizer, tmp_path, validate=accuracy)
    assert Counter(seen) == dict.fromkeys(range(203), 3)
    assert (run.summary["samples"], run.progress, run.is_main) == (609, 1, True)
    assert run.summary["valid"]["accuracy"] > 0.8

    bare, optimizer = small(Awkward, device)
    for epoch in torch.tensor(seen).split(203):
        for rows in epoch.split([10] * 20 + [3]):
            step(bare, optimizer, *points()[rows][:2])
    assert_same(model.state_dict(), bare.state_dict())
    assert model.calls.tolist() == [HUGE + 63, 60] and model.second.weight is model.first.weight
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last) and model.training

    export(tmp_path, "safetensors", tmp_path / "model.safetensors", "final")
    stored, held = load_file(tmp_path / "model.safetensors"), model.cpu().state_dict()
    assert_same(stored, held)


@pytest.mark.parametrize("is_large", [False, True])
def test_it_resumes_bit_for_bit(tmp_path, device, monkeypatch, is_large):
    monkeypatch.setattr("hpcdl.state.LARGE", 1 if is_large else 1 << 30)

    def build():
        model, _ = small(Awkward, device)
        rest = [each for name, each in model.named_parameters() if name[:4] not in ("conv", "wave")]
        groups = [{"params": model.conv.parameters(), "lr": 0.01}, {"params": rest}]
        return model, [
            torch.optim.AdamW(groups, fused=True),
            torch.optim.SGD([model.wave], 0.1, 0.9),
        ]

    def train(out, before=None):
        model, optimizers = build()
        group, options = optimizers[0].param_groups[1], {"validate": accuracy, "overrides": TAU}
        with elastic(model, optimizers, points(), 10, 3, tmp_path / out, **options) as run:
            for count, (x, y, _) in enumerate(run):
                group["lr"] = 0.02 * (1 - run.progress)
                optimizers[1].zero_grad()
                step(model, optimizers[0], x, y)
                optimizers[1].step()
                before and before(count)
        return model.state_dict(), run.summary["valid"]

    with pytest.raises(hpcdl.Interrupted, match=r"SIGUSR1.*Run it again to resume"):
        train("parts", stop_at(25))
    assert 0 < summary(tmp_path / "parts")["samples"] < 609
    assert_same(train("parts"), train("whole"))
    assert "optimiser state is restored" in (tmp_path / "parts/train.log").read_text()


def test_a_finished_run_gives_its_weights_to_the_same_script_only(tmp_path):
    first, second = small(), small()
    run, _ = fit(*first, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    again, seen = fit(*second, tmp_path)
    assert (seen, again.summary) == ([], run.summary)
    assert_same(first[0].state_dict(), second[0].state_dict())
    model, optimizer = small()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(hpcdl.UserError, match="holds a finished run"):
        fit(model, optimizer, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_another_model_or_dataset_does_not_resume(tmp_path):
    fit(*small(Awkward), tmp_path, after=lambda count: count == 5)
    with pytest.raises(hpcdl.UserError, match=r"dataset\[0\]\[0\] has other values"):
        fit(*small(Awkward), tmp_path, points(seed=5))
    model, optimizer = small(Awkward)
    model.frozen.bias.data += 1
    with pytest.raises(hpcdl.UserError, match=r"frozen frozen\.bias has other values"):
        fit(model, optimizer, tmp_path)
    with pytest.raises(hpcdl.UserError, match=r"train\.epochs is 2, but was 3"):
        fit(*small(Awkward), tmp_path, epochs=2)


def test_break_commits_what_was_trained_and_the_run_can_go_on(tmp_path):
    model, optimizer = small()
    run, seen = fit(model, optimizer, tmp_path, after=lambda count: count == 5, overrides=TAU)
    assert (run.summary["samples"], run.summary["stopped_early"], len(seen)) == (60, True, 60)
    model, optimizer = small()
    with elastic(model, optimizer, points(), 10, 3, tmp_path, quiet=True) as run:
        for _ in run:
            break
    assert run.summary["samples"] == 60
    run, rest = fit(*small(), tmp_path)
    assert Counter(seen + rest) == dict.fromkeys(range(203), 3)
    assert (run.summary["samples"], run.summary["stopped_early"]) == (609, False)


def test_batches_that_are_passed_over_do_not_count(tmp_path):
    def before(count):
        return stop_at(30)(count) or count % 3 == 0

    with pytest.raises(hpcdl.Interrupted):
        fit(*small(), tmp_path, before=before, overrides=TAU)
    earlier = summary(tmp_path)
    run, seen = fit(*small(), tmp_path)
    assert run.summary["samples"] == earlier["samples"] + len(seen)
    assert run.summary["skipped_samples"] == 609 - run.summary["samples"] > 100
    assert "do not count as trained" in (tmp_path / "train.log").read_text()


def test_an_exception_in_the_loop_is_raised_as_it_is(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(*small(), tmp_path, before=lambda count: count == 6 and 1 / 0, overrides=TAU)
    assert (summary(tmp_path)["status"], summary(tmp_path)["samples"]) == ("failed", 40)


def test_nan_never_reaches_the_centre(tmp_path, device):
    model, optimizer = small(on=device)
    with pytest.raises(hpcdl.HpcdlError, match="a weight became NaN"):
        fit(
            model,
            optimizer,
            tmp_path,
            after=lambda n: n == 6 and model[0].bias.data.fill_(np.nan) is None,
        )
    assert all(each.isfinite().all() for each in model.parameters())
    assert fit(*small(on=device), tmp_path)[0].summary["samples"] == 609


@pytest.mark.parametrize("count", [203, 181, 180, 7])
def test_accumulated_steps_keep_their_phase_and_no_batch_has_one_sample(tmp_path, device, count):
    (model, optimizer), seen = small(on=device), []
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**20)
    with elastic(model, optimizer, points(count), 10, 4, tmp_path, accumulate=3) as run:
        for number, (x, y, index) in enumerate(run, 1):
            assert 1 < len(x) <= 10 and run.ends_step == (number % 3 == 0)
            seen += index.tolist()
            with torch.autocast(device.type, torch.float16):
                loss = cross_entropy(model(x.to(device)), y.to(device))
            scaler.scale(loss / 3).backward()
            if run.ends_step:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert scaler.get_scale() < 2**20  # so some steps overflowed
    assert Counter(seen) == dict.fromkeys(range(count), 4)
    assert run.summary["samples"] == 4 * count


def test_a_compiled_module_has_the_names_of_the_plain_one(tmp_path, device):
    model, optimizer = small(on=device)
    compiled = torch.compile(model, backend="eager" if device.type == "cpu" else "inductor")
    _, seen = fit(compiled, optimizer, tmp_path, points(200), after=lambda count: count == 30)
    model, optimizer = small(on=device)
    run, rest = fit(model, optimizer, tmp_path, points(200))
    assert len(seen + rest) == run.summary["samples"] == 600
    assert accuracy(model.eval())["accuracy"] > 0.85


class Ragged:
    def __len__(self):
        return 95

    def __getitem__(self, index):
        noise = random.random(), np.random.rand(), torch.rand(()).item()
        own = np.random.default_rng().random()  # which no seed fixes
        return {"x": torch.ones(1 + index % 7, 8), "id": index, "noise": noise, "own": own}


def padded(samples):
    batch = {key: [each[key] for each in samples] for key in samples[0]}
    return batch | {"x": pad_sequence(batch["x"], batch_first=True), "pid": os.getpid()}


def test_loader_processes_give_the_same_batches_and_outlive_a_signal(tmp_path, device):
    def batches(out, stop=None, **options):
        (model, optimizer), seen = small(on=device), []
        with elastic(model, optimizer, Ragged(), 10, 2, out, collate_fn=padded, **options) as run:
            for batch in run:
                model(batch["x"].to(device)).sum().backward()
                optimizer.step()
                seen.append(batch)
                if options:
                    os.kill(batch["pid"], signal.SIGUSR1)
                if len(seen) == stop:
                    break
        return seen

    plain, forked = batches(tmp_path / "a"), batches(tmp_path / "b", num_workers=2)
    resumed = batches(tmp_path / "c", 13, num_workers=1) + batches(tmp_path / "c", num_workers=3)
    assert [each["id"] for each in plain] == [each["id"] for each in forked]
    assert [each["noise"] for each in resumed] == [each["noise"] for each in forked]
    assert len({value for each in forked for noise in each["noise"] for value in noise}) > 2 * 190
    for pid in {each["pid"] for each in forked}:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_stored_dataset_comes_normalised_with_its_channels_first(tmp_path, random):
    images = random.integers(256, size=(25, 4, 5, 3), dtype=np.uint8)
    path = write_dataset(tmp_path / "images", images, np.arange(25.0))
    (model, optimizer), batches = small(), []
    with elastic(model, optimizer, path, 10, 1, tmp_path / "run") as run:
        for batch in run:
            batches.append(batch)
            step(model, optimizer, *points(4)[:][:2])
    x, y = map(torch.cat, zip(*batches, strict=True))
    expected = (images - images.mean((0, 1, 2))) / images.std((0, 1, 2))
    np.testing.assert_allclose(x[y[:, 0].argsort()], expected.transpose(0, 3, 1, 2), atol=1e-4)
    with pytest.raises(hpcdl.UserError, match="only that script has its code"):
        hpcdl.load(tmp_path / "run")


def test_stored_recordings_come_in_lanes(tmp_path):
    with hpcdl.ShardWriter(tmp_path / "nights") as writer:
        for length in 23, 41:
            writer.append_recording(*blobs(length))
    model, optimizer = small(lambda: nn.Linear(7, 3))
    options = {"accumulate": 2, "overrides": {"batch.length": 5}}
    with elastic(model, optimizer, tmp_path / "nights", 2, 1, tmp_path / "run", **options) as run:
        for x, y in run:
            assert x.shape == (2, 5, 7) and torch.equal((y != -100).sum(1), run.lengths)
            model(x).sum().backward()
            optimizer.step()
    assert run.summary["samples"] == 64


def test_status_report_tensorboard_and_the_trace_take_the_run(tmp_path):
    extra("tensorboardX", "jinja2", "matplotlib", "scipy")

    def validate(model):
        return {"<b>top_1": accuracy(model)["accuracy"], "error": 0.5}

    watch = {"train.tensorboard": True, "train.trace": True, "validation.mode": "max"}
    run, _ = fit(*small(), tmp_path / "a", validate=validate, overrides=watch)
    scores = [each["metrics"]["<b>top_1"] for each in events(tmp_path / "a", "evaluation")]
    assert run.summary["valid"]["<b>top_1"] == max(scores)
    assert events(tmp_path / "a", "progress")[-1]["logged"]["count"] > 40
    assert b"train/count" in next((tmp_path / "a/tensorboard").iterdir()).read_bytes()
    assert '"train"' in (tmp_path / "a/trace.json").read_text()
    model, optimizer = small()
    with elastic(model, optimizer, points(), 10, 1, tmp_path / "b") as run:  # which logs nothing
        for x, y, _ in run:
            step(model, optimizer, x, y)
    assert "203 samples" in "".join(describe(status_of(tmp_path / "b")))
    assert "0.weight" in "".join(inspect(tmp_path / "b")[1])
    for form, name in {"html": "&lt;b&gt;top_1", "latex": r"top\_1", "csv": "<b>top_1"}.items():
        assert name in hpcdl.report(tmp_path / "a", tmp_path / "b", format=form)


BY_RANK = DistributedSampler(points(), num_replicas=2, rank=0)


def with_view():
    model = nn.Linear(8, 8)
    model.back = nn.Parameter(model.weight.data.t())
    return model


def with_sparse():
    model = nn.Linear(8, 8)
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": lambda: nn.Sequential(nn.LazyLinear(3))}, "0.weight is lazy"),
        ({"model": lambda: nn.Linear(8, 3, device="meta")}, 'weight is on the device "meta"'),
        ({"model": lambda: nn.Linear(8, 3).requires_grad_(False)}, "no parameter that requires"),
        ({"model": with_view}, "back shares memory with weight"),
        ({"model": with_sparse}, "graph is sparse"),
        ({"optimizer": torch.optim.SGD([torch.ones(5, requires_grad=True)])}, r"shape \[5\]"),
        ({"dataset": iter(range(9))}, "no length.*budget in steps"),
        ({"dataset": DataLoader(points(), 5)}, "has its own batch_size"),
        ({"dataset": DataLoader(points(), 4, sampler=BY_RANK)}, "DistributedSampler"),
        ({"dataset": {"train": points()}}, "one of its splits: train"),
        ({"dataset": 3}, "neither indexed nor iterable"),
        ({"dataset": None}, "give a budget in `steps`"),
        ({"batch_size": None}, "give a batch_size"),
        ({"steps": 5}, "not both"),
        ({"keep": {"count": 3}}, "needs the methods state_dict"),
        ({"valid": points()}, "`valid` needs `validate`"),
        ({"callback": print}, "callback is for validations"),
        ({"dataset": TensorDataset(torch.ones(0))}, "is empty"),
        ({"dataset": "nowhere"}, "nowhere does not exist"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"overrides": {"optimizer.lr": 0.1}}, "optimizer.lr has no effect"),
        ({"overrides": {"augment.flip": True}}, "augment.flip has no effect"),
        ({"overrides": {"easgd.tua": 3}}, "Did you mean easgd.tau"),
        ({"overrides": {"validation.patience": 3}}, "need the argument `validate`"),
        ({"overrides": {"train.device": "cuda"}}, "has put its model on the cpu"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, change, words):
    change = copy.copy(change)
    model = change.pop("model", lambda: nn.Linear(8, 3))()
    usual = {"optimizer": torch.optim.SGD(model.parameters()), "dataset": points(), "batch_size": 4}
    with (
        pytest.raises(hpcdl.UserError, match=words),
        elastic(model, **usual | change, epochs=1, out=tmp_path / "run"),
    ):
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda model: model.frozen.requires_grad_(), "frozen.weight was frozen when"),
        (lambda model: model.frozen.weight.data.mul_(0.9), "frozen.weight has other values"),
        (lambda model: setattr(model, "mask", torch.ones(3)), "mask no longer has the shape"),
    ],
)
def test_a_change_that_would_not_be_exchanged_stops_the_run(tmp_path, change, words):
    model, optimizer = small(Awkward)
    with pytest.raises(hpcdl.UserError, match=words):
        fit(model, optimizer, tmp_path, after=lambda n: change(model) is False, overrides=TAU)


def test_validate_must_give_named_numbers(tmp_path):
    with pytest.raises(hpcdl.UserError, match=r"numbers by name.*but gave 0\.5"):
        fit(*small(), tmp_path, validate=lambda model: 0.5)


@pytest.mark.parametrize("count", [1, 9, 41, 81, 83, 120])
def test_an_epoch_of_several_pools_has_each_sample_once(count):
    plan = SamplePlan(count, 1, 8, seed=0, pool_bytes=16)
    order = Order(plan, 2)
    keys = (Key(1, batch, batch + 1) for batch in range(plan.batches))
    portions = [each for key in keys for each in order.request(key)[1]]
    assert sorted(sum(portions, [])) == list(range(count))  # noqa: RUF017
    assert all(min(2, count) <= len(each) <= 4 for each in portions)


def test_a_loop_can_take_its_rate_from_the_rule_and_resume_its_muon(tmp_path):
    def rates_and_weights(out, stop=None):
        model, rates = small()[0], []
        optimizer = Muon(model)
        with elastic(model, optimizer, points(200), 10, 1, out, overrides=TAU, quiet=True) as run:
            for count, (x, y, _) in enumerate(run):
                rates.append(run.rate(0.1, kind="linear", warmup=0.25))
                optimizer.param_groups[0]["lr"] = rates[-1]
                step(model, optimizer, x, y)
                stop_at(stop)(count)
        return rates, model.state_dict()

    rates, whole = rates_and_weights(tmp_path / "whole")
    assert rates == pytest.approx(np.interp(np.arange(0.5, 20), [0, 5, 20], [0, 0.1, 0]))
    with pytest.raises(hpcdl.Interrupted):
        rates_and_weights(tmp_path / "parts", stop=6)
    assert_same(rates_and_weights(tmp_path / "parts")[1], whole)
