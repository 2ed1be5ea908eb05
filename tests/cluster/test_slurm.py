"""Across three hosts, and on a real Slurm."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import numpy as np
import pytest

from hpcdl.mpi.launcher import hpcdl_command, srun_plugin
from tests.checkpoint.test_resume import at_commit
from tests.conftest import lacking
from tests.support import ROOT, events, eventually, hpcdl, refusal, succeeded, summary
from tests.testbed import three_hosts

pytestmark = pytest.mark.mpi
AWKWARD = """my "run" 'of' $HOME `id` #1 100%j;é"""

# Holds the first start's workers back, so that the test decides what happens to it.
SLOW_AT_FIRST = """
import os, time
from hpcdl.data.batchers import SampleBatcher
plain = SampleBatcher.batch
def slow(*arguments):
    time.sleep(0.3 * os.path.exists({flag!r}))
    return plain(*arguments)
SampleBatcher.batch = slow
"""
STOP_AT_FIRST = """
import os
from hpcdl.launch.preemption import Preemption
Preemption.reason = lambda self: "SLURM_RESTART_COUNT" not in os.environ and "its deadline"
"""


@pytest.fixture(scope="module")
def hosts():
    if os.geteuid() or not shutil.which("ip"):
        lacking("network namespaces need root and iproute2")
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        lacking("this machine does not allow network namespaces")
    # Not under tmp_path: a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, three_hosts(Path(folder)) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def slurm(hosts):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        lacking("Slurm is not installed: slurmctld, slurmd, slurm-client and munge")
    hosts.start_slurm()
    eventually(lambda: hosts.run("sinfo", "--noheader", "--format=%t %D").stdout == "idle 3\n")
    return hosts


def wait_for_the_queue(slurm):
    eventually(lambda: not succeeded(slurm.run("squeue", "--noheader")), seconds=200)


def exported(environment):
    library = {name: os.environ[name] for name in ["MPI4PY_LIBMPI"] if name in os.environ}
    return shlex.join(f"{name}={value}" for name, value in (environment | library).items())


def ranks_per_host(start):
    return np.unique([each["host"] for each in start["ranks"]], return_counts=True)[1].tolist()


