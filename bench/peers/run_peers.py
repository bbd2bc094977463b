"""Measures the services that gemmd is compared with, on loopback and on the GPU if there is one.

Prints a JSON object for each peer and workload, with one caller's median `latency_seconds` and
the `per_second` of 8 pipelining clients (of the one caller, for `large`). A peer with several
transports gets the best of each figure. Exits with 1 if a peer gave no figures at all.
"""

import argparse
import collections
import dataclasses
import functools
import json
import multiprocessing
import os
import queue
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

import torch_rpc_peer
import workloads
from grpc_peer import GrpcPeer
from peer import Device, Peer
from workloads import Workload

_PEERS: tuple[Peer, ...] = (GrpcPeer(), *torch_rpc_peer.VARIANTS)
_CLIENTS = 8
_EXIT_SECONDS = 2

# Forked processes inherit PyTorch and the workloads, which take seconds to load. That is safe
# because this process never starts CUDA, gRPC or a thread pool.
_FORK = multiprocessing.get_context("fork")


@dataclasses.dataclass(frozen=True)
class _Figures:
    """What one client measured. Only the first measures latency; the others give 0."""

    workload: str
    latency_seconds: float
    per_second: float

    def __str__(self) -> str:
        return f"{self.workload}: {self.latency_seconds * 1e6:,.0f} us, {self.per_second:,.0f}/s"


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One peer's server and clients."""

    peer: Peer
    workloads: list[Workload]
    clients: int
    folder: Path
    in_step: Barrier
    done: Barrier
    figures: "multiprocessing.Queue[_Figures]"

    def run_server(self, threads: int) -> None:
        torch.set_num_threads(threads)
        weights = next((w.b for w in self.workloads if w.resident), torch.empty(0))
        with self.peer.serve(self.folder, self.clients, Device(weights)):
            self.done.wait()

    def run_client(self, index: int) -> None:
        with self.peer.connect(self.folder, self.clients, index) as client:
            for workload in self.workloads:
                operands = (workload.a, None if workload.resident else workload.b)
                multiply = functools.partial(client.multiply, *operands)
                latency = workloads.median_latency(multiply, workload.check) if index == 0 else 0
                rate = 1 / latency if latency else 0.0
                self.in_step.wait()
                if workload.name != "large" and self.clients > 1:
                    workload.check(multiply())
                    self.in_step.wait()
                    start = functools.partial(client.start, *operands)
                    rate = workloads.pipelined_rate(start, workload.check)
                    self.in_step.wait()
                self.figures.put(_Figures(workload.name, latency, rate))
            self.done.wait()

    def run(self, threads: int, timeout: float) -> Iterator[_Figures]:
        """Yields the figures of all clients together, for each workload as it ends."""
        processes = [_FORK.Process(target=self.run_server, args=(threads,))]
        processes += [_FORK.Process(target=self.run_client, args=(i,)) for i in range(self.clients)]
        for process in processes:
            process.start()
        try:
            yield from self._collect(processes, time.monotonic() + timeout)
            processes[0].join(_EXIT_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.join()

    def _collect(
        self, processes: "list[multiprocessing.context.ForkProcess]", deadline: float
    ) -> Iterator[_Figures]:
        received: dict[str, list[_Figures]] = {w.name: [] for w in self.workloads}
        while received:
            try:
                figures = self.figures.get(timeout=0.2)
            except queue.Empty:
                if any(process.exitcode for process in processes):
                    raise ChildProcessError("one of its processes failed") from None
                if time.monotonic() > deadline:
                    raise TimeoutError("it ran out of time") from None
                continue
            received[figures.workload].append(figures)
            if len(received[figures.workload]) == self.clients:
                parts = received.pop(figures.workload)
                latency = sum(part.latency_seconds for part in parts)
                yield _Figures(figures.workload, latency, sum(part.per_second for part in parts))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--latency-only", action="store_true", help="use one client, not 8")
    parser.add_argument("--shrink", type=int, default=1, help="divide the long sides, for a CPU")
    parser.add_argument("--timeout", type=float, default=40, help="seconds for each transport")
    return parser.parse_args()


def main() -> int:
    """Runs every peer in turn."""
    arguments = _parse_arguments()
    # Libraries print to stdout too, so the results get a copy of it to themselves.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    chosen = [workloads.make(name, arguments.shrink) for name in arguments.workloads]
    clients = 1 if arguments.latency_only else _CLIENTS

    results: dict[tuple[str, str], list[_Figures]] = collections.defaultdict(list)
    for peer in _PEERS:
        with tempfile.TemporaryDirectory() as folder:
            barriers = _FORK.Barrier(clients), _FORK.Barrier(clients + 1)
            trial = _Trial(peer, chosen, clients, Path(folder), *barriers, _FORK.Queue())
            try:
                for figures in trial.run(threads, arguments.timeout):
                    print(f"{peer} {figures}", file=sys.stderr)
                    results[peer.name, figures.workload].append(figures)
            except (ChildProcessError, TimeoutError) as error:
                print(f"{peer} failed: {error}", file=sys.stderr)

    for (name, workload), variants in results.items():
        latency = min(variant.latency_seconds for variant in variants)
        rate = max(variant.per_second for variant in variants)
        row = {"peer": name, "workload": workload, "latency_seconds": latency, "per_second": rate}
        print(json.dumps(row), file=output, flush=True)
    return 0 if {name for name, _ in results} == {peer.name for peer in _PEERS} else 1


if __name__ == "__main__":
    sys.exit(main())
