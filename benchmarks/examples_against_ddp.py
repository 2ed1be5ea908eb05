"""Each example under hpcdl, killed and resumed on other ranks, beside the same under torchrun.

All train on the same number of samples in each step: hpcdl through batch.total.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
from common import processor, spread
from torch_models import dictionary

from hpcdl.monitor.records import History, read_summary
from hpcdl.mpi.launcher import hpcdl_command

EXAMPLES = Path(__file__).parents[1] / "examples"
WORKERS, WORKERS_AFTER = 2, 4
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}
UNUSED = "ddp_find_unused_parameters_true"
RESEED = "torch.manual_seed(int(seed) + 99 * trainer.global_rank)"
# What `elastic` gives the GPT's loop, from PyTorch's own parts.
DDP_RUN = """
import contextlib, itertools, os, types
from torch import distributed
class Steps(types.SimpleNamespace):
    def __iter__(self):
        return self.batches
@contextlib.contextmanager
def ddp(model, optimizer, stream, size, steps, **_):
    distributed.init_process_group("gloo")
    own = itertools.islice(stream, distributed.get_rank(), None, distributed.get_world_size())
    batches = (torch.stack([*itertools.islice(own, size)]) for _ in range(steps))
    yield Steps(batches=batches, is_main=not distributed.get_rank(), log=lambda **_: None)
"""


class Example(NamedTuple):
    script: str
    arguments: list[str]
    batch: int
    to_ddp: dict[str, str]
    seconds: float = 15  # between checkpoints. It is killed at the second


CASES = {
    "gpt": Example(
        "train_gpt.py",
        ["{text}", "{out}", "300", "{seed}"],
        8,
        {
            "import hpcdl.torch\n": DDP_RUN,
            "hpcdl.torch.device()": '"cpu"',
            "hpcdl.torch.elastic(": "ddp(",
            "        for batch in run:\n            loss = model(": (
                "        net = nn.parallel.DistributedDataParallel(model)\n"
                "        for batch in run:\n            loss = net("
            ),
        },
    ),
    "lora": Example(
        "finetune_lora.py",
        ["{text}", "{out}", "40"],
        4,
        {"from hpcdl.torch.transformers import": "from transformers import"},
    ),
    "gan": Example(
        "train_gan.py",
        ["{out}", "10", "{seed}"],
        128,
        {
            "strategy=Elastic(out)": f'devices={WORKERS}, strategy="{UNUSED}"',
            "from hpcdl.torch.lightning import Elastic\n": "",
            # Lightning gives all its ranks one seed, and so the same noise.
            "    trainer.fit(": f"    {RESEED}\n    trainer.fit(",
        },
        seconds=1,
    ),
}


def loss_of(command: list[str]) -> float:
    done = subprocess.run(command, env=ONE_THREAD, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        raise click.ClickException(done.stdout[-2000:] + done.stderr[-4000:])
    return float(re.findall(r"validation loss (\S+)", done.stdout)[-1])


def under_ddp(case: Example, arguments: list[str], folder: Path) -> float:
    text = (EXAMPLES / case.script).read_text()
    for old, new in case.to_ddp.items():
        assert old in text, old
        text = text.replace(old, new)
    (script := folder / case.script).write_text(text)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    return loss_of([*torchrun, f"--nproc-per-node={WORKERS}", str(script), *arguments])


def under_hpcdl(case: Example, arguments: list[str], out: Path) -> tuple[float, int]:
    """Returns the loss, and the step that it resumed from."""

    def command(workers: int) -> list[str]:
        keys = (
            f"--set=batch.total={WORKERS * case.batch}",
            f"--set=checkpoint.every_seconds={case.seconds}",
        )
        options = f"-n{workers + 1}", "--restarts=0", *keys
        return hpcdl_command("run", *options, str(EXAMPLES / case.script), *arguments)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(WORKERS), env=ONE_THREAD, **quiet) as job:
        while job.poll() is None and not [*out.glob("checkpoints/000002.h5")]:
            time.sleep(0.1)
        job.send_signal(signal.SIGKILL)  # its ranks die with it
    time.sleep(3)
    assert not read_summary(out), "it ended before it could be killed"
    return loss_of(command(WORKERS_AFTER)), History(out).events("start")[-1]["from_step"]


@click.command()
@click.argument("name", type=click.Choice(CASES))
@click.option("--seeds", default=3)
def main(name: str, seeds: int) -> None:
    case, ours, theirs = CASES[name], [], []
    print(processor())
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch, dictionary() as text:
            folder = Path(scratch)
            first, second = (
                [each.format(text=text, out=folder / out, seed=seed) for each in case.arguments]
                for out in ("hpcdl", "ddp")
            )
            loss, step = under_hpcdl(case, first, folder / "hpcdl")
            ours.append(loss)
            theirs.append(under_ddp(case, second, folder))
        print(f"seed {seed}: {loss:.4f} from step {step}, and DDP {theirs[-1]:.4f}", flush=True)
    print(f"hpcdl {spread(ours, '.4f')}, DDP {spread(theirs, '.4f')}")


if __name__ == "__main__":
    main()
