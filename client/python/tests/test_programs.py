import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmd
from servers import Server, eventually


def test_steps_run_as_one_call(proxy, ints):
    x, w = ints(3, 4), ints(5, 4)
    with gemmd.connect(proxy.address) as gpu:
        weights = gpu.put(w)
        proxy.calls.clear()
        program = gpu.program()
        hidden = program.activate(program.matmul(x, weights.T), "relu")
        y = (weights.T @ hidden.T).T[1:] - 1
        actual = program.run(y, hidden.T, hidden[0, 1])
        assert proxy.calls == {"Execute": 1}
    h = np.maximum(x @ w.T, 0)
    for result, expected in zip(actual, ((h @ w)[1:] - 1, h.T, h[0, 1]), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_a_program_runs_again_and_may_grow(gpu):
    x = gpu.put(np.ones(3))
    program = gpu.program()
    doubled = program.multiply(x, 2, out=x)
    assert program.run() is None
    assert program.run(doubled) is x
    kept = program.matmul(doubled, doubled, keep=True)
    assert float(program.run(kept)) == 3 * 8**2
    assert float(program.submit(kept).result()) == 3 * 16**2


def test_a_refused_program_writes_nothing(gpu):
    x = gpu.zeros(3)
    program = gpu.program()
    program.top_k(program.add(x, 1, out=x), 4)
    with pytest.raises(gemmd.InvalidArgumentError, match=r"ops\[1\]"):
        program.run()
    assert not x.numpy().any()


def test_a_dropped_program_frees_its_operands_without_the_cycle_collector(gpu):
    array = gpu.zeros(1)
    buffer_id = array.id
    program = gpu.program()
    program.add(array, 1)
    gc.disable()
    try:
        del array, program
        eventually(lambda: buffer_id not in {buffer.id for buffer in gpu.buffers()})
    finally:
        gc.enable()


def test_a_program_over_a_limit_says_so_while_it_is_recorded():
    with (
        Server("--max_ops=3", "--max_list_entries=4") as server,
        gemmd.connect(server.address) as gpu,
    ):
        program, ones = gpu.program(), [np.ones((1, 1))] * 3
        first = program.gemm_array(ones, ones)[0]
        with pytest.raises(gemmd.ResourceExhaustedError, match=r"6 list entries.*allows 4"):
            program.gemm_array(ones, ones)
        last = first + 1 + 1
        with pytest.raises(gemmd.ResourceExhaustedError, match="more than 3 ops") as caught:
            last + 1
        assert caught.value.reason == "LIMIT_EXCEEDED"
        assert program.run(last) == 3


def test_a_value_stays_in_its_program(gpu):
    value = gpu.program().add([1.0], 1)
    with pytest.raises(ValueError, match="program that recorded it"):
        gpu.add(value, 1)
    with pytest.raises(TypeError, match="run"):
        np.asarray(value)


@pytest.mark.parametrize("shape", [(9,), (4, 9), (2, 4, 9)])
def test_top_k(gpu, ints, shape):
    x = ints(*shape)
    scores, indices = gpu.top_k(x, 3)
    assert_array_equal(indices, np.argsort(-x, kind="stable")[..., :3], strict=True)
    assert_array_equal(scores, np.take_along_axis(x, indices, -1), strict=True)


@pytest.mark.parametrize("shape", [(8,), (3, 8), (2, 3, 8)])
def test_norms(gpu, normal, shape):
    x, residual, weight = normal(*shape), normal(*shape), normal(8)
    total = x + residual
    expected = total / np.sqrt((total**2).mean(-1, keepdims=True) + 0.5) * weight
    assert_allclose(gpu.rms_norm(total, weight, epsilon=0.5), expected, 1e-5, strict=True)

    remote = gpu.put(x), gpu.put(residual)
    gpu.add_rms_norm(*remote, weight, epsilon=0.5, out=remote)
    assert_allclose(remote[0], expected, 1e-5)
    assert_array_equal(remote[1], total)


def test_futures_read_their_operands_at_once(gpu):
    a = np.zeros((8, 8))
    futures = []
    for index in range(300):
        a[...] = index
        futures.append(gpu.futures.matmul(a, np.eye(8)))
    assert [future.result()[0, 0] for future in futures] == list(range(300))


def test_futures_on_one_array_run_in_order(gpu):
    x = gpu.zeros(1)
    for _ in range(20):
        gpu.futures.multiply(x, 2, out=x)
        last = gpu.futures.add(x, 1, out=x)
    assert float(last.result()) == 2**20 - 1


def test_a_failed_future_leaves_the_others_alone(gpu):
    bad = gpu.futures.top_k([1.0], 2)
    scores, indices = gpu.futures.top_k([1.0, 5.0], 1)
    assert [future.exception().reason for future in bad] == ["INVALID_FIELD"] * 2
    assert (scores.result().item(), indices.result().item()) == (5, 1)


def test_closing_waits_for_futures(server, ints):
    a = ints(800, 800)
    with gemmd.connect(server.address) as gpu:
        futures = [gpu.futures.add(a, 1), gpu.futures.add(1, 1)]
    assert_array_equal(futures[0].result(timeout=0), a + 1)
    assert futures[1].result(timeout=0) == 2


def test_threads_share_a_client(gpu):
    def square(number):
        x = gpu.put([float(number)])
        return gpu.matmul(x, x) + gpu.futures.matmul(x, x).result()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(square, range(64))) == [2 * number**2 for number in range(64)]
