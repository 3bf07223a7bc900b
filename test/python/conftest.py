"""A test marked `ranks(2, 3)` runs on every rank of a group of 2, and then of 3.

It may take the arguments `rank` and `size`. The marker's keywords go to Workers.run.
"""

import inspect
import os

import hypothesis
import pytest
import torch

from workers import Workers

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
for name in [name for name in os.environ if name.startswith("ADASUM_")]:
    del os.environ[name]
# A process that has used OpenMP's threads cannot be forked.
torch.set_num_threads(1)

pytest.register_assert_rewrite("reference")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, phases=["generate"]
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def workers():
    pool = Workers()
    yield pool
    pool.stop()


@pytest.fixture
def rank():
    """Each worker puts its own in place of this."""


@pytest.fixture(autouse=True)
def _always(workers, size):
    """Lets the hooks below reach these whether or not a test names them."""


@pytest.fixture
def size():
    """The marker's sizes replace this."""


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("size", marker.args)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (marker := pyfuncitem.get_closest_marker("ranks")):
        return None
    values = pyfuncitem.funcargs
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    values["workers"].run(values["size"], pyfuncitem.function, arguments, **marker.kwargs)
    return True
