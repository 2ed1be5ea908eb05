"""The random draws of augmentation. What is shifted in or masked is the mean, 0."""

import numpy as np

from hpcdl.backends.base import HostArray, Pick
from hpcdl.config import AugmentSettings, SettingError
from hpcdl.data.manifest import Schema


def check_augmentation(settings: AugmentSettings, schema: Schema) -> None:
    is_image = schema.kind == "samples" and len(schema.shape) in (2, 3)
    needs = {
        ("shift", "flip"): (is_image, "images"),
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


def shift_and_flip(
    table: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    """Draws each image's move into a table of picks."""
    shifts = random.integers(-settings.shift, settings.shift + 1, (len(table), 2))
    table[:, Pick.DOWN : Pick.RIGHT + 1] = shifts
    table[:, Pick.FLIP] = (random.random(len(table)) < 0.5) & settings.flip


def mask_spectrum(
    sources: HostArray, deviation: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    """SpecAugment's masks, on one utterance's source of each frame and deviation of each band.

    One in time covers at most a fifth of a short utterance.
    """
    frames, bands = len(sources) // 5, len(deviation)
    for axis, masked, count, widest in (
        (sources, -1, settings.time_masks, min(settings.time_mask_width, frames)),
        (deviation, np.inf, settings.frequency_masks, min(settings.frequency_mask_width, bands)),
    ):
        for width in random.integers(widest + 1, size=count):
            start = random.integers(len(axis) - width + 1)
            axis[start : start + width] = masked
