"""`hpcdl import`."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, TakesDataOnce, encoding, stacked

POSITIVE = click.FloatRange(0, 1e6, min_open=True)

files = click.argument("files", type=PATH, nargs=-1, required=True)
output = click.option("-o", "--out", type=PATH, required=True, help="The new dataset's folder.")
allow_missing = click.option(
    "--allow-missing", is_flag=True, help="Labels may be missing, and then do not count."
)


def task(*more: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--task",
        type=click.Choice(["classify", "regress", *more]),
        help="By default, text and whole numbers that repeat are classes.",
    )


no_labels = click.option("--no-labels", is_flag=True, help="Inputs alone, for `hpcdl predict`.")
skip_bad = click.option(
    "--skip-bad", is_flag=True, help="Name and leave out files that do not fit."
)
group = click.option(
    "--group", metavar="REGEX", help="Its first group finds the subject in a file's name."
)
unit = click.option("--unit", help="Of the inputs, in place of what the files say.")
trim_wake = click.option(
    "--trim-wake",
    type=click.IntRange(min=0),
    metavar="STEPS",
    help="Keep only so many steps before the first sleep and after the last.",
)


@click.group("import", context_settings={"show_default": True})
def import_group() -> None:
    """Turn files into a sharded dataset."""


import_group.command_class = TakesDataOnce


@contextmanager
def _importing(out: Path, skip_bad: bool = False) -> Iterator[Any]:
    """Shows a progress bar, and then what was made."""
    from hpcdl.data.importers.common import Watcher
    from hpcdl.monitor.console import Console
    from hpcdl.study.inspection import inspect_dataset
    from hpcdl.text import printable

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, which removes the draft
    with Console() as console:

        def skipped(cause: str) -> None:
            console.line(printable(f"Skipped: {cause}"))

        yield Watcher(lambda share: console.bar(share, "importing"), skipped if skip_bad else None)
    click.echo("\n".join(inspect_dataset(out)[1]))


@import_group.command()
@click.argument("images", type=PATH)
@click.argument("labels", type=PATH)
@output
@task()
def idx(images: Path, labels: Path, out: Path, task: Any) -> None:
    """MNIST's format, plain or gzipped."""
    from hpcdl.data.importers.idx import import_idx

    with _importing(out) as watcher:
        import_idx(images, labels, out, task, watcher)


_array_options = stacked(
    files,
    output,
    click.option("--x", default="x", metavar="KEY", help="The inputs, in any letter case."),
    click.option(
        "--y",
        default=["y"],
        multiple=True,
        metavar="KEY",
        help="The labels. Repeat it for several targets.",
    ),
    click.option("--sequence", is_flag=True, help="Each file is one recording."),
    click.option("--transpose", is_flag=True, help="The inputs have the samples last."),
    click.option("--weight", metavar="KEY", help="Each sample's, in the training loss."),
    *(group, trim_wake, unit, task("multilabel", "segment")),
    *(allow_missing, no_labels, skip_bad),
)


def _import_arrays(
    opener: Any, files: tuple[Path, ...], out: Path, no_labels: bool, skip_bad: bool, **options: Any
) -> None:
    from hpcdl.data.importers.arrays import ArrayOptions, import_arrays

    options |= {"y": None} if no_labels else {}
    with _importing(out, skip_bad) as watcher:
        import_arrays(files, out, opener, ArrayOptions(**options), watcher)


@import_group.command()
@_array_options
def npz(**options: Any) -> None:
    """NumPy archives whose first axis is the sample or step."""
    from hpcdl.data.importers.npz import open_npz

    _import_arrays(open_npz, **options)


@import_group.command()
@_array_options
def hdf5(**options: Any) -> None:
    """Arrays in HDF5, MATLAB 7.3 or netCDF-4 files. A table's column is PATH:COLUMN."""
    from hpcdl.data.importers.hdf5 import open_hdf5

    _import_arrays(open_hdf5, **options)


@import_group.command()
@click.argument("file", type=PATH)
@output
@click.option(
    "--label", "labels", multiple=True, metavar="COLUMN", help="Repeat it for several targets."
)
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column that is no feature.")
@click.option("--group", metavar="COLUMN", help="The column that names the subject.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Where the file leaves it unclear.")
@click.option(
    "--categorical", multiple=True, metavar="COLUMN", help="An input of codes or of many words."
)
@click.option("--weight", metavar="COLUMN", help="Each sample's, in the training loss.")
@click.option("--separator", metavar="CHARACTER", help="Between several labels in one cell.")
@task("multilabel")
@allow_missing
@no_labels
@encoding
def csv(file: Path, out: Path, no_labels: bool, **options: Any) -> None:
    """A table with a header, and one sample in each row."""
    from hpcdl.data.importers.csv import import_csv

    if bool(options["labels"]) == no_labels:
        raise click.UsageError("Give either --label COLUMN or --no-labels.")
    with _importing(out) as watcher:
        import_csv(file, out, watcher=watcher, **options)


