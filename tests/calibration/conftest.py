import signal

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


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell makes its background jobs ignore Ctrl-C, and these tests send it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
