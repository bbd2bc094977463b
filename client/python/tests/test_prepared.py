import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from servers import Server, addresses, eventually, replicas


def product_with(gpu, weights):
    program = gpu.program()
    return program.prepare(program.input((None, weights.shape[0]), weights.dtype) @ weights)


def counter_on(gpu, state):
    """Makes `state` three times itself plus the input, so the order of calls shows."""
    program = gpu.program()
    step = program.input(1, np.int64)
    program.add(program.multiply(state, 3), step, out=state)
    return program.prepare()


def both_ways(function, *inputs, **settings):
    return function(*inputs, **settings), function.submit(*inputs, **settings).result()


@pytest.fixture(scope="module")
def forgetful():
    """A server that keeps one prepared program, and whose messages hold 64 KiB."""
    with Server("--max_tenant_programs=1", "--max_message_bytes=65536") as server:
        yield server


def test_a_program_is_sent_once_and_takes_any_number_of_rows(proxy, ints):
    table = ints(20, 8)
    with gemmd.connect(proxy.address) as gpu:
        program = gpu.program()
        queries = program.input((None, 8), np.float32)
        scores = queries @ gpu.put(table).T
        assert scores.shape == (None, 20)
        proxy.calls.clear()
        search = program.prepare(*program.top_k(scores, 3))
        for rows in (1, 7, 0, 7):
            q = ints(rows, 8)
            best, indices = search(q)
            assert_array_equal(indices, np.argsort(-q @ table.T, kind="stable")[:, :3], strict=True)
            assert_array_equal(best, np.take_along_axis(q @ table.T, indices, 1), strict=True)
        assert proxy.calls == {"PrepareProgram": 1, "RunProgram": 4}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: x,
        lambda x, v: x.T,
        lambda x, v: v,
        lambda x, v: (x * 2)[:, 1:3].T,
        lambda x, v: (x + 1)[:, 2],
        lambda x, v: x @ x.T,
        lambda x, v: x.T @ x,
        lambda x, v: v @ x,
        lambda x, v: v @ v,
        lambda x, v: x @ np.ones(4, np.float32) - v,
        lambda x, v: x * v[:, None],
        lambda x, v: x.sum(1) + v,
        lambda x, v: x.T.sum(1) - x.sum(),
        lambda x, v: x.reshape(-1, 2, 2)[:, 1].T,
        lambda x, v: (x.reshape(-1, 2, 2).mT + 1).reshape(-1),
        lambda x, v: x[:, ::-2] * 2,
        lambda x, v: x[:, [3, 0]],
        lambda x, v: x[:, :2][(x > 9).astype(int)] + 1,
        lambda x, v: np.stack([x, x + 1]).sum(0),
        lambda x, v: np.concatenate([x, x])[:, 1::2],
        lambda x, v: np.where(v > 0, x.max(1), 0),
        lambda x, v: np.arange(4) == x.argmin(1)[:, None],
        lambda x, v: np.einsum("ij,i->j", x, v),
    ],
)
def test_open_lengths_follow_numpy(gpu, ints, function):
    program = gpu.program()
    inputs = program.input((None, 4), np.float32), program.input([None], np.float32)
    prepared = program.prepare(function(*inputs))
    for rows in (1, 5):
        x, v = ints(rows, 4), ints(rows)
        for result in both_ways(prepared, x, v):
            assert_array_equal(result, function(x, v), strict=True)


def test_the_best_of_an_open_number_of_candidates(gpu):
    program = gpu.program()
    scores = program.matmul(program.input((None, 1), float), [1.0])
    best = program.prepare(program.top_k(scores, 2)[1])
    assert best([[1.0], [5.0], [3.0]]).tolist() == [1, 2]
    with pytest.raises(gemmd.InvalidArgumentError):
        best([[1.0]])


