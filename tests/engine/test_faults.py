"""Ranks that stall, freeze and die, and runs that repeat bit for bit."""

import os
import signal
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest

from hpcdl.mpi.launcher import hpcdl_command, mpiexec_command
from hpcdl.native.stored import load_model
from tests.checkpoint.test_resume import ALWAYS, finished
from tests.launch.test_launch import HIERARCHICAL, NO_MAILBOXES, on_batch
from tests.support import events, eventually, refusal, run, succeeded, summary, train

pytestmark = pytest.mark.mpi
IMPATIENT = "faults.silent_seconds=2"
FREEZE, DIE = (f"os.kill(os.getpid(), {each.value})" for each in (signal.SIGSTOP, signal.SIGKILL))
DAWDLE = "time.sleep(0.01)"  # so that no worker gets all the leases
HOST = os.uname().nodename
TWO_NODES = """
    from hpcdl.training import builder
    def two_nodes(config, nodes, has_scoring, plain=builder.assign_roles):
        return plain(config, [[0, 1, 2, 3], [4, 5]], has_scoring)
    builder.assign_roles = two_nodes
"""


def scripted(data, folder, fault, *settings):
    """`hpcdl train` into folder/run, with code that each rank runs after it gets a batch."""
    preamble = f"""
        import os
        from hpcdl.mpi.launcher import current_launch
        rank = current_launch().rank
        if current_launch().size != 1:
            open("{folder}/pid%d" % rank, "w").write(str(os.getpid()))
        def pid(rank):
            return int(open("{folder}/pid%d" % rank).read())
        def starts():
            return open("{folder}/run/events.jsonl").read().count('"start"')
    """
    (folder / "fault.py").write_text(textwrap.dedent(preamble + on_batch(fault)))
    return hpcdl_command(
        *("train", data / "small.toml", "--data", data / "train", "--out", folder / "run"),
        *("--valid", data / "valid", "--test", data / "test", "--plugin", folder / "fault.py"),
        *(f"--set={setting}" for setting in settings),
    )


