"""CUDA graphs. PyCUDA has none, so these few calls go straight to the driver."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from ctypes import byref, c_ulonglong, c_void_p

from hpcdl.backends.cuda.libraries import Library, Refusal

# Lets Python's collector free unrelated CUDA objects while a capture is open.
CAPTURE_MODE_RELAXED = 2


class Graph:
    """Runs `ops` as they are at the first call, in which they load, allocate and are checked.

    The second call captures them, and from then on each call is one launch, inside `timed`.
    """

    def __init__(
        self,
        ops: Callable[[], None],
        stream: int,
        timed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._ops, self._stream, self._timed = ops, c_void_p(stream), timed
        self._driver = Library(ctypes.CDLL("libcuda.so.1"))
        self._executable = c_void_p()
        self._warm = False

    def __call__(self) -> None:
        if not self._warm:
            self._ops()
            self._warm = True
            return
        if not self._executable:
            self._capture()
        with self._timed():
            self._driver.cuGraphLaunch(self._executable, self._stream)

    def close(self) -> None:
        if self._executable:
            self._driver.unchecked.cuGraphExecDestroy(self._executable)

    def _capture(self) -> None:
        driver, graph = self._driver, c_void_p()
        driver.cuStreamBeginCapture_v2(self._stream, CAPTURE_MODE_RELAXED)
        try:
            self._ops()
        except BaseException:
            with suppress(Refusal):  # the first error is the one to show
                driver.cuStreamEndCapture(self._stream, byref(graph))
            raise
        driver.cuStreamEndCapture(self._stream, byref(graph))
        driver.cuGraphInstantiateWithFlags(byref(self._executable), graph, c_ulonglong(0))
        driver.cuGraphDestroy(graph)
