"""No wait is endless outside training either, and the exit status is the truth."""

import os
import signal
import subprocess
import textwrap

import pytest

from hpcdl.mpi.launcher import hpcdl_command, mpiexec_command
from tests.checkpoint.test_resume import finished
from tests.engine.test_faults import DIE, FREEZE, HOST, IMPATIENT, all_ranks_end, scripted
from tests.launch.test_launch import on_batch
from tests.support import eventually, refusal, run, summary, user_environment
from tests.trials import Trial

pytestmark = pytest.mark.mpi
# A function that a worker calls as it opens its device, and one that rank 0 calls before that.
OPENING, CHECKING = "hpcdl.engine.roles._outbox", "hpcdl.training.setup.fit_inputs"
SOON = (
    "\nimport hpcdl.mpi.heartbeat as beats\nbeats.MIN_SILENT_SECONDS, beats.BEAT_SECONDS = 3, 0.5\n"
)


def at_start(data, folder, fault, where, victim):
    """The victim meets the fault once, on its first call of a function, or else as it imports."""
    command = scripted(data, folder, "pass", IMPATIENT)
    code = f"""
        def strike():
            if current_launch().size != 1 and rank == {victim} and not os.path.exists(flag):
                open(flag, "w").close()
                {fault}
        flag = "{folder}/struck"
    """
    hook = f"""
        import {where.rpartition(".")[0]}
        def hooked(*arguments, plain={where}):
            strike()
            return plain(*arguments)
        {where} = hooked
    """
    with (folder / "fault.py").open("a") as file:
        file.write(SOON + textwrap.dedent(code) + (textwrap.dedent(hook) if where else "strike()"))
    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "where", "victim", "words"),
    [
        (DIE, "", 2, ""),
        (DIE, OPENING, 2, ""),
        (FREEZE, "", 2, f"rank 2 on {HOST} was silent for 3 s while starting"),
        (FREEZE, CHECKING, 0, "was silent for 3 s while checking config and data"),
    ],
    ids=["killed early", "killed", "frozen early", "frozen server"],
)
def test_a_rank_that_is_lost_in_start_up_is_restarted(data, tmp_path, fault, where, victim, words):
    result = run([*at_start(data, tmp_path, fault, where, victim), "-n3"])
    finished(result, tmp_path / "run")
    assert result.stderr.count("Restart") == 1 and words in result.stderr


def test_an_exception_that_follows_a_death_is_no_crash(data, tmp_path, ulfm):
    """A collective may give garbage then."""
    fault = f"os.kill(int(open('{tmp_path}/1.pid').read()), 9); 1 / 0"
    command = at_start(data, tmp_path, fault, OPENING, 2)
    with (tmp_path / "fault.py").open("a") as file:
        file.write(f"open(f'{tmp_path}/{{rank}}.pid', 'w').write(str(os.getpid()))")
    result = run([*command, "-n3"])
    finished(result, tmp_path / "run")
    assert "ZeroDivisionError" in result.stderr and result.stderr.count("Restart") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("where", "victim"), [("", 2), (CHECKING, 0)])
def test_an_exception_in_start_up_ends_the_job_with_no_restart(data, tmp_path, where, victim):
    result = run([*at_start(data, tmp_path, "1 / 0", where, victim), "-n4"])
    assert (result.returncode, "Restart" in result.stderr) == (1, False)
    assert "ZeroDivisionError" in result.stderr
    assert all_ranks_end(tmp_path)


@pytest.mark.parametrize(
    ("where", "victim", "phase"),
    [
        pytest.param(OPENING, 2, "opening its device", marks=pytest.mark.slow),
        (CHECKING, 0, "checking config"),
    ],
    ids=["worker", "server"],
)
def test_under_a_bare_launcher_a_frozen_rank_is_named(data, tmp_path, where, victim, phase):
    fault = f"time.sleep(2); {FREEZE}"  # once the others know its phase and its limit
    result = run([*mpiexec_command(3), *at_start(data, tmp_path, fault, where, victim)])
    assert result.returncode
    assert f"rank {victim} on {HOST} was silent for 3 s while {phase}" in result.stderr
    assert all_ranks_end(tmp_path)


@pytest.mark.slow
def test_slow_work_in_start_up_is_no_fault(data, tmp_path):
    result = run([*at_start(data, tmp_path, "time.sleep(4)", "", 1), "-n2"])
    finished(result, tmp_path / "run")
    assert "Restart" not in result.stderr


@pytest.mark.slow
def test_a_server_that_stalls_once_leaves_no_message_behind(data, tmp_path):
    stall = """
        import itertools, time
        from hpcdl.engine.protocol.ledger import Ledger
        def commit(*arguments, plain=Ledger.commit, calls=itertools.count(1)):
            time.sleep(3 * (next(calls) == 5))
            return plain(*arguments)
        Ledger.commit = commit
    """
    (tmp_path / "stall.py").write_text(textwrap.dedent(stall))
    options = "--data", data / "train", "--out=study", "--plugin=stall.py", f"--set={IMPATIENT}"
    command = hpcdl_command("crossval", data / "small.toml", *options, "--folds=2")
    assert not run([*mpiexec_command(3), *command], cwd=tmp_path).stderr
    assert (tmp_path / "study/predictions.csv").exists()


@pytest.mark.slow
def test_a_job_that_another_has_overtaken_does_not_take_its_status(data, tmp_path):
    other = hpcdl_command("train", f"{data}/small.toml", f"--data={data}/train", "--out=run")
    overtake = f"import subprocess; subprocess.run({other}, env={{}}, check=True)"
    result = run([*at_start(data, tmp_path, overtake, "", 0), "-n2"], cwd=tmp_path)
    assert "holds a finished run" in refusal(result)


def test_a_study_stops_at_a_checkpoint_through_a_launcher_that_passes_no_signal_on(data, tmp_path):
    (tmp_path / "slow.py").write_text(textwrap.dedent(on_batch("time.sleep(0.05)")))
    options = "--data", data / "train", "--out=study", "--plugin=slow.py", "--set=train.epochs=999"
    ranks = [*mpiexec_command(2), *hpcdl_command("crossval", data / "small.toml", *options)]
    wrapper = "sh", "-c", '"$@"; exit $?', "mpirun"  # as Intel's is
    command, fold = hpcdl_command("supervise", "study", *wrapper, *ranks), "study/fold-0-seed-0"
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | user_environment()) as job:
        try:
            eventually((tmp_path / fold / "train.log").exists)
            job.send_signal(signal.SIGINT)
            assert job.wait(60) == 75
        finally:
            job.kill()
    assert summary(tmp_path / fold)["status"] == "interrupted"
    assert list((tmp_path / fold).glob("checkpoints/*.h5"))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_random_fault_at_a_random_moment_loses_nothing(data, tmp_path, seed):
    assert Trial.drawn(seed).run(data, tmp_path, seconds=2) != "too late"
