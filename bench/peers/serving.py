"""The gemmd server that a benchmark runs: $GEMMD_TEST_SERVER, else `gemmd` on the PATH."""

import contextlib
import os
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def server(*flags: str) -> Iterator[dict[str, str]]:
    """Yields the fields of the server's first line, such as `grpc` and `backend`."""
    program = os.environ.get("GEMMD_TEST_SERVER", "gemmd")
    command = [program, "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline().split() if process.stdout else []
            if not ready:
                raise ChildProcessError(f"{program} did not start")
            yield dict(field.split("=", 1) for field in ready[2:])
        finally:
            process.kill()
