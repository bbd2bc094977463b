import pickle
import socket
import time

import grpc
import numpy as np
import pytest

import gemmd
from servers import BACKEND, Server


def test_info(gpu):
    info = gpu.info()
    assert (info.version, info.backend) == (gemmd.__version__, BACKEND)


def test_errors_keep_the_code_reason_and_message(gpu):
    with pytest.raises(gemmd.NotFoundError, match="no such weights") as caught:
        gpu.get("no such weights")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.reason) == (grpc.StatusCode.NOT_FOUND, "BUFFER_NOT_FOUND")
    assert str(error) == str(caught.value)


@pytest.mark.parametrize("listening", [False, True])
def test_a_closed_or_silent_port_fails_quickly_and_is_named(listening):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        start = time.monotonic()
        with pytest.raises(gemmd.UnavailableError, match=f"gemmd at {address}"):
            gemmd.connect(address, connect_timeout=0.5)
        assert time.monotonic() - start < 3


def test_a_write_whose_reply_is_lost_lands_once(proxy):
    with gemmd.connect(proxy.address) as gpu:
        proxy.replies_to_lose.update(CreateBuffer=1, WriteBuffer=1, Gemm=2)
        before = len(gpu.buffers())
        total = gpu.put(np.ones((1, 1)))
        gpu.gemm([[2.0]], [[3.0]], total, out=total)
        assert float(total) == 7
        assert proxy.calls["Gemm"] == 3
        assert len(gpu.buffers()) == before + 1


def test_a_deletion_and_a_refusal_are_not_repeated(proxy):
    with gemmd.connect(proxy.address) as gpu:
        gpu.put([1.0], name="once")
        proxy.replies_to_lose["DeleteBuffer"] = 1
        with pytest.raises(gemmd.UnavailableError):
            gpu.delete("once")
        with pytest.raises(gemmd.NotFoundError):
            gpu.get("once")
    assert proxy.calls["DeleteBuffer"] == proxy.calls["GetBuffer"] == 1


def test_timeouts():
    with Server("--max_batch_delay=500ms") as server, gemmd.connect(server.address) as gpu:
        hurried = gpu.with_options(timeout=0.05)
        with pytest.raises(gemmd.DeadlineExceededError):
            hurried.matmul([1.0], [1.0])
        with pytest.raises(TimeoutError):
            hurried.futures.matmul([1.0], [1.0]).result()
        assert gpu.matmul([2.0], [3.0]) == 6


def test_the_client_outlives_a_restart_but_its_arrays_do_not(tmp_path):
    address = f"unix:{tmp_path}/socket"
    with Server("--max_batch_delay=200ms", listen=address) as first, gemmd.connect(address) as gpu:
        array = gpu.put([1.0])
        future = gpu.futures.matmul(array, array)
        first.kill()
        assert isinstance(future.exception(timeout=10), gemmd.UnavailableError)
        with Server(listen=address):
            with pytest.raises(gemmd.NotFoundError) as caught:
                array.numpy()
            assert caught.value.reason == "WRONG_INSTANCE"
            assert gpu.futures.matmul([2.0], [3.0]).result() == 6


def test_a_closed_client_says_so(gpu):
    gpu.close()
    for operations in (gpu, gpu.futures):
        with pytest.raises(RuntimeError, match="closed"):
            operations.matmul([1.0], [1.0])