def test_an_input_may_lie_anywhere_and_in_any_order(gpu, ints):
    w, x = ints(4, 3), ints(6, 4)
    product = product_with(gpu, w)
    shared = gpu.shared_zeros(x.shape, x.dtype)
    shared[...] = x
    for argument in (
        np.asfortranarray(x),
        x.astype(">f4"),
        np.repeat(x, 2, axis=1)[:, ::2],
        x.tolist(),
        shared,
        gpu.put(x),
        gpu.put(x.T.copy()).T,
        gpu.put(x[::-1].ravel()).reshape(6, 4)[::-1],
        gpu.put(np.pad(x, 1))[1:-1, 1:-1],
    ):
        for result in both_ways(product, argument):
            assert_array_equal(result, x @ w, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn, np.complex64])
@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 5, 4)])
def test_inputs_of_any_type_and_rank(gpu, ints, dtype, shape):
    if not shape and dtype == ml_dtypes.float4_e2m1fn:
        shape = (2, 2)  # FP4 comes in pairs.
    x = ints(*shape, dtype=dtype)
    program = gpu.program()
    copy = program.prepare(program.input(shape, dtype).astype(np.complex128))
    for result in (*both_ways(copy, x), copy(gpu.put(x))):
        assert_array_equal(result, x.astype(np.complex128), strict=True)


def test_large_inputs_constants_and_results_go_in_chunks(forgetful, ints):
    w = ints(100, 100)
    with gemmd.connect(forgetful.address) as gpu:
        product = product_with(gpu, w)
        for rows in (2, 1000, 2, 300):
            x = ints(rows, 100)
            for result in both_ways(product, x):
                assert_array_equal(result, x @ w)
        eventually(lambda: len(gpu.buffers()) == 1)


@pytest.mark.parametrize(
    "view", [lambda x: x, np.asfortranarray, lambda x: x[::-1], lambda x: x.astype(">f4")]
)
def test_inputs_of_some_megabytes_travel_in_a_blocking_call(proxy, ints, view):
    with gemmd.connect(proxy.address) as gpu:
        program = gpu.program()
        x, v, y = (program.input(shape, np.float32) for shape in [(None, 900), 900, (None, 900)])
        function = program.prepare((x - 2 * y) @ v)
        proxy.calls.clear()
        for rows in (500, 500, 3, 350):
            x, v, y = view(ints(rows, 900)), ints(900), view(ints(rows, 900))
            assert_array_equal(function(x, v, y), (x - 2 * y) @ v, strict=True)
        assert proxy.calls == {"RunProgram": 4}

        x, y = view(ints(750, 900)), view(ints(750, 900))  # There is room for only one.
        assert_array_equal(function(x, v, y), (x - 2 * y) @ v, strict=True)
        assert proxy.calls["CreateBuffer"] == 1


def test_a_blocking_call_takes_no_new_memory_for_its_input(gpu, ints):
    w, x = ints(1000, 1), ints(1000, 1000)
    product = product_with(gpu, w)
    product(x)
    x += 1
    tracemalloc.start()
    try:
        result = product(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert_array_equal(result, x @ w)


def test_a_large_request_is_repeated_or_sent_as_an_ordinary_program(proxy, ints):
    w, x = ints(1000, 2), ints(1000, 1000)
    with gemmd.connect(proxy.address) as gpu:
        product = product_with(gpu, w)
        proxy.replies_to_lose["RunProgram"] = 1
        assert_array_equal(product(x), x @ w)
        proxy.unimplemented = {"PrepareProgram", "RunProgram"}
        assert_array_equal(product(-x), -x @ w)
    assert (proxy.calls["Execute"], proxy.calls["WriteBuffer"]) == (1, 0)


def test_a_server_with_a_short_queue_gets_chunks(ints):
    w, x = ints(1000, 2), ints(1500, 1000)
    with Server("--max_queued_bytes=5000000") as server, gemmd.connect(server.address) as gpu:
        assert_array_equal(product_with(gpu, w)(x), x @ w)


@pytest.mark.parametrize("rows", [1, 100, 1000])
def test_a_future_has_read_its_input_when_it_is_returned(proxy, ints, rows):
    w, x = ints(1000, 2), ints(rows, 1000)
    expected, changed = x @ w, threading.Event()
    with gemmd.connect(proxy.address) as gpu:
        product = product_with(gpu, w)
        product(x)
        proxy.before["PrepareProgram"] = lambda: changed.wait(20)  # That of the stream.
        future = product.submit(x)
        x[...] = 0
        changed.set()
        assert_array_equal(future.result(), expected)


def test_threads_do_not_mix_their_inputs(gpu, ints):
    w = ints(500, 2)
    product, batches = product_with(gpu, w), [ints(200, 500) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(product, batches)), batches @ w)


