"""Lightning and Transformers under hpcdl, against the same trainers on their own."""

import csv
import json
import os
import runpy
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hpcdl
from hpcdl.cluster.status import describe, status_of
from hpcdl.export.formats import export
from hpcdl.mpi.launcher import hpcdl_command, mpiexec_command
from tests.support import ROOT, extra, run, succeeded, summary
from tests.test_docs import converted
from tests.torch.habits import Shuffled
from tests.torch.test_loop import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=2e-4)


@pytest.fixture(scope="module")
def lib():
    """Imported only by the process that runs these tests, as it takes seconds."""
    extra("lightning", "transformers", "peft")
    from tests.torch import trainers

    return trainers


@pytest.fixture(scope="module")
def ranks(lib, tmp_path_factory):
    """Gives what the server and two workers saw of one of the runs in trainers.py."""
    folder = tmp_path_factory.mktemp("trainers")
    program = sys.executable, "-m", "tests.torch.trainers", folder
    succeeded(run([*mpiexec_command(3), *program], cwd=ROOT, timeout=250))
    results = [torch.load(folder / f"{rank}.pt") for rank in range(3)]

    def seen(name):
        return [each[name] for each in results]

    seen.folder = folder
    return seen


def test_lightning_gives_its_own_result_for_the_batch_of_all_workers(lib, ranks, tmp_path):
    _, plain = lib.fit(tmp_path, size=16, strategy="auto", **lib.CLIPPED)
    server, main, other = ranks("classifier")
    for each in server, main, other:
        assert_close(each["model"], plain["model"])
        assert each["steps"] == plain["steps"] == 24
    assert [each["is_main"] for each in (server, main, other)] == [False, True, False]
    assert Counter(main["seen"] + other["seen"]) == Counter(plain["seen"]) and not server["seen"]
    (log,) = ranks.folder.glob("classifier-logs/*/*/metrics.csv")
    assert {row["rank"] for row in csv.DictReader(log.read_text().splitlines())} == {"0.5", ""}
    exchanged = summary(ranks.folder / "classifier")["exchanged_bytes"]
    assert exchanged < 1.5 * 24 * 2 * 2 * 4 * 195  # one average a step, despite the closure
    assert "finished" in describe(status_of(ranks.folder / "classifier"))[0]


def test_two_optimisers_take_turns(lib, ranks, tmp_path):
    assert_close(
        ranks("gan")[0]["model"], lib.fit(tmp_path, lib.Gan, 16, strategy="auto")[1]["model"]
    )


def test_early_stopping_finishes_the_run_and_every_rank_knows_the_best(ranks):
    main, result = ranks("early")[1], summary(ranks.folder / "early")
    assert result["stopped_early"] and "left_by" not in result and result["epochs"] == 3
    for each in ranks("early") + ranks("again"):
        assert each["best"] == main["best"] and Path(each["best"]).exists()
        assert_same(each["model"], main["model"])
    assert ranks("tested") == [ranks("tested")[1]] * 3 and not any(
        e["seen"] for e in ranks("again")
    )


def test_lightning_resumes_in_mid_epoch_on_fewer_workers(lib, ranks):
    stopped = ranks("fit-stopped")
    assert all(each["error"].startswith("75 ") for each in stopped)
    trainer, resumed = lib.fit(ranks.folder / "fit-stopped", **lib.CLIPPED)
    seen = Counter(each for part in (*stopped, resumed) for each in part["seen"])
    assert seen == {(epoch, index): 1 for epoch in range(4) for index in range(192)}
    assert [epoch for epoch, _ in stopped[1]["ends"] + resumed["ends"]] == [0, 1, 2, 3]
    assert resumed["steps"] == summary(ranks.folder / "fit-stopped")["steps"]
    assert trainer.optimizers[0].param_groups[0]["lr"] < 0.001


@pytest.mark.parametrize("case", ["clipped", "gan", "early", "narrow", "stream"])
def test_a_resumed_fit_equals_an_uninterrupted_one(lib, tmp_path, case):
    def fit(name, stop=None):
        options = {
            "clipped": lib.CLIPPED,
            "gan": {"kind": lib.Gan},
            "early": lib.watchful(),
            "narrow": {"precision": "bf16-mixed", "val_check_interval": 5},
            "stream": {"data": Shuffled(100), "max_steps": 50},
        }[case]
        return lib.fit(tmp_path / name, stop=stop, dropout=0.1, **options)[1]

    whole, stopped, resumed = fit("whole"), fit("parts", partial(lib.stop_at, 27)), fit("parts")
    assert stopped["error"].startswith("75 ") and (whole["error"], resumed["error"]) == (None, None)
    assert stopped["ends"] + resumed["ends"] == whole["ends"]
    assert Path(resumed["best"]).name == Path(whole["best"]).name
    assert_same(resumed["model"], whole["model"])


