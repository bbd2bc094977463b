import os
import pty
import sys
import termios
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from gemmd._transport import spares
from servers import Proxy, Server, eventually


@pytest.fixture(scope="module")
def narrow():
    """A client of a server whose messages hold 64 KiB, and which has no shared memory."""
    with Server("--max_message_bytes=65536") as server, gemmd.connect(server.address) as client:
        yield client


@pytest.fixture
def _patient_spares(monkeypatch):
    monkeypatch.setattr(spares, "_IDLE_SECONDS", 600)


def test_large_operands_and_results_travel_in_chunks(proxy, ints):
    a, b = ints(1500, 1000), ints(1000, 700)
    with gemmd.connect(proxy.address) as gpu:
        assert_array_equal(gpu.matmul(a, b), a @ b)
    assert (proxy.calls["WriteBuffer"], proxy.calls["ReadBuffer"]) == (5, 3)
    assert proxy.calls["DeleteBuffer"] == 3


def test_chunks_find_their_buffer_behind_a_load_balancer(server, ints):
    a = ints(3000, 1000)
    with (
        Server() as other,
        Proxy(server.address, other.address) as balancer,
        gemmd.connect(balancer.address) as gpu,
    ):
        assert_array_equal(gpu.put(a), a)


def test_nothing_exceeds_the_servers_message_limit(narrow, ints):
    a = ints(2, 301, 203)
    assert_array_equal(narrow.matmul(a.mT, a), a.mT @ a)
    assert_array_equal(narrow.futures.matmul(a.mT, a).result(), a.mT @ a)
    assert_array_equal(narrow.put(a).mT, a.mT)
    assert_array_equal(narrow.put(a)[..., 1:], a[..., 1:])

    small = [ints(50, 50) for _ in range(12)]
    assert_array_equal(narrow.gemm_array(small, small), [x @ x for x in small])

    q = narrow.quantize(a, "mxfp8")
    assert_array_equal(narrow.dequantize(q), a)
    eventually(lambda: not narrow.buffers())


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, ">f8", np.complex128])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1:],
        lambda x: x[::-1, ::2, ::-3],
        lambda x: x.transpose(2, 0, 1),
        lambda x: x.mT[:, 1:],
        lambda x: x.ravel()[::2],
        lambda x: np.broadcast_to(x[0, 0], (3, 400, 301)),
    ],
)
def test_chunks_are_cut_from_an_array_with_any_strides(narrow, ints, dtype, view):
    a = view(ints(3, 401, 301).astype(dtype))
    assert_array_equal(narrow.put(a).numpy(), a)


def test_a_strided_operand_is_not_copied_whole(narrow):
    a = np.ones((4096, 2048), np.float32)[:, :1024]
    tracemalloc.start()
    try:
        narrow.put(a)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 4


def test_uploads_go_on_while_a_profiler_holds_their_frames(narrow, ints):
    """Dask's workers sample their threads, and a frame keeps its views of the last message."""
    arrays, frames = [ints(rows, 30) for rows in (20, 20, 50, 10)], []
    sys.setprofile(lambda frame, *_: frames.append(frame))
    try:
        remote = [narrow.put(a) for a in arrays]
    finally:
        sys.setprofile(None)
        frames.clear()  # They hold this frame, and so the buffers.
    for ours, a in zip(remote, arrays, strict=True):
        assert_array_equal(ours.numpy(), a)


def test_a_refused_call_leaves_no_temporaries(narrow, ints):
    a = ints(300, 300)
    with pytest.raises(gemmd.InvalidArgumentError):
        narrow.gemm(a, a, bias=ints(7))
    eventually(lambda: not narrow.buffers())


@pytest.mark.usefixtures("_patient_spares")
def test_blocking_calls_reuse_their_temporaries(ints):
    with Server("--max_message_bytes=65536") as server, gemmd.connect(server.address) as gpu:
        program = gpu.program()
        total = program.prepare(program.input((None, 300), np.float32).sum())
        for _ in range(3):
            a, b = ints(30, 300), ints(300, 30)
            assert_array_equal(gpu.matmul(a, b), a @ b)
            assert total(a) == a.sum()
        assert server.served("CreateBuffer") == len(gpu.buffers()) == 2

        a = ints(50, 300)
        assert total(a) == a.sum()
        eventually(lambda: [buffer.bytes for buffer in gpu.buffers()] == [a.nbytes])


