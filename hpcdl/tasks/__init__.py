"""Tasks: a loss, a way to decode outputs, and metrics that merge exactly across ranks."""

from collections.abc import Sequence

from hpcdl.data.manifest import Schema, target_names
from hpcdl.data.scaling import Scaling
from hpcdl.tasks.base import Metrics, Task
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.multilabel import Multilabel
from hpcdl.tasks.regress import Regress
from hpcdl.tasks.segment import Segment
from hpcdl.tasks.transcribe import Transcribe

__all__ = [
    "Classify",
    "Metrics",
    "Multilabel",
    "Regress",
    "Segment",
    "Task",
    "Transcribe",
    "task_of",
]


def task_of(
    schema: Schema,
    target_scaling: Scaling,
    class_weights: Sequence[float] = (),
    beam: int = 1,
    longest_text: int = 1,
) -> Task:
    match schema.task:
        case "classify":
            return Classify(schema.classes, class_weights)
        case "segment":
            return Segment(schema.classes, schema.target_shape, class_weights)
        case "multilabel":
            return Multilabel(target_names(schema), len(schema.targets), class_weights)
        case "transcribe":
            return Transcribe(schema.classes, beam, longest_text)
    return Regress(target_scaling, target_names(schema))
