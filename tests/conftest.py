import gc
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import settings

from tests import simulated_cuda

pytest_plugins = ["tests.commands", "tests.kernels.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests run side by side, on tiny tensors


def pytest_addoption(parser):
    parser.addoption("--simulate-cuda", action="store_true", help="give the CPU build of torch two devices")
    parser.addini("quick_tests", "the starts of the node ids of the tests that are not slow", type="linelist")


def pytest_configure(config):
    if config.getoption("--simulate-cuda"):
        simulated_cuda.install()


def pytest_ignore_collect(collection_path, config):
    """In the quick run, do not even import the test files that ``quick_tests`` does not list."""
    if config.getoption("markexpr") != "not slow" or not collection_path.match("test_*.py"):
        return None

    path = collection_path.relative_to(config.rootpath).as_posix()
    file_patterns = [pattern.partition("::")[0] for pattern in config.getini("quick_tests")]
    if any(fnmatchcase(path, f"{pattern}*") for pattern in file_patterns):
        return None
    return True


@pytest.hookimpl(tryfirst=True)  # before -m and -k deselect tests
def pytest_collection_modifyitems(session, config, items):
    """Mark each test as slow unless ``quick_tests`` lists it, and refuse an entry that lists nothing."""
    patterns = config.getini("quick_tests")
    unmatched = set(patterns)
    for item in items:
        matching = {pattern for pattern in patterns if fnmatchcase(item.nodeid, f"{pattern}*")}
        unmatched -= matching
        if not matching:
            item.add_marker("slow")

    if unmatched and collected_every_test(session):
        raise pytest.UsageError(f"No test matches {sorted(unmatched)} of quick_tests in pyproject.toml.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking all that torch and transformers define, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would report the frozen objects as leaks


def collected_every_test(session):
    config = session.config
    narrowed = any(config.getoption(name, None) for name in ("lf", "ignore", "ignore_glob"))
    return config.args_source == config.ArgsSource.TESTPATHS and not narrowed and not session.testsfailed


@pytest.fixture
def simulation(request):
    """The simulation's counters and switches, for a test that is marked ``cuda``."""
    if not request.config.getoption("--simulate-cuda"):
        pytest.skip("needs --simulate-cuda")
    return simulated_cuda


@pytest.fixture(autouse=True)
def _seed():
    # Not torch.manual_seed, which formats a traceback for each kind of device that is absent.
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)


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
