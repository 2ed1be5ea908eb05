"""`submit --dry-run`, `status` and `doctor`, with no Slurm."""

import json
import re
import shutil
import sys

import pytest

from hpcdl.cli.options import parse_overrides
from hpcdl.cluster.slurm import parse_time
from hpcdl.mpi.launcher import srun_plugin
from tests.checkpoint.test_resume import at_commit
from tests.cli.in_process import in_process
from tests.cli.test_cli import NO_MPI
from tests.launch.test_launch import on_batch
from tests.support import ROOT, hpcdl, refusal, run, succeeded, summary, train, user_environment


def dry_run(*arguments, config="mlp", **options):
    given = {str(each).partition("=")[0] for each in arguments}
    usual = "--data=train", "--out=run", "--time=2h", "--dry-run"
    usual = [each for each in usual if each.partition("=")[0] not in given]
    return in_process("submit", config, *usual, *arguments, **options)


def words_run_by(script, folder):
    """What bash makes of the script's command."""
    (folder / "job").write_text(script.replace("\nexec ", "\nprintf '%s\\0' "))
    return succeeded(run(["bash", folder / "job"])).split("\0")[:-1]


@pytest.mark.mpi
def test_the_script_has_a_task_for_the_server_and_the_launcher_that_fits(tmp_path):
    (tmp_path / "c.toml").write_text(
        '[slurm]\naccount = "a"\npartition = "old"\ngpus_per_node = 4\nsetup = [": one"]'
    )
    options = "--nodes=3", "--workers-per-node=4", "--partition=new", "--sbatch=--qos=long"
    script = succeeded(dry_run(*options, "--setup", ": two", config="c.toml", cwd=tmp_path))
    directives = set(re.findall(r"#SBATCH (.*)", script))
    assert directives >= {"--account=a", "--partition=new", "--gres=gpu:4", "--qos=long"}
    assert directives >= {"--nodes=3", "--ntasks-per-node=4", "--time=2:00:00"}
    assert directives >= {"--signal=B:USR1@120", "--requeue", "--open-mode=append"}
    assert "\n: one\n: two\n" in script
    words = set(words_run_by(script, tmp_path))
    assert words >= {"--ntasks=13", f"--mpi={srun_plugin()}", "--resume", 'train.device="cuda"'}
    assert {each.name for each in tmp_path.iterdir()} == {"c.toml", "job"}


@pytest.mark.parametrize(
    ("options", "tasks", "size"),
    [([], 8, "8"), (["--group-size=2"], 8, "2"), (["--workers-per-node=4"], 4, None)],
)
def test_a_group_is_a_nodes_gpus_unless_the_job_says_otherwise(tmp_path, options, tasks, size):
    usual = "--script", __file__, "--nodes=2-5", "--gpus=a100:8", "--launcher=pmi2", "--time=2h"
    script = succeeded(in_process("submit", *usual, "--dry-run", *options))
    assert {"--nodes=2-5", f"--ntasks-per-node={tasks}"} <= {*re.findall(r"#SBATCH (.*)", script)}
    words = words_run_by(f"SLURM_JOB_NUM_NODES=3\n{script}", tmp_path)
    assert f"--ntasks={3 * tasks + 1}" in words
    assert words[-3:-1] == ["hpcdl.cli.group_rank", size] if size else words[-2] == sys.executable