def all_ranks_end(folder):
    def has_ended(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except OSError:
            return True

    return eventually(lambda: all(has_ended(each.read_text()) for each in folder.glob("pid*")), 30)


@pytest.mark.parametrize("launcher", ["mpiexec", "-n"])
def test_a_rank_that_stays_silent_is_named_and_the_job_ends(data, tmp_path, launcher):
    command = scripted(data, tmp_path, f"if rank == 2: {FREEZE}", IMPATIENT)
    result = run([*command, "-n4"] if launcher == "-n" else [*mpiexec_command(4), *command])
    assert f"rank 2 on {HOST} was silent for 2 s" in finished(result, tmp_path / "run")
    ended = summary(tmp_path / "run")
    assert (ended["lost_ranks"], ended["worker_samples"]["2"]) == ([2], 0)
    assert (ended["valid"]["samples"], ended["test"]["samples"]) == (2311, 157)
    assert all_ranks_end(tmp_path)


@pytest.mark.parametrize("wakes", [False, True])
@pytest.mark.parametrize("step", ["start_chunk", "grant", "receive_chunk"])
def test_the_run_goes_on_when_a_rank_stops_in_mid_transfer(data, tmp_path, step, wakes):
    # If it wakes, its half-sent push of NaN arrives while the other's pushes are being taken in.
    before = f"""
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from hpcdl.mpi.link import Link
        def is_lost():
            return '"lost"' in open("{tmp_path}/events.jsonl").read()
        def stalling(link, *chunk, plain=Link.{step}, calls=itertools.count(1)):
            if rank == 2 and next(calls) == 3:
                while not ({wakes} and is_lost()):
                    time.sleep(0.01)
                chunk = [np.full_like(each, np.nan) for each in chunk]
            return plain(link, *chunk)
        Link.{step} = stalling
    """
    before = on_batch(DAWDLE) + NO_MAILBOXES + before
    result = train(data, tmp_path, IMPATIENT, ranks=3, before=before)
    assert f"rank 2 on {HOST} was silent for 2 s" in finished(result, tmp_path)


@pytest.mark.parametrize(
    ("overlap", "route"), [("false", ""), ("true", NO_MAILBOXES)], ids=["plain", "overlapped"]
)
def test_a_late_push_is_dropped_and_its_rank_goes_on(data, tmp_path, overlap, route):
    hold = f"""
        def hold(rank, until):
            while until not in open("{tmp_path}/events.jsonl").read():
                time.sleep(0.05)
                if rank == 1: break  # only slowed, so that it is neither silent nor done
    """
    before = on_batch("""hold(rank, '"lost"' if rank == 2 else '"returned"')""") + hold + route
    settings = IMPATIENT, f"easgd.overlap={overlap}"
    printed = finished(train(data, tmp_path, *settings, ranks=3, before=before), tmp_path)
    assert f"rank 2 on {HOST} is back" in printed
    assert summary(tmp_path)["lost_ranks"] == []
    assert summary(tmp_path)["worker_samples"]["2"] > 0


@pytest.mark.slow
def test_a_run_that_loses_its_only_worker_restarts(data, tmp_path):
    fault = f"if count == 20 and starts() == 1: {FREEZE}"
    result = run([*scripted(data, tmp_path, fault, IMPATIENT), "-n2"])
    finished(result, tmp_path / "run")
    assert "Restart 1 of 3, as rank 1 was" in result.stderr
    assert events(tmp_path / "run", "start")[1]["from_epoch"] == 0.5


@pytest.mark.parametrize("mode", ["rounds", "gradients"])
@pytest.mark.parametrize("fault", [FREEZE, DIE], ids=["frozen", "killed"])
def test_workers_in_lockstep_continue_without_a_lost_one(data, tmp_path, request, fault, mode):
    if fault == DIE:
        request.getfixturevalue("ulfm")
    settings = IMPATIENT, f"easgd.mode={mode}", "easgd.base=2", "easgd.wire=int8", "train.epochs=9"
    hit = f"if rank == 1 and count == 9: {fault}"  # which is the parent of rank 3
    result = run([*scripted(data, tmp_path, hit, *settings), "-n4", "--restarts=0"])
    assert f"rank 1 on {HOST}" in finished(result, tmp_path / "run", 9009)
    assert summary(tmp_path / "run")["lost_ranks"] == [1]
    assert summary(tmp_path / "run")["test"]["accuracy"] > 0.9
    assert all_ranks_end(tmp_path)


def test_a_worker_that_wakes_averages_gradients_again_and_changes_nothing(data, tmp_path):
    settings = (
        "easgd.mode=gradients",
        "batch.total=96",
        "optimizer.name=sgd",
        "optimizer.momentum=0",
    )
    succeeded(train(data, tmp_path / "alone", *settings))
    events_so_far = f"open('{tmp_path}/run/events.jsonl').read()"
    hit = f"""while (rank, count) == (1, 9) and '"lost"' not in {events_so_far}: time.sleep(0.05)
            time.sleep(0 if '"returned"' in {events_so_far} else 0.03)"""
    result = run([*mpiexec_command(4), *scripted(data, tmp_path, hit, *settings, IMPATIENT)])
    assert f"rank 1 on {HOST} is back" in finished(result, tmp_path / "run")
    alone, together = (load_model(tmp_path / each / "final.h5").state for each in ("alone", "run"))
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "lost"), [(3, {3}), (1, {2, 3})], ids=["worker", "leader"])
def test_a_hierarchy_takes_back_a_rank_that_wakes(data, tmp_path, victim, lost):
    nap = f"os.system('kill -STOP %d; sleep 3; kill -CONT %d' % ((pid({victim}),) * 2))"
    is_back = f"'returned' in open('{tmp_path}/run/events.jsonl').read()"
    hit = f"{nap} if (rank, count) == (3, 6) else time.sleep(0.005 if {is_back} else 0.1)"
    command = scripted(data, tmp_path, hit, HIERARCHICAL, IMPATIENT, "train.epochs=9")
    with (tmp_path / "fault.py").open("a") as file:
        file.write(textwrap.dedent(TWO_NODES))
    finished(run([*mpiexec_command(6), *command]), folder := tmp_path / "run", 9009)
    assert {each["rank"] for each in events(folder, "returned")} == lost
    assert summary(folder)["lost_ranks"] == [] and summary(folder)["worker_samples"]["3"] > 500
    assert summary(folder)["test"]["accuracy"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "lost"), [(3, [3]), (1, [2, 3])], ids=["worker", "leader"])
