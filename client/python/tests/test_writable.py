"""Named arrays that all of a tenant's clients can update."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Proxy, Server, addresses, eventually, replicas


def test_clients_update_one_array_until_it_is_sealed(server, gpu):
    def count(array):
        for _ in range(20):
            array += 1

    counts = gpu.put(np.zeros((1, 3)), name="counts", writable=True)
    with gemmd.connect(server.address) as other, ThreadPoolExecutor(3) as pool:
        twins = [counts, other.get("counts"), pickle.loads(pickle.dumps(counts))]
        list(pool.map(count, twins))
        assert_array_equal(counts, [[60] * 3])
        gpu.publish({"counts": counts})
        with pytest.raises(gemmd.FailedPreconditionError):
            count(twins[1])
    gpu.delete("counts")
    with pytest.raises(ValueError, match="writable needs a name"):
        gpu.put([1.0], writable=True)


def test_a_write_whose_reply_is_lost_lands_once(gpu, proxy):
    gpu.put([[0.0]], name="once", writable=True)
    with gemmd.connect(proxy.address) as writer:
        total = writer.get("once")
        proxy.replies_to_lose["Execute"] = 1
        total += 1
        assert not proxy.replies_to_lose["Execute"]
        assert_array_equal(total, [[1]])
    gpu.delete("once")


def test_a_future_that_writes_is_not_sent_again():
    with Server("--max_batch_delay=60s") as server, gemmd.connect(server.address) as gpu:
        total = gpu.zeros((1, 1))
        gpu.publish({"total": total}, writable=True)
        future = gpu.futures.gemm([[1.0]], [[1.0]], total, out=total)
        eventually(lambda: server.metric("gemmd_queued_requests"))
        server.restart()
        assert isinstance(future.exception(20), gemmd.UnavailableError)
        assert not server.metric("gemmd_requests_total", rpc="ExecuteStream")


@pytest.mark.parametrize("quantized", [False, True])
def test_a_large_read_does_not_tear(gpu, proxy, quantized):
    def write():
        with lock:
            values = np.full(shared.shape, 2.0 ** proxy.calls["ReadBuffer"], np.float32)
            gpu.quantize(values, "per_line", out=shared) if quantized else shared.__setitem__(
                ..., values
            )

    ones, lock = np.ones((1200, 2048 if quantized else 512), np.float32), threading.Lock()
    shared = gpu.put(gpu.quantize(ones, "per_line") if quantized else ones, "torn", writable=True)
    with gemmd.connect(proxy.address) as reader:
        array = reader.get("torn")
        proxy.before["ReadBuffer"] = write
        reads = [reader.fetch(array) for _ in range(2)]
    for read in reads:
        assert len(np.unique(gpu.dequantize(read) if quantized else read)) == 1
    gpu.delete("torn")


def test_two_replicas_never_both_serve_a_writable_name():
    with replicas(2) as servers, gemmd.connect(addresses(servers), connect_timeout=0.5) as gpu:
        stale = [one.put([[1.0]], "w", writable=True) for one in gpu.replicas()]
        with pytest.raises(gemmd.FailedPreconditionError, match="each have their own"):
            gpu.get("w")
        gpu.put([[2.0]], "w", writable=True)
        assert len(gpu.buffers("w")) == 1
        shared = gpu.get("w")
        for _ in range(4):
            shared += 1
        assert_array_equal(shared, [[6]])
        assert sum(one.id == shared.id for one in stale) == 0

        home = gpu.zeros(1)
        elsewhere = next(x for x in servers if not x.metric("gemmd_buffers"))
        with elsewhere.frozen(), pytest.raises(gemmd.UnavailableError, match="another copy"):
            gpu.publish({"v": home}, writable=True)
        elsewhere.kill()
        gpu.publish({"v": home}, writable=True)


def test_of_racing_publications_on_two_replicas_one_stays():
    together = threading.Barrier(2)
    with replicas(2) as servers, Proxy(servers[0].address) as a, Proxy(servers[1].address) as b:
        a.before["PublishBuffers"] = b.before["PublishBuffers"] = lambda: together.wait(20)
        with gemmd.connect([a.address, b.address]) as gpu, ThreadPoolExecutor(2) as pool:
            arrays = [{"w": replica.zeros(1)} for replica in gpu.replicas()]
            list(pool.map(lambda one: gpu.publish(one, writable=True), arrays))
            assert len(gpu.buffers("w")) == 1