def test_users_text_stays_text(tmp_path):
    nasty = "a b'c\"d$(touch hit)`touch hit`\ntouch hit\n@e\\"
    key, weights = "loss.class_weights", '{"a b\'$x" = 2.5, "c\\n" = 1}'
    options = f"--data={nasty}", f"--set={key}={weights}", "--set=schedule.steps=[0.1, 0.2]"
    words = words_run_by(succeeded(dry_run(*options, cwd=tmp_path)), tmp_path)
    assert words[words.index("--data") + 1] == nasty
    settings = [words[index + 1] for index, word in enumerate(words) if word == "--set"]
    assert parse_overrides(settings) == {
        key: {"a b'$x": 2.5, "c\n": 1},
        "schedule.steps": [0.1, 0.2],
    }
    assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--out=a\n#SBATCH --nodes=99", "cannot carry a line break"),
        ("--account=a\\b", "or backslash"),
        ("--nodes=3-2", "is not a count, or a range"),
        ("--time=soon", "is not a time"),
        ("--time=0:30", "under a minute"),
        ("--gpus=four", "--gpus-per-node"),
        ("--sbatch=qos", "must start with a dash"),
        ("--set=slurm.acount=x", "Did you mean slurm.account?"),
    ],
)
def test_submit_refuses_bad_options_by_name(option, words):
    assert words in refusal(dry_run(option))


def test_submit_checks_the_data_before_the_job_waits_in_the_queue(tmp_path):
    result = in_process("submit", "mlp", "--data=nowhere", "--out=run", "--time=5", cwd=tmp_path)
    assert "nowhere does not exist" in refusal(result)


def test_slurms_forms_of_time_are_understood():
    forms = "90", "90:00", "1:30:00", "0-1:30", "0-1:30:0", "1h30m", "1H 30 m", "5400s"
    assert {parse_time(each) for each in forms} == {5400}
    assert parse_time("2-3") == parse_time("2d3h") == 51 * 3600


def test_the_gpu_script_differs_from_the_tested_one_only_in_its_sizes_and_device():
    cpu, gpu = (
        re.sub(r"(?m)^#.*\n", "", (ROOT / f"jobs/{name}.sbatch").read_text())
        for name in ("cpu", "gpu")
    )
    assert gpu == cpu.replace("device=cpu", "device=cuda")


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return user_environment() | {"PATH": f"{folder}:{user_environment()['PATH']}"}


def test_a_controller_that_drops_calls_does_not_stop_the_requeue(data, tmp_path):
    stand_in(tmp_path, "squeue", "echo Socket timed out >&2; exit 1")
    env = stand_in(tmp_path, "scontrol", 'echo "$@" >> calls; [ $(wc -l < calls) = 2 ]')
    stopped = "hpcdl", "train", data / "small.toml", "--data", data / "train", "--out=run"
    arguments = "supervise", "--requeue", "run", *stopped, "--set=checkpoint.deadline_seconds=1e-9"
    sooner = "from hpcdl.cluster import slurm; slurm.RETRY_SECONDS = 0.1"
    result = hpcdl(*arguments, env=env | {"SLURM_JOB_ID": "7"}, cwd=tmp_path, before=sooner)
    assert result.returncode == 75
    assert (tmp_path / "calls").read_text() == "requeue 7\n" * 2


def test_the_pbs_script_submits_itself_until_its_run_is_finished(data, tmp_path):
    """With a stand-in for qsub, which runs the job at once, and with no deadline."""
    env = stand_in(tmp_path, "qsub", 'echo "$2" > queued; DEADLINE_SECONDS=0 bash "$3"')
    (tmp_path / "nodes").write_text("localhost\n" * 2)
    env |= {"PBS_O_WORKDIR": str(tmp_path), "PBS_NODEFILE": str(tmp_path / "nodes")}
    env |= {"RUN": "my run", "CONFIG": str(data / "small.toml"), "DATA": str(data / "train")}
    env |= {"SCRIPT": str(ROOT / "jobs/cpu.pbs"), "DEADLINE_SECONDS": "1e-9"}
    assert run(["bash", env["SCRIPT"]], env=env).returncode == 75
    assert (tmp_path / "queued").read_text().startswith("RUN,CONFIG,DATA")
    assert (summary(tmp_path / "my run")["samples"], summary(tmp_path / "my run")["workers"]) == (
        3003,
        2,
    )


