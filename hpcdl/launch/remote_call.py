"""Calls a Python function on new ranks. This is how `hpcdl.train(ranks=...)` starts them.

The function travels by cloudpickle, so the caller's script is not run again. Each rank runs this
module as its program. Rank 0 connects back to the caller to run its callback or report an error.
"""

import io
import pickle
import secrets
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from pathlib import Path
from queue import Empty, SimpleQueue
from types import FunctionType
from typing import Any, TypeAlias

import cloudpickle
import msgspec

from hpcdl.config import Settings
from hpcdl.engine.protocol.messages import Failed
from hpcdl.engine.transport.serialization import pack, unpack
from hpcdl.errors import HpcdlError, UserError
from hpcdl.files import explained
from hpcdl.launch.preemption import listen
from hpcdl.launch.supervisor import Supervisor
from hpcdl.mpi.heartbeat import heartbeat
from hpcdl.mpi.launcher import current_launch

RESUME_FLAG = "--resume"
HANDSHAKE_SECONDS = 60  # after which a connection that has not proved itself is dropped

Callback: TypeAlias = Callable[[dict[str, Any]], bool]
# Its arguments are a stand-in for the caller's callback, and whether this is a restart.
RankFunction: TypeAlias = Callable[[Callback, bool], object]
_Message: TypeAlias = tuple[dict[str, Any], Failed | None]  # the callback's argument, or an error


def call_on_ranks(
    function: RankFunction, ranks: int, supervisor: Supervisor, callback: Callback
) -> None:
    """Calls `function` on each of `ranks` new processes, and restarts them if they are killed.

    Args:
        function: What each rank calls. It is pickled, with all that it refers to.
        ranks: How many ranks to start.
        supervisor: Names the run's folder, whose parent every rank must be able to read.
        callback: Runs in the calling thread whenever rank 0 calls its stand-in.

    Raises:
        HpcdlError: The error that `function` raised on rank 0, or else the ranks' exit status.
    """
    assert supervisor.run
    parent = supervisor.run.absolute().parent
    with explained("write", parent):
        parent.mkdir(parents=True, exist_ok=True)
        # Only this user can open it, which protects both the pickle and the connection's key.
        private_folder = tempfile.TemporaryDirectory(prefix=".hpcdl-", dir=parent)
    with private_folder as folder, closing(_Listener(callback)) as listener:
        with explained("write", path := Path(folder, "call")):
            # The search path comes first, because unpickling the rest imports the user's modules.
            path.write_bytes(pickle.dumps(sys.path) + _pickled((function, listener.caller)))
        command = [sys.executable, "-P", "-m", "hpcdl.launch.remote_call", str(path)]
        status = replace(supervisor, wait=listener.serve).launch(command, ranks, RESUME_FLAG)
    if not status:
        return
    # A failure with another status belongs to an attempt before the last restart.
    if listener.failure and listener.failure.exit_status == status:
        raise listener.failure.error()
    raise HpcdlError(f"the ranks exited with status {status}. Their output says why.")


@dataclass
class _Caller:
    """Rank 0's end of the connection."""

    host: str
    port: int
    key: bytes

    @cached_property
    def _connection(self) -> Connection:
        host = "localhost" if self.host == socket.gethostname() else self.host
        return Client((host, self.port), authkey=self.key)

    def call_back(self, argument: dict[str, Any]) -> bool:
        return self._send((argument, None))

    def report(self, error: HpcdlError) -> None:
        try:
            self._send(({}, Failed.of(error)))
        except HpcdlError:
            print(f"Error: {error}", file=sys.stderr)

    def _send(self, message: _Message) -> bool:
        try:
            self._connection.send_bytes(pack(message))
            return bool(unpack(self._connection.recv_bytes(), bool))
        except (OSError, EOFError, AuthenticationError) as error:
            raise HpcdlError(
                f"rank 0 cannot reach the process on {self.host} that called hpcdl.train "
                f"({error!r}). Check that no firewall blocks its port, {self.port}."
            ) from error


class _Listener:
    """The caller's end of the connection.

    The standard `Listener` checks the key as it accepts, so a stranger who connects and stays
    silent would block it. Here each connection is checked and read on a thread of its own.
    """

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._inbox: SimpleQueue[tuple[_Message, Connection]] = SimpleQueue()
        self._socket = socket.create_server(("", 0))
        self._socket.setblocking(False)
        port = self._socket.getsockname()[1]
        self.caller = _Caller(socket.gethostname(), port, secrets.token_bytes(32))
        self.failure: Failed | None = None

    def close(self) -> None:
        self._socket.close()

    def serve(self, seconds: float) -> None:
        """Waits up to `seconds` for a message from rank 0, and answers it in this thread."""
        with suppress(OSError, RuntimeError):  # no more connections, or no more threads
            while True:
                peer, _ = self._socket.accept()
                threading.Thread(target=self._read, args=(peer,), daemon=True).start()
        try:
            (argument, failure), connection = self._inbox.get(timeout=seconds)
        except Empty:
            return
        self.failure = failure
        answer = False if failure else self._callback(argument)
        with suppress(OSError):  # rank 0 has died, which the supervisor will notice
            connection.send_bytes(pack(answer))

    def _read(self, peer: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError), peer:
            peer.setblocking(True)
            timeout = struct.pack("ll", HANDSHAKE_SECONDS, 0)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
            with Connection(peer.detach()) as connection:
                deliver_challenge(connection, self.caller.key)
                answer_challenge(connection, self.caller.key)
                while connection.poll(None):
                    self._inbox.put((unpack(connection.recv_bytes(), _Message), connection))


def _pickled(value: object) -> bytes:
    try:
        _Pickler(stream := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"a layer, model, loss or metric that you registered cannot be sent to the ranks "
            f"({error}). Move it to a module of its own, and import it from there."
        ) from error
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Keeps the fields of a user's `Settings` class, which cloudpickle cannot see."""
        is_settings = isinstance(value, type) and issubclass(value, Settings)
        if not is_settings or value.__module__.startswith("hpcdl."):
            return super().reducer_override(value)
        fields = [
            (field.name, field.type, field.default, field.default_factory)
            for field in msgspec.structs.fields(value)
        ]
        methods = {k: v for k, v in vars(value).items() if isinstance(v, FunctionType | property)}
        return _settings_class, (value.__name__, fields, methods)


def _settings_class(
    name: str, fields: list[tuple[str, Any, Any, Any]], methods: dict[str, Any]
) -> type:
    field: Any = msgspec.field
    declared = [
        (key, kind, field(default=default, default_factory=factory))
        for key, kind, default, factory in fields
    ]
    return msgspec.defstruct(
        name, declared, bases=(Settings,), namespace=methods, kw_only=True, frozen=True
    )


def _run_rank(path: Path, is_restart: bool) -> int:
    listen()
    with path.open("rb") as file:
        sys.path[:] = pickle.load(file)
        function, caller = pickle.load(file)
    try:
        function(caller.call_back, is_restart)
    except HpcdlError as error:
        if current_launch().rank == 0:
            caller.report(error)
        return error.exit_status
    return 0


if __name__ == "__main__":
    exit_status = _run_rank(Path(sys.argv[1]), RESUME_FLAG in sys.argv[2:])
    heartbeat.report_exit(exit_status)
    sys.exit(exit_status)