def test_a_callback_may_unfreeze_layers(lib, tmp_path):
    class Thaw(lib.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.body)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.body, optimizer)

    class Constant(lib.Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.head.parameters(), 0.05)

    def fit(name, **options):
        return lib.fit(tmp_path / name, Constant, callbacks=[Thaw()], **options)[1]["model"]

    fit("parts", stop=partial(lib.stop_at, 55))
    assert_same(fit("parts"), fit("plain", strategy="auto"))


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 3},
        {"sync_batchnorm": True},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_what_lightning_cannot_do_here_is_refused_by_name(lib, tmp_path, options):
    error = lib.fit(tmp_path / "run", **options)[1]["error"]
    assert error.startswith("2 ") and next(iter(options)) in error
    assert not (tmp_path / "run").exists()


def test_a_trainer_refuses_modes_in_which_the_workers_weights_differ(ranks):
    assert all('cannot use the mode "rounds"' in each["error"] for each in ranks("rounds"))


def logged(result, name):
    return [each[name] for each in result["history"] if name in each]


def test_transformers_gives_its_own_result_for_the_batch_of_all_workers(lib, ranks, tmp_path):
    _, plain = lib.train(tmp_path / "plain", 8, kind=lib.transformers.Trainer)
    assert [each["is_main"] for each in ranks("lora")] == [False, True, False]
    for each in ranks("lora"):
        assert_close(each["model"], plain["model"])
        assert each["steps"] == plain["steps"] == 18
        for name in "eval_loss", "learning_rate", "grad_norm", "epoch":
            assert logged(each, name) == pytest.approx(logged(plain, name), rel=1e-3)
        assert logged(each, "loss") == pytest.approx(logged(plain, "loss"), rel=1e-3)


def test_the_adapter_exports_alone_as_peft_saves_it(lib, ranks, tmp_path):
    export(ranks.folder / "lora", "peft", tmp_path)
    saved = ranks.folder / "lora-saved"
    assert_same(*(load_file(each / "adapter_model.safetensors") for each in (tmp_path, saved)))
    ours, theirs = (json.loads((e / "adapter_config.json").read_text()) for e in (tmp_path, saved))
    assert ours == theirs | {"base_model_name_or_path": ours["base_model_name_or_path"]}
    loaded = lib.peft.PeftModel.from_pretrained(lib.language_model(lora=False), tmp_path)
    assert_same(loaded.state_dict(), ranks("lora")[0]["model"])
    with pytest.raises(hpcdl.UserError, match="has no PEFT adapter"):
        export(ranks.folder / "gan", "peft", tmp_path / "none")


def test_early_stopping_leaves_the_best_model_on_every_rank(ranks):
    best = load_file(ranks.folder / "patient/checkpoint-6/adapter_model.safetensors")
    assert_same(load_file(ranks.folder / "patient-saved/adapter_model.safetensors"), best)
    for each in ranks("patient"):
        assert each["steps"] == 12
        assert_same(each["model"], ranks("patient")[1]["model"])


def test_transformers_resumes_in_mid_epoch_on_fewer_workers(lib, ranks):
    assert all(each["error"].startswith("75 ") for each in ranks("train-stopped"))
    _, resumed = lib.train(ranks.folder / "train-stopped")
    result, rates = summary(ranks.folder / "train-stopped"), logged(resumed, "learning_rate")
    assert (result["samples"], result["steps"]) == (3 * 96, resumed["steps"])
    assert len(rates) == resumed["steps"] > 18 and len(logged(resumed, "eval_loss")) == 3
    assert rates[2:] == sorted(rates[2:], reverse=True) and rates[-1] < 0.002


class Sentences(torch.utils.data.IterableDataset):
    def __init__(self, sentences):
        self.sentences = sentences

    def __iter__(self):
        return iter(self.sentences)


