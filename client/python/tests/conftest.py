import os
import subprocess
import sys

import numpy as np
import pytest

import gemmd
from servers import PROGRAM, Proxy, Server


@pytest.fixture(scope="session")
def server():
    with Server("--shared_memory") as server:
        yield server


@pytest.fixture
def gpu(server):
    with gemmd.connect(server.address, timeout=60) as client:
        yield client


@pytest.fixture
def server_on_path(monkeypatch):
    """Makes `gemmd.local()` start the server under test, even if a wheel is installed."""
    monkeypatch.setitem(sys.modules, "gemmd_server", None)
    monkeypatch.setenv("PATH", str(PROGRAM.absolute().parent), prepend=os.pathsep)


@pytest.fixture
def proxy(server):
    with Proxy(server.address) as proxy:
        yield proxy


@pytest.fixture
def ints():
    """Makes arrays of small integers, whose sums and products are exact in any float type."""
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: generator.integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)


@pytest.fixture
def run_python(server):
    """Runs another interpreter with the server in GEMMD_SERVER, and returns what it printed."""

    def run(*arguments, **settings):
        environment = {**os.environ, "GEMMD_SERVER": server.address}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=600, **settings)

    return run
