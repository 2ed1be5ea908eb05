"""TensorBoard's own reader reads what a run's events become."""

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from hpcdl import UserError, train
from hpcdl.monitor.tensorboard import TensorBoardLog
from tests.support import events


def logged(run, *history):
    log = TensorBoardLog(run)
    for kind, fields in history:
        log.event(kind, fields)
    return log


def read(run, tag):
    reader = EventAccumulator(str(run / "tensorboard"), tensor_size_guidance={"scalars": 0})
    reader.Reload()
    return [
        (each.step, *each.tensor_proto.float_val, *each.tensor_proto.string_val)
        for each in reader.Tensors(tag)
    ]


def start(epoch):
    return "start", {"samples": {"train": 100}, "from_epoch": epoch}


def progress(epochs, loss):
    return "progress", {"epochs": epochs, "loss": loss}


def test_a_runs_curves_are_read_back(data, tmp_path):
    run = tmp_path / "run"
    options = {"valid": data / "test", "overrides": {"train.tensorboard": True}, "quiet": True}
    train(data / "small.toml", data / "train", run, **options)
    losses = [(each["samples"], pytest.approx(each["loss"])) for each in events(run, "progress")]
    assert [step for step, _ in read(run, "valid/accuracy")] == [1001, 2002, 3003]
    assert read(run, "train/loss")[-1] == losses[-1]
    assert [loss for _, loss in read(run, "train/loss")] == [loss for _, loss in losses]
    last = events(run, "evaluation")[-1]["metrics"]["kappa"]
    assert read(run, "valid/kappa")[-1][1] == pytest.approx(last)


def test_resuming_drops_what_came_after_the_checkpoint(tmp_path):
    killed = logged(tmp_path, start(0), progress(1, 8), progress(2, 4), progress(2.5, 3))
    logged(tmp_path, start(2), progress(2.25, 2), progress(3, 1)).close()
    assert read(tmp_path, "train/loss") == [(100, 8), (200, 4), (225, 2), (300, 1)]
    killed.close()


def test_transcripts_stay_text(tmp_path):
    examples = [{"true": "<b>é</b>\n# x", "decoded": "*a*"}]
    score = {"split": "valid", "epochs": 1, "metrics": {"cer": 0.5}, "examples": examples}
    logged(tmp_path, start(0), ("evaluation", score)).close()
    text = "    true     <b>é</b>\n    # x\n    decoded  *a*"
    assert read(tmp_path, "valid/examples/text_summary") == [(100, text.encode())]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.raises(UserError, match=r"cannot write .*tensorboard"):
        logged(tmp_path, start(0))
