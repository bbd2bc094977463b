import asyncio
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd
from brute_force import METRICS, assert_best
from servers import Server, addresses, eventually, replicas


@pytest.fixture
def name(request, gpu):
    yield request.node.name
    for buffer in gpu.buffers(request.node.name):
        gpu.delete(buffer.name)


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [
        (None, None),
        (ml_dtypes.bfloat16, None),
        (np.float64, None),
        (np.int8, "per_line"),
        (None, "block_1d"),
        (None, "mxfp8"),
        (None, "mxfp4"),
    ],
)
def test_changes_are_those_of_an_array(gpu, normal, name, dtype, recipe):
    table = gpu.table(name, 160, dtype, quantize=recipe, capacity=3)
    generator = np.random.default_rng(1)
    model, present = np.zeros((0, 160), np.float32), np.zeros(0, bool)
    for step, count in enumerate((0, 2, 1, 30, 7)):
        rows = normal(count, 160)
        ids = table.add(gpu.put(rows) if step % 2 else rows)
        assert_array_equal(ids, len(model) + np.arange(count), strict=True)
        model, present = np.concatenate([model, rows]), np.append(present, [True] * count) > 0

        changed, removed = generator.integers(max(len(model), 1), size=(2, count // 2))
        rows = normal(len(changed), 160)
        table.replace(changed, rows if step % 2 else gpu.put(rows))
        table.remove(removed)
        model[changed], present[changed], present[removed] = rows, True, False

        assert len(table) == present.sum()
        stored = model.astype(table.dtype)
        if recipe and len(model):
            stored = gpu.dequantize(gpu.quantize(model, recipe, out_dtype=dtype))
        for metric in METRICS:
            queries = normal(2, 160)
            assert_best(
                gpu.search(table, queries, 35, metric), stored, queries, 35, metric, present
            )


def test_one_row_has_one_id_and_ties_go_to_the_lowest(gpu, name):
    table = gpu.table(name, 2, capacity=1)
    assert [table.add([1, 0]) for _ in range(5)] == [0, 1, 2, 3, 4]
    table.remove(1)
    table.replace(3, [2, 0])
    assert gpu.search(table, [1, 0], 5)[1].tolist() == [3, 0, 2, 4, -1]


@pytest.mark.parametrize("length", [0, 3, 20, 21, 500])
def test_a_mask_goes_by_id_and_allows_none_past_its_end(gpu, normal, name, length):
    rows, queries, mask = normal(20, 4), normal(2, 4), normal(2, length) > -0.5
    stale = gpu.table(name, 4, capacity=4)
    gpu.table(name).add(rows)
    allowed = np.pad(mask, ((0, 0), (0, 20)))[:, :20]
    for given in (mask, gpu.put(mask)):
        assert_best(gpu.search(stale, queries, 9, mask=given), rows, queries, 9, "dot", allowed)


@pytest.mark.parametrize("way", ["blocking", "futures", "aio", "len"])
def test_what_another_client_has_grown_is_seen_at_once(server, gpu, normal, name, way):
    rows, query = normal(100, 4), normal(4)
    table = gpu.table(name, 4, capacity=32)
    with gemmd.connect(server.address) as other:
        for start, stop in ((0, 10), (10, 100)):  # Within the first segment, and past it.
            other.table(name).add(rows[start:stop])
            if way == "len":
                assert len(table) == stop
                continue
            if way == "futures":
                given = query.copy()
                futures = gpu.futures.search(table, given, 100)
                given[:] = 0
                hits = [future.result() for future in futures]
            elif way == "aio":
                hits = asyncio.run(gpu.aio.search(table, query, 100))
            else:
                hits = gpu.search(table, query, 100)
            assert_best(hits, rows[:stop], query, 100, "dot")


def test_growing_sends_only_the_new_rows_and_a_search_is_one_call(server, proxy, normal, name):
    with gemmd.connect(proxy.address) as gpu:
        table = gpu.table(name, 256, capacity=1000)
        table.add(normal(1000, 256))
        before = server.metric("gemmd_transferred_bytes_total")
        assert table.add(normal(256)) == 1000
        assert server.metric("gemmd_transferred_bytes_total") - before < 2 * 1024
        proxy.calls.clear()
        gpu.search(table, normal(256), 3, "cosine")
        assert proxy.calls["Execute"] == proxy.calls.total() - proxy.calls["DeleteBuffer"] == 1


@pytest.mark.parametrize("blocking", [True, False])
def test_a_search_that_has_been_prepared_still_sees_growth(proxy, gpu, name, blocking):
    def best():
        if blocking:
            return searcher.search(view, query, 1)[1].item()
        return searcher.futures.search(view, query, 1)[1].result().item()

    table, query = gpu.table(name, 2, capacity=2), np.ones(2, np.float32)
    table.add([0, 0])
    with gemmd.connect(proxy.address) as searcher:
        view = searcher.table(name)
        eventually(
            lambda: best() == 0 and (proxy.calls["RunProgram"] or proxy.calls["PrepareProgram"] > 1)
        )
        for value in range(1, 6):
            assert table.add([value, 0]) == best()


def test_a_writer_that_loses_the_race_for_a_segment_uses_the_winners(gpu, proxy, name):
    table, once = gpu.table(name, 1, capacity=1), threading.Lock()
    table.add([0])
    with gemmd.connect(proxy.address) as slow:
        proxy.before["PublishBuffers"] = lambda: once.acquire(blocking=False) and table.add([1])
        proxy.replies_to_lose["PublishBuffers"] = 1
        view = slow.table(name)
        assert view.add([2]) == 2
        proxy.replies_to_lose["Execute"] = 1
        assert view.add([3]) == 3
    scores, indices = gpu.search(table, [1], 4)
    assert scores.tolist() == indices.tolist() == [3, 2, 1, 0]


WIDTH, ROUNDS, BATCH = 256, 12, 5


def write(gpu, name, recipe, start, number):
    """Each row repeats a power of two, and every change has a whole batch of equal rows."""
    start.wait(60)
    table, kept = gpu.table(name, WIDTH, quantize=recipe, capacity=4), {}
    for turn in range(ROUNDS):
        ids = table.add(np.full((BATCH, WIDTH), 2.0**turn))
        table.replace(ids, np.full((BATCH, WIDTH), 2.0 ** -(number + turn)))
        if turn % 3:
            kept.update(dict.fromkeys(ids.tolist(), 2.0 ** -(number + turn)))
        else:
            table.remove(ids)
    return kept


def watch(gpu, name, recipe, start, done):
    start.wait(60)
    table, sizes = gpu.table(name, WIDTH, quantize=recipe, capacity=4), set()
    ends = np.eye(WIDTH, dtype=np.float32)[[0, -1]]
    while not done.is_set():
        scores, indices = gpu.search(table, ends, 200)
        assert_array_equal(scores[0], scores[1])
        assert_array_equal(indices[0], indices[1])
        assert not (np.unique(scores[0], return_counts=True)[1] % BATCH).any()
        cosines, indices = gpu.search(table, np.ones(WIDTH, np.float32), 200, "cosine")
        assert (cosines[indices >= 0] == 1).all()  # A row and its length change together.
        sizes.add((indices >= 0).sum())
    return sizes


def test_processes_change_a_table_while_others_search_it(gpu, name):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(4, context) as pool:
        for recipe in (None, "mxfp8"):
            shared, done = (gpu, name, recipe, manager.Barrier(4)), manager.Event()
            watcher = pool.submit(watch, *shared, done)
            try:
                writers = [pool.submit(write, *shared, number) for number in range(3)]
                kept = [item for writer in writers for item in writer.result(120).items()]
            finally:
                done.set()
            assert watcher.result(60)

            table = gpu.table(name)
            assert pool.submit(len, table).result(60) == len(kept) == 2 * ROUNDS * BATCH
            scores, indices = gpu.search(table, np.eye(WIDTH)[7], len(kept))
            assert sorted(zip(indices, scores, strict=True)) == sorted(kept)
            gpu.delete(table)
            assert not gpu.buffers(name)


def test_a_table_that_cannot_grow_loses_nothing(normal):
    with Server("--max_resident_bytes=100000") as small, gemmd.connect(small.address) as gpu:
        table, rows = gpu.table("t", 16, capacity=8), normal(12, 16)
        table.add(rows[:5])
        with pytest.raises(gemmd.ResourceExhaustedError):
            table.add(normal(2000, 16))
        eventually(lambda: len(gpu.buffers()) == 3)
        assert table.add(rows[5:]).tolist() == list(range(5, 12))
        assert_best(gpu.search(gpu.table("t"), rows, 3, "l2"), rows, rows, 3, "l2")


def test_a_deleted_table_is_not_mistaken_for_its_successor(gpu, name):
    old = gpu.table(name, 2, capacity=1)
    old.add([1, 2])
    twin = pickle.loads(pickle.dumps(old))
    gpu.delete(old)
    new = gpu.table(name, 2)
    names = [one.name for one in gpu.buffers(name)]
    with pytest.raises(gemmd.NotFoundError, match="has been deleted"):
        len(twin)
    for use in (
        lambda: old.add(np.ones((9, 2))),
        lambda: old.remove(0),
        lambda: gpu.search(old, [1, 1], 1),
        lambda: gpu.futures.search(old, [1, 1], 1)[0].result(60),
    ):
        with pytest.raises(gemmd.NotFoundError, match="has been deleted"):
            use()
    assert (len(new), [one.name for one in gpu.buffers(name)]) == (0, names)


def test_clients_of_several_replicas_meet_in_one_table():
    def join(_):
        with gemmd.connect(addresses(servers)) as gpu:
            together.wait(20)
            table = gpu.table("t", 1, capacity=1)
            table.add([1.0])
            together.wait(20)
            return gpu.search(table, gpu.put([1.0]), 5)[1].tolist()

    together = threading.Barrier(4)
    with replicas(3) as servers, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(join, range(4))) == [[0, 1, 2, 3, -1]] * 4
        eventually(lambda: sorted(one.metric("gemmd_buffers") for one in servers) == [0, 0, 7])


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda t: t.add(np.ones((2, 3))), ValueError, r"\(2, 3\).*\(any, 2\)"),
        (lambda t: t.add([[1, 2], [3, np.nan]]), ValueError, "row 1 .* not finite"),
        (lambda t: t.add([1e9, 0]), ValueError, "not finite in float16"),
        (lambda t: t.add([1j, 0]), TypeError, "real"),
        (lambda t: t.replace([0, 2], np.ones((2, 2))), IndexError, "2 is no id"),
        (lambda t: t.replace([0, 1], [1, 1]), ValueError, r"ids has shape \(2,\)"),
        (lambda t: t.remove([0, -1]), IndexError, "-1 is no id"),
        (lambda t: t.remove([True, False]), TypeError, "integers"),
    ],
)
def test_a_wrong_change_changes_nothing(gpu, name, change, error, text):
    table = gpu.table(name, 2, np.float16)
    table.add([[3, 0], [2, 0]])
    with pytest.raises(error, match=text):
        change(table)
    assert table.add([1, 0]) == 2
    assert gpu.search(table, [1, 0], 4)[0].tolist() == [3, 2, 1, -np.inf]


