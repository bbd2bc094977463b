"""`gemmd.local()`, with the server from the PATH. tests/dist covers the server's wheel."""

import os
import socket
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gemmd
from servers import BACKEND, eventually

pytestmark = pytest.mark.usefixtures("server_on_path")

FLAG = f"--backend={BACKEND}"


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


def process_of(address):
    """The folder in /proc of the process that listens there."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address.removeprefix("unix:"))
        pid = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    assert Path(f"/proc/{pid}/comm").read_text() == "gemmd\n"
    return Path(f"/proc/{pid}")


def test_serves_only_this_user_and_ends_with_its_client():
    with gemmd.local(FLAG, "--max_ops=7", timeout=60) as gpu:
        assert gpu.matmul([[1, 2], [3, 4]], gpu.put([5, 6])).tolist() == [17, 39]
        assert gpu.info().limits.max_ops == 7
        assert stat.S_IMODE(folder_of(gpu.address).stat().st_mode) == 0o700
        process = process_of(gpu.address)
    assert not process.exists()
    assert not folder_of(gpu.address).exists()
    gpu.close()


def test_ends_when_its_parent_is_killed():
    code = f"import gemmd; print(gemmd.local({FLAG!r}).address, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        address = parent.stdout.readline().strip()
        process = process_of(address)
        parent.kill()
    eventually(lambda: not process.exists() and not folder_of(address).exists())


def test_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(gemmd.local, FLAG)
    with started.result() as gpu:
        assert gpu.add(1, 2) == 3


def test_is_not_upset_by_credentials_for_another_server(monkeypatch):
    monkeypatch.setenv("GEMMD_TLS", "1")
    monkeypatch.setenv("GEMMD_TOKEN", "for-another-server")
    with gemmd.local(FLAG) as gpu:
        assert gpu.add(1, 2) == 3


def test_warns_when_it_falls_back_to_the_cpu(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with gemmd.local() as gpu:
        assert gpu.info().backend == "cpu"
    assert any(r.levelname == "WARNING" and "no GPU" in r.message for r in caplog.records)


@pytest.mark.parametrize(
    ("flag", "settings", "error", "text"),
    [
        ("--lanes=many", {}, gemmd.UnavailableError, '--lanes is "many"'),
        ("--preload=/no/such/folder", {}, gemmd.UnavailableError, "/no/such/folder"),
        (["--lanes=2"], {}, TypeError, "a flag is a string"),
        ("--lanes=2", {"lease": 0}, ValueError, "lease"),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(monkeypatch, flag, settings, error, text):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(error, match=text):
            gemmd.local(FLAG, flag, **settings)
        assert not list(Path(folder).iterdir())


def test_says_how_to_get_a_server(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(FileNotFoundError, match="gemmd-server"):
        gemmd.local()
