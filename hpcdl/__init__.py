"""Train neural networks on MPI clusters with elastic averaging SGD."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcdl.config import Settings as Settings
    from hpcdl.data.writer import ShardWriter as ShardWriter
    from hpcdl.errors import DataWarning as DataWarning
    from hpcdl.errors import HpcdlError as HpcdlError
    from hpcdl.errors import Interrupted as Interrupted
    from hpcdl.errors import UserError as UserError
    from hpcdl.native.layer_check import check_layer as check_layer
    from hpcdl.native.layers.base import Layer as Layer
    from hpcdl.native.layers.chain import Chain as Chain
    from hpcdl.native.layers.registry import register_layer as register_layer
    from hpcdl.study.crossval import crossval as crossval
    from hpcdl.study.report import report as report
    from hpcdl.study.sweep import sweep as sweep
    from hpcdl.study.trained import TrainedModel as TrainedModel
    from hpcdl.study.trained import load as load
    from hpcdl.torch.registry import register_loss as register_loss
    from hpcdl.torch.registry import register_metric as register_metric
    from hpcdl.torch.registry import register_model as register_model
    from hpcdl.training.api import train as train

__version__ = "0.1.0"

# Loaded on first use, so that `hpcdl --help` does not wait for NumPy and HDF5.
_MODULES = {
    "Chain": "hpcdl.native.layers.chain",
    "DataWarning": "hpcdl.errors",
    "HpcdlError": "hpcdl.errors",
    "Interrupted": "hpcdl.errors",
    "Layer": "hpcdl.native.layers.base",
    "Settings": "hpcdl.config",
    "ShardWriter": "hpcdl.data.writer",
    "TrainedModel": "hpcdl.study.trained",
    "UserError": "hpcdl.errors",
    "check_layer": "hpcdl.native.layer_check",
    "crossval": "hpcdl.study.crossval",
    "load": "hpcdl.study.trained",
    "register_layer": "hpcdl.native.layers.registry",
    "report": "hpcdl.study.report",
    "sweep": "hpcdl.study.sweep",
    "train": "hpcdl.training.api",
}
__all__ = list(_MODULES)
# Not in __all__, since `import *` must work without PyTorch.
_MODULES |= {f"register_{kind}": "hpcdl.torch.registry" for kind in ("model", "loss", "metric")}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'hpcdl' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


# A supervised rank sends heartbeats from here on. The variable is removed so that its child
# processes are not mistaken for ranks.
if _address := os.environ.pop("HPCDL_SUPERVISOR", None):
    import_module("hpcdl.mpi.heartbeat").heartbeat.connect(_address)
