import pytest


@pytest.fixture(autouse=True)
def small_cublas_workspace(request, monkeypatch):
    """The stand-in does not use it, and clearing 32 MB would take most of a small test's time."""
    uses_backend = {"cuda", "ops", "ops16"} & set(request.fixturenames)
    if uses_backend and request.node.get_closest_marker("cuda"):
        request.getfixturevalue("cuda_environment")
        if not request.config.getoption("--gpu"):
            monkeypatch.setattr("hpcdl.native.backends.cuda.backend.CUBLAS_WORKSPACE_BYTES", 256)