def test_a_write_whose_reply_is_lost_lands_once(proxy):
    with gemmd.connect(proxy.address) as gpu:
        state, program = gpu.zeros(1, np.int64), gpu.program()
        step = program.input(1, np.int64)
        program.add(state, step, out=state)
        count = program.prepare(step + 1)
        proxy.replies_to_lose["RunProgram"] = 1
        assert count(np.array([5])) == 6
        assert state.numpy() == 5


def test_kept_and_quantized_results(gpu, ints):
    program = gpu.program()
    x = program.input((None, 32), np.float32)
    prepared = program.prepare(program.add(x, 1, keep=True).T, program.quantize(x, "mxfp8"))
    a = ints(3, 32)
    for kept, quantized in both_ways(prepared, a):
        assert_array_equal(kept.numpy(), a.T + 1, strict=True)
        assert_array_equal(gpu.dequantize(quantized), a)


def test_each_round_of_a_repeat_continues_from_the_last(gpu):
    state = gpu.zeros(1, np.int64)
    count = counter_on(gpu, state)
    assert both_ways(count, [2], repeat=3) == (None, None)
    assert state.numpy() == 3**6 - 1
    with pytest.raises(ValueError, match="at least 1"):
        count([2], repeat=0)


def test_it_keeps_its_arrays_and_ignores_later_steps(gpu):
    array = gpu.put([2.0])
    buffer_id, program = array.id, gpu.program()
    prepared = program.prepare(program.add(array, 1))
    program.multiply(array, 0, out=array)
    gc.disable()
    try:
        del array, program
        marker = gpu.zeros(1).id
        eventually(lambda: marker not in {buffer.id for buffer in gpu.buffers()})
        assert prepared() == prepared() == 3
        del prepared
        eventually(lambda: buffer_id not in {buffer.id for buffer in gpu.buffers()})
    finally:
        gc.enable()


def test_it_sees_what_was_published_last(gpu):
    product = product_with(gpu, gpu.put([[2.0]], name="prepared/w"))
    assert product([[1.0]]) == 2
    gpu.put([[5.0]], name="prepared/w")
    assert both_ways(product, [[1.0]]) == (5, 5)
    gpu.delete("prepared/w")


def test_other_replicas_and_restarts_go_unnoticed(ints):
    w, x = ints(100, 100), ints(2, 100)
    with (
        replicas(2, "--max_message_bytes=65536") as servers,
        gemmd.connect(addresses(servers)) as gpu,
    ):
        products = {3: product_with(gpu, w[:, :3]), 100: product_with(gpu, w)}

        def has_served(server):
            for cols, product in products.items():
                for result in (product(x), *both_ways(product, x)):
                    assert_array_equal(result, x @ w[:, :cols])
            return server.served("RunProgram") > 3 and server.served("ExecuteStream") > 3

        for server in servers:
            eventually(lambda server=server: has_served(server))
            server.restart()
            eventually(lambda server=server: has_served(server))


def test_futures_keep_their_order_although_handles_are_dropped(forgetful):
    with gemmd.connect(forgetful.address) as gpu:
        state, expected, reads = gpu.zeros(1, np.int64), 0, []
        count = counter_on(gpu, state)
        program = gpu.program()
        read = program.prepare(program.add(state, 0))
        for step in range(30):
            count.submit([step])
            gpu.futures.add(state, 1, out=state)
            expected = 3 * expected + step + 1
            reads += [(read.submit(), expected), (read.submit(), expected)]
        assert [future.result() for future, _ in reads] == [value for _, value in reads]
        assert count([0]) is None
        assert read() == 3 * expected
    assert forgetful.metric("gemmd_requests_total", rpc="ExecuteStream", code="NOT_FOUND")


