import pytest

from tests.cli.conftest import simdist  # noqa: F401


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, PyTorch's threads spend most of their time waiting for each other."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
