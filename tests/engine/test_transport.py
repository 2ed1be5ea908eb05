"""How pushes and pulls travel, and the seams through which other loops and learners use them."""

import numpy as np
import pytest

from hpcdl.native.stored import load_model
from tests.launch.test_launch import HIERARCHICAL, NO_MAILBOXES, SYNC, on_batch
from tests.support import succeeded, summary, train

pytestmark = pytest.mark.mpi


@pytest.mark.slow
@pytest.mark.parametrize("route", ["", NO_MAILBOXES], ids=["mailbox", "MPI"])
def test_an_exchange_happens_while_its_worker_trains(data, tmp_path, route):
    # Rank 1 stays inside its second lease until the server has committed its first.
    watch = f"""
        from pathlib import Path
        from hpcdl.engine.protocol.ledger import Ledger
        def commit(ledger, worker, unused, plain=Ledger.commit):
            Path("{tmp_path}", f"committed{{worker}}").touch()
            plain(ledger, worker, unused)
        Ledger.commit = commit
        def hold(count):
            Path("{tmp_path}", f"reached{{rank}}-{{count}}").touch()
            while count == 5 and not Path("{tmp_path}", f"committed{{rank}}").exists():
                time.sleep(0.01)
            time.sleep(0.5 * (count == 5))  # for the pull to come
        from hpcdl.easgd.strategy import Member
        def note_pull(member, move):
            reached = len(list(Path("{tmp_path}").glob(f"reached{{rank}}-*")))
            Path("{tmp_path}", f"pulled{{rank}}-{{reached}}").touch()
        Member._note_distance = note_pull
        from hpcdl.engine.transport.server import MpiTransport
        def receive(transport, plain=MpiTransport.receive, calls=itertools.count()):
            if next(calls) == 1:  # and the server hears no push until that lease has begun
                while not Path("{tmp_path}", "reached1-5").exists():
                    time.sleep(0.01)
            return plain(transport)
        MpiTransport.receive = receive
    """
    settings = "easgd.overlap=true", "layers.0.size=50000", "optimizer.lr=1e-4", "train.epochs=1"
    before = on_batch("hold(count)") + watch + route
    succeeded(train(data, tmp_path / "run", *settings, ranks=3, before=before))
    assert summary(tmp_path / "run")["samples"] == 1001
    assert (tmp_path / "pulled1-5").exists()  # before the lease's next step, not at its end


@pytest.mark.slow
def test_every_route_of_a_push_gives_the_same_bits(data, tmp_path):
    no_threads = """
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from mpi4py import MPI
        MPI.Init_thread(MPI.THREAD_FUNNELED)
    """
    routes = {"mailbox": "", "thread": NO_MAILBOXES, "inline": NO_MAILBOXES + no_threads}
    settings = "train.repeatable=true", "easgd.overlap=true", "easgd.wire=int8"
    for name, before in routes.items():
        printed = train(data, tmp_path / name, *settings, ranks=3, before=before, splits=["valid"])
        assert "overlapped, in int8" in succeeded(printed)
    assert summary(tmp_path / "mailbox")["valid"]["accuracy"] > 0.9
    assert len({load_model(tmp_path / name / "final.h5").state.tobytes() for name in routes}) == 1


@pytest.mark.slow
def test_a_push_within_a_node_is_not_sent(data, tmp_path):
    before = """
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from hpcdl.mpi.link import Link
        Link.deliver = None
    """
    succeeded(train(data, tmp_path, HIERARCHICAL, ranks=4, before=before))
    assert summary(tmp_path)["samples"] == 3003
    sent = train(data, tmp_path / "sent", HIERARCHICAL, ranks=4, before=before + NO_MAILBOXES)
    assert sent.returncode and "'NoneType' object is not callable" in sent.stderr


@pytest.mark.slow
def test_large_payloads_go_in_chunks(data, tmp_path):
    before = """
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from hpcdl.mpi import link
        link.CHUNK_BYTES, plain = 100, link.Link.start_chunk
        def limited(self, chunk):
            assert chunk.nbytes <= 100
            return plain(self, chunk)
        link.Link.start_chunk = limited
    """
    succeeded(
        train(data, tmp_path / "async", ranks=3, before=before + NO_MAILBOXES, splits=["test"])
    )
    assert summary(tmp_path / "async")["test"]["accuracy"] > 0.9
    succeeded(train(data, tmp_path / "chunked", SYNC, ranks=3, before=before))
    succeeded(train(data, tmp_path / "whole", SYNC, ranks=3))
    states = [load_model(tmp_path / name / "final.h5").state for name in ("chunked", "whole")]
    np.testing.assert_array_equal(*states)


def test_a_stalled_transfer_holds_up_no_other(data, tmp_path):
    # Rank 2 stays inside its first push until the server has committed three more of rank 1's.
    before = f"""
        from pathlib import Path
        from hpcdl.mpi.launcher import load_mpi
        load_mpi()
        from hpcdl.engine.protocol.ledger import Ledger
        from hpcdl.mpi.link import Link
        stalled, passed = Path("{tmp_path}/stalled"), Path("{tmp_path}/passed")
        def stalling(link, chunk, plain=Link.start_chunk):
            if rank == 2:
                stalled.touch()
                while not passed.exists():
                    time.sleep(0.01)
            return plain(link, chunk)
        Link.start_chunk = stalling
        def commit(ledger, worker, unused, plain=Ledger.commit, calls=itertools.count(1)):
            if stalled.exists() and next(calls) == 3:
                passed.touch()
            plain(ledger, worker, unused)
        Ledger.commit = commit
    """
    wait = "while rank == 1 and not stalled.exists(): time.sleep(0.01)"
    before = on_batch(wait) + NO_MAILBOXES + before
    succeeded(train(data, tmp_path / "run", "easgd.tau=2", ranks=3, before=before))
    assert (summary(tmp_path / "run")["samples"], summary(tmp_path / "run")["lost_ranks"]) == (
        3003,
        [],
    )
    assert '"lost"' not in (tmp_path / "run/events.jsonl").read_text()
