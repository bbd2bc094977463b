"""A private server in a child process."""

import contextlib
import importlib
import json
import logging
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any, cast

import grpc

from gemmd._client import Client, connect
from gemmd._errors import make_error

_LOG = logging.getLogger("gemmd.server")

# Runs the server until standard input has a line or closes, which it does however this process
# ends. Linux's parent-death signal would not do: it comes when the starting *thread* ends.
_SUPERVISOR = """
folder=$1
shift
"$@" &
exec >/dev/null 2>&1
read -r _
trap '' TERM
kill -TERM 0
wait
rm -rf "$folder"
"""


def local(*flags: str, **settings: Any) -> Client:
    """Starts a private server, on the GPU if there is one, and connects to it.

    The server is that of the gemmd-server package, or else the `gemmd` on the PATH. Only this user
    can connect to it. It ends when the client is closed or this process ends. Its messages go to
    the logger "gemmd.server".

    Args:
        *flags: The server's flags, such as "--backend=cuda".
        **settings: The arguments of `connect`, such as `timeout`.

    Raises:
        FileNotFoundError: No server is installed.
        UnavailableError: The server did not start. The message has its reason.
    """
    settings.setdefault("tls", False)  # The environment's TLS settings are for other servers.
    server = _Server(_find_program(), flags)
    try:
        return _LocalClient(connect(server.wait_for_address(), **settings), server)
    except BaseException:
        server.stop()
        raise


class _Server:
    """It listens on a socket in a folder that other users cannot enter."""

    def __init__(self, program: str, flags: Sequence[str]) -> None:
        for flag in flags:
            if not isinstance(flag, str):
                raise TypeError(f"a flag is a string such as '--lanes=2', not {flag!r}")
        folder = tempfile.mkdtemp(prefix="gemmd-")
        defaults = [
            f"--listen=unix:{folder}/socket",
            "--metrics_listen=127.0.0.1:0",
            "--drain_timeout=0s",
            "--log_format=json",
        ]
        self._owner = os.getpid()
        # A bare descriptor, so that arrays can outlive a client that is dropped without `close`.
        supervisors_end, self._lifeline = os.pipe()
        try:
            self._supervisor = subprocess.Popen(
                ["/bin/sh", "-c", _SUPERVISOR, "gemmd.local", folder, program, *defaults, *flags],
                stdin=supervisors_end,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,  # Keeps Ctrl-C from it, and its `kill` from us.
            )
        except BaseException:
            os.close(self._lifeline)
            shutil.rmtree(folder)
            raise
        finally:
            os.close(supervisors_end)
        self._output = cast(IO[str], self._supervisor.stdout)
        self._relay = threading.Thread(target=self._log_the_rest, name="gemmd-log", daemon=True)
        self._stopped = threading.Lock()

    def wait_for_address(self) -> str:
        early: list[tuple[int, str]] = []
        for line in self._output:
            if line.startswith("gemmd ready "):
                for entry in early:
                    _LOG.log(*entry)
                self._relay.start()
                return line.removeprefix("gemmd ready grpc=").rpartition(" metrics=")[0]
            early.append(_log_entry(line))
        reasons = "\n".join(text for level, text in early if level >= logging.ERROR)
        raise make_error(
            grpc.StatusCode.UNAVAILABLE, f"the server did not start: {reasons or 'no reason given'}"
        )

    def stop(self) -> None:
        """Does nothing the second time, or in a forked child."""
        if os.getpid() != self._owner or not self._stopped.acquire(blocking=False):
            return
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"\n")  # A forked child may still hold the pipe open.
        os.close(self._lifeline)
        self._supervisor.wait()
        if self._relay.is_alive():
            self._relay.join()
        self._output.close()

    def _log_the_rest(self) -> None:
        for line in self._output:
            _LOG.log(*_log_entry(line))


class _LocalClient(Client):
    """Closing it also stops its server."""

    def __init__(self, client: Client, server: _Server) -> None:
        vars(self).update(vars(client))
        self._server = server

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._server.stop()

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        try:
            super().__exit__(kind, exception, traceback)
        finally:
            self._server.stop()


def _find_program() -> str:
    with contextlib.suppress(ModuleNotFoundError):
        return str(importlib.import_module("gemmd_server").SERVER)
    if program := shutil.which("gemmd"):
        return program
    raise FileNotFoundError(
        "gemmd.local() needs a server: install the gemmd-server package, or put gemmd on the PATH"
    )


def _log_entry(line: str) -> tuple[int, str]:
    """A line's level and text. What is not JSON is a complaint, as about a flag."""
    try:
        entry = json.loads(line)
        return logging.getLevelNamesMapping()[entry["severity"]], entry["message"]
    except (ValueError, KeyError, TypeError):
        return logging.ERROR, line.rstrip()
