"""Trains a recipe with `mpiexec -n 3` on GPUs, and the same net under PyTorch.

Where data is missing, random images of its size give the speed, and the score means nothing.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import click
from against_ddp import ddp, speed
from common import FASHION_MNIST, hpcdl, import_fashion_mnist, random_images, tiny_settings


def datasets(recipe: str, fashion: Path, cifar: Path | None, folder: Path) -> tuple[Path, Path]:
    """The training and the test dataset."""
    if recipe == "mlp":
        return import_fashion_mnist(fashion, folder)
    if not cifar:
        return random_datasets(folder, 16_000, (32, 32, 3))
    for split in "train", "test":
        hpcdl("import", "images", cifar / split, "-o", folder / split)
    return folder / "train", folder / "test"


def random_datasets(folder: Path, count: int, shape: tuple[int, ...]) -> tuple[Path, Path]:
    test = random_images(folder / "test", count // 4, shape, seed=1)
    return random_images(folder / "train", count, shape), test


def line(result: dict[str, Any]) -> str:
    seconds, accuracy = result["train_seconds"], result["test"]["accuracy"]
    return f"{seconds:.1f} s, {speed(result):,.0f} samples/s, accuracy {accuracy:.4f}"


@click.command(help=__doc__)
@click.argument("recipe", type=click.Choice(["mlp", "cnn", "resnet", "cifar"]))
@click.option("--fashion", type=Path, default=FASHION_MNIST, help="The four IDX files' folder.")
@click.option("--cifar", type=Path, help="Holds train/CLASS/*.png and test/CLASS/*.png.")
@click.option("--rehearse", is_flag=True, help="A tiny model for the stand-in, and PyTorch's CPU.")
def main(recipe: str, fashion: Path, cifar: Path | None, rehearse: bool) -> None:
    settings = tiny_settings(recipe) if rehearse else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder, run = Path(scratch), Path(scratch, "run")
        train, test = datasets(recipe, fashion, cifar, folder)
        if rehearse:
            train, test = random_datasets(folder / "tiny", 48, (16, 16, 3))
        options = [f"--set={k}={v}" for k, v in (settings | {"train.device": "cuda"}).items()]
        data = "--data", train, "--test", test
        printed = hpcdl("train", recipe, *data, "--out", run, "-n3", *options, timeout=300)
        ours = json.loads((run / "summary.json").read_text())
        print(f"hpcdl, {ours['precision']}: {line(ours)}, GPUs busy for {ours['gpu_busy']:.0%}")
        print(*(each for each in printed.splitlines() if each.startswith("Note:")), sep="\n")

        variables = {"DDP_RECIPE": recipe, "DDP_SETTINGS": json.dumps(settings)}
        on_gpu = ["cuda", "autocast"] if ours["precision"] == "bfloat16" else ["cuda"]
        failed = []
        for way in [[]] if rehearse else [[*on_gpu, "graph"], on_gpu]:
            try:
                theirs = ddp(train, test, 0, round(ours["epochs"]), way, **variables)
                ratio = speed(ours) / speed(theirs)
                print(f"PyTorch {way}: {line(theirs)}; hpcdl is {ratio:.2f} times as fast")
            except subprocess.CalledProcessError:
                failed.append(way)
    if failed:
        raise click.ClickException(f"PyTorch failed with {failed}.")


if __name__ == "__main__":
    main()
