"""Draws the random augmentation of each batch. Blanked inputs become 0, which is their mean."""

import numpy as np

from hpcdl.config import AugmentSettings, SettingError
from hpcdl.data import HostArray, Shape
from hpcdl.data.manifest import Schema
from hpcdl.native.backends.base import Pick
from hpcdl.native.backends.reference.batches import move_image


def check_augmentation(settings: AugmentSettings, schema: Schema) -> None:
    """Raise a SettingError for any augmentation that does not suit the dataset."""
    is_image = schema.kind == "samples" and len(schema.shape) in (2, 3)
    needs = {
        ("shift", "flip", "cutout"): (is_image, "images"),
        ("skip", "time_shift"): (schema.kind == "recordings", "recordings"),
        ("time_masks", "frequency_masks"): (schema.kind == "utterances", "utterances"),
    }
    for keys, (fits, data) in needs.items():
        for key in keys:
            if getattr(settings, key) and not fits:
                raise SettingError(
                    f"augment.{key}",
                    f"is for {data}, but the dataset holds {schema.kind} of shape "
                    f"{list(schema.shape)}. Remove it.",
                )
    if settings.shift and settings.shift >= max(schema.shape[:2]):
        raise SettingError(
            "augment.shift",
            f"is {settings.shift}, which could move all of an image of {list(schema.shape)} away.",
        )
    if settings.cutout and settings.cutout >= max(schema.shape[:2]):
        raise SettingError(
            "augment.cutout",
            f"is {settings.cutout}, which could blank out a whole image of {list(schema.shape)}.",
        )


def shift_and_flip(
    table: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    """Write a random shift and flip for each image into a table of picks."""
    shifts = random.integers(-settings.shift, settings.shift + 1, (len(table), 2))
    table[:, Pick.DOWN : Pick.RIGHT + 1] = shifts
    table[:, Pick.FLIP] = (random.random(len(table)) < 0.5) & settings.flip


def moves_targets(schema: Schema) -> bool:
    """Return whether the targets match the inputs pixel for pixel, and so must move with them."""
    return len(schema.shape) > 1 and schema.target_shape[:2] == schema.shape[:2]


def move_targets(y: HostArray, table: HostArray) -> None:
    """Shift and flip targets like their images. Pixels that are shifted in count as missing."""
    for target, move in zip(y, table[:, Pick.DOWN : Pick.CUT_TOP].tolist(), strict=True):
        down, right, flip = move
        move_image(target, down, right, flip, np.nan if y.dtype.kind == "f" else -1)


def cut_out(table: HostArray, side: int, image: Shape, random: np.random.Generator) -> None:
    """Write a square to blank out for each image, centred on a random pixel, into the table."""
    table[:, Pick.CUT_TOP : Pick.CUT_SIDE] = (
        random.integers(image, size=(len(table), 2)) - side // 2
    )
    table[:, Pick.CUT_SIDE] = side


def mask_spectrum(
    sources: HostArray, deviation: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    """Apply SpecAugment's masks to one utterance.

    A frame is masked by setting its source row to -1, and a band by making its deviation infinite.
    A time mask covers at most a fifth of the utterance.
    """
    frames, bands = len(sources) // 5, len(deviation)
    for axis, masked, count, widest in (
        (sources, -1, settings.time_masks, min(settings.time_mask_width, frames)),
        (deviation, np.inf, settings.frequency_masks, min(settings.frequency_mask_width, bands)),
    ):
        for width in random.integers(widest + 1, size=count):
            start = random.integers(len(axis) - width + 1)
            axis[start : start + width] = masked
