"""`hpcdl import`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH

output = click.option("-o", "--out", type=PATH, required=True, help="The new dataset's folder.")
task = click.option(
    "--task",
    type=click.Choice(["classify", "regress"]),
    help="By default, text and whole numbers that repeat are classes.",
)
no_labels = click.option("--no-labels", is_flag=True, help="Inputs alone, for `hpcdl predict`.")


@click.group("import")
def import_group() -> None:
    """Turn files into a sharded dataset."""


@contextmanager
def _importing(out: Path) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar, and then what was made."""
    import signal
    import sys

    from hpcdl.run.display import Display
    from hpcdl.study.inspection import inspect_dataset

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, which removes the draft
    with Display() as display:
        yield lambda share: display.bar(share, "importing")
    click.echo("\n".join(inspect_dataset(out)[1]))


@import_group.command()
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@output
@task
def idx(images: Path, labels: Path, out: Path, task: Any) -> None:
    """MNIST's format, plain or gzipped."""
    from hpcdl.data.importers.idx import import_idx

    with _importing(out) as progress:
        import_idx(images, labels, out, task, progress)


@import_group.command()
@click.argument("files", type=PATH, nargs=-1, required=True)
@output
@click.option("--x", default="x", metavar="KEY", help="The inputs' array.  [default: x or X]")
@click.option("--y", default="y", metavar="KEY", help="The labels' array.  [default: y or Y]")
@click.option(
    "--group", metavar="REGEX", help="Its first group finds the subject in a file's name."
)
@task
@no_labels
def npz(
    files: tuple[Path, ...], out: Path, x: str, y: str, group: str, task: Any, no_labels: bool
) -> None:
    """NumPy archives whose first axis is the sample."""
    from hpcdl.data.importers.npz import import_npz

    with _importing(out) as progress:
        import_npz(files, out, x, None if no_labels else y, group, task, progress)


@import_group.command()
@click.argument("file", type=PATH)
@output
@click.option("--label", multiple=True, metavar="COLUMN", help="Repeat it for several targets.")
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column that is no feature.")
@click.option("--group", metavar="COLUMN", help="The column that names the subject.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where the file leaves it unclear.")
@task
@no_labels
def csv(
    file: Path,
    out: Path,
    label: tuple[str, ...],
    drop: tuple[str, ...],
    group: str | None,
    decimal: str | None,
    task: Any,
    no_labels: bool,
) -> None:
    """A table with a header, and one sample in each row."""
    from hpcdl.data.importers.csv import import_csv

    if bool(label) == no_labels:
        raise click.UsageError("Give either --label COLUMN or --no-labels.")
    with _importing(out) as progress:
        import_csv(file, out, label, drop, group, task, decimal, progress)
