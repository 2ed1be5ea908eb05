"""`hpcdl export` and `hpcdl import darknet`."""

from pathlib import Path
from typing import Any

import click

from hpcdl.cli.importing import import_group
from hpcdl.cli.models import which
from hpcdl.cli.options import PATH, encoding, plugin

FORMAT_OF = {
    "padded": "onnx",
    "keep_batchnorm": "npz",
    "divisor": "darknet",
    "old_header": "darknet",
}


def _finite(context: object, option: object, value: float | None) -> float | None:
    if value is not None and not 1 <= value <= 1e9:  # click's own range lets NaN pass
        raise click.BadParameter("it must be from 1 to 1e9.")
    return value


divisor = click.option(
    "--divisor",
    type=float,
    callback=_finite,
    help="What Darknet's inputs are divided by. The default is 255 for images, and otherwise 1.",
)


@click.command()
@click.argument("run", type=PATH)
@click.option(
    "--format", type=click.Choice(["onnx", "darknet", "npz", "safetensors", "peft"]), required=True
)
@click.option(
    "-o",
    "--out",
    type=PATH,
    required=True,
    help="The file to write. For Darknet, omit the suffix. For PEFT or from_pretrained, a folder.",
)
@which
@click.option("--force", is_flag=True, help="Overwrite existing files.")
@click.option("--padded", is_flag=True, help="For ONNX: let a batch mix sequence lengths.")
@click.option("--keep-batchnorm", is_flag=True, help="For npz: keep batchnorms, to train further.")
@click.option("--old-header", is_flag=True, help="For Darknet: write the header of version 0.1.")
@divisor
@plugin
def export(**options: Any) -> None:
    """Write a run's model for ONNX Runtime, Darknet, PyTorch or PEFT.

    RUN may also be a model's file, or one of the run's checkpoints.
    """
    from hpcdl.export import formats

    for name, format in FORMAT_OF.items():
        if options[name] and options["format"] != format:
            raise click.UsageError(f"--{name.replace('_', '-')} is for --format {format} only.")
    click.echo(f"Wrote {', '.join(map(str, formats.export(**options)))}.")


@import_group.command()
@click.argument("cfg", type=PATH)
@click.argument("weights", type=PATH, required=False)
@click.option("-o", "--out", type=PATH, required=True, help="The folder to create.")
@click.option(
    "--names",
    type=PATH,
    help="A file with one class per line. The default is the cfg's .names file.",
)
@click.option(
    "--like", type=PATH, metavar="DATASET", help="Use this dataset's shape, classes and columns."
)
@click.option("--partial", is_flag=True, help="Allow weights for only the first layers.")
@divisor
@encoding
def darknet(out: Path, weights: Path | None, **options: Any) -> None:
    """Convert a Darknet network to a config and a model.

    Give the new folder as RUN to evaluate, predict, inspect, export and --init-from.
    """
    from hpcdl.export.darknet.reading import import_darknet

    click.echo("\n".join(import_darknet(out=out, weights=weights, **options)))
    click.echo(f"Wrote {out / 'config.toml'}{f' and the model in {out}' if weights else ''}.")
