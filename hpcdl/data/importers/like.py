"""Imports new, unlabelled files in the same way as a model's training data."""

from collections.abc import Sequence
from pathlib import Path

from hpcdl.data.alignment import channel_key, input_names
from hpcdl.data.importers.arrays import ArrayOptions, import_arrays
from hpcdl.data.importers.audio import Utterance, import_audio, read_manifest
from hpcdl.data.importers.csv import import_csv
from hpcdl.data.importers.edf import EdfOptions, import_edf
from hpcdl.data.importers.hdf5 import open_hdf5
from hpcdl.data.importers.images import import_images
from hpcdl.data.importers.npz import open_npz
from hpcdl.data.importers.table import TABLES
from hpcdl.data.manifest import Schema
from hpcdl.data.preprocessing import ArraySettings, AudioSettings, EdfSettings, ImageSettings
from hpcdl.errors import UserError

HDF5 = {".h5", ".hdf5", ".mat", ".nc"}


def import_like(schema: Schema, path: Path, out: Path, channels: Sequence[str] = ()) -> None:
    """Import a file without labels, so that a model can predict on it.

    Args:
        schema: The schema of the model's training data.
        path: The file, or a folder of images.
        out: The new dataset's folder.
        channels: The EDF channels to read instead of the model's own. A model that was trained on
            arrays needs them.

    Raises:
        UserError: If the file is unreadable, or the model's inputs cannot be made from it.
    """
    suffix, settings, shape = path.suffix.lower(), schema.preprocessing, schema.shape
    if isinstance(settings, AudioSettings):
        utterances = read_manifest(path, labelled=False) if suffix in TABLES else [Utterance(path)]
        import_audio(utterances, out, settings)
    elif (suffix == ".npz" or suffix in HDF5) and schema.kind != "utterances":
        arrays = settings if isinstance(settings, ArraySettings) else ArraySettings("x")
        options = ArrayOptions(
            arrays.key, None, schema.kind == "recordings", transpose=arrays.transpose
        )
        import_arrays([path], out, open_npz if suffix == ".npz" else open_hdf5, options)
    elif suffix == ".edf" and isinstance(settings, EdfSettings | ArraySettings) and settings.rate:
        channels = _edf_channels(schema, path, channels)
        window_seconds = shape[0] / settings.rate
        import_edf([path], out, EdfOptions(channels, settings.rate, window_seconds, labelled=False))
    elif suffix in TABLES and schema.kind == "samples":
        offsets, coded = (
            dict(zip(schema.features, schema.offsets, strict=False)),
            [*schema.categories],
        )
        import_csv(path, out, (), features=schema.columns, categorical=coded, offsets=offsets)
    elif schema.kind == "samples" and len(shape) > 1 and shape[2:] in ((), (3,)):
        deep = isinstance(settings, ImageSettings) and settings.deep
        import_images([path], out, (shape[0], shape[1]), len(shape) == 2, labelled=False, deep=deep)
    else:
        raise UserError(
            f"the model takes {schema.kind} of shape {list(shape)}, and cannot make them from "
            f"{path}. Give a dataset, or a file of the kind that it was trained on."
        )


def _edf_channels(schema: Schema, path: Path, channels: Sequence[str]) -> Sequence[str]:
    """Return the channels to read, renamed to the model's if other ones stand in for them."""
    if isinstance(settings := schema.preprocessing, EdfSettings):
        channels = channels or settings.wanted or settings.channels
    if not channels:
        raise UserError(f"the model does not know which channel of {path} to use. Give --channel.")
    trained = input_names(schema)
    given = {channel_key(each.rpartition("=")[2].partition("|")[0]) for each in channels}
    if len(trained) != len(channels) or set(map(channel_key, trained)) == given:
        return channels
    pairs = zip(channels, trained, strict=True)
    return [channel if "=" in channel else f"{channel}={name}" for channel, name in pairs]
