"""A disk that is full or stalled for a while costs nothing, and a folder has one job at a time."""

import errno
import fcntl
import json
import os
import re
import socket
import subprocess
import sys
import textwrap

import pytest

from hpcdl import UserError
from hpcdl import load as load_model
from hpcdl.checkpoint import lock
from hpcdl.checkpoint.lock import FolderLock, is_alive
from tests.checkpoint.test_resume import finished
from tests.conftest import lacking
from tests.launch.test_launch import on_batch
from tests.support import events, python, refusal, train


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "none", folder]).returncode:
        lacking("a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, seconds):
    free = f"(sleep {seconds}; rm {disk}/filler) >/dev/null 2>&1 &" if seconds else ""
    return f"os.system('cat /dev/zero > {disk}/filler 2>/dev/null; {free}')"


def test_a_disk_that_is_full_until_after_the_last_step_loses_nothing(data, disk):
    settings = "checkpoint.every_seconds=0.05", "train.trace=true", "train.tensorboard=true"
    before = on_batch(f"{fill(disk, 4)} if (rank, count) == (1, 3) else time.sleep(0.01)")
    options = {"splits": ["valid"], "ranks": 3, "before": before}
    result = train(data, run := disk / "run", *settings, "faults.silent_seconds=1", **options)
    assert "No space left on device. It will be tried again" in finished(result, run)
    lines = (run / "events.jsonl").read_text().splitlines()
    assert [json.loads(each)["event"] for each in lines][-1] == "end"
    assert len(events(run, "evaluation")) == 3
    assert json.loads((run / "trace.json").read_text())
    assert load_model(run).evaluate(data / "test")["accuracy"] > 0.9


def test_a_model_that_its_disk_never_takes_is_saved_on_another(data, disk):
    before = on_batch(f"count == 3 and {fill(disk, 0)}")
    result = train(data, disk / "run", "faults.disk_seconds=0.1", before=before)
    path = re.search(r"No space left.* was saved as (\S+) on", refusal(result, status=1))[1]
    assert load_model(path).evaluate(data / "test")["accuracy"] > 0.9


def test_a_stalled_log_holds_up_no_worker(data, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # opening it waits for a reader
    stall = f"os.replace('{pipe}', log := '{tmp_path}/run/train.log')"
    release = "os.system(f'(sleep 4; exec 3<>{log}; rm {log}; sleep 1) >/dev/null 2>&1 &')"
    before = on_batch(f"(rank, count) == (1, 3) and [{stall}, {release}]")
    result = train(data, tmp_path / "run", "faults.silent_seconds=1", ranks=3, before=before)
    finished(result, tmp_path / "run")
    assert not events(tmp_path / "run", "lost")


@pytest.fixture(params=["absent", "local to a node"])
def other_hosts(request, monkeypatch):
    """Gives a function that moves this process to another host."""

    def flock(file, how):
        if request.param == "absent":
            raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.1)
    return lambda name: monkeypatch.setattr(socket, "gethostname", lambda: name)


def die_with_lock(folder, **environment):
    code = "import os, sys, pathlib, hpcdl.checkpoint.lock as l\n"
    python(f"{code}l.FolderLock(pathlib.Path(sys.argv[1])); os._exit(0)", folder, env=environment)


def test_a_job_on_another_host_is_kept_out_until_the_first_has_left(tmp_path, other_hosts):
    code = """
        import pathlib, sys, hpcdl.checkpoint.lock as lock
        lock.RENEW_SECONDS, folder = 0.1, pathlib.Path(sys.argv[1])
        own = lock.FolderLock(folder)
        print(flush=True), input(), own.close()
    """
    other_hosts("elsewhere")
    command = [sys.executable, "-c", textwrap.dedent(code), tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert is_alive(tmp_path)
        with pytest.raises(UserError, match="in use by another job"):
            FolderLock(tmp_path)
        first.communicate(b"\n", timeout=60)
    assert not is_alive(tmp_path)
    FolderLock(tmp_path).close()


def test_a_job_that_died_on_another_host_is_waited_out(tmp_path, other_hosts, monkeypatch):
    die_with_lock(tmp_path)
    other_hosts("elsewhere")
    assert is_alive(tmp_path)
    monkeypatch.setattr(lock, "STALE_SECONDS", 0.5)
    FolderLock(tmp_path).close()
    assert not is_alive(tmp_path)


def test_a_requeued_job_does_not_wait_for_its_own_last_start(tmp_path, other_hosts, monkeypatch):
    die_with_lock(tmp_path, SLURM_JOB_ID="7")
    other_hosts("elsewhere")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert is_alive(tmp_path)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert not is_alive(tmp_path)


def test_a_job_whose_folder_was_taken_over_stops(data, tmp_path):
    before = on_batch(f"open('{tmp_path}/.owners/2', 'w'); time.sleep(1)")
    assert "another job has taken over" in refusal(train(data, tmp_path, before=before), status=1)
