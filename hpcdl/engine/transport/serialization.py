"""Messages as bytes: MessagePack, never pickle."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

_LENGTH = struct.Struct("<Q")


def pack(message: object) -> bytes:
    """Packed messages can be joined end to end, as the tree does."""
    body = msgspec.msgpack.encode(message, enc_hook=_pack_array)
    return _LENGTH.pack(len(body)) + body


def unpack_all(data: bytes, kind: Any) -> Iterator[Any]:
    stream = io.BytesIO(data)
    while prefix := stream.read(_LENGTH.size):
        body = stream.read(*_LENGTH.unpack(prefix))
        yield msgspec.msgpack.decode(body, type=kind, dec_hook=_unpack_array)


def unpack(data: bytes, kind: Any) -> Any:
    return next(unpack_all(data, kind))


def _pack_array(array: Any) -> bytes:
    stream = io.BytesIO()
    np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def _unpack_array(kind: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
