"""CUDA graphs. PyCUDA has none, so these few calls go straight to the driver."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_ulonglong, c_void_p
from functools import cache

# Lets Python's collector free unrelated CUDA objects while a capture is open.
CAPTURE_MODE_RELAXED = 2


class Graph:
    """Runs `ops` as they are at the first call, which lets cuBLAS load and choose its kernels.

    The second call captures them, and from then on each call is one launch.
    """

    def __init__(self, ops: Callable[[], None], stream: int) -> None:
        self._ops = ops
        self._stream = c_void_p(stream)
        self._executable = c_void_p()
        self._warm = False

    def __call__(self) -> None:
        if not self._warm:
            self._ops()
            self._warm = True
            return
        if not self._executable:
            self._capture()
        _call("cuGraphLaunch", self._executable, self._stream)

    def close(self) -> None:
        if self._executable:
            _driver().cuGraphExecDestroy(self._executable)

    def _capture(self) -> None:
        graph = c_void_p()
        _call("cuStreamBeginCapture_v2", self._stream, CAPTURE_MODE_RELAXED)
        try:
            self._ops()
        except BaseException:
            with suppress(RuntimeError):  # the first error is the one to show
                _call("cuStreamEndCapture", self._stream, byref(graph))
            raise
        _call("cuStreamEndCapture", self._stream, byref(graph))
        _call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(0))
        _call("cuGraphDestroy", graph)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")
