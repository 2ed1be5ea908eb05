import pytest
import torch

from hpcdl.torch.objectives import LOSSES, METRICS


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def own_registry():
    yield
    LOSSES.clear()
    METRICS.clear()


@pytest.fixture(autouse=True)
def one_thread():
    """Two test processes share the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
