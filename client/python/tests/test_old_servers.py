"""A server of release 0.1.0 ignores the fields that it lacks, so it must never get them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from gemmd._transport import releases
from gemmd.v1 import buffer_pb2, gemm_pb2, program_pb2, service_pb2


class Front(grpc.GenericRpcHandler, contextlib.AbstractContextManager):
    """Stands in front of a server, and can answer as 0.1.0 does.

    Attributes:
        received: The unary requests and the ordinary programs of streams, as text.
    """

    def __init__(self, server, *, old, old_streams=None, listen="127.0.0.1:0"):
        self.received = []
        self._old, self._old_streams = old, old if old_streams is None else old_streams
        self._channel = grpc.insecure_channel(server.address)
        self._server = grpc.server(ThreadPoolExecutor(8), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port(listen)}"
        self._server.start()

    def service(self, details):
        name = details.method.rpartition("/")[2]

        def forward(request, _):
            if name in releases.REQUEST_TYPES:
                self.received.append(str(releases.REQUEST_TYPES[name].FromString(request)))
            reply = self._channel.unary_unary(details.method)(request)
            if name == "GetServerInfo" and self._old:
                reply += service_pb2.GetServerInfoResponse(version="0.1.0").SerializeToString()
            return reply

        def as_understood(message):
            request = program_pb2.ExecuteStreamRequest.FromString(message)
            for entry in request.programs:
                self.received.append(str(entry.program))
                if self._old_streams:
                    entry.ClearField("prepared")
                    entry.ClearField("calls")
            return request.SerializeToString()

        def forward_stream(requests, _):
            yield from self._channel.stream_stream(details.method)(map(as_understood, requests))

        if name == "ExecuteStream":
            return grpc.stream_stream_rpc_method_handler(forward_stream)
        if self._old and name in ("PrepareProgram", "RunProgram", "DeleteBuffers"):
            return None
        return grpc.unary_unary_rpc_method_handler(forward)

    def saw(self, word):
        return any(word in text for text in self.received)

    def __exit__(self, *exception):
        self._server.stop(grace=None).wait()
        self._channel.close()


def refused(what):
    return pytest.raises(gemmd.Error, match=rf"{what}.* needs a server of release 0\.2\.0")


@pytest.mark.parametrize(
    ("method", "request_", "named"),
    [
        ("Gemm", gemm_pb2.GemmRequest(a={"view": {}}), "view"),
        ("Gemm", gemm_pb2.GemmRequest(alpha={"matrix": {"view": {"offset": 1}}}), "view"),
        ("GemmArray", gemm_pb2.GemmArrayRequest(problems=[{}, {"output": {"view": {}}}]), "view"),
        ("Execute", program_pb2.ExecuteRequest(ops=[{"top_k": {}}, {"gather": {}}]), "gather"),
        ("Execute", program_pb2.ExecuteRequest(ops=[{"elementwise": {"function": 10}}]), "EXP"),
        ("CreateBuffer", buffer_pb2.CreateBufferRequest(description={"type": 16}), "BOOL"),
        ("PublishBuffers", buffer_pb2.PublishBuffersRequest(buffers=[{"if_absent": 1}]), "table"),
    ],
)
def test_what_is_new_is_found_wherever_it_lies(method, request_, named):
    assert named in releases.novelty_in(method, request_.SerializeToString())


def test_an_old_server_gets_all_that_it_knows_and_nothing_else(server, ints):
    a = ints(4, 6)
    with Front(server, old=True) as old, gemmd.connect(old.address, timeout=20) as gpu:
        x = gpu.put(a)
        assert_array_equal(gpu.matmul(x[1:], x.T), a[1:] @ a.T)
        with refused("a writable name"):
            gpu.put(a, "never", writable=True)
        with refused("view"):
            gpu.add(x[::2], 1)
        with refused("view"):
            x[:, ::2] = 0
        write = gpu.futures.convert(a[:2], out=x[::2])
        with refused("view"):
            write.result()
        assert_array_equal(gpu.futures.add(x, 1).result(), a + 1)
        assert not old.saw("view")
        assert not old.saw("writable")


def test_a_rollback_is_noticed_although_no_call_failed(server):
    with Front(server, old=False) as new:
        gpu = gemmd.connect(new.address, timeout=20)
        x = gpu.zeros((4, 4))
        gpu.futures.add(x[::2], 1).result()
    with Front(server, old=True, listen=new.address) as old, gpu:
        assert gpu.matmul([2.0], [3.0]) == 6
        with refused("view"):
            gpu.add(x[::2], 1)
        with refused("view"):
            gpu.futures.add(x[::2], 1).result()
        assert not old.saw("view")


def test_what_needs_a_refused_write_is_aborted(server):
    with Front(server, old=True) as old, gemmd.connect(old.address, timeout=20) as gpu:
        x = gpu.zeros(4)
        program = gpu.program()
        program.add(x, 1, out=x)
        with server.frozen():  # A new connection sends nothing until it learns the release.
            gpu._session.router.replicas()[0].endpoint.redial()
            futures = [program.submit(), gpu.futures.add(x[::2], 1, out=x[::2]), program.submit()]
        assert futures[0].result() is None
        assert futures[1].exception().code == grpc.StatusCode.UNIMPLEMENTED
        assert isinstance(futures[2].exception(), gemmd.AbortedError)
        assert_array_equal(x, [1] * 4)


@pytest.mark.parametrize("calls", [1, 20])
def test_a_prepared_call_that_an_old_stream_drops_does_not_succeed(server, calls):
    with (
        Front(server, old=False, old_streams=True) as mixed,
        gemmd.connect(mixed.address, timeout=20) as gpu,
    ):
        total = gpu.zeros(2)
        program = gpu.program()
        program.add(total, program.input(2, np.float64), out=total)
        add = program.prepare()
        for future in [add.submit([1.0, 1.0]) for _ in range(calls)]:
            with pytest.raises(gemmd.UnavailableError, match=r"release 0\.1\.0"):
                future.result()
        assert_array_equal(total, [0, 0])


def test_a_prepared_call_runs_once_after_a_rollback(server):
    with Front(server, old=False) as new:
        gpu = gemmd.connect(new.address, timeout=20)
        total = gpu.zeros(2)
        program = gpu.program()
        program.add(total, program.input(2, np.float64), out=total)
        add = program.prepare()
        add.submit([1.0, 2.0]).result()
    with Front(server, old=True, listen=new.address), gpu:
        assert_array_equal(total, [1, 2])
        add.submit([10.0, 20.0]).result()
        assert_array_equal(total, [11, 22])
