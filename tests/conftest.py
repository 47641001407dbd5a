import pytest
import torch
from hypothesis import settings

from tests import simulated_cuda

pytest_plugins = ["tests.commands"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side, on tiny tensors


def pytest_addoption(parser):
    parser.addoption("--simulate-cuda", action="store_true", help="give the CPU build of torch two devices")


def pytest_configure(config):
    if config.getoption("--simulate-cuda"):
        simulated_cuda.install()


@pytest.fixture
def simulation(request):
    """The simulation's counters and switches, for a test that is marked ``cuda``."""
    if not request.config.getoption("--simulate-cuda"):
        pytest.skip("needs --simulate-cuda")
    return simulated_cuda


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except NotImplementedError as error:
        if item.config.getoption("--simulate-cuda") and "'SparseCUDA' backend" in str(error):
            pytest.skip("the simulated CUDA has no sparse tensors")
        raise
