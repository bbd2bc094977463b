"""The code blocks of docs/tutorial.md run in order, and its own assertions hold."""

import contextlib
import re
import socket
import subprocess

import pytest

from servers import BACKEND, ROOT


@contextlib.contextmanager
def terminal_with_server(commands):
    """The last of the commands starts a server."""
    *setup, server = commands.splitlines()
    script = "\n".join([*setup, f"exec {server} --metrics_listen=127.0.0.1:0 --backend={BACKEND}"])
    with subprocess.Popen(["sh", "-ec", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("gemmd ready")
            yield
        finally:
            process.kill()


@pytest.mark.usefixtures("server_on_path")
def test_the_tutorial_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = (ROOT / "docs/tutorial.md").read_text().replace("50051", str(free.getsockname()[1]))
    (_, installation), *blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert "pip install" in installation  # tests/dist covers that.

    names, printed = {}, ""
    with contextlib.ExitStack() as terminals:
        for language, code in blocks:
            if language == "python":
                exec(code, names)
            elif "gemmd --listen" in code:
                terminals.enter_context(terminal_with_server(code))
            else:
                printed += subprocess.check_output(["sh", "-ec", code], text=True, timeout=60)
    assert "vectors" in printed