@pytest.mark.parametrize("fault", ["SIGSTOP", "SIGKILL"])
def test_a_hierarchy_carries_on_without_a_rank(data, tmp_path, request, victim, lost, fault):
    launcher = mpiexec_command(6, survive_deaths=fault == "SIGKILL")
    if fault == "SIGKILL":
        request.getfixturevalue("ulfm")
    strike = f"os.kill(pid({victim}), {getattr(signal, fault).value})"
    hit = f"{strike} if rank == 3 and count == 6 else {DAWDLE}"
    command = scripted(data, tmp_path, hit, HIERARCHICAL, IMPATIENT, "train.epochs=9")
    with (tmp_path / "fault.py").open("a") as file:
        file.write(textwrap.dedent(TWO_NODES))
    finished(run([*launcher, *command]), tmp_path / "run", 9009)
    assert summary(tmp_path / "run")["lost_ranks"] == lost
    assert summary(tmp_path / "run")["test"]["accuracy"] > 0.9
    assert all_ranks_end(tmp_path)


@pytest.mark.slow
def test_a_killed_server_is_restarted_from_its_checkpoint(data, tmp_path):
    saves = f"open('{tmp_path}/run/train.log').read().count('checkpoint at')"
    fault = f"""if count == 12 and starts() < 3:
                enough = {saves} + 3  # so that one has begun after this worker's last push
                while {saves} < enough: time.sleep(0.02)
                os.kill(pid(0), 9); time.sleep(1)"""
    result = run([*scripted(data, tmp_path, fault, ALWAYS), "-n3"])
    finished(result, tmp_path / "run")
    first, second, third = (each["from_epoch"] for each in events(tmp_path / "run", "start"))
    assert first < second < third


def test_restarts_are_bounded(data, tmp_path):
    result = run([*scripted(data, tmp_path, DIE), "-n2", "--restarts=1"])
    assert "no restart is left of 1" in refusal(result, status=1)
    assert len(events(tmp_path / "run", "start")) == 2


@pytest.mark.parametrize(
    ("fault", "setting", "status"), [("1 / 0", "train.seed=0", 1), ("pass", "train.epoch=1", 2)]
)
def test_a_crash_or_a_refusal_is_not_restarted(data, tmp_path, fault, setting, status):
    result = run([*scripted(data, tmp_path, fault, setting), "-n3"])
    assert (result.returncode, "Restart" in result.stderr) == (status, False)


def test_ranks_that_cannot_start_are_not_restarted(data, tmp_path):
    command = scripted(data, tmp_path, "pass")
    with (tmp_path / "fault.py").open("a") as file:
        file.write("assert current_launch().size == 1, 'no such module here'")
    result = run([*command, "-n2"])
    assert (result.returncode, "Restart" in result.stderr) == (1, False)


def test_workers_do_not_outlive_a_frozen_server(data, tmp_path):
    fault = f"if count == 9: os.kill(pid(0), {signal.SIGSTOP.value})"
    result = run([*mpiexec_command(3), *scripted(data, tmp_path, fault, "faults.silent_seconds=1")])
    assert result.returncode
    assert "leaves, as the server was silent" in result.stderr
    assert all_ranks_end(tmp_path)