@pytest.mark.parametrize("base", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_a_broadcast_crosses_each_link_between_hosts_once(hosts, base):
    program = f"""if True:
        import numpy as np
        from hpcdl.mpi.launcher import current_launch, load_mpi
        load_mpi()
        from hpcdl.mpi.world import World
        world = World(current_launch())
        tree, payload = world.tree({base}), np.full(1 << 23, not world.rank, np.float32)
        tree.relay(payload) if world.rank else tree.broadcast(b"", payload)
        assert payload.all()
    """
    before = np.array(hosts.bytes_received())
    succeeded(hosts.run(*hosts.mpiexec(9), sys.executable, "-c", program))
    assert (hosts.bytes_received() - before) / (4 << 23) == pytest.approx([0, 1, 1], abs=0.1)


@pytest.mark.any_mpi
def test_a_hierarchy_across_hosts_spares_the_links_and_resumes(hosts, data, tmp_path):
    def train(ranks, plugin):
        (tmp_path / "plugin.py").write_text(textwrap.dedent(plugin))
        command = hpcdl_command(
            *("train", data / "small.toml", "--data", data / "train", "--test", data / "test"),
            *("--out", run, "--resume", "--plugin", tmp_path / "plugin.py"),
            *("--set=layers.0.size=10000", "--set=optimizer.lr=1e-3", "--set=train.epochs=5"),
            *(f"--set=easgd.{each}" for each in easgd),
        )
        return hosts.run(*hosts.mpiexec(ranks), *command)

    easgd = "mode=hierarchical", "wire=int8", "tau=1", "local_exchanges=2", "overlap=true"
    push_bytes = 120_003 + 4 * 20_000  # a byte for each parameter, and four for each statistic
    run, before = tmp_path / "run", hosts.bytes_received()[0]
    assert train(10, "\n        rank = 0" + at_commit(60)).returncode == 75
    (start,), stopped = events(run, "start"), summary(run)
    assert start["teams"] == {"3": [6, 9], "1": [4, 7], "2": [5, 8]}
    assert all(stopped["worker_samples"].values())
    assert stopped["exchanges"] < 0.7 * stopped["epochs"] * 32  # which is the number of leases
    assert hosts.bytes_received()[0] - before < push_bytes * stopped["exchanges"]

    succeeded(train(5, ""))  # one leader is left, and two hosts have a worker that needs none
    second = events(run, "start")[1]
    assert (second["from_epoch"], second["teams"]) == (stopped["epochs"], {"1": [4]})
    assert (summary(run)["workers"], summary(run)["samples"]) == (3, 5 * 1001)
    assert summary(run)["test"]["accuracy"] > 0.9


def test_the_doctor_sees_every_host(hosts, tmp_path):
    def doctor(folder):
        return hosts.run(*hosts.mpiexec(4), *hpcdl_command("doctor", "--json", "--folder", folder))

    findings = json.loads(succeeded(doctor(tmp_path)))
    assert [each["topic"] for each in findings].count("link") == 3
    by_topic = {each["topic"]: each for each in findings}
    assert by_topic["ranks"]["detail"] == "2 on {}, 1 on {}, 1 on {}".format(*hosts.names)
    assert sorted(by_topic["CPU kernels"]["hosts"]) == hosts.names
    assert not list(tmp_path.iterdir())

    local = doctor("/dev/shm")  # each host has its own
    (failure,) = (each for each in json.loads(local.stdout) if each["verdict"] == "failed")
    assert (local.returncode, sorted(failure["hosts"])) == (1, hosts.names[1:])
    assert "every node mounts" in failure["cure"]


class Job:
    """A submitted run, which crawls until it is let go."""

    def __init__(self, slurm, data, folder, *options):
        self.slurm, self.run, self._flag = slurm, folder / AWKWARD, folder / "slow"
        self._flag.touch()
        (folder / "slow.py").write_text(SLOW_AT_FIRST.format(flag=str(self._flag)))
        self.command = hpcdl_command(
            *("submit", data / "small.toml", "--data", data / "train", "--out", self.run),
            *("--test", data / "test", "--plugin", folder / "slow.py", "--set=train.epochs=30"),
            "--set=easgd.tau=2",  # short leases, so that a crawling run stops soon when told to
            *("--nodes=3", "--time=10", "--partition=all", *options),
        )
        self.id = succeeded(slurm.run(*self.command)).split()[2].rstrip(".")
        eventually(lambda: (self.run / "events.jsonl").exists() and events(self.run, "progress"))

    def status(self):
        return json.loads(succeeded(self.slurm.run(*hpcdl_command("status", "--json", self.run))))

    def finish(self):
        self._flag.unlink()
        wait_for_the_queue(self.slurm)
        assert (summary(self.run)["status"], summary(self.run)["samples"]) == ("finished", 30_030)
        assert summary(self.run)["test"]["accuracy"] > 0.9
        return Path(f"{self.run}.slurm.log").read_text()


@pytest.mark.any_mpi
def test_a_submitted_job_is_signalled_requeues_and_finishes(slurm, data, tmp_path):
    setup = f"export SQUEUE_STATES=PD {exported(slurm.environment)}; echo set up $((6 * 7))"
    options = "--sbatch=--export=NONE", "--sbatch=--comment=my work", "--setup", setup
    job = Job(slurm, data, tmp_path, "--workers-per-node=2", *options)
    status = job.status()
    assert (status["state"], status["slurm_job"]) == ("training", job.id)
    assert "in use by another job" in refusal(slurm.run(*job.command, "--resume"))

    succeeded(slurm.run("scancel", "--batch", "--signal=USR1", job.id))  # as --signal=B:USR1 does
    eventually((job.run / "summary.json").exists)  # which is cheaper to poll than the status
    eventually(lambda: job.status()["state"] == "queued")
    assert summary(job.run)["status"] == "interrupted"
    log = job.finish()
    first, second = events(job.run, "start")
    assert ranks_per_host(first) == ranks_per_host(second) == [2, 2, 2]
    assert 0 < second["from_epoch"] < 30
    assert log.count("set up 42") == 2
    assert "Warning" not in log


@pytest.mark.slow
def test_a_submitted_script_is_signalled_requeues_and_finishes(slurm, tmp_path):
    program = f"""
        import os, sys, time
        sys.path.append({str(ROOT)!r})
        from tests.torch.models import fit, small
        is_first = "SLURM_RESTART_COUNT" not in os.environ
        run, _ = fit(*small(), sys.argv[1], before=lambda count: time.sleep(0.3 * is_first))
        print("trained", run.summary["samples"])
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    run = tmp_path / AWKWARD
    options = "--script", tmp_path / "train.py", "--out", run, "--time=10", "--set=easgd.tau=2"
    job = succeeded(slurm.run(*hpcdl_command("submit", *options, "--", run))).split()[2][:-1]
    eventually(lambda: (run / "events.jsonl").exists() and events(run, "progress"))
    succeeded(slurm.run("scancel", "--batch", "--signal=USR1", job))
    wait_for_the_queue(slurm)
    log, (first, second) = Path(f"{run}.slurm.log").read_text(), events(run, "start")
    assert first["tau"] == 2 and second["from_epoch"] > 0
    assert log.count("trained 609") == 2 and "Traceback" not in log


@pytest.mark.slow
def test_groups_start_on_one_node_and_are_requeued_onto_two(slurm, tmp_path):
    from hpcdl.torch import load
    from tests.torch import counting

    def set_state(state):
        others = f"NodeName={','.join(slurm.names[1:])}"
        succeeded(slurm.run("scontrol", "update", others, f"State={state}", "Reason=test"))

    run, signal = tmp_path / "out", "scancel --batch --signal=USR1 $SLURM_JOB_ID; sleep 1"
    fault = f"0 5 'SLURM_RESTART_COUNT' in os.environ or os.system({signal!r})"
    setup = shlex.join(
        ["export", f"FAULT={fault}", f"PYTHONPATH={os.environ['PYTHONPATH']}:{ROOT}"]
    )
    options = "--nodes=1-2", "--group-size=2", "--time=10", "--set=batch.total=12", "--setup", setup
    set_state("DRAIN")
    try:
        command = hpcdl_command("submit", "--script", counting.__file__, "--out", run, *options)
        succeeded(slurm.run(*command, "--", run, "fsdp"))
        eventually((run / "events.jsonl").exists)
    finally:
        set_state("RESUME")
    wait_for_the_queue(slurm)
    assert [*map(ranks_per_host, events(run, "start"))] == [[2], [2, 2]]
    hosts = {each["rank"]: each["host"] for each in events(run, "start")[1]["ranks"]}
    assert all(hosts[one] == hosts[other] for one, other in events(run, "start")[1]["groups"])
    assert load(run, "final")["powers.0"].tolist() == pytest.approx([1] * counting.SAMPLES)
    assert "Traceback" not in Path(f"{run}.slurm.log").read_text()


def test_a_job_restarts_killed_ranks_and_is_not_requeued_once_cancelled(slurm, data, tmp_path):
    job = Job(slurm, data, tmp_path)
    succeeded(slurm.run("scancel", "--signal=KILL", f"{job.id}.0"))
    eventually(lambda: len(events(job.run, "start")) == 2)
    succeeded(slurm.run("scancel", job.id))
    wait_for_the_queue(slurm)
    assert job.status()["state"] == "interrupted"
    assert "Restart 1 of 3" in Path(f"{job.run}.slurm.log").read_text()


def test_a_job_can_start_its_ranks_with_mpiexec(slurm, data, tmp_path):
    job = Job(slurm, data, tmp_path, "--launcher=mpiexec")
    job.finish()
    assert ranks_per_host(*events(job.run, "start")) == [1, 1, 1]


@pytest.mark.slow
def test_a_hierarchical_job_gets_a_leader_on_each_node(slurm, data, tmp_path):
    job = Job(slurm, data, tmp_path, "--set=easgd.mode=hierarchical")
    job.finish()
    (start,) = events(job.run, "start")
    assert (ranks_per_host(start), len(start["teams"])) == ([1, 1, 1], 3)


@pytest.mark.slow
def test_the_job_script_for_cpu_nodes_finishes_a_run(slurm, data, tmp_path):
    sizes = "--nodes=3", "--ntasks-per-node=1", f"--export=ALL,HPCDL_SRUN_MPI={srun_plugin()}"
    arguments = tmp_path / AWKWARD, data / "small.toml", "--data", data / "train"
    succeeded(slurm.run("sbatch", *sizes, ROOT / "jobs/cpu.sbatch", *arguments, cwd=tmp_path))
    wait_for_the_queue(slurm)
    assert summary(tmp_path / AWKWARD)["status"] == "finished"
    assert ranks_per_host(*events(tmp_path / AWKWARD, "start")) == [1, 1, 1]


@pytest.mark.slow
def test_the_job_script_for_groups_runs_the_sharded_example(slurm, tmp_path):
    sizes = "--nodes=1", "--ntasks-per-node=2", "--gres=gpu:1", "--cpus-per-task=1"
    arguments = ROOT / "examples/train_sharded.py", ROOT / "README.md", "run", 2
    plugin, script = f"--export=ALL,HPCDL_SRUN_MPI={srun_plugin()}", ROOT / "jobs/groups.sbatch"
    succeeded(slurm.run("sbatch", *sizes, plugin, script, *arguments, cwd=tmp_path))
    wait_for_the_queue(slurm)
    assert summary(tmp_path / "run")["samples"] == 2 * 16
    assert events(tmp_path / "run", "start")[0]["groups"] == [[1, 2]]


@pytest.mark.slow
def test_gpus_for_each_task_leave_room_for_the_server_and_cores_are_whole(slurm, data, tmp_path):
    options = "--sbatch=--gpus-per-task=1", "--set=train.device=cpu", "--cores-per-worker=2"
    job = Job(slurm, data, tmp_path, *options)
    assert succeeded(slurm.run("squeue", "--noheader", "--format=%C %b")).split()[0] == "12"
    job.finish()


def test_a_command_in_an_interactive_shell_is_not_one_of_its_tasks(slurm, data, tmp_path):
    train = hpcdl_command("train", f"{data}/small.toml", f"--data={data}/train", "--out=run")
    shell = ["srun", "-n4", "-N1", "--pty", "bash", "-c"]
    shell.append(f"[ $SLURM_PROCID != 0 ] || {shlex.join(train)} >log 2>&1; true")
    slurm.run(sys.executable, "-c", f"import pty; pty.spawn({shell})", cwd=tmp_path)
    assert "finished" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_the_apptainer_script_requeues_until_its_run_is_finished(slurm, data, tmp_path):
    """The stand-in for Apptainer gives each rank a user namespace, as the rootless one does."""
    command = 'exec unshare --user --map-root-user "$@"'
    (tmp_path / "apptainer").write_text(f"#!/bin/sh\nshift 2\n{command}\n")
    (tmp_path / "apptainer").chmod(0o755)
    variables = f"PATH={tmp_path}:{slurm.environment['PATH']},HPCDL_SRUN_MPI={srun_plugin()}"
    (tmp_path / "stop.py").write_text(STOP_AT_FIRST)
    sizes = "--nodes=1", "--ntasks-per-node=1", f"--export=ALL,{variables}"
    arguments = "a.sif", "run", data / "small.toml", "--data", data / "train", "--plugin=stop.py"
    succeeded(slurm.run("sbatch", *sizes, ROOT / "jobs/apptainer.sbatch", *arguments, cwd=tmp_path))
    wait_for_the_queue(slurm)
    assert (summary(tmp_path / "run")["samples"], len(events(tmp_path / "run", "start"))) == (
        3003,
        2,
    )


@pytest.mark.slow
def test_a_study_as_a_job_array_does_only_what_is_unfinished(slurm, data, tmp_path):
    study = tmp_path / AWKWARD
    arguments = data / "small.toml", "--data", data / "train", "--out", study, "--folds=3"
    submit = hpcdl_command("submit", *arguments, "--time=5", "--workers-per-node=2")
    succeeded(hpcdl("crossval", *arguments, "--only=1"))
    succeeded(slurm.run(*submit))
    wait_for_the_queue(slurm)
    logs = sorted(each.name.removeprefix(AWKWARD) for each in tmp_path.glob("*.log"))
    assert logs == [".slurm-0.log", ".slurm-2.log"]
    assert summary(study / "fold-2-seed-0")["workers"] == 2
    assert json.loads(succeeded(hpcdl("report", study, "--json")))["test"]["samples"] == 1001
    assert json.loads(succeeded(hpcdl("status", study, "--json")))["state"] == "finished"
    assert "is done" in refusal(slurm.run(*submit))


@pytest.mark.slow
def test_a_submitted_sweep_is_signalled_requeues_and_finishes(slurm, data, tmp_path):
    out, flag = tmp_path / AWKWARD, tmp_path / "slow"
    flag.touch()
    (tmp_path / "slow.py").write_text(SLOW_AT_FIRST.format(flag=str(flag)))
    submit = hpcdl_command(
        *("submit", data / "small.toml", "--data", data / "train", "--out", out, "--time=10"),
        *("--test", data / "test", "--plugin", tmp_path / "slow.py", "--nodes=2"),
    )
    assert "--try: optimizer.lr" in refusal(slurm.run(*submit, "--try=optimizer.lr=-1,1"))
    job = succeeded(slurm.run(*submit, "--try=optimizer.lr=0.01,0.05,1e30")).split()[2][:-1]
    runs = [out / f"trial-00{number}" for number in range(2)]
    eventually(lambda: all((e / "events.jsonl").exists() and events(e, "progress") for e in runs))
    succeeded(slurm.run("scancel", "--batch", "--signal=USR1", job))
    eventually(lambda: all((each / "summary.json").exists() for each in runs))
    flag.unlink()
    wait_for_the_queue(slurm)
    first, second = zip(*(events(each, "start") for each in runs), strict=True)
    assert len({each["ranks"][0]["host"] for each in first}) == 2
    assert all(each["from_epoch"] > 0 for each in second)
    result = json.loads(succeeded(hpcdl("report", out, "--json")))
    assert [each["state"] for each in result["trials"]] == ["finished", "finished", "diverged"]
    assert result["best"]["test"]["accuracy"] > 0.9
    assert "is done" in refusal(slurm.run(*submit, "--try=optimizer.lr=0.01,0.05,1e30"))
