"""The command `hpcdl import`, with one subcommand for each file format."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from hpcdl.cli.options import PATH, StrictGroup, encoding, stacked

POSITIVE = click.FloatRange(0, 1e6, min_open=True)

files = click.argument("files", type=PATH, nargs=-1, required=True)


def _accept_warnings(context: click.Context, option: object, is_given: bool) -> None:
    from hpcdl.data.import_report import accepts_warnings

    token = accepts_warnings.set(is_given)
    context.call_on_close(lambda: accepts_warnings.reset(token))


output = stacked(
    click.option("-o", "--out", type=PATH, required=True, help="The new dataset's folder."),
    click.option(
        "--accept-warnings",
        is_flag=True,
        callback=_accept_warnings,
        expose_value=False,
        help="Import what may spoil a score, and record a warning instead of refusing.",
    ),
)
allow_missing = click.option(
    "--allow-missing", is_flag=True, help="Accept missing labels, and do not count them."
)


def task(*more: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return click.option(
        "--task",
        type=click.Choice(["classify", "regress", *more]),
        help="The task. By default, text and whole numbers that repeat are classes.",
    )


no_labels = click.option(
    "--no-labels", is_flag=True, help="Import only the inputs, for `hpcdl predict`."
)
skip_bad = click.option(
    "--skip-bad", is_flag=True, help="Skip and list bad files, instead of stopping."
)
group = click.option(
    "--group",
    metavar="REGEX",
    help="A pattern whose first group matches the subject in a file's name.",
)
unit = click.option("--unit", help="The unit of the inputs, overriding the files' own.")
trim_wake = click.option(
    "--trim-wake",
    type=click.IntRange(min=0),
    metavar="STEPS",
    help="Keep only this many steps before the first sleep and after the last.",
)


@click.group("import", cls=StrictGroup, context_settings={"show_default": True})
def import_group() -> None:
    """Turn files into a sharded dataset."""


@contextmanager
def _importing(out: Path, skip_bad: bool = False) -> Iterator[Any]:
    """Show a progress bar during an import, and then describe the new dataset."""
    from hpcdl.data.importers.common import Watcher
    from hpcdl.monitor.console import Console
    from hpcdl.study.inspection import inspect_dataset
    from hpcdl.text import printable

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinding removes partial output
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
    """Import MNIST's IDX format, plain or gzipped."""
    from hpcdl.data.importers.idx import import_idx

    with _importing(out) as watcher:
        import_idx(images, labels, out, task, watcher)


_array_options = stacked(
    files,
    output,
    click.option("--x", default="x", metavar="KEY", help="The name of the array of inputs."),
    click.option(
        "--y",
        default=["y"],
        multiple=True,
        metavar="KEY",
        help="The name of the array of labels. Repeat it for several targets.",
    ),
    click.option("--sequence", is_flag=True, help="Import each file as one recording."),
    click.option(
        "--transpose", is_flag=True, help="The inputs have their samples on the last axis."
    ),
    click.option("--weight", metavar="KEY", help="The array of weights for the training loss."),
    group,
    trim_wake,
    unit,
    task("multilabel", "segment"),
    allow_missing,
    no_labels,
    skip_bad,
)


def _import_arrays(
    opener: Any, files: tuple[Path, ...], out: Path, no_labels: bool, skip_bad: bool, **options: Any
) -> None:
    from hpcdl.data.importers.arrays import ArrayOptions, import_arrays

    if no_labels:
        options["y"] = None
    with _importing(out, skip_bad) as watcher:
        import_arrays(files, out, opener, ArrayOptions(**options), watcher)


@import_group.command()
@_array_options
def npz(**options: Any) -> None:
    """Import NumPy archives, whose first axis is the sample or step."""
    from hpcdl.data.importers.npz import open_npz

    _import_arrays(open_npz, **options)


@import_group.command()
@_array_options
def hdf5(**options: Any) -> None:
    """Import HDF5, MATLAB 7.3 or netCDF-4 files. A table's column is PATH:COLUMN."""
    from hpcdl.data.importers.hdf5 import open_hdf5

    _import_arrays(open_hdf5, **options)