@pytest.mark.slow
def test_a_long_wait_for_a_live_server_is_no_fault(data, tmp_path):
    settings = "faults.silent_seconds=1", "validation.tester=true", "validation.every=1000"
    command = scripted(data, tmp_path, "time.sleep(0.05)", *settings)  # the tester idles for 5 s
    finished(run([*mpiexec_command(3), *command]), tmp_path / "run")


@pytest.mark.slow
def test_a_suspended_job_finds_no_rank_silent_on_waking(data, tmp_path):
    sleep = "kill -STOP %d %d %d; sleep 4; kill -CONT %d; sleep 0.3; kill -CONT %d %d"
    fault = f"if rank == 1 and count == 5: os.system('{sleep}' % (*map(pid, [0, 1, 2] * 2),))"
    command = scripted(data, tmp_path, fault, "faults.silent_seconds=3")
    finished(run([*mpiexec_command(3), *command]), tmp_path / "run")
    assert not events(tmp_path / "run", "lost")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_signal_to_the_whole_of_train_n_ends_every_rank(data, tmp_path, name):
    command = [*map(str, scripted(data, tmp_path, "pass", "train.epochs=1000000")), "-n3"]
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as process:
        try:
            eventually((tmp_path / ("pid2" if name == "SIGTERM" else "run/train.log")).exists)
            os.killpg(process.pid, getattr(signal, name))
            assert process.wait(60) == (-9 if name == "SIGKILL" else 75)
        finally:
            process.kill()
    assert all_ranks_end(tmp_path)
    assert name == "SIGKILL" or list((tmp_path / "run/checkpoints").iterdir())


@pytest.mark.parametrize("victim", [1, 3], ids=["a parent in the tree", "a leaf"])
def test_ulfm_carries_on_through_a_killed_worker(data, tmp_path, ulfm, victim):
    fault = f"{DIE} if rank == {victim} and count == 6 else {DAWDLE}"
    result = run([*ulfm, *scripted(data, tmp_path, fault, "easgd.base=2", "train.epochs=9")])
    assert f"rank {victim} on {HOST} died" in finished(result, tmp_path / "run", 9009)
    assert summary(tmp_path / "run")["lost_ranks"] == [victim]
    assert summary(tmp_path / "run")["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("step", ["take_grant", "grant"])
def test_ulfm_carries_on_through_a_death_in_mid_transfer(data, tmp_path, ulfm, step):
    command = scripted(data, tmp_path, DAWDLE, "train.epochs=9")
    dying = f"""
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from hpcdl.mpi.link import Link
        def dying(*arguments, plain=Link.{step}, calls=itertools.count(1)):
            if rank == 2 and next(calls) == 3:
                {DIE}
            return plain(*arguments)
        Link.{step} = dying
    """
    with (tmp_path / "fault.py").open("a") as file:
        file.write(textwrap.dedent(NO_MAILBOXES + dying))
    finished(run([*ulfm, *command]), tmp_path / "run", 9009)
    assert summary(tmp_path / "run")["lost_ranks"] == [2]


def test_ulfm_workers_do_not_outlive_a_killed_server(data, tmp_path, ulfm):
    result = run([*ulfm, *scripted(data, tmp_path, "if rank == 1: os.kill(pid(0), 9)")])
    assert "leaves, as the server died" in result.stderr
    assert all_ranks_end(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["validation.every=3", "validation.tester=true"])
def test_a_repeatable_run_gives_the_same_bits_whoever_is_slow(data, tmp_path, setting):
    for slow in 1, 2:
        before = on_batch(f"time.sleep(0.004 * (rank == {slow}))")
        settings = "train.repeatable=true", setting
        succeeded(
            train(data, tmp_path / f"{slow}", *settings, splits=["valid"], ranks=4, before=before)
        )
    for name in "best.h5", "final.h5":
        np.testing.assert_array_equal(*(load_model(tmp_path / n / name).state for n in "12"))
