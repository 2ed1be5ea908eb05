"""Trains `mlp`, `cnn` and `cifar` with `mpiexec -n 3` on GPUs, and prints how busy those were.

Where data is missing, random images of its size give the speed but no score.
"""

import json
import tempfile
from pathlib import Path

import click
from common import FASHION_MNIST, hpcdl, import_fashion_mnist, random_images


def datasets(fashion: Path, cifar: Path | None, folder: Path) -> dict[str, list[object]]:
    """Each recipe's options."""
    if fashion.exists():
        train, test = import_fashion_mnist(fashion, folder)
        clothes = ["--data", train, "--test", test]
    else:
        clothes = ["--data", random_images(folder / "clothes", 60_000, (28, 28))]
    if cifar:
        for split in "train", "test":
            hpcdl("import", "images", cifar / split, "-o", folder / f"cifar-{split}")
        photos = ["--data", folder / "cifar-train", "--test", folder / "cifar-test"]
    else:
        photos = ["--data", random_images(folder / "photos", 16_000, (32, 32, 3))]
    return {"mlp": clothes, "cnn": photos, "cifar": photos}


@click.command(help=__doc__)
@click.option("--fashion", type=Path, default=FASHION_MNIST, help="The four IDX files' folder.")
@click.option("--cifar", type=Path, help="Holds train/CLASS/*.png and test/CLASS/*.png.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE")
def main(fashion: Path, cifar: Path | None, settings: tuple[str, ...]) -> None:
    options = [f"--set={each}" for each in ("train.device=cuda", *settings)]
    with tempfile.TemporaryDirectory() as scratch:
        for recipe, data in datasets(fashion, cifar, Path(scratch)).items():
            run = Path(scratch, recipe)
            printed = hpcdl("train", recipe, *data, "--out", run, "-n3", *options, timeout=150)
            result = json.loads((run / "summary.json").read_text())
            score = f", accuracy {result['test']['accuracy']:.4f}" if "test" in result else ""
            print(
                f"{recipe}: {result['precision']}, {result['train_seconds']:.1f} s, "
                f"{result['samples_per_second']:,.0f} samples/s, "
                f"a worker kept its GPU busy for {result['gpu_busy']:.0%}{score}",
                *(line for line in printed.splitlines() if line.startswith("Note:")),
                sep="\n    ",
                flush=True,
            )


if __name__ == "__main__":
    main()
