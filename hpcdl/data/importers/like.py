"""Imports new, unlabelled files the way that a model's training data was imported."""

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
    """`channels` replaces an EDF model's own, and is needed by one that was trained on arrays."""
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
        if isinstance(settings, EdfSettings):
            channels = channels or settings.wanted or settings.channels
        if not channels:
            raise UserError(
                f"the model does not know which channel of {path} to use. Give --channel."
            )
        own = input_names(schema)
        names = {channel_key(each.rpartition("=")[2].partition("|")[0]) for each in channels}
        if len(own) == len(channels) and {*map(channel_key, own)} != names:
            channels = [
                c if "=" in c else f"{c}={name}" for c, name in zip(channels, own, strict=True)
            ]
        import_edf(
            [path],
            out,
            EdfOptions(channels, settings.rate, shape[0] / settings.rate, labelled=False),
        )
    elif suffix in TABLES and schema.kind == "samples":
        import_csv(path, out, (), features=schema.columns, categorical=[*schema.categories])
    elif schema.kind == "samples" and len(shape) > 1 and shape[2:] in ((), (3,)):
        deep = isinstance(settings, ImageSettings) and settings.deep
        import_images([path], out, (shape[0], shape[1]), len(shape) == 2, labelled=False, deep=deep)
    else:
        raise UserError(
            f"the model takes {schema.kind} of shape {list(shape)}, and cannot make them from "
            f"{path}. Give a dataset, or a file of the kind that it was trained on."
        )