@pytest.mark.parametrize("case", ["epochs", "fraction", "stream", "patient"])
def test_a_resumed_training_equals_an_uninterrupted_one(lib, tmp_path, case):
    def train(name, stop=None):
        options = {
            "epochs": {"train_sampling_strategy": "random", "bf16": True},
            "fraction": {"num_train_epochs": 1.75, "lr_scheduler_type": "cosine"},
            "stream": {"data": Sentences(lib.sentences(50)), "max_steps": 21},
            "patient": lib.patient(),
        }[case]
        return lib.train(tmp_path / name, stop=stop, dropout=0.1, **options)[1]

    whole, stopped, resumed = (
        train("whole"),
        train("parts", partial(lib.stop_at, 14)),
        train("parts"),
    )
    assert stopped["error"].startswith("75 ") and (whole["error"], resumed["error"]) == (None, None)
    assert resumed["steps"] == {"epochs": 36, "patient": 24}.get(case, 21)
    assert logged(resumed, "eval_loss") == logged(whole, "eval_loss")
    assert_same(resumed["model"], whole["model"])
    assert_same(train("parts")["model"], whole["model"])


def test_what_transformers_cannot_do_here_is_refused_by_name(lib, tmp_path):
    with pytest.raises(hpcdl.UserError, match="auto_find_batch_size"):
        lib.train(tmp_path, auto_find_batch_size=True)
    arguments = lib.transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    with pytest.raises(hpcdl.UserError, match="resume_from_checkpoint"):
        lib.Trainer(lib.language_model(), arguments).train("elsewhere/checkpoint-5")


def test_the_guides_diffs_run(lib, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    given = {"module": lib.Classifier(), "loader": lib.DataLoader(lib.points(), 50), "torch": torch}
    exec(converted("lightning.md"), given | {"lightning": lib.lightning})
    assert summary(Path("run"))["samples"] == 609 and Path("model.pt").exists()
    monkeypatch.chdir("other")
    given = {"model": lib.language_model(), "dataset": lib.sentences(20)}
    exec(
        converted("transformers.md"),
        given | {"TrainingArguments": lib.transformers.TrainingArguments},
    )
    assert summary(Path("run"))["samples"] == 60 and Path("model/adapter_config.json").exists()


def test_the_gan_example_learns_the_ring(lib, tmp_path, capsys):
    runpy.run_path(ROOT / "examples/train_gan.py")["main"](tmp_path / "run", "2")
    assert float(capsys.readouterr().out.split()[-1]) < 0.3


@pytest.fixture(scope="module")
def groups(lib, tmp_path_factory):
    """The same for the ranks of two groups of two."""
    folder = tmp_path_factory.mktemp("groups")
    command = hpcdl_command("run", "-n5", "--group-size=2", lib.__file__, folder, "groups")
    succeeded(run(command, {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}"}, timeout=200))
    results = [torch.load(folder / f"{rank}.pt") for rank in range(1, 5)]

    def seen(name):
        return [each[name] for each in results]

    seen.folder = folder
    return seen


def test_lightning_in_groups_gives_its_own_result(lib, groups, tmp_path):
    for name, options in ("classifier", lib.CLIPPED), ("sharded", {}):
        _, plain = lib.fit(tmp_path, size=16, strategy="auto", **options)
        for each in groups(name):
            assert_close(each["model"], plain["model"])
        assert Counter(e for each in groups(name) for e in each["seen"]) == Counter(plain["seen"])
        assert [each["is_main"] for each in groups(name)] == [True, False, False, False]
    best = lib.Classifier.load_from_checkpoint(groups("early")[0]["best"])
    x, y, _ = lib.points(40, 1)[:]
    loss = torch.nn.functional.cross_entropy(best(x), y).item()
    assert [each[0]["val_loss"] for each in groups("tested")] == pytest.approx([loss] * 4)


def test_transformers_in_groups_gives_its_own_result(lib, groups, tmp_path):
    for name, options in ("lora", {}), ("gpt", {"lora": False}), ("patient", lib.patient()):
        _, plain = lib.train(tmp_path / name, 8, kind=lib.transformers.Trainer, **options)
        for each in groups(name):
            for state in each["model"], plain["model"]:  # the keys' bias has only rounding noise
                state.pop("transformer.h.0.attn.c_attn.bias", None)
            assert_close(each["model"], plain["model"])
            for key in "eval_loss", "loss", "grad_norm":
                assert logged(each, key) == pytest.approx(logged(plain, key), rel=1e-3)


def test_a_sharded_model_exports_as_a_folder_for_from_pretrained(lib, groups, tmp_path):
    export(groups.folder / "gpt", "safetensors", tmp_path / "model")
    for folder in tmp_path / "model", groups.folder / "gpt-saved":
        loaded = lib.transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert_same(loaded.state_dict(), hpcdl.torch.load(groups.folder / "gpt"))
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
