"""Real servers on loopback, and a proxy that makes their calls fail."""

import collections
import contextlib
import itertools
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

ROOT = Path(__file__).resolve().parents[3]
BACKEND = os.environ.get("GEMMD_TEST_BACKEND", "cpu")


class Server(contextlib.AbstractContextManager):
    def __init__(self, *flags, listen="127.0.0.1:0"):
        program = os.environ.get("GEMMD_TEST_SERVER", ROOT / "build/bin/gemmd")
        addresses = [f"--listen={listen}", "--metrics_listen=127.0.0.1:0"]
        command = [program, *addresses, f"--backend={BACKEND}", *flags]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        ready = self._process.stdout.readline().split()
        assert ready[:2] == ["gemmd", "ready"], f"{program} did not start"
        self.address = ready[2].removeprefix("grpc=")

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()

    def __exit__(self, *exception):
        self.kill()


class Proxy(grpc.GenericRpcHandler, contextlib.AbstractContextManager):
    """Forwards unary calls and counts them. It can lose replies, as a broken connection does.

    With several targets it is a load balancer, which gives each connection the next in turn.
    """

    def __init__(self, *targets):
        self.calls = collections.Counter()
        self.replies_to_lose = collections.Counter()
        unlimited = [("grpc.max_receive_message_length", -1)]
        self._channels = [grpc.insecure_channel(target, unlimited) for target in targets]
        self._routes = collections.defaultdict(itertools.cycle(self._channels).__next__)
        self._server = grpc.server(ThreadPoolExecutor(8), [self], options=unlimited)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        name = details.method.rpartition("/")[2]

        def forward(request, context):
            self.calls[name] += 1
            try:
                reply = self._routes[context.peer()].unary_unary(details.method)(request)
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())
            if self.replies_to_lose[name] > 0:
                self.replies_to_lose[name] -= 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            return reply

        return grpc.unary_unary_rpc_method_handler(forward)

    def __exit__(self, *exception):
        self._server.stop(grace=None).wait()
        for channel in self._channels:
            channel.close()


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
