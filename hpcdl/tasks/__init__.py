"""Tasks: a loss, a way to decode outputs, and metrics that merge exactly across ranks."""

from hpcdl.data.manifest import Schema
from hpcdl.data.scaling import Scaling
from hpcdl.tasks.base import Metrics, Task
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.regress import Regress

__all__ = ["Metrics", "Task", "task_for"]


def task_for(schema: Schema, target_scaling: Scaling) -> Task:
    return Classify(schema.classes) if schema.task == "classify" else Regress(target_scaling)
