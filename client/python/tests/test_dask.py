import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import gemmd
import gemmd.dask
from gemmd._tiling import Problem, plan
from servers import Server, addresses, eventually, replicas

LIMIT = 1 << 18


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **settings) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def small_servers():
    with replicas(3, f"--max_resident_bytes={LIMIT}") as servers:
        yield servers


def moved(servers, direction):
    return sum(one.metric("gemmd_transferred_bytes_total", direction=direction) for one in servers)


def test_a_product_larger_than_any_server_moves_few_bytes(cluster, small_servers, ints):
    a, b = ints(650, 200), ints(200, 650)
    x, y = da.from_array(a, chunks=(400, 25)), da.from_array(b, chunks=(100, 250))
    product = gemmd.dask.matmul(x, y, addresses(small_servers))
    assert product.chunks == (x.chunks[0], y.chunks[1])
    assert_array_equal(cluster.compute(product).result(), a @ b)

    assert all(server.served("Gemm") for server in small_servers)
    assert moved(small_servers, "out") == product.nbytes > 6 * LIMIT  # No partial sum left a GPU.
    assert moved(small_servers, "in") == 3 * (a.nbytes + b.nbytes)  # 3 x 3 tiles just fit.
    assert not any(server.metric("gemmd_buffers") for server in small_servers)


def test_a_server_that_dies_midway_has_its_tiles_done_by_the_others(cluster, small_servers, ints):
    a, b = ints(650, 500), ints(500, 650)
    x, y = da.from_array(a, chunks=(-1, 25)), da.from_array(b, chunks=(25, -1))
    result = cluster.compute(gemmd.dask.matmul(x, y, addresses(small_servers)))
    victim = small_servers[1]
    eventually(lambda: victim.served("Gemm") and victim.metric("gemmd_buffers"))
    victim.kill()
    assert not result.done()
    assert_array_equal(result.result(), a @ b)


@pytest.mark.parametrize(
    ("left", "right"), [((9, 70), (70, 5)), ((70,), (70, 5)), ((9, 70), (70,)), ((70,), (70,))]
)
@pytest.mark.parametrize("worker_memory", [1 << 20, 2000])
def test_shapes_are_numpys(server, ints, left, right, worker_memory):
    a, b = ints(*left), ints(*right)
    x = da.from_array(a, chunks=16)
    product = gemmd.dask.matmul(x, b, server.address, worker_memory=worker_memory)
    assert product.shape == (a @ b).shape
    assert_array_equal(product.compute(), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.complex64, np.float64])
def test_types_are_numpys(server, ints, dtype):
    a, b = (9 * ints(6, 40, dtype=int)).astype(dtype), (9 * ints(40, 3, dtype=int)).astype(dtype)
    product = gemmd.dask.matmul(da.from_array(a, chunks=7), b, server.address)
    assert_array_equal(product.compute(), a @ b, strict=True)


def test_narrow_floats_are_summed_in_float32(server):
    ones = da.ones((1, 60), dtype=ml_dtypes.bfloat16, chunks=3)
    ones[0, 0] = 1024  # In BF16, 1024 + 3 is 1024.
    product = gemmd.dask.matmul(ones, np.ones(60, ml_dtypes.bfloat16), server.address).compute()
    assert_array_equal(product, np.array([1083], ml_dtypes.bfloat16), strict=True)


def test_empty_and_impossible_products(server):
    empty = gemmd.dask.matmul(da.ones((2, 0)), da.ones((0, 3)), server.address)
    assert_array_equal(empty.compute(), np.zeros((2, 3)), strict=True)
    with pytest.raises(ValueError, match=r"\(2, 3\) by y of shape \(2, 3\)"):
        gemmd.dask.matmul(da.ones((2, 3)), da.ones((2, 3)), server.address)
    with pytest.raises(ValueError, match="no tile fits in 8 bytes"):
        gemmd.dask.matmul(da.ones((2, 2)), da.ones((2, 2)), server.address, memory=8)


def test_a_task_gives_up_when_no_server_makes_room(small_servers):
    address = small_servers[0].address
    product = gemmd.dask.matmul(da.ones((100, 9)), da.ones((9, 100)), address, patience=0.1)
    with gemmd.connect(address) as gpu:
        _hog = gpu.zeros(LIMIT - 4096, np.uint8)
        with pytest.raises(gemmd.ResourceExhaustedError):
            product.compute()


def test_a_token_reaches_the_workers_and_a_token_file_keeps_it_out_of_the_graph(cluster, tmp_path):
    token = "alpha-0123456789abcdef"
    (tmp_path / "tokens").write_text(f"alpha {token}\n")
    (tmp_path / "token").write_text(token)
    x = da.ones((2, 3))
    with Server(f"--tokens_file={tmp_path}/tokens") as server:
        product = gemmd.dask.matmul(x, x.T, server.address, token=token)
        assert_array_equal(cluster.compute(product).result(), np.full((2, 2), 3))
        product = gemmd.dask.matmul(x, x.T, server.address, token_file=tmp_path / "token")
        assert_array_equal(cluster.compute(product).result(), np.full((2, 2), 3))
        with gemmd.connect(server.address, token=token) as gpu:
            assert token.encode() not in pickle.dumps((product, gpu))


def test_a_product_that_fits_is_still_shared_among_the_servers():
    problem = Problem(m=8000, n=8000, k=8000, depth=1000, operand_bytes=4, sum_bytes=4)
    assert plan(problem, 1, 1 << 40, 1 << 40)[:3] == (8000, 8000, 8000)
    assert plan(problem, 4, 1 << 40, 1 << 40)[:3] == (4000, 4000, 8000)
