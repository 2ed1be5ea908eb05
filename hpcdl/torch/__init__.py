"""PyTorch models: in a user's own loop with `elastic`, or registered, in hpcdl's."""

from hpcdl.errors import import_extra

import_extra("torch", "torch")

from hpcdl.torch.devices import device  # noqa: E402
from hpcdl.torch.exits import handle_uncaught_errors  # noqa: E402
from hpcdl.torch.export import load  # noqa: E402
from hpcdl.torch.groups.group import group, mesh  # noqa: E402
from hpcdl.torch.loop import Run, elastic  # noqa: E402
from hpcdl.torch.muon import Muon  # noqa: E402

__all__ = ["Muon", "Run", "device", "elastic", "group", "load", "mesh"]

handle_uncaught_errors()  # already, as a rank can fail while it builds its model or data
