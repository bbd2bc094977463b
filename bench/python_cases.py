"""The benchmark cases of the Python client: `service/python` and `service/python_large`.

Usage: python_cases.py [CASE_PREFIX...]

Prints a JSON object for each row. The `gemmd` package must be importable, and the server is
$GEMMD_TEST_SERVER, else `gemmd` on the PATH. Without a GPU the long sides are cut to a sixteenth.
"""

import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import gemmd
from peers import workloads


@dataclasses.dataclass(frozen=True)
class _Row:
    case: str
    workload: str
    peer: str | None  # None: the best.
    target: float


_ROWS = (
    _Row("service/python", "tiny", None, 1.2),
    _Row("service/python", "rows", None, 1.2),
    _Row("service/python_large", "large", "grpcio + PyTorch", 4),
)
_CPU_SHRINK = 16


@contextlib.contextmanager
def _server() -> Iterator[str]:
    program = os.environ.get("GEMMD_TEST_SERVER", "gemmd")
    command = [program, "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            ready = process.stdout.readline().split() if process.stdout else []
            if not ready:
                raise ChildProcessError(f"{program} did not start")
            yield ready[2].removeprefix("grpc=")
        finally:
            process.kill()


def _as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def _our_latency(gpu: gemmd.Client, workload: workloads.Workload) -> float:
    a, b = _as_numpy(workload.a), _as_numpy(workload.b)
    return workloads.median_latency(
        functools.partial(gpu.matmul, a, gpu.put(b) if workload.resident else b),
        lambda product: workload.check(torch.from_numpy(product.astype(np.float32))),
    )


def _peer_figures(names: list[str], shrink: int) -> list[dict[str, Any]]:
    script = Path(__file__).parent / "peers/run_peers.py"
    command = [sys.executable, str(script), "--latency-only", f"--shrink={shrink}", "--workloads"]
    finished = subprocess.run([*command, *names], stdout=subprocess.PIPE, text=True, check=False)
    return [json.loads(line) for line in finished.stdout.splitlines()]


def main() -> int:
    """Measures the client and then the peers. Returns 1 if a row is missing."""
    rows = [row for row in _ROWS if row.case.startswith(tuple(sys.argv[1:]) or "")]
    if not rows:
        return 0
    torch.set_num_threads(1)  # Its idle threads spin after each check.
    ours = {}
    with _server() as address, gemmd.connect(address, timeout=30, progress=False) as gpu:
        shrink = 1 if gpu.info().backend == "cuda" else _CPU_SHRINK
        for row in rows:
            try:
                ours[row] = _our_latency(gpu, workloads.make(row.workload, shrink))
                print(f"gemmd {row.workload}: {ours[row] * 1e6:,.0f} us", file=sys.stderr)
            except (gemmd.Error, AssertionError) as error:
                print(f"{row.case} {row.workload} failed: {error}", file=sys.stderr)

    figures = _peer_figures([row.workload for row in rows], shrink)
    missing = len(rows)
    for row, seconds in ours.items():
        peers = [
            (figure["latency_seconds"], figure["peer"])
            for figure in figures
            if figure["workload"] == row.workload and row.peer in (None, figure["peer"])
        ]
        if peers:
            baseline_seconds, baseline = min(peers)
            result = {
                "case": row.case,
                "shape": row.workload,
                "baseline": baseline,
                "ours_value": seconds * 1e6,
                "baseline_value": baseline_seconds * 1e6,
                "unit": "us",
                "ratio": baseline_seconds / seconds,
                "target": row.target,
            }
            print(json.dumps(result))
            missing -= 1
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
