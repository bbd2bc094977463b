import operator
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmd
from servers import Server, eventually

VIEWS = [
    lambda x: x.T,
    lambda x: x[1:4],
    lambda x: x[:, -2:],
    lambda x: x.T[1:, :3].T[1:],
    lambda x: x[2],
    lambda x: x[..., 3],
    lambda x: x[1:, 3][1:3],
    lambda x: x[-1, 2],
    lambda x: x[:, 1][:, None],
    lambda x: x[1][None],
    lambda x: x[4:2],
    lambda x: x[::2, 1::3],
    lambda x: x[::-1, 4:0:-2].T,
    lambda x: x[1:].T[None, :, None],
]


def ids(gpu):
    return {buffer.id for buffer in gpu.buffers()}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("order", "CF")
def test_views_are_read_used_and_written_as_in_numpy(gpu, view, order):
    local = np.arange(30.0).reshape(5, 6).copy(order)
    remote = gpu.put(local)
    assert_array_equal(view(remote).numpy(), view(local), strict=True)
    assert_array_equal(view(remote) * 2, view(local) * 2)

    gpu.add(view(remote), 100, out=view(remote))
    local += 100 * np.isin(local, view(local))
    assert_array_equal(remote, local)


def test_assignment_and_operators_in_place(gpu, ints):
    local, row = ints(4, 4), ints(4)
    remote = gpu.put(local)

    def update(x):
        x[0] = 7
        x[:, 1] = row
        x[3] = x[2]
        x[1:3] += 1
        x *= row
        x -= x.T
        x /= 2

    update(local)
    update(remote)
    assert_array_equal(remote, local)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize(
    "other", [2, 0.5, np.float64(4), np.arange(1, 4), np.ones((2, 1, 3), "f4")]
)
@pytest.mark.parametrize("dtype", [np.int32, np.float16, np.float32])
def test_arithmetic_has_numpys_shapes_and_types(gpu, function, other, dtype):
    local = np.arange(1, 7).reshape(2, 3).astype(dtype)
    remote = gpu.put(local)
    assert_allclose(function(remote, other).numpy(), function(local, other), 1e-6, strict=True)
    assert_allclose(function(other, remote).numpy(), function(other, local), 1e-6, strict=True)


def test_numbers_do_not_widen_bfloat16(gpu):
    x = gpu.put(np.float32([2, 4])).astype(ml_dtypes.bfloat16)
    assert_array_equal((-x * 0.5).numpy(), np.array([-1, -2], ml_dtypes.bfloat16), strict=True)
    assert float(gpu.sqrt(x[1], keep=True)) == 2


def test_batches_are_sliced_within_their_matrices(gpu, ints):
    local = ints(2, 3, 4, 5)
    remote = gpu.put(local)
    assert_array_equal(remote[..., 1:, :2].mT, local[..., 1:, :2].mT)


@pytest.mark.parametrize(
    ("shape", "index", "text"),
    [
        ((4, 4), 4, "out of bounds"),
        ((4, 4), [0, -5], "out of bounds"),
        ((4, 4), ([0], [4]), "out of bounds"),
        ((4, 4), ([0, 1], [0, 1, 2]), "broadcast"),
        ((4, 4), [True, False], "does not match"),
        ((4, 4), [0.5], "only integers"),
        ((4, 4), (0, 0, 0), "too many"),
    ],
)
def test_a_wrong_index_is_refused(gpu, shape, index, text):
    with pytest.raises(IndexError, match=text):
        gpu.zeros(shape)[index]


def test_a_name_outlives_its_client_and_follows_the_latest_version(server, gpu):
    with gemmd.connect(server.address) as other:
        other.put(np.eye(2), name="layers/0")
    weights = gpu.get("layers/0")
    assert_array_equal(weights, np.eye(2))
    with pytest.raises(gemmd.FailedPreconditionError):
        weights[0] = 1

    gpu.publish({"layers/0": weights * 2, "layers/1": weights * 3})
    assert_array_equal(weights, 2 * np.eye(2))
    assert sorted(buffer.name for buffer in gpu.buffers("layers/")) == ["layers/0", "layers/1"]

    gpu.put(np.eye(3), name="layers/0")
    with pytest.raises(ValueError, match="3"):
        weights.numpy()
    gpu.delete(weights)
    gpu.delete("layers/1")
    with pytest.raises(gemmd.NotFoundError):
        gpu.get("layers/0")


def test_a_view_cannot_be_published(gpu):
    with pytest.raises(ValueError, match="is a view"):
        gpu.publish({"w": gpu.zeros((2, 3)).T})


def test_an_unnamed_array_is_deleted_with_its_last_view(gpu):
    array = gpu.zeros((2, 2))
    view, buffer_id = array[0], array.id
    del array
    marker = gpu.zeros(1).id
    eventually(lambda: marker not in ids(gpu))
    assert buffer_id in ids(gpu)
    del view
    eventually(lambda: buffer_id not in ids(gpu))


def test_a_dropped_client_lives_on_in_its_arrays_and_then_cleans_up(server, gpu):
    array = gemmd.connect(server.address).with_options(timeout=30).put([1.0])
    assert float(array + 1) == 2
    buffer_id = array.id
    del array
    eventually(lambda: buffer_id not in ids(gpu))


def test_the_lease_is_renewed_until_the_client_closes(server, gpu):
    with gemmd.connect(server.address, lease=1) as client:
        array = client.put([1.0])
        time.sleep(1.6)
        assert float(array) == 1
    assert array.id not in ids(gpu)


def test_only_the_process_that_made_an_array_frees_it(gpu, run_python):
    script = """if True:
        import os, sys, gemmd
        array = gemmd.connect().put([1.0])
        if os.fork() == 0:
            try:
                array.numpy()
            except RuntimeError as error:
                print("fork" in str(error))
            del array
            sys.exit()
        os.wait()
        print(float(array), array.id)
    """
    refused, value, buffer_id = run_python("-W", "ignore", "-c", script).split()
    assert (refused, value) == ("True", "1.0")
    assert buffer_id not in ids(gpu)


def test_the_memory_of_a_dropped_array_is_there_for_the_next():
    with Server("--max_resident_bytes=1000000") as server, gemmd.connect(server.address) as gpu:
        for _ in range(30):
            gpu.zeros(600_000, np.uint8)
        with pytest.raises(gemmd.ResourceExhaustedError):
            _ = [gpu.zeros(600_000, np.uint8) for _ in range(2)]
