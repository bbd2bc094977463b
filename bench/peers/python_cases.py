"""The benchmark cases that set gemmd's Python client against the peers.

Usage: python_cases.py [CASE_PREFIX...]

Prints a JSON object for each row. The `gemmd` package must be importable, and the server is
$GEMMD_TEST_SERVER, else `gemmd` on the PATH. Without a GPU the long sides are cut to a sixteenth.
"""

import dataclasses
import json
import sys
from typing import Any

from gemmd_peer import GemmdPeer
from run_peers import PEERS, Result, measure
from serving import server


@dataclasses.dataclass(frozen=True)
class _Case:
    name: str
    workloads: tuple[str, ...]
    target: float
    clients: int = 1  # With one, its latency counts; with more, their rate.
    tcp_only: bool = False  # Whether peers that use shared memory are left out.

    def row(self, ours: Result, peers: list[Result]) -> dict[str, Any]:
        """Compares gemmd with the best of the peers."""
        if self.clients == 1:
            best = min(peers, key=lambda peer: peer.latency_seconds)
            values, unit = (ours.latency_seconds * 1e6, best.latency_seconds * 1e6), "us"
            ratio = best.latency_seconds / ours.latency_seconds
        else:
            best = max(peers, key=lambda peer: peer.per_second)
            values, unit = (ours.per_second, best.per_second), "1/s"
            ratio = ours.per_second / best.per_second
        return {
            "case": self.name,
            "shape": ours.workload,
            "baseline": best.peer,
            "ours_value": values[0],
            "baseline_value": values[1],
            "unit": unit,
            "ratio": ratio,
            "target": self.target,
        }


_CASES = (
    _Case("service/python", ("tiny", "rows"), 2.2),
    _Case("service/python_large", ("large",), 1, tcp_only=True),
    _Case("service/peers", ("tiny", "rows"), 1, clients=8),
)
_CPU_SHRINK = 16


def _run(case: _Case) -> bool:
    """Prints the rows of a case, and returns whether it has them all."""
    with server() as ready:
        shrink = 1 if ready["backend"] == "cuda" else _CPU_SHRINK
        ours = measure([GemmdPeer(ready["grpc"])], case.workloads, case.clients, shrink)
    peers = [peer for peer in PEERS if peer.crosses_tcp or not case.tcp_only]
    theirs = measure(peers, case.workloads, case.clients, shrink)
    rows = [
        case.row(result, rivals)
        for result in ours
        if (rivals := [rival for rival in theirs if rival.workload == result.workload])
    ]
    for row in rows:
        print(json.dumps(row), flush=True)
    return len(rows) == len(case.workloads)


def main() -> int:
    """Returns 1 if a row is missing."""
    whole = [_run(case) for case in _CASES if case.name.startswith(tuple(sys.argv[1:]) or "")]
    return 0 if all(whole) else 1


if __name__ == "__main__":
    sys.exit(main())
