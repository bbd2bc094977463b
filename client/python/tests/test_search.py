import asyncio
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmd
from brute_force import METRICS, assert_best


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.int8])
def test_the_best_rows_come_first(gpu, normal, metric, dtype):
    rows, queries = (9 * normal(300, 24)).astype(dtype), (9 * normal(5, 24)).astype(dtype)
    for table in (rows, gpu.put(rows), gpu.put(rows.T).T):
        scores, indices = gpu.search(table, queries, 7, metric)
        assert scores.dtype == (np.float64 if dtype == np.float64 else np.float32)
        assert_best((scores, indices), rows, queries, 7, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("recipe", ["per_tensor", "per_line", "block_2d", "mxfp8", "nvfp4"])
def test_a_quantized_table_counts_as_its_values(gpu, normal, metric, recipe):
    quantized, queries = gpu.quantize(normal(200, 64), recipe), normal(3, 64)
    for table in (quantized, gpu.put(quantized), gpu.put(quantized.T).T):
        hits = gpu.search(table, queries, 4, metric)
        assert_best(hits, gpu.dequantize(quantized), queries, 4, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("shape", [(40,), (3, 40)])
def test_a_mask_leaves_rows_out_and_places_empty(gpu, normal, metric, shape):
    rows, queries, mask = normal(40, 8), normal(3, 8), normal(*shape) > 1
    assert 0 < mask.sum(-1).min() <= mask.sum(-1).max() < 12
    for given in (mask, gpu.put(mask), gpu.put(mask.T.copy()).T):
        hits = gpu.search(rows, queries, 12, metric, mask=given)
        assert_best(hits, rows, queries, 12, metric, mask)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("length", "queries", "k"), [(0, 2, 3), (1, 1, 2), (5, 2, 2000), (5, 0, 3)]
)
def test_k_may_exceed_the_table(gpu, normal, metric, length, queries, k):
    rows, vectors = normal(length, 4), normal(queries, 4)
    assert_best(gpu.search(gpu.put(rows), vectors, k, metric), rows, vectors, k, metric)


def test_one_query_gives_vectors_and_ties_go_to_the_lowest_index(gpu):
    scores, indices = gpu.search([[0, 1], [2, 0], [1, 0], [2, 5]], [1, 0], 3)
    assert_array_equal(scores, np.array([2.0, 2.0, 1.0]), strict=True)
    assert_array_equal(indices, np.array([1, 3, 2]), strict=True)


def test_an_infinite_score_is_a_hit_but_nan_is_not(gpu):
    rows = [[1.0], [np.nan], [-np.inf], [2.0]]
    scores, indices = gpu.search(rows, [1.0], 4, mask=[False, True, True, True])
    assert (scores.tolist(), indices.tolist()) == ([2, *[-np.inf] * 3], [3, 2, -1, -1])


@pytest.mark.parametrize(("dtype", "centre"), [(np.float32, 10_000), (np.float16, 500)])
def test_distances_survive_a_far_centre(gpu, normal, dtype, centre):
    rows = (centre + normal(500, 32)).astype(dtype)
    scores, indices = gpu.search(gpu.put(rows), rows[:20], 5, "l2")
    distances = np.linalg.norm(rows[:20, None].astype(float) - rows.astype(float), axis=-1)
    assert_array_equal(indices, np.argsort(distances, kind="stable")[:, :5])
    assert_allclose(scores, np.sort(distances)[:, :5], rtol=1e-6, atol=centre * 1e-6)


def test_cosines_of_zero_huge_and_tiny_vectors(gpu):
    rows = np.array([[-1, 0], [0, 0], [3e30, 4e30], [4e-30, 3e-30]], np.float32)
    scores, indices = gpu.search(rows, np.array([[2, 0], [0, 0]], np.float32), 4, "cosine")
    assert_allclose(scores, [[0.8, 0.6, 0, -1], [0, 0, 0, 0]], rtol=1e-6)
    assert_array_equal(indices, [[3, 2, 1, 0], [0, 1, 2, 3]])


@pytest.mark.parametrize("metric", METRICS)
def test_every_way_to_call_it(proxy, normal, metric):
    rows, queries, mask = normal(50, 8), normal(3, 8), normal(50) > 0
    with gemmd.connect(proxy.address) as gpu:
        arguments = gpu.put(rows), queries, 60, metric
        proxy.calls.clear()
        ways = [gpu.search(*arguments, mask=mask)]
        assert proxy.calls == {"Execute": 1}
        ways.append([future.result() for future in gpu.futures.search(*arguments, mask=mask)])
        ways.append(asyncio.run(gpu.aio.search(*arguments, mask=mask)))
        ways.append([one.numpy() for one in gpu.search(*arguments, mask=mask, keep=True)])
        program = gpu.program()
        given = program.input((None, 8), np.float32)
        hits = program.search(arguments[0], given, 60, metric, mask=mask)
        ways.append(program.prepare(*hits)(queries))
        for hits in ways:
            assert_best(hits, rows, queries, 60, metric, mask)


@pytest.mark.parametrize("metric", METRICS)
def test_the_steps_are_those_that_the_server_runs_in_tiles(proxy, normal, metric):
    with gemmd.connect(proxy.address) as gpu:
        mask = gpu.put(normal(50, 3) > 0).T
        gpu.futures.search(gpu.put(normal(50, 8)), normal(3, 8), 2, metric, mask=mask)[0].result()
    kinds = " ".join(op.WhichOneof("kind") for op in proxy.stream_entries[0].program.ops)
    assert re.search("gemm( elementwise)+ top_k", kinds)


def test_a_search_that_repeats_is_prepared(proxy, normal):
    rows = normal(50, 8)
    with gemmd.connect(proxy.address) as gpu:
        table = gpu.put(rows)
        for _ in range(500):
            query, mask = normal(8), normal(50) > 0
            assert_best(gpu.search(table, query, 3, "l2", mask=mask), rows, query, 3, "l2", mask)
            if proxy.calls["RunProgram"] == 3:
                return
    pytest.fail("it was never prepared")


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"k": 0}, ValueError, "k is 0"),
        ({"k": 2.0}, TypeError, "integer"),
        ({"k": 2049}, ValueError, "at most 2048 rows"),
        ({"metric": "L2"}, ValueError, "cosine"),
        ({"table": np.ones(3)}, ValueError, r"table has shape \(3,\)"),
        ({"queries": np.ones((3, 2))}, ValueError, r"\(3, 2\).*\(any, 3\)"),
        ({"queries": np.ones(3, complex)}, TypeError, "real numbers"),
        ({"mask": np.ones(2000, int)}, TypeError, "must be bool"),
        ({"mask": np.ones(1, bool)}, ValueError, "each of 3000 rows"),
        ({"mask": np.ones((2, 2000), bool)}, ValueError, "each of 3000 rows"),
    ],
)
def test_wrong_arguments_are_named(gpu, change, error, text):
    with pytest.raises(error, match=text):
        gpu.search(**{"table": np.ones((3000, 3)), "queries": np.ones(3), "k": 1, **change})
