"""Augmentation of normalised inputs, so that what is shifted in or masked is the mean, 0."""

import numpy as np

from hpcdl.backends.base import HostArray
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
    images: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    shifts = random.integers(-settings.shift, settings.shift + 1, (len(images), 2)).tolist()
    flips = (random.random(len(images)) < 0.5) & settings.flip
    for image, shift, flip in zip(images, shifts, flips, strict=True):
        original = (image[:, ::-1] if flip else image).copy()
        target, source = zip(*map(_overlap, shift, image.shape), strict=True)
        image[...] = 0
        image[target] = original[source]


def _overlap(shift: int, size: int) -> tuple[slice, slice]:
    kept = max(size - abs(shift), 0)
    front, back = slice(0, kept), slice(size - kept, size)
    return (back, front) if shift > 0 else (front, back)


def mask_spectrum(
    frames: HostArray, settings: AugmentSettings, random: np.random.Generator
) -> None:
    """SpecAugment's masks. One in time covers at most a fifth of a short utterance."""
    for axis, count, widest in (
        (frames, settings.time_masks, min(settings.time_mask_width, len(frames) // 5)),
        (frames.T, settings.frequency_masks, min(settings.frequency_mask_width, frames.shape[1])),
    ):
        for width in random.integers(widest + 1, size=count):
            start = random.integers(len(axis) - width + 1)
            axis[start : start + width] = 0


def shift_signal(padded: HostArray, samples: int) -> HostArray:
    """Steps of [samples][channels], given with one more on each side, moved later by `samples`."""
    steps, size, *channels = padded.shape
    signal = padded.reshape(-1, *channels)[size - samples :][: (steps - 2) * size]
    return signal.reshape(steps - 2, size, *channels)
