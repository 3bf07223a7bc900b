"""A test marked `ranks(2, 3)` runs on every rank of a group of 2, and then of 3.

It may take the arguments `rank` and `size`. The marker's keywords go to Workers.run. Tests
that use workers run over every transport, or over those that a `transports` marker names.

With SHUFFLE=<seed> in the environment, the tests run in a shuffled order.
"""

import inspect
import os
import random

import hypothesis
import pytest
import torch
import torch._dynamo  # optimizers and DDP import it; forked workers now have it for free

from support import global_state
from support.launch import reserved_port, running_lighthouse
from support.workers import TRANSPORTS, MpiWorkers, Workers
from torch_adasum._group import mpi

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith("ADASUM_")]:
    del os.environ[name]
# A process that has used OpenMP's threads cannot be forked.
torch.set_num_threads(1)

pytest.register_assert_rewrite("support.reference")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated():
    with global_state.isolated():
        yield


@pytest.fixture(scope="session")
def pools():
    pools = {name: (MpiWorkers if name == "mpi" else Workers)(name) for name in TRANSPORTS}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture(scope="module")
def workers(request, pools):
    if request.param == "mpi" and not mpi.is_built():
        pytest.skip("this build has no MPI")
    return pools[request.param]


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture(scope="session")
def lighthouse():
    pytest.importorskip("torchft")
    with running_lighthouse() as address:
        yield address


@pytest.fixture
def rank():
    """Each worker puts its own in place of this."""


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj):
    if inspect.isfunction(obj) and any(m.name == "ranks" for m in getattr(obj, "pytestmark", [])):
        pytest.mark.usefixtures("workers", "size")(obj)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("size", marker.args)
    if "workers" in metafunc.fixturenames:
        chosen = metafunc.definition.get_closest_marker("transports")
        metafunc.parametrize("workers", chosen.args if chosen else TRANSPORTS, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # Starting MPI's ranks is slow, so one of xdist's processes runs all tests that need them.
    for item in items if config.pluginmanager.hasplugin("xdist") else []:
        if hasattr(item, "callspec") and item.callspec.params.get("workers") == "mpi":
            item.add_marker(pytest.mark.xdist_group("mpi"))
    yield  # pytest sorts them by their fixtures
    if seed := os.environ.get("SHUFFLE"):
        random.Random(seed).shuffle(items)  # alike in all of xdist's processes, as it demands


def pytest_collection_finish():
    Workers.state = global_state.read()


def pytest_terminal_summary(terminalreporter):
    if seed := os.environ.get("SHUFFLE"):
        terminalreporter.write_line(f"The order was shuffled with SHUFFLE={seed}.")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    values = pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    values["workers"].run(values["size"], pyfuncitem.function, arguments, **marker.kwargs)
    return True
