"""Real servers on loopback, and what stands between them and a client."""

import collections
import contextlib
import http.client
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from gemmd.v1 import program_pb2

ROOT = Path(__file__).resolve().parents[3]
PROGRAM = Path(os.environ.get("GEMMD_TEST_SERVER", ROOT / "build/bin/gemmd"))
BACKEND = os.environ.get("GEMMD_TEST_BACKEND", "cpu")


class Server(contextlib.AbstractContextManager):
    def __init__(self, *flags, listen="127.0.0.1:0"):
        self._flags = flags
        self._start(listen)

    def _start(self, listen):
        addresses = [f"--listen={listen}", "--metrics_listen=127.0.0.1:0"]
        command = [PROGRAM, *addresses, f"--backend={BACKEND}", *self._flags]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        ready = self._process.stdout.readline().split()
        assert ready[:2] == ["gemmd", "ready"], f"{PROGRAM} did not start"
        self.address = ready[2].removeprefix("grpc=")
        self._metrics_address = ready[3].removeprefix("metrics=")

    def metric(self, name, **labels):
        """The sum of the samples that have the labels."""
        with contextlib.closing(http.client.HTTPConnection(self._metrics_address)) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        samples = (line for line in lines if line.startswith((name + "{", name + " ")))
        return sum(float(line.split()[-1]) for line in samples if all(x in line for x in wanted))

    def served(self, rpc):
        return self.metric("gemmd_requests_total", rpc=rpc, code="OK")

    @contextlib.contextmanager
    def frozen(self):
        """It answers nothing meanwhile, but its connections stay open."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def kill(self, how=signal.SIGKILL):
        self._process.send_signal(how)
        self._process.wait()
        self._process.stdout.close()

    def restart(self, how=signal.SIGKILL):
        self.kill(how)
        self._start(self.address)

    def __exit__(self, *exception):
        self.kill()


@contextlib.contextmanager
def replicas(count, *flags):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server(*flags)) for _ in range(count)]


def addresses(servers):
    return [server.address for server in servers]


def advertising_server(*flags):
    """A server that says where it can be reached directly."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return Server(f"--advertise_address={address}", *flags, listen=address)


class Forwarder(contextlib.AbstractContextManager):
    """A TCP load balancer, which gives each connection to the next of `targets`."""

    def __init__(self, *targets):
        self.targets = list(targets)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            for turn in itertools.count():
                client, _ = self._listener.accept()
                target = self.targets[turn % len(self.targets)].split(":")
                threading.Thread(target=self._serve, args=(client, target), daemon=True).start()

    def _serve(self, client, target):
        with contextlib.suppress(OSError), client, socket.create_connection(target) as server:
            replies = threading.Thread(target=self._pump, args=(server, client), daemon=True)
            replies.start()
            self._pump(client, server)
            replies.join()

    @staticmethod
    def _pump(source, sink):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


class Proxy(grpc.GenericRpcHandler, contextlib.AbstractContextManager):
    """Forwards calls and counts them. It can lose replies, as a broken connection does.

    With several targets it is a load balancer, which gives each connection the next in turn.

    Attributes:
        before: By the name of an RPC, a function to call before forwarding it.
        unimplemented: The RPCs that it pretends not to know.
        stream_entries: The `TaggedProgram`s that have passed.
    """

    def __init__(self, *targets):
        self.before = {}
        self.unimplemented = set()
        self.stream_entries = []
        self.calls = collections.Counter()
        self.replies_to_lose = collections.Counter()
        unlimited = [("grpc.max_receive_message_length", -1)]
        self._channels = [grpc.insecure_channel(target, unlimited) for target in targets]
        self._routes = collections.defaultdict(itertools.cycle(self._channels).__next__)
        self._server = grpc.server(ThreadPoolExecutor(16), [self], options=unlimited)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def service(self, details):
        name = details.method.rpartition("/")[2]

        def forward(request, context):
            self.calls[name] += 1
            if name in self.unimplemented:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
            if name in self.before:
                self.before[name]()
            try:
                reply = self._routes[context.peer()].unary_unary(details.method)(request)
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())
            if self.replies_to_lose[name] > 0:
                self.replies_to_lose[name] -= 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            return reply

        def noted(request):
            self.stream_entries += program_pb2.ExecuteStreamRequest.FromString(request).programs
            return request

        def forward_stream(requests, context):
            call = self._routes[context.peer()].stream_stream(details.method)
            yield from call(map(noted, requests))

        if name == "ExecuteStream":
            return grpc.stream_stream_rpc_method_handler(forward_stream)
        return grpc.unary_unary_rpc_method_handler(forward)

    def __exit__(self, *exception):
        self._server.stop(grace=None).wait()
        for channel in self._channels:
            channel.close()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