@import_group.command()
@click.argument("file", type=PATH)
@output
@click.option(
    "--label",
    "labels",
    multiple=True,
    metavar="COLUMN",
    help="The column of labels. Repeat it for several targets.",
)
@click.option("--drop", multiple=True, metavar="COLUMN", help="A column to leave out.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="An input that looks like an ID.")
@click.option("--group", metavar="COLUMN", help="The column that names the subject.")
@click.option(
    "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if the file is ambiguous."
)
@click.option(
    "--categorical", multiple=True, metavar="COLUMN", help="An input column to one-hot encode."
)
@click.option("--weight", metavar="COLUMN", help="The column of weights for the training loss.")
@click.option(
    "--separator", metavar="CHARACTER", help="The character between several labels in one cell."
)
@task("multilabel")
@allow_missing
@no_labels
@encoding
def csv(file: Path, out: Path, no_labels: bool, **options: Any) -> None:
    """Import a table that has a header and one sample in each row."""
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
@click.option("--size", callback=_size, metavar="N|WxH", help="Scale and centre-crop to this size.")
@click.option("--grey", is_flag=True, help="Store one channel instead of red, green and blue.")
@click.option("--deep", is_flag=True, help="Keep all levels of 16-bit grey images, as float32.")
@click.option("--masks", type=PATH, metavar="FOLDER", help="Segmentation masks, matched by name.")
@click.option(
    "--ignore", metavar="CLASS", help="A class in the masks that is not scored, such as 255."
)
@no_labels
@skip_bad
def images(
    paths: tuple[Path, ...], out: Path, no_labels: bool, skip_bad: bool, **options: Any
) -> None:
    """Import images with their classes or masks.

    Give a folder with one subfolder per class, a folder with --masks, or CIFAR-10's binary files.
    """
    from hpcdl.data.importers.images import import_images

    with _importing(out, skip_bad) as watcher:
        import_images(paths, out, labelled=not no_labels, watcher=watcher, **options)


@import_group.command()
@click.argument("manifest", type=PATH)
@output
@click.option(
    "--rate",
    type=click.IntRange(1000, 384_000),
    help="The sampling rate to resample to, in Hz.  [default: 16000, or the first file's if lower]",
)
@click.option(
    "--features",
    type=click.Choice(["log-mel", "mfcc"]),
    default="log-mel",
    help="The features to compute.",
)
@click.option("--bands", type=click.IntRange(1, 512), default=40, help="The number of mel bands.")
@click.option("--coefficients", type=click.IntRange(1), default=13, help="The number of MFCCs.")
@click.option(
    "--frame-ms",
    type=click.FloatRange(1, 1000),
    default=25.0,
    help="The length of a frame, in milliseconds.",
)
@click.option(
    "--hop-ms",
    type=click.FloatRange(1, 1000),
    default=10.0,
    help="The time between frames, in milliseconds.",
)
@no_labels
@skip_bad
@encoding
def audio(
    manifest: Path, out: Path, rate: int | None, no_labels: bool, skip_bad: bool, **settings: Any
) -> None:
    """Import WAV or FLAC files that a table lists.

    The table has the columns path, text and optionally speaker.
    """
    from hpcdl.data.import_report import ImportReport
    from hpcdl.data.importers.audio import import_audio, read_manifest
    from hpcdl.data.preprocessing import AudioSettings

    report = ImportReport()
    with _importing(out, skip_bad) as watcher:
        utterances = read_manifest(manifest, not no_labels, report)
        import_audio(utterances, out, AudioSettings(rate or 0, **settings), watcher, report)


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
    help="A channel to read. The first LABEL that a file has is used, and NAME renames it. "
    "Repeat it for more channels.  [default: the first EEG]",
)
@click.option(
    "--rate", type=POSITIVE, default=100.0, help="The sampling rate to resample to, in Hz."
)
@click.option(
    "--window",
    "window_seconds",
    type=POSITIVE,
    default=30.0,
    help="The length of a window, in seconds.",
)
@click.option(
    "--hypnogram",
    "hypnograms",
    type=PATH,
    multiple=True,
    help="An EDF+ file, table or list of stages. Give one per file if names do not pair them.",
)
@click.option(
    "--stage-seconds",
    type=POSITIVE,
    default=30.0,
    help="The duration of each line in a list of stages.",
)
@click.option(
    "--map",
    "label_changes",
    multiple=True,
    metavar="ANNOTATION=CLASS",
    callback=_label_changes,
    help="Map an annotation to a class. An empty class is not scored.",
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
    """Import EDF or EDF+ recordings with their hypnograms."""
    from hpcdl.data.importers.edf import EdfOptions, import_edf

    with _importing(out, skip_bad) as watcher:
        import_edf(files, out, EdfOptions(labelled=not no_labels, **options), watcher)