def test_wrong_tables_are_refused_and_leave_nothing(gpu, name):
    for settings, error, text in (
        ({}, gemmd.NotFoundError, "pass its width"),
        ({"width": 0}, ValueError, "at least 1"),
        ({"width": 4, "dtype": np.int8}, TypeError, "without quantize"),
        ({"width": 32, "quantize": "nvfp4"}, ValueError, "per_line"),
        ({"width": 32, "quantize": "mxfp8", "dtype": np.float32}, ValueError, "(?i)f32"),
    ):
        with pytest.raises(error, match=text):
            gpu.table(name, **settings)
    assert not gpu.buffers(name)
    table = gpu.table(name, 4)
    for settings in ({"width": 5}, {"dtype": np.float64}, {"quantize": "mxfp8"}):
        with pytest.raises(ValueError, match=f"exists with {next(iter(settings))}="):
            gpu.table(name, **settings)
    with pytest.raises(ValueError, match="at most 2048"):
        gpu.search(table, np.ones(4), 2049)
    with pytest.raises(TypeError, match="outside a program"):
        gpu.program().search(table, np.ones(4), 1)
    gpu.put(np.zeros(6, np.int64), f"{name}/other/table", writable=True)
    with pytest.raises(TypeError, match="not the head of a table"):
        gpu.table(f"{name}/other", 4)
