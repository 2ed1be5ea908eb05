"""The doctor under a launcher: where the ranks are, how fast they talk, and what each one sees."""

import socket
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from hpcdl.cluster.findings import Finding
from hpcdl.cluster.node_checks import check_cpu, check_folder, check_gpu
from hpcdl.engine.transport.serialization import pack, unpack, unpack_all
from hpcdl.errors import some
from hpcdl.launch.cores import allowed_cores
from hpcdl.mpi.launcher import Launch
from hpcdl.mpi.link import Link
from hpcdl.mpi.world import World, ending_on_crash

PAYLOAD_FLOATS = 1 << 20
PINGS, TRANSFERS = 50, 5
MAX_LINKS = 16
SLOW_BYTES_PER_SECOND = 100e6
SILENT_SECONDS = 300.0  # the kernels may have to be compiled


def check_ranks(launch: Launch, folder: Path, links_only: bool) -> list[Finding] | None:
    """Every rank calls this. Rank 0 gets the findings, and the others None."""
    world = World(launch)
    with ending_on_crash():
        world.watchdog.silent_seconds = SILENT_SECONDS
        tree, host = world.tree(4), socket.gethostname()
        neighbours = world.on_this_node((world.rank, allowed_cores()))
        census = tree.gather(pack((world.rank, host)))
        with ExitStack() as cleanup:
            if world.rank == 0:
                hosts = dict(sorted(unpack_all(census, tuple[int, str])))
                token = folder / f".hpcdl-doctor-{uuid.uuid4().hex}"
                with suppress(OSError):  # rank 0's own check of the folder says why
                    token.touch()
                    cleanup.callback(token.unlink)
                peers, name = _peers(hosts), token.name if token.exists() else ""
                tree.broadcast(pack((peers, name)))
                findings = [_layout(hosts), *(_measure(world.link(r), hosts) for r in peers)]
            else:
                peers, name = unpack(tree.relay(), tuple[list[int], str])
                findings = []
                if world.rank in peers:
                    _echo(world.link(0))
            world.share()  # so that no link is timed while other ranks compute
            local = [] if links_only else _check_node(world.rank, neighbours, folder, name)
            gathered = tree.gather(b"".join(pack(replace(f, hosts=(host,))) for f in local))
        world.share()
        world.close()
    return None if world.rank else [*findings, *unpack_all(gathered, Finding)]


def _layout(hosts: dict[int, str]) -> Finding:
    counts = [f"{count} on {host}" for host, count in Counter(hosts.values()).items()]
    return Finding("ranks", "ok", some(counts))


def _peers(hosts: dict[int, str]) -> list[int]:
    """One worker of each host."""
    return list({host: rank for rank, host in hosts.items() if rank}.values())[:MAX_LINKS]


def _payloads() -> list[np.ndarray | None]:
    return [None] * PINGS + [np.ones(PAYLOAD_FLOATS, np.float32)] * TRANSFERS


def _echo(server: Link) -> None:
    inbox = np.empty(PAYLOAD_FLOATS, np.float32)
    for payload in _payloads():
        server.send(server.receive(inbox)[0], payload)


def _measure(link: Link, hosts: dict[int, str]) -> Finding:
    """Measures latency and bandwidth through the transport that training uses."""
    inbox, one_way = np.empty(PAYLOAD_FLOATS, np.float32), []
    for payload in _payloads():
        began = time.perf_counter()
        link.send(b"", payload)
        link.receive(inbox)
        one_way.append((time.perf_counter() - began) / 2)
    latency, speed = statistics.median(one_way[:PINGS]), inbox.nbytes / min(one_way[PINGS:])
    detail = (
        f"rank 0 to rank {link.rank} on {hosts[link.rank]}: "
        f"{latency * 1e6:,.0f} us, {speed / 1e6:,.0f} MB/s"
    )
    if speed >= SLOW_BYTES_PER_SECOND:
        return Finding("link", "ok", detail)
    cure = "Use the cluster's own MPI, which knows its fast network, or raise easgd.tau."
    return Finding("link", "warning", detail, cure)


def _check_node(
    rank: int, neighbours: list[tuple[int, list[int]]], folder: Path, token: str
) -> Iterator[Finding]:
    workers = [each for each, _ in neighbours if each]
    if rank in workers:
        yield check_gpu(workers.index(rank))
    if rank != neighbours[0][0]:
        return
    yield check_cpu()
    cores = {core for each, cores in neighbours if each for core in cores}
    if len(workers) > len(cores):
        cure = "Start fewer ranks on a host, or ask for more cores and turn off binding."
        yield Finding("cores", "warning", f"{len(workers)} workers share {len(cores)} cores", cure)
    if (folder / token).exists():
        yield from check_folder(folder)
    else:
        cure = "Keep datasets on a file system that every node mounts at the same path."
        yield Finding("file system", "failed", f"{folder} is not the one that rank 0 sees", cure)
