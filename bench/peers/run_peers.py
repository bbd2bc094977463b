"""Measures the services that gemmd is compared with, on loopback and on the GPU if there is one.

As a program, it prints a JSON object for each peer with one caller's median `latency_seconds`, and
exits with 1 if no peer gave a figure.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import queue
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

import torch_rpc_peer
import workloads
from grpc_peer import GrpcPeer
from peer import Peer
from workloads import Workload

PEERS: tuple[Peer, ...] = (GrpcPeer(), *torch_rpc_peer.VARIANTS)
_TRIAL_SECONDS = 40
_EXIT_SECONDS = 2

# Forked processes inherit PyTorch and the workloads, which take seconds to load. That is safe
# because this process never starts CUDA, gRPC or a thread pool.
_FORK = multiprocessing.get_context("fork")
_SERVER_THREADS = torch.get_num_threads()


@dataclasses.dataclass(frozen=True)
class Result:
    """One caller's median latency, and the rate of all clients when each pipelines its calls."""

    peer: str
    workload: str
    latency_seconds: float
    per_second: float

    def __str__(self) -> str:
        figures = f"{self.latency_seconds * 1e6:,.0f} us, {self.per_second:,.0f}/s"
        return f"{self.peer} {self.workload}: {figures}"


@dataclasses.dataclass(frozen=True)
class _Trial:
    """One peer's server and clients."""

    peer: Peer
    workloads: list[Workload]
    clients: int
    folder: Path
    in_step: Barrier
    done: Barrier
    figures: "multiprocessing.Queue[Result]"

    def run_server(self) -> None:
        _print_to_stderr()
        torch.set_num_threads(_SERVER_THREADS)
        weights = next((w.b for w in self.workloads if w.resident), torch.zeros(1, 1).bfloat16())
        with self.peer.serve(self.folder, self.clients, weights):
            self.done.wait()

    def run_client(self, index: int) -> None:
        """Reports this client's part. Only the first measures latency; the others give 0."""
        _print_to_stderr()
        with self.peer.connect(self.folder, self.clients, index) as client:
            for workload in self.workloads:
                operands = (workload.a, None if workload.resident else workload.b)
                multiply = functools.partial(client.multiply, *operands)
                latency = workloads.median_latency(multiply, workload.check) if index == 0 else 0
                rate = 1 / latency if latency else 0.0
                self.in_step.wait()
                if self.clients > 1:
                    workload.check(multiply())
                    self.in_step.wait()
                    start = functools.partial(client.start, *operands)
                    rate = workloads.pipelined_rate(start, workload.check)
                    self.in_step.wait()
                self.figures.put(Result(self.peer.name, workload.name, latency, rate))
            self.done.wait()

    def run(self) -> Iterator[Result]:
        """Yields the figures of all clients together, for each workload as it ends."""
        processes = [_FORK.Process(target=self.run_server)]
        processes += [_FORK.Process(target=self.run_client, args=(i,)) for i in range(self.clients)]
        for process in processes:
            process.start()
        try:
            yield from self._collect(processes, time.monotonic() + _TRIAL_SECONDS)
            processes[0].join(_EXIT_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.join()

    def _collect(
        self, processes: "list[multiprocessing.context.ForkProcess]", deadline: float
    ) -> Iterator[Result]:
        received: dict[str, list[Result]] = {w.name: [] for w in self.workloads}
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
                rate = sum(part.per_second for part in parts)
                yield Result(figures.peer, figures.workload, latency, rate)


def _print_to_stderr() -> None:
    """Keeps what libraries print apart from the results."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def measure(peers: Sequence[Peer], names: Sequence[str], clients: int, shrink: int) -> list[Result]:
    """Runs the named workloads on each peer in turn. A peer that fails is reported and left out."""
    torch.set_num_threads(1)
    chosen = [workloads.make(name, shrink) for name in names]
    results = []
    for peer in peers:
        with tempfile.TemporaryDirectory() as folder:
            barriers = _FORK.Barrier(clients), _FORK.Barrier(clients + 1)
            trial = _Trial(peer, chosen, clients, Path(folder), *barriers, _FORK.Queue())
            try:
                for result in trial.run():
                    print(result, file=sys.stderr)
                    results.append(result)
            except (ChildProcessError, TimeoutError) as error:
                print(f"{peer.name} failed: {error}", file=sys.stderr)
    return results


def main() -> int:
    """Measures one caller of every peer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.NAMES)
    parser.add_argument("--shrink", type=int, default=1, help="divide the long sides, for a CPU")
    arguments = parser.parse_args()
    results = measure(PEERS, [arguments.workload], 1, arguments.shrink)
    for result in results:
        print(json.dumps(dataclasses.asdict(result)))
    return 0 if results else 1


if __name__ == "__main__":
    sys.exit(main())
