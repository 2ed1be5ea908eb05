"""`hpcdl export`: a run's model in a format that other tools read."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from hpcdl.checkpoint.model import Model
from hpcdl.checkpoint.run_dir import find_model
from hpcdl.config import SettingError
from hpcdl.errors import UserError
from hpcdl.export.darknet.writing import darknet_files
from hpcdl.export.folding import folded
from hpcdl.export.npz import npz_files, save_safetensors
from hpcdl.export.onnx import onnx_file
from hpcdl.files import PathLike, explained, written_whole
from hpcdl.native.stored import load_model

Contents: TypeAlias = bytes | Callable[[Path], None]  # or a function that writes them


def export(
    run: PathLike,
    format: Literal["onnx", "darknet", "npz", "safetensors", "peft"],
    out: PathLike,
    which: str = "best",
    force: bool = False,
    padded: bool = False,
    keep_batchnorm: bool = False,
    divisor: float | None = None,
    old_header: bool = False,
) -> list[Path]:
    """Writes a run's model in a format that other tools read. docs/export.md has the details.

    Args:
        run: A run's folder, a model's file, or a checkpoint.
        format: The format to write.
        out: The file to write. For Darknet it is the name of the files without their suffixes,
            and for PEFT a folder. For a Transformers model as safetensors, a name without that
            suffix is a folder, which `from_pretrained` loads.
        which: The run's "best" or "final" model.
        force: Whether to overwrite existing files.
        padded: For ONNX, adds an input of lengths, so that a batch may mix sequence lengths.
        keep_batchnorm: For npz, keeps batchnorms unfolded, so that training can continue.
        divisor: For Darknet, what its inputs are divided by. The default is 255 for images, else 1.
        old_header: For Darknet, writes the header of version 0.1, with a 32-bit sample count.

    Returns:
        The files that were written.

    Raises:
        UserError: If the model cannot be read, the format cannot express it, or a file exists
            and `force` is not set. No file is written in that case.
    """
    out = Path(out)
    model = load_model(source := find_model(Path(run), which))
    if out.name in ("", "..") and format != "peft" and not _is_pretrained_folder(model, out):
        raise UserError(f"{out} is a folder. Give a file's name, as in {out / 'model'}.")
    if model.spec.module and (padded or format in ("npz", "darknet")):
        raise UserError(
            f"{source} is a PyTorch model, and {'--padded' if padded else format} is for hpcdl's "
            "own layers. Use --format safetensors, or plain onnx."
        )
    skips_folding = keep_batchnorm or model.spec.module or format == "safetensors"
    model = model if skips_folding else folded(model)
    if padded and model.spec.schema.kind == "samples":
        raise UserError(f"--padded is for sequences, but {source} takes separate samples.")
    files: Mapping[Path, Contents]
    try:
        if format == "onnx":
            files = {out: onnx_file(model, padded)}
        elif format == "safetensors":
            files = _safetensors_files(model, out)
        elif format == "peft":
            from hpcdl.torch.export import adapter_files

            files = {out / name: data for name, data in adapter_files(model).items()}
        elif format == "npz":
            paths = out, _sibling(out, ".json", instead_of=(".npz",))
            files = dict(zip(paths, npz_files(model), strict=True))
        elif format == "darknet":
            parts = darknet_files(model, divisor, old_header).items()
            files = {_sibling(out, suffix, (".cfg", ".weights")): data for suffix, data in parts}
        else:
            raise UserError(
                f"{format!r} is not a format. Choose onnx, safetensors, peft, darknet or npz."
            )
    except SettingError as error:
        raise error.located(source, {}) from error
    _write(files, force)
    return list(files)


def _is_pretrained_folder(model: Model, out: Path) -> bool:
    return bool(model.spec.module and model.spec.module.config) and out.suffix != ".safetensors"


def _safetensors_files(model: Model, out: Path) -> dict[Path, Contents]:
    if not (model.spec.module and _is_pretrained_folder(model, out)):
        return {out: partial(save_safetensors, model)}
    config = json.dumps(model.spec.module.config, indent=2, sort_keys=True).encode()
    return {
        out / "model.safetensors": partial(save_safetensors, model),
        out / "config.json": config,
    }


def _sibling(path: Path, suffix: str, instead_of: tuple[str, ...]) -> Path:
    """Replaces a suffix in `instead_of`. Any other is part of the name, as in model-1.5."""
    return path.with_name((path.stem if path.suffix.lower() in instead_of else path.name) + suffix)


def _write(files: Mapping[Path, Contents], force: bool) -> None:
    """No file appears until all are written."""
    for path in files:
        with explained("write", path):
            if path.is_dir():
                raise UserError(f"{path} is a folder. Give a file's name.")
            if path.exists() and not force:
                raise UserError(f"{path} already exists. Choose another name, or give --force.")
    with ExitStack() as drafts:
        for path, data in files.items():
            draft = drafts.enter_context(written_whole(path))
            draft.write_bytes(data) if isinstance(data, bytes) else data(draft)
