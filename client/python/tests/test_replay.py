"""Small operations that keep coming back become prepared programs, and nothing else changes."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from gemmd._calls import replay
from servers import Proxy, Server, eventually


@pytest.fixture
def gpu(proxy):
    with gemmd.connect(proxy.address, timeout=60) as client:
        yield client


def until_replayed(proxy, call):
    before = proxy.calls["RunProgram"]
    eventually(lambda: (call(), proxy.calls["RunProgram"] > before + 1)[1])


@pytest.mark.parametrize(
    ("shapes", "operation", "expected"),
    [
        ([(3, 4), (4, 5)], lambda gpu, a, b: gpu.matmul(a, b), np.matmul),
        ([(4, 3), (4,)], lambda gpu, a, b: gpu.matmul(a.T, b), lambda a, b: a.T @ b),
        ([(2, 3, 4), (4,)], lambda gpu, a, b: gpu.matmul(a, b), np.matmul),
        ([(4,), (4,)], lambda gpu, a, b: gpu.matmul(a, b), np.matmul),
        (
            [(3, 4), (4, 5), (5,)],
            lambda gpu, a, b, bias: gpu.gemm(a, b, bias=bias, alpha=2.0, activation="relu"),
            lambda a, b, bias: np.maximum(2 * a @ b + bias, 0),
        ),
        ([(3, 4)], lambda gpu, x: gpu.multiply(x, 0.5, keep=True).numpy(), lambda x: x / 2),
        ([(2, 2), (2,)], lambda gpu, a, c: gpu.gemm(a, a, c), lambda a, c: a @ a + c),
        ([(2, 3, 4)], lambda gpu, x: gpu.reduce("sum", x, 0), lambda x: x.sum(0)),
        ([(3, 4), (4,)], lambda gpu, x, y: gpu.apply("less", x, y), np.less),
        ([(9,)], lambda gpu, x: gpu.top_k(x, 2)[0], lambda x: np.sort(x)[:-3:-1]),
    ],
)
def test_results_are_the_same(gpu, proxy, ints, shapes, operation, expected):
    def check():
        arrays = [ints(*shape) for shape in shapes]
        result = operation(gpu, *arrays)
        assert type(result) is type(expected(*arrays))
        assert_array_equal(result, expected(*arrays), strict=True)

    until_replayed(proxy, check)


def test_only_the_first_reply_is_parsed(gpu, proxy, ints, monkeypatch):
    parsed, parse = [], replay._parse_reply
    monkeypatch.setattr(replay, "_parse_reply", lambda reply: parsed.append(1) or parse(reply))
    w = ints(4, 300)
    weights = gpu.put(w)
    until_replayed(proxy, lambda: gpu.matmul(ints(2, 4), weights))
    batches = [ints(2, 4) for _ in range(3)]
    results = [gpu.matmul(x, weights) for x in batches]
    assert len(parsed) == 1
    assert_array_equal(results, batches @ w)
    assert all(one.flags.writeable and one.flags.aligned for one in results)
    assert gpu.last_stats.compute_seconds > 0


def test_futures_are_replayed_too(gpu, proxy, ints):
    w = ints(5, 4)
    weights = gpu.put(w)

    def replayed():
        batches = [ints(2, 4) for _ in range(20)]
        futures = [(gpu.futures.matmul(x, weights.T), *gpu.futures.top_k(x, 1)) for x in batches]
        for x, (product, best, _) in zip(batches, futures, strict=True):
            assert_array_equal(product.result(), x @ w.T)
            assert_array_equal(best.result(), x.max(1, keepdims=True))
        return proxy.stream_entries[-1].HasField("prepared")

    eventually(replayed)


def test_signatures_that_python_takes_for_equal_are_told_apart(gpu, proxy, ints):
    x, b = np.ones(2, np.int32), ints(2, 2)
    remote, other = gpu.put(b), gpu.put(-b)
    for number in (1, 1.0, np.float32(1), 0.0, -0.0):
        until_replayed(proxy, lambda number=number: gpu.multiply(x, number))
        assert gpu.multiply(x, number).tobytes() == (x * number).tobytes()
    for operand, values in [(remote, b), (remote.T, b.T), (other, -b)]:
        until_replayed(proxy, lambda operand=operand: gpu.matmul(x, operand))
        assert_array_equal(gpu.matmul(x, operand), x @ values)


def test_what_a_program_would_do_differently_is_not_replayed(gpu, proxy, ints):
    total = gpu.zeros((2, 2), np.float32)
    for count in range(1, 41):
        a, out = ints(2, 2), np.zeros((2, 2), np.float32)
        assert_array_equal(gpu.gemm(a, a, alpha=np.array([count])), count * a @ a)
        assert_array_equal(gpu.with_options(reproducible=True).matmul(a, a), a @ a)
        assert gpu.matmul(a, a, out=out) is out
        assert gpu.add(total, 1, out=total) is total
    assert proxy.calls["RunProgram"] == 0


def test_a_replay_outlives_its_handle_and_explains_a_changed_name(ints):
    with (
        Server("--max_tenant_programs=1") as server,
        Proxy(server.address) as proxy,
        gemmd.connect(proxy.address) as gpu,
    ):
        x, w = ints(2, 4), ints(4, 3)
        weights = gpu.put(w, name="w")
        until_replayed(proxy, lambda: gpu.matmul(x, weights))
        gpu.program().prepare()
        proxy.calls.clear()
        proxy.replies_to_lose["RunProgram"] = 1
        assert_array_equal(gpu.matmul(x, weights), x @ w)
        assert (proxy.calls["PrepareProgram"], proxy.calls["Gemm"]) == (1, 0)
        gpu.put(w[:, :2], name="w")
        with pytest.raises(gemmd.InvalidArgumentError, match="get it again"):
            gpu.matmul(x, weights)


def test_the_cache_keeps_no_array_alive(gpu, proxy, ints):
    weights = [gpu.put(ints(4, 4))]
    buffer_id = weights[0].id
    until_replayed(proxy, lambda: gpu.matmul(ints(2, 4), weights[0]))
    gc.disable()
    try:
        weights.clear()
        eventually(lambda: buffer_id not in {buffer.id for buffer in gpu.buffers()})
    finally:
        gc.enable()
