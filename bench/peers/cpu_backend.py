"""The benchmark case that sets the CPU backend against NumPy. It needs no GPU.

Usage: cpu_backend.py [CASE_PREFIX...]

Prints a JSON object for each row. Both sides keep their operands and their result in place.
"""

import functools
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import gemmd
from serving import server

_CASE = "host/cpu_backend"
_TARGET = 1 / 3
# m, n and k: searches, squares, a large result, a long sum, and a few rows against weights.
_SHAPES = (
    (1, 200_000, 128),
    (16, 200_000, 128),
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 32),
    (64, 64, 100_000),
    (2, 4096, 4096),
)
_SETTLE_SECONDS = 0.2  # NumPy's threads spin for a while after a product.


def _milliseconds(call: Callable[[], object]) -> float:
    time.sleep(_SETTLE_SECONDS)
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=9))


def _row(gpu: gemmd.Client, dtype: DTypeLike, m: int, n: int, k: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    a, b = (rng.random((lines, k)).astype(dtype) for lines in (m, n))
    local, remote = np.empty((m, n), dtype), gpu.zeros((m, n), dtype)
    ours = _milliseconds(functools.partial(gpu.matmul, gpu.put(a), gpu.put(b).T, out=remote))
    numpy = _milliseconds(functools.partial(np.matmul, a, b.T, out=local))
    np.testing.assert_allclose(remote.numpy(), local, rtol=1e-4)
    return {
        "case": _CASE,
        "shape": f"{a.dtype} {m}x{n}x{k}",
        "baseline": "NumPy",
        "ours_value": ours,
        "baseline_value": numpy,
        "unit": "ms",
        "ratio": numpy / ours,
        "target": _TARGET,
    }


def main() -> None:
    """Prints nothing if other cases were asked for."""
    if not _CASE.startswith(tuple(sys.argv[1:]) or ""):
        return
    with server("--backend=cpu") as ready, gemmd.connect(ready["grpc"], progress=False) as gpu:
        for dtype in (np.float32, np.float64):
            for shape in _SHAPES:
                print(json.dumps(_row(gpu, dtype, *shape)), flush=True)


if __name__ == "__main__":
    main()
