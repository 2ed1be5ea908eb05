"""Tasks: a loss, a way to decode outputs, and metrics that merge exactly across ranks."""

from hpcdl.tasks.base import Metrics, Task
from hpcdl.tasks.classify import Classify
from hpcdl.tasks.regress import Regress
from hpcdl.tasks.transcribe import Transcribe

__all__ = ["Classify", "Metrics", "Regress", "Task", "Transcribe"]
