"""Each rank's reader of training batches."""

from typing import Any

from hpcdl.config import SettingError
from hpcdl.data.batchers.base import Batch, Batcher
from hpcdl.data.batchers.samples import SampleBatcher, UtteranceBatcher
from hpcdl.data.batchers.windows import WindowBatcher
from hpcdl.data.manifest import Kind

__all__ = ["BATCHERS", "Batch", "Batcher", "choose_batcher"]

BATCHERS: dict[str, type[Batcher[Any]]] = {
    "samples": SampleBatcher,
    "recordings": WindowBatcher,
    "stream": WindowBatcher,
    "utterances": UtteranceBatcher,
}


def choose_batcher(wanted: str, kind: Kind) -> str:
    """Resolves the key batch.batcher."""
    if wanted == "auto":
        return kind
    if BATCHERS[wanted] is not BATCHERS[kind]:
        cure = "Import it with --sequence." if kind == "samples" else "Remove the key."
        raise SettingError("batch.batcher", f'is "{wanted}", but the dataset holds {kind}. {cure}')
    return wanted