def test_threads_never_share_a_temporary(narrow, ints):
    batches = [ints(30, 300) for _ in range(60)]
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda a: narrow.reduce("sum", a, 0), batches))
    assert_array_equal(sums, np.sum(batches, 1))
    eventually(lambda: not narrow.buffers(), seconds=5)  # Sooner than a lease is renewed.


@pytest.mark.usefixtures("_patient_spares")
def test_a_call_that_may_still_run_keeps_its_temporary_to_itself(proxy, ints):
    a, go_on = ints(1000, 1000), threading.Event()
    with gemmd.connect(proxy.address) as gpu:
        gpu.reduce("sum", a)
        proxy.before["Execute"] = lambda: go_on.wait(20)
        with pytest.raises(gemmd.DeadlineExceededError):
            gpu.with_options(timeout=1).reduce("sum", a)
        go_on.set()
        assert gpu.reduce("sum", -a) == -a.sum()
    assert proxy.calls["CreateBuffer"] == 2


@pytest.mark.usefixtures("_patient_spares")
def test_a_spare_temporary_is_never_in_the_way(ints):
    flags = "--max_message_bytes=65536", "--max_resident_bytes=1000000"
    with Server(*flags) as server, gemmd.connect(server.address) as gpu:
        a, large = ints(30, 300), ints(300, 300)
        gpu.reduce("sum", a)
        server.restart()
        assert gpu.reduce("sum", a) == a.sum()
        assert len(gpu.buffers()) == 1
        gpu.zeros(990_000, np.uint8)
        assert gpu.reduce("sum", large) == large.sum()
        eventually(lambda: not gpu.buffers())


def test_a_long_transfer_shows_a_bar_on_a_terminal(run_python):
    script = """if True:
        import gemmd, numpy
        gemmd._transport.transfer._PROGRESS_DELAY_SECONDS = 0
        gemmd.connect().put(numpy.zeros(1 << 20))
        gemmd.connect(progress=False).zeros(1 << 20).numpy()
    """
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    run_python("-c", script, stderr=terminal)
    os.close(terminal)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    assert b"upload" in shown
    assert b"download" not in shown


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.mT, lambda x: x[1, 1:, 1:], lambda x: x[:, :600, 100:]]
)
def test_shared_arrays_cross_no_socket(proxy, ints, view):
    with gemmd.connect(proxy.address) as gpu:
        a, d = (view(gpu.shared_zeros((2, 700, 700), np.float32)) for _ in range(2))
        a[...] = ints(*a.shape)
        assert gpu.matmul(a, a, out=d) is d
    assert_array_equal(d, a @ a)
    assert proxy.calls["WriteBuffer"] == proxy.calls["ReadBuffer"] == 0


def test_shared_views_that_the_server_cannot_address_are_copied(gpu, ints):
    shared = gpu.shared_zeros((6, 6))
    shared[...] = ints(6, 6)
    expected = shared[::2, ::2] @ shared[::-2, :3]
    gpu.matmul(shared[::2, ::2], shared[::-2, :3], out=shared[1::2, 1::2])
    assert_array_equal(shared[1::2, 1::2], expected)


def test_shared_memory_goes_with_its_last_view(gpu):
    def regions():
        return sum(buffer.shared_memory for buffer in gpu.buffers())

    eventually(lambda: regions() == 0)
    view = gpu.shared_zeros(4)[2:]
    view[...] = 3
    assert gpu.matmul(view, view) == 18
    del view
    eventually(lambda: regions() == 0)


def test_shared_memory_needs_the_servers_flag(narrow):
    with pytest.raises(gemmd.FailedPreconditionError, match="shared_memory"):
        narrow.shared_zeros(4)
