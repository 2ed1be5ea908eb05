"""Epoch plans. They hold indices only, so the server and every worker can each work them out."""

from hpcdl.backends.base import HostArray
from hpcdl.config import Config
from hpcdl.data.plans.base import Plan
from hpcdl.data.plans.samples import SamplePlan, UtterancePlan
from hpcdl.data.plans.windows import WindowPlan

__all__ = ["Plan", "SamplePlan", "UtterancePlan", "WindowPlan", "plan_for"]


def plan_for(config: Config, items: int, lengths: HostArray, row_bytes: int) -> Plan:
    """`config.batch.batcher` must have been resolved."""
    batch, seed = config.batch, config.train.seed
    if batch.batcher == "samples":
        return SamplePlan(items, row_bytes, batch.size, seed)
    if batch.batcher == "utterances":
        return UtterancePlan(lengths, row_bytes, batch.size, seed)
    segment = batch.segment if batch.batcher == "recordings" else None
    return WindowPlan(
        lengths, row_bytes, batch.size, batch.length, segment, seed, config.augment.skip
    )