def test_status_follows_a_run_that_trains_is_killed_and_finishes(data, tmp_path):
    def status(*options):
        return succeeded(in_process("status", folder, *options))

    folder = tmp_path / "run"
    assert "not a run's folder" in refusal(in_process("status", folder))
    look = f"os.system('{sys.executable} -m hpcdl status --json {folder} > {tmp_path}/seen')"
    before = on_batch(f"if count == 40: {look}") + at_commit(12, "SIGKILL")
    train(data, folder, "checkpoint.every_seconds=1e-9", splits=["valid"], before=before)
    seen = json.loads((tmp_path / "seen").read_text())
    assert (seen["state"], seen["epochs"], seen["of_epochs"]) == ("training", 1, 3)

    with (folder / "events.jsonl").open("a") as file:
        file.write('{"event": "prog')  # as a kill can leave it
    assert re.search(r"state +killed\nnote .*--resume", status())

    slow = on_batch("time.sleep(0.02 * (rank == 2))")
    succeeded(train(data, folder, splits=["valid"], resume=True, ranks=3, before=slow))
    ended = json.loads(status("--json"))
    assert (ended["state"], ended["starts"], ended["samples"]) == ("finished", 2, 3003)
    fast, held_back = ended["workers"]
    assert fast["samples_per_second"] > held_back["samples_per_second"] > 0
    assert 0 < ended["server_busy"] < 1
    assert re.search(
        r"server +\d+% busy\nexchanges +tau \d.*\n\nrank +host +device +samples/s", status()
    )


def doctor(folder, **options):
    result = hpcdl("doctor", "--json", "--folder", folder, **options)
    findings = {each["topic"]: each for each in json.loads(result.stdout)}
    failed = {topic for topic, each in findings.items() if each["verdict"] == "failed"}
    assert result.returncode == bool(failed)
    assert all(each["cure"] for each in findings.values() if each["verdict"] != "ok")
    return findings, failed


@pytest.mark.mpi
def test_the_doctor_alone_starts_two_ranks(tmp_path):
    findings, failed = doctor(tmp_path)
    assert not failed
    assert {*findings} >= {"MPI", "launcher", "ranks", "link", "CPU kernels", "GPU", "file system"}
    assert re.search(r"\d us, [\d,]+ MB/s", findings["link"]["detail"])


def test_the_doctor_finds_no_mpi_a_wrong_kernel_and_a_bad_folder(tmp_path):
    wrong_kernel = """
from hpcdl.native.backends.cpu import CpuBackend
plain = CpuBackend.matmul
CpuBackend.matmul = lambda self, a, b, *rest, **options: plain(self, a * 1.01, b, *rest, **options)
"""
    _, failed = doctor(tmp_path / "nowhere", before=NO_MPI + wrong_kernel)
    assert failed == {"MPI", "CPU kernels", "file system"}


def test_the_doctor_finds_a_launcher_that_does_not_match(tmp_path):
    findings, failed = doctor(tmp_path, env={"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "0"})
    assert failed == {"launcher"}
    assert "srun --mpi=" in findings["launcher"]["cure"]


@pytest.mark.cuda
def test_the_doctor_checks_the_gpu(cuda_environment, tmp_path):
    findings, _ = doctor(tmp_path, env=cuda_environment, ranks=2)
    assert "matches the reference" in findings["GPU"]["detail"]


@pytest.mark.slow
def test_kernels_built_ahead_serve_a_node_with_no_nvrtc(nvrtc, tmp_path):
    (tmp_path / "kernels").mkdir()
    for built in succeeded(hpcdl("kernels", "build", "--arch=9.0")).splitlines():
        shutil.copy(built, tmp_path / "kernels")
    node = {
        "env": {"HPCDL_CACHE": str(tmp_path)},
        "before": "import sys; sys.modules['cuda'] = None",
    }
    succeeded(hpcdl("kernels", "build", "--arch=sm_90", **node))
    assert "pip install" in refusal(hpcdl("kernels", "build", "--arch=sm_80", **node))
    assert "not an architecture" in refusal(in_process("kernels", "build", "--arch=H100"))
