"""Which device a rank's module goes on, and reading numbers back without waiting for it."""

import socket
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import distributed

from hpcdl.config import Device
from hpcdl.engine.program import Hardware
from hpcdl.errors import UserError
from hpcdl.mpi.grouping import current_grouping
from hpcdl.mpi.launcher import current_launch, rank_on_node
from hpcdl.native.backends import host_backend
from hpcdl.native.backends.mig import take_mig_instance


def device() -> torch.device:
    """This rank's own GPU, made the current one, or else the CPU. The server takes none."""
    if grouping := current_grouping.get():
        return choose_device("auto", grouping.neighbours.index(grouping.rank))
    launch = current_launch()
    is_server = launch.rank == 0 and launch.size != 1
    return choose_device("cpu" if is_server else "auto", rank_on_node())


def choose_device(wanted: Device, number: int = 0) -> torch.device:
    """Resolves the key train.device, for a node's worker of that number."""
    if wanted != "cpu":
        take_mig_instance(number)
    if wanted != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(number % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        raise UserError(
            f'the device is "cuda", but PyTorch {torch.__version__} finds no GPU on '
            f"{socket.gethostname()}."
        )
    return torch.device("cpu")


def hardware_of(where: torch.device) -> Hardware:
    software, threads = f"PyTorch {torch.__version__}", torch.get_num_threads()
    if where.type == "cpu":
        return Hardware("cpu", software, "", threads)
    card = torch.cuda.get_device_properties(where)
    # Before PyTorch 2.5 a card has no name of its own, and sharing goes unreported.
    return Hardware("cuda", f"{card.name}, {software}", str(getattr(card, "uuid", "")), threads)


def collective_device(device: torch.device) -> str:
    """The name of the card, if NCCL can use it."""
    has_nccl = (
        device.type == "cuda" and distributed.is_available() and distributed.is_nccl_available()
    )
    return hardware_of(device).hardware_id if has_nccl else ""


def has_bfloat16(where: torch.device) -> bool:
    if where.type == "cpu":
        return _cpu_has_bfloat16()
    return where.type == "cuda" and torch.cuda.get_device_capability(where) >= (8, 0)


@cache
def _cpu_has_bfloat16() -> bool:
    return host_backend().has_bfloat16


def generator_of(where: torch.device) -> torch.Generator:
    """The one that dropout draws on."""
    if where.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.cuda.default_generators[where.index]
    return generator


def scalar(value: torch.Tensor | float) -> torch.Tensor | float:
    """For `read_later`. It holds no graph, and later changes to `value` do not reach it."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    if value.is_cuda:
        return value.detach().float().mean()
    return float((value.float().mean() if value.ndim else value).item())


def read_later(values: Sequence[torch.Tensor | float]) -> Callable[[], list[float]]:
    """Queues one copy of those that are on a GPU. The function waits for it."""
    on_gpu = [each for each in values if isinstance(each, torch.Tensor)]
    if not on_gpu:
        return lambda: [*map(float, values)]
    where = on_gpu[0].device
    host = torch.stack([each.to(where) for each in on_gpu]).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(where).record_event()

    def read() -> list[float]:
        copied.synchronize()
        numbers = iter(host.tolist())
        return [next(numbers) if isinstance(each, torch.Tensor) else each for each in values]

    return read