def _size(context: object, option: object, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", text.lower())):
        raise click.BadParameter(f"{text!r} is not a size such as 32 or 64x48.")
    return int(sides[2] or sides[1]), int(sides[1])


@import_group.command()
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="FOLDER|FILE.bin...")
@output
@click.option("--size", callback=_size, metavar="N|WxH", help="Scale, and crop the centre.")
@click.option("--grey", is_flag=True, help="One channel instead of red, green and blue.")
@click.option("--deep", is_flag=True, help="Keep all levels of 16-bit greys, as float32.")
@click.option("--masks", type=PATH, metavar="FOLDER", help="With a mask for each image, by name.")
@click.option("--ignore", metavar="CLASS", help="Of the masks, such as 255. It is not scored.")
@no_labels
@skip_bad
def images(
    paths: tuple[Path, ...], out: Path, no_labels: bool, skip_bad: bool, **options: Any
) -> None:
    """A folder with a subfolder of images per class, or with masks, or CIFAR-10's binary files."""
    from hpcdl.data.importers.images import import_images

    with _importing(out, skip_bad) as watcher:
        import_images(paths, out, labelled=not no_labels, watcher=watcher, **options)


@import_group.command()
@click.argument("manifest", type=PATH)
@output
@click.option(
    "--rate",
    type=click.IntRange(1000, 384_000),
    help="In Hz.  [default: 16000, or the first file's if lower]",
)
@click.option("--features", type=click.Choice(["log-mel", "mfcc"]), default="log-mel")
@click.option("--bands", type=click.IntRange(1, 512), default=40, help="Of the mel scale.")
@click.option("--coefficients", type=click.IntRange(1), default=13, help="Of MFCC.")
@click.option("--frame-ms", type=click.FloatRange(1, 1000), default=25.0, help="A frame's length.")
@click.option("--hop-ms", type=click.FloatRange(1, 1000), default=10.0, help="Between frames.")
@no_labels
@skip_bad
@encoding
def audio(
    manifest: Path, out: Path, rate: int | None, no_labels: bool, skip_bad: bool, **settings: Any
) -> None:
    """WAV or FLAC files, from a table with the columns path, text and perhaps speaker."""
    from hpcdl.data.account import Account
    from hpcdl.data.importers.audio import import_audio, read_manifest
    from hpcdl.data.preprocessing import AudioSettings

    with _importing(out, skip_bad) as watcher:
        utterances = read_manifest(manifest, not no_labels, account := Account())
        import_audio(utterances, out, AudioSettings(rate or 0, **settings), watcher, account)


def _label_changes(context: object, option: object, pairs: tuple[str, ...]) -> dict[str, str]:
    if odd := [pair for pair in pairs if "=" not in pair]:
        raise click.BadParameter(f"{odd[0]!r} is not ANNOTATION=CLASS.")
    return {text: name.strip() for text, _, name in (pair.rpartition("=") for pair in pairs)}


@import_group.command()
@files
@output
@click.option(
    "--channel",
    "channels",
    multiple=True,
    metavar="LABEL[|LABEL...][=NAME]",
    help="Repeat it for several. "
    "The first LABEL that a file has is read, and NAME renames it.  [default: the first EEG]",
)
@click.option("--rate", type=POSITIVE, default=100.0, help="In Hz.")
@click.option("--window", "window_seconds", type=POSITIVE, default=30.0, help="In seconds.")
@click.option(
    "--hypnogram",
    "hypnograms",
    type=PATH,
    multiple=True,
    help="EDF+, a table or a list of stages. One per file, where names do not pair them.",
)
@click.option("--stage-seconds", type=POSITIVE, default=30.0, help="Of each line in such a list.")
@click.option(
    "--map",
    "label_changes",
    multiple=True,
    metavar="ANNOTATION=CLASS",
    callback=_label_changes,
    help="Change the label map. An empty class is not scored.",
)
@group
@trim_wake
@unit
@no_labels
@skip_bad
@encoding
def edf(
    files: tuple[Path, ...], out: Path, no_labels: bool, skip_bad: bool, **options: Any
) -> None:
    """EDF or EDF+ signals with their hypnograms, one recording each."""
    from hpcdl.data.importers.edf import EdfOptions, import_edf

    with _importing(out, skip_bad) as watcher:
        import_edf(files, out, EdfOptions(labelled=not no_labels, **options), watcher)
