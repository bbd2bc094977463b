"""The BF16 products that every service is measured on, and how they are timed and checked."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

NAMES = ("tiny", "rows", "large")

_Result = TypeVar("_Result")
_CHECKED_ROWS = 64
_LATENCY_SECONDS = 0.5
_LEAST_CALLS = 5
_RATE_SECONDS = 0.7
_CALLS_IN_FLIGHT = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    """The product `a @ b`. When `resident`, `b` lives on the server and only `a` is sent."""

    name: str
    a: torch.Tensor
    b: torch.Tensor
    resident: bool
    checked_rows: slice
    expected: torch.Tensor

    def check(self, product: torch.Tensor) -> None:
        """Raises AssertionError unless `product` is right, in rows spread over all of it."""
        rounding = float(self.expected.abs().max()) * 2**-7
        actual = product[self.checked_rows].float()
        torch.testing.assert_close(actual, self.expected, rtol=0, atol=rounding)


def make(name: str, shrink: int = 1) -> Workload:
    """The workload called `name`, with the long sides divided by `shrink`."""
    m, side = {
        "tiny": (64, 64),
        "rows": (1, 8192 // shrink),
        "large": (4096 // shrink, 4096 // shrink),
    }[name]
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(m, side, generator=generator).bfloat16()
    b = torch.randn(side, side, generator=generator).bfloat16()
    rows = slice(None, None, max(m // _CHECKED_ROWS, 1))
    return Workload(name, a, b, name == "rows", rows, a[rows].float() @ b.float())


def median_latency(call: Callable[[], _Result], check: Callable[[_Result], None]) -> float:
    """One caller's median time in seconds. `check` sees the warm-up's results and the last."""
    for _ in range(2):
        result = call()
        check(result)
    times: list[float] = []
    end = time.perf_counter() + _LATENCY_SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    check(result)
    return statistics.median(times)


def pipelined_rate(
    start: Callable[[], Callable[[], _Result]], check: Callable[[_Result], None]
) -> float:
    """Calls a second with several in flight. `start` returns a function that awaits its call."""
    begin = time.perf_counter()
    in_flight = collections.deque(start() for _ in range(_CALLS_IN_FLIGHT))
    finished = 0
    while in_flight:
        result = in_flight.popleft()()
        finished += 1
        if time.perf_counter() - begin < _RATE_SECONDS:
            in_flight.append(start())
    rate = finished / (time.perf_counter() - begin)
    check(result)
    return rate
