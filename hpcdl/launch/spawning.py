"""`hpcdl.train(ranks=...)`: starts the ranks, which run `spawned`, and answers their callback.

What the caller has registered goes to them by cloudpickle, so that its script is not run again.
"""

import io
import pickle
import sys
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import msgspec

from hpcdl.config import Settings, load_config
from hpcdl.engine.job import is_yes
from hpcdl.engine.protocol.messages import Failed
from hpcdl.errors import HpcdlError, UserError
from hpcdl.files import explained, written_whole
from hpcdl.launch.supervisor import supervise_ranks
from hpcdl.monitor.records import read_summary
from hpcdl.training.request import Request

RESTARTS = 3
REQUEST, QUESTION, STOP, FAILURE = "request", "question.json", "stop", "failure.json"
LAYERS = [("hpcdl.native.layers.registry", "LAYERS")]
MODULES = [
    ("hpcdl.training.definitions", "MODELS"),
    *(("hpcdl.torch.objectives", name) for name in ("LOSSES", "METRICS")),
]


def spawn(request: Request, ranks: int, quiet: bool) -> dict[str, Any] | None:
    config, home = load_config(request.config, request.overrides), request.out.absolute().parent
    with explained("write", home):  # every rank must see it, and only this user may write there
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".hpcdl-", dir=home)
    with scratch:
        folder = Path(scratch.name)
        places = [
            each for each in (MODULES if config.model.name else LAYERS) if each[0] in sys.modules
        ]
        registered = {
            (module, name): getattr(import_module(module), name) for module, name in places
        }
        sent = replace(request, callback=None), bool(request.callback), quiet, registered
        with written_whole(folder / REQUEST) as draft:
            draft.write_bytes(pickle.dumps(sys.path) + _pickled(sent))

        def answer() -> None:
            if request.callback and (question := folder / QUESTION).exists():
                if is_yes(request.callback(msgspec.json.decode(question.read_bytes()))):
                    (folder / STOP).touch()
                question.unlink()

        command = [sys.executable, "-P", "-m", "hpcdl.launch.spawned", str(folder)]
        options = {"silent_seconds": config.faults.silent_seconds, "meanwhile": answer}
        if not (status := supervise_ranks(ranks, command, request.out, RESTARTS, **options)):
            return read_summary(request.out)
        if (folder / FAILURE).exists():
            raise msgspec.json.decode((folder / FAILURE).read_bytes(), type=Failed).error()
    raise HpcdlError(f"the ranks ended with the status {status}. Their output says why.")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A layer's Options would lose their fields, which msgspec keeps outside the class."""
        is_options = isinstance(value, type) and issubclass(value, Settings)
        if not is_options or value.__module__.startswith("hpcdl."):
            return super().reducer_override(value)
        fields = [
            (e.name, e.type, e.default, e.default_factory) for e in msgspec.structs.fields(value)
        ]
        methods = {k: v for k, v in vars(value).items() if isinstance(v, FunctionType | property)}
        return _options, (value.__name__, fields, methods)


def _options(name: str, fields: list[tuple[str, Any, Any, Any]], methods: dict[str, Any]) -> type:
    field: Any = msgspec.field
    own = [(k, kind, field(default=v, default_factory=make)) for k, kind, v, make in fields]
    return msgspec.defstruct(
        name, own, bases=(Settings,), namespace=methods, kw_only=True, frozen=True
    )


def _pickled(value: object) -> bytes:
    try:
        _Pickler(stream := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"what you have registered cannot be sent to the ranks ({error}). Put it in a module "
            "of its own, and import that."
        ) from error
    return stream.getvalue()