def test_what_needs_a_failed_prepared_write_is_aborted(server):
    with gemmd.connect(server.address) as gpu:
        state, gone = gpu.zeros(1, np.int64), gpu.zeros(1, np.int64)
        count = counter_on(gpu, state)
        gpu.delete(gone)
        with server.frozen():
            futures = [count.submit(gone), gpu.futures.add(state, 1), gpu.futures.add(1, 1)]
        assert isinstance(futures[0].exception(), gemmd.NotFoundError)
        assert isinstance(futures[1].exception(), gemmd.AbortedError)
        assert futures[2].result() == 2


def test_equal_calls_share_an_entry_of_the_stream(proxy, ints):
    w, batches = ints(4, 3), [ints(1 + index // 50, 4) for index in range(200)]
    with gemmd.connect(proxy.address) as gpu:
        product = product_with(gpu, gpu.put(w))
        submitted = threading.Event()
        proxy.before["PrepareProgram"] = lambda: submitted.wait(20)
        futures = [product.submit(x) for x in batches]
        submitted.set()
        for x, future in zip(batches, futures, strict=True):
            assert_array_equal(future.result(), x @ w, strict=True)
    assert [entry.calls for entry in proxy.stream_entries] == [50] * 4


def test_a_server_without_prepared_programs_gets_ordinary_calls(proxy, ints):
    w, x = ints(4, 3), ints(2, 4)
    proxy.unimplemented = {"PrepareProgram", "RunProgram"}
    with gemmd.connect(proxy.address) as gpu:
        product = product_with(gpu, w)
        for _ in range(40):
            for result in (*both_ways(product, x), gpu.matmul(x, w)):
                assert_array_equal(result, x @ w, strict=True)
        assert (proxy.calls["Execute"], proxy.calls["Gemm"]) == (40, 40)
        assert proxy.calls["PrepareProgram"] < 8
        with pytest.raises(gemmd.Error, match=r"repeat needs .* 0\.2\.0"):
            product(x, repeat=2)
        with pytest.raises(gemmd.Error, match=r"repeat needs .* 0\.2\.0"):
            product.submit(x, repeat=2).result()


@pytest.mark.parametrize(
    ("inputs", "error", "text"),
    [
        ((), TypeError, "1 inputs, but 0"),
        ((np.ones((2, 5), "i4"),), ValueError, r"\(2, 5\), but the program takes \(None, 4\)"),
        ((np.ones(4, "i4"),), ValueError, r"\(4,\), but"),
        ((np.ones((2, 4), "i8"),), TypeError, "int64, but the program takes int32"),
        (([[0.5] * 4],), TypeError, "float64, but"),
    ],
)
def test_a_wrong_argument_is_refused_with_what_would_do(gpu, inputs, error, text):
    product = product_with(gpu, np.ones((4, 3), "i4"))
    with pytest.raises(error, match=text):
        product(*inputs)


@pytest.mark.parametrize(
    ("record", "error", "text"),
    [
        (lambda program, x: program.input((3, None), "f4"), ValueError, "only the number of rows"),
        (lambda program, x: program.input((-1, 3), "f4"), ValueError, "negative"),
        (lambda program, x: program.input(3, "u2"), TypeError, "no element type"),
        (lambda program, x: x[1:], IndexError, "open length"),
        (lambda program, x: x.reshape(-1, 8), ValueError, "cannot reshape"),
        (lambda program, x: (x @ x.T)[None, :, None] + 1, ValueError, "cannot follow"),
        (lambda program, x: x[x > 0], TypeError, "numpy.where"),
        (lambda program, x: len(x), TypeError, "not known until a call"),
        (lambda program, x: x + np.ones((2, 4)), ValueError, r"\(None, 4\) and \(2, 4\)"),
        (lambda program, x: program.run(x + 1), ValueError, "prepare"),
        (lambda program, x: program.prepare(*program.top_k(x, 5)), ValueError, r"ops\[0\]"),
    ],
)
def test_a_wrong_program_is_refused_before_any_call(gpu, record, error, text):
    program = gpu.program()
    with pytest.raises(error, match=text):
        record(program, program.input((None, 4), np.float32))
