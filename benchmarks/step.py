"""One training step of each recipe, in turn under hpcdl and under PyTorch, on one thread or GPU.

hpcdl's time includes gathering and normalising its batch. PyTorch's ways are listed from the
fastest, each with its time over hpcdl's.
"""

import math
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from common import processor, spread, tiny_settings
from step_peer import peer_steps, ways

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.config import Config, load_config
from hpcdl.data.batchers import Batch, Picks
from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.launch.cores import limit_threads
from hpcdl.monitor.console import flop_rate
from hpcdl.native.backends import choose_precision, open_backend
from hpcdl.native.layers.base import Capacity
from hpcdl.native.stored import architecture_of
from hpcdl.native.trainer import Trainer
from hpcdl.recipes import recipe_path

CLASSES, TEXT, FRAMES = tuple("abcdefghij"), "abcdefghij" * 2, 272
SMALL = {"layers.0.size": 256, "layers.1.size": 256, "batch.size": 32}  # of mlp
SCHEMAS = {
    "small": Schema((32,), "classify", CLASSES),
    "mlp": Schema((784,), "classify", CLASSES),
    "mlp-muon": Schema((784,), "classify", CLASSES),
    "teacher": Schema((32,), "regress", targets=CLASSES),
    "cnn": Schema((32, 32, 3), "classify", CLASSES),
    "cifar": Schema((32, 32, 3), "classify", CLASSES),
    "resnet": Schema((32, 32, 3), "classify", CLASSES),
    "sleep-features": Schema((72,), "classify", CLASSES[:5], kind="recordings"),
    "sleep": Schema((3000, 1), "classify", CLASSES[:5], kind="recordings"),
    "speech": Schema((40,), "transcribe", CLASSES, kind="utterances"),
}
ROUNDS, SECONDS_PER_ROUND, MOST_STEPS = 9, 0.3, 1000

Side = tuple[Callable[[], None], Callable[[], object]]  # a step, and a wait for all steps


class Case(NamedTuple):
    config: Config
    spec: ModelSpec
    batch: Batch
    capacity: Capacity

    @classmethod
    def of(cls, recipe: str, is_tiny: bool = False) -> "Case":
        schema, random = SCHEMAS[recipe], np.random.default_rng(0)
        recipe, settings = ("mlp", SMALL) if recipe == "small" else (recipe, {})
        config = load_config(recipe_path(recipe), tiny_settings(recipe) if is_tiny else settings)
        steps = {"samples": 1, "recordings": config.batch.length, "utterances": FRAMES}[schema.kind]
        lanes, scaling = config.batch.size, Scaling.identity()
        pool = random.normal(size=(lanes * steps, *schema.shape)).astype(np.float32)
        targets = random.normal(size=(len(pool), len(schema.targets))).astype(np.float32)
        batch = Batch(
            Picks.of(pool, random.permutation(len(pool)), [scaling]),
            targets if schema.targets else random.integers(5, size=len(pool)),
            None if schema.kind == "samples" else np.full(lanes, steps),
            texts=[TEXT] * lanes * (schema.kind == "utterances"),
        )
        of_targets = Scaling(*np.ones((2, len(schema.targets) or 1), np.float32))
        spec = ModelSpec(config.layers, schema, scaling, of_targets, longest_text=len(TEXT))
        return cls(config, spec, batch, Capacity(lanes, steps))

    def ours(self, ops: Any) -> Side:
        precision = choose_precision("auto", ops)
        arguments = self.spec, self.config.optimizer, ops, self.capacity, MOST_STEPS, precision
        trainer = Trainer(*arguments)
        ops.mirror(trainer.network.state).write(architecture_of(self.spec).initial_state(0))
        trainer.network.round_parameters()
        return lambda: trainer.step(self.batch, 1e-5), trainer.take_losses

    def theirs(self, device: str, tried: list[tuple[str, str]]) -> dict[str, Side]:
        torch.compiler.reset()
        finish = torch.cuda.synchronize if device == "cuda" else lambda: None
        arguments = self.spec, self.config.optimizer, self.batch, self.capacity.lanes, device
        return {name: (step, finish) for name, step in peer_steps(*arguments, tried)}


def milliseconds(side: Side, count: int) -> float:
    step, finish = side
    start = time.perf_counter()
    for _ in range(count):
        step()
    finish()
    return 1000 * (time.perf_counter() - start) / count


def in_turn(sides: list[Side], unit: int = 1) -> np.ndarray:
    """Milliseconds as [side][round]. A side takes a multiple of `unit` steps at a time."""
    slowest = max([milliseconds(side, 2 * unit) for side in sides * 2][len(sides) :])
    count = unit * min(math.ceil(1000 * SECONDS_PER_ROUND / slowest / unit), MOST_STEPS // unit)
    return np.transpose([[milliseconds(side, count) for side in sides] for _ in range(ROUNDS)])


def compare(recipe: str, ops: Any, is_rehearsal: bool) -> str:
    case = Case.of(recipe, is_rehearsal)
    if is_rehearsal:
        peers = case.theirs("cpu", [("float32", "eager")])
    else:
        peers = case.theirs(ops.device, ways(ops.device, ops.has_bfloat16))
    ours, *times = in_turn([case.ours(ops), *peers.values()], ops.steps_per_replay)
    theirs = sorted(zip(peers, times, strict=True), key=lambda pair: np.median(pair[1]))
    lanes, steps, _ = case.capacity
    flops = lanes * architecture_of(case.spec).chain.training_flops(steps, with_dx=False)
    lines = [
        f"{recipe}: hpcdl {np.median(ours):.3g} ms, {flop_rate(flops / np.median(ours) * 1e3)}"
    ]
    for name, each in theirs:
        lines += [f"    PyTorch {name:17} {np.median(each):7.3g} ms  {spread(each / ours, '.2f')}"]
    return "\n".join(lines)


@click.command(help=__doc__)
@click.argument("recipes", nargs=-1, type=click.Choice(list(SCHEMAS)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--tf32", is_flag=True, help="For both sides.")
@click.option("--float32", is_flag=True, help="Both sides, as on hardware without bfloat16.")
@click.option("--rehearse", is_flag=True, help="Tiny models for the stand-in, and PyTorch's CPU.")
def main(recipes: tuple[str, ...], device: Any, tf32: bool, float32: bool, rehearse: bool) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    with limit_threads(1), closing(open_backend(device)) as ops:
        ops.allows_tf32, ops.has_bfloat16 = tf32, ops.has_bfloat16 and not float32
        precision = choose_precision("auto", ops)
        print(f"{processor()}; {ops.description}; {precision}; median (range) of {ROUNDS}")
        for recipe in recipes or SCHEMAS:
            print(compare(recipe, ops, rehearse), flush=True)
        for notice in ops.notices:
            print(f"Note: {notice}")


if __name__ == "__main__":
    main()
