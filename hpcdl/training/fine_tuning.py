"""What a run takes over from the model of --init-from, beside its weights."""

from dataclasses import replace

import numpy as np

from hpcdl.checkpoint.model import ModelSpec
from hpcdl.data.alignment import Mismatch, align
from hpcdl.data.scaling import Scaling
from hpcdl.native.backends.base import HostArray

FAR = 10  # deviations, or times the deviation


def inherited(spec: ModelSpec, source: ModelSpec) -> tuple[ModelSpec, list[str]]:
    """With what to tell the user. The targets' scale is always the new data's own."""
    spec = spec.ordered_like(source)
    ours, theirs = spec.input_scaling, source.input_scaling
    if spec.schema.shape != source.schema.shape:
        return spec, []
    try:
        shift = align("the training data", spec.schema, source.schema, labelled=False).shift
    except Mismatch as mismatch:
        return spec, [f"The inputs differ, and get their own normalisation: {mismatch.fact}"]
    if ours.per_sequence or theirs.per_sequence:
        return spec, []
    if shift is not None:  # that model's statistics are of values with other offsets
        mean, deviation = np.broadcast_arrays(theirs.mean - shift, theirs.deviation)
        theirs = replace(theirs, mean=mean.astype(np.float32), deviation=deviation.copy())
    notices = ["The inputs keep that model's normalisation."]
    if (is_far := _is_far(ours, theirs)).any():
        mean, deviation = (
            np.where(is_far, getattr(ours, name), getattr(theirs, name))
            for name in ("mean", "deviation")
        )
        theirs = replace(theirs, mean=mean, deviation=deviation)
        notices[0] += f" {is_far.sum():,} of them are on another scale now, and get their own."
    return replace(spec, input_scaling=replace(theirs, clip=ours.clip or theirs.clip)), notices


def _is_far(ours: Scaling, theirs: Scaling) -> HostArray:
    """Only of fitted ones, which have a mean. A deviation of 1 marks a constant input."""
    is_fitted = ours.mean.any() and theirs.mean.any()
    ratio = np.where(
        (ours.deviation == 1) | (theirs.deviation == 1), 1, ours.deviation / theirs.deviation
    )
    is_moved = np.abs(ours.mean - theirs.mean) > FAR * theirs.deviation
    return np.asarray(is_fitted & (is_moved | (ratio > FAR) | (ratio < 1 / FAR)))
