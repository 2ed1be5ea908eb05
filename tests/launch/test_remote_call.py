"""The connection from rank 0 back to the process that called `hpcdl.train(ranks=...)`."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

import hpcdl
from hpcdl.launch.remote_call import _Listener
from tests.support import events


def served(listener, function, *arguments):
    """Calls `function` on another thread, as rank 0 would, while this thread answers."""
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(function, *arguments)
        while not call.done():
            listener.serve(0.01)
        return call.result()


def test_strangers_neither_stall_nor_reach_the_callback():
    seen = []

    def callback(argument):
        seen.append((argument, threading.current_thread()))
        return argument["epochs"] > 1

    with closing(_Listener(callback)) as listener:
        address = "localhost", listener.caller.port
        with socket.create_connection(address), socket.create_connection(address) as noisy:
            noisy.sendall(b"GET / HTTP/1.1\r\n\r\n")
            with pytest.raises(hpcdl.HpcdlError, match="cannot reach"):
                served(listener, replace(listener.caller, key=b"wrong").call_back, {"epochs": 9})
            answers = [served(listener, listener.caller.call_back, {"epochs": n}) for n in (1, 2)]
    assert answers == [False, True]
    assert seen == [({"epochs": number}, threading.current_thread()) for number in (1, 2)]


def test_an_error_keeps_its_class_or_is_printed_if_the_caller_is_unreachable(capsys):
    with closing(_Listener(bool)) as listener:
        served(listener, listener.caller.report, hpcdl.UserError("bad data."))
    with pytest.raises(hpcdl.UserError, match="bad data"):
        raise listener.failure.error()
    replace(listener.caller).report(hpcdl.UserError("worse data."))
    assert capsys.readouterr().err == "Error: worse data.\n"


@pytest.mark.mpi
@pytest.mark.slow
def test_an_exception_in_the_callback_reaches_the_caller_and_the_run_resumes(data, tmp_path):
    def train(**options):
        paths = data / "small.toml", data / "train", tmp_path / "run"
        return hpcdl.train(*paths, valid=data / "test", ranks=2, quiet=True, **options)

    with pytest.raises(ZeroDivisionError):
        train(callback=lambda validation: 1 / 0)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]
    assert train(resume=True)["samples"] == 3003
    assert len(events(tmp_path / "run", "start")) == 2
