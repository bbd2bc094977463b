"""The benchmark case that finds the size from which a remote product beats the caller's own CPU.

Usage: break_even.py [CASE_PREFIX...]

Prints a JSON object for each row, and has no target. Each product is one blocking call from Python
in F32, whose left operand and result travel. Without a GPU only the smallest sizes run.
"""

import functools
import json
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import torch

import gemmd
from serving import server

_CASE = "service/break_even"
_CPU_THREADS = 4
_SIDES = (128, 256, 384, 512, 768, 1024, 1536, 2048, 3072)


def _milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=7))


def _rows(gpu: gemmd.Client, side: int) -> Iterator[dict[str, Any]]:
    a, b = torch.rand(2, side, side)
    for name, left, right in (
        ("square, both sent", a, b.numpy()),
        ("square, B resident", a, gpu.put(b)),
        ("one row, B resident", a[:1], gpu.put(b)),
    ):
        remote = functools.partial(gpu.matmul, left.numpy(), right)
        torch.testing.assert_close(torch.tensor(remote()), left @ b, rtol=1e-4, atol=0)
        ours, local = _milliseconds(remote), _milliseconds(functools.partial(torch.mm, left, b))
        yield {
            "case": _CASE,
            "shape": f"{side}, {name}",
            "baseline": f"PyTorch on {_CPU_THREADS} threads",
            "ours_value": ours,
            "baseline_value": local,
            "unit": "ms",
            "ratio": local / ours,
            "target": 0,
        }


def main() -> None:
    """Prints nothing if other cases were asked for."""
    if not _CASE.startswith(tuple(sys.argv[1:]) or ""):
        return
    torch.set_num_threads(_CPU_THREADS)
    torch.manual_seed(0)
    with server() as ready, gemmd.connect(ready["grpc"], progress=False) as gpu:
        for side in _SIDES if ready["backend"] == "cuda" else _SIDES[:2]:
            for row in _rows(gpu, side):
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
