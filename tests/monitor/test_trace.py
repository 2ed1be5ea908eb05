"""`train --trace`."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest

import hpcdl
from tests import support
from tests.checkpoint.test_resume import ALWAYS, signal_at
from tests.support import succeeded, summary

FLUSH_ALWAYS = """
        from hpcdl.monitor.trace import Trace
        Trace.note = lambda *arguments, plain=Trace.note: (plain(*arguments), arguments[0].flush())
"""


def tracks(path):
    """Each track's slices by its name, in order. They must not overlap."""
    events = json.loads(path.read_text())
    names = {each["tid"]: each["args"]["name"] for each in events if each["ph"] == "M"}
    slices = defaultdict(list)
    for each in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], e["dur"])):
        slices[names[each["tid"]].partition(" on ")[0]].append(each)
    for track in slices.values():
        assert all(a["ts"] <= a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track))
    return slices


def trained(track):
    return sum(each["args"]["samples"] for each in track if each["name"] == "train")


@pytest.mark.parametrize(
    ("mode", "ranks", "exchange"),
    [("async", 3, "push"), ("rounds", 3, "summed"), ("hierarchical", 4, "relayed")],
)
def test_the_trace_shows_all_that_each_rank_did(data, tmp_path, mode, ranks, exchange):
    options = "--data", data / "train", "--valid", data / "valid", "--out", tmp_path, "--trace"
    settings = f"--set=easgd.mode={mode}", f"--set={ALWAYS}"
    succeeded(support.hpcdl("train", data / "small.toml", *options, *settings, ranks=ranks))
    slices, facts = tracks(tmp_path / "trace.json"), summary(tmp_path)
    for rank, samples in facts["worker_samples"].items():
        track = slices[f"rank {rank}"]
        assert trained(track) == samples
        assert {each["name"] for each in track} == {"train", "score", "wait"}
    handled = [each["name"] for each in slices["server"]]
    assert handled.count(exchange) >= facts["exchanges"]
    assert handled.count("checkpoint") == len(slices["checkpoint writer"]) > 0


def test_a_killed_run_leaves_a_trace_and_its_restart_keeps_it(data, tmp_path):
    before = signal_at("hpcdl.engine.protocol.ledger:Ledger.commit", "SIGKILL", call=5)
    before += FLUSH_ALWAYS
    assert support.train(data, tmp_path, "train.trace=true", before=before).returncode == -9
    train(data, tmp_path, resume=True)
    assert trained(tracks(tmp_path / "trace-before.json")["rank 1"]) == 4 * 4 * 32
    assert trained(tracks(tmp_path / "trace.json")["rank 1"]) == 3 * 1001


def train(data, out, trace=True, **options):
    overrides = {"train.trace": trace}
    return hpcdl.train(data / "small.toml", data / "train", out, overrides=overrides, **options)


def test_a_full_trace_ends_and_training_goes_on(data, tmp_path, monkeypatch):
    monkeypatch.setattr("hpcdl.monitor.trace.MOST_BYTES", 2000)
    assert train(data, tmp_path)["status"] == "finished"
    assert trained(tracks(tmp_path / "trace.json")["rank 1"]) < 3 * 1001
    assert (tmp_path / "trace.json").stat().st_size <= 2000
    assert (tmp_path / "train.log").read_text().count("The trace ends here.") == 1


def test_there_is_no_trace_unless_asked_for(data, tmp_path):
    train(data, tmp_path, trace=False)
    assert not list(tmp_path.glob("trace*"))
