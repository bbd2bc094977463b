import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_whole_formula(gpu, ints, activation, batch):
    a, b, c, bias = ints(*batch, 3, 4), ints(4, 5), ints(3, 5), ints(5)
    before = np.empty((*batch, 3, 5), np.float32)
    d = gpu.gemm(
        a, b, c, alpha=0.25, beta=2, bias=bias, activation=activation, pre_activation_out=before
    )
    assert_array_equal(before, 0.25 * a @ b + 2 * c + bias)
    assert_allclose(d, ACTIVATIONS[activation](before), atol=1e-3)
    assert_allclose(gpu.activate(before, activation), ACTIVATIONS[activation](before), atol=1e-5)


def test_beta_is_one_with_c_and_zero_ignores_it(gpu, ints):
    a, c = ints(3, 3), ints(3, 3)
    assert_array_equal(gpu.gemm(a, a, c), a @ a + c)
    assert_array_equal(gpu.gemm(a, a, c * np.nan, beta=0), a @ a)


def test_vectors_take_addends_in_their_own_shape(gpu, ints):
    a, x, c, bias = ints(3, 4), ints(4), ints(3), ints(3)
    assert_array_equal(gpu.gemm(a, x, c, bias=bias), a @ x + c + bias, strict=True)
    assert_array_equal(gpu.gemm(a, a.T, bias=bias[:, None]), a @ a.T + bias[:, None])


def test_default_result_types(gpu):
    a = np.full((2, 2), 100, np.int8)
    assert_array_equal(gpu.gemm(a, a, alpha=3), np.full((2, 2), 60000, np.int32), strict=True)
    half = np.full((1, 1), 0.5, np.float16)
    assert gpu.gemm(half, half, np.ones((1, 1), np.float32)).dtype == np.float32
    assert gpu.gemm(half, half, [[1]]).item() == 1.25


def test_complex_scalars_and_conjugates(gpu, ints):
    a = (ints(3, 4) + 1j * ints(3, 4)).astype(np.complex64)
    remote = gpu.put(a)
    assert_array_equal(gpu.gemm(remote.conj().T, remote, alpha=2j), 2j * a.conj().T @ a)
    assert_array_equal(gpu.matmul(remote.conj(), a.T), a.conj() @ a.T)


def test_accumulates_on_the_server_with_a_resident_alpha(gpu, ints):
    a = ints(4, 4)
    total, alpha = gpu.zeros((4, 4), np.float32), gpu.put(np.float32(3))
    for _ in range(2):
        assert gpu.gemm(a, a, total, alpha=alpha, out=total) is total
    assert_array_equal(total, 6 * a @ a)


def test_list_of_mixed_shapes_places_and_transposes(gpu, ints):
    a = [ints(2, 3), ints(5, 4), ints(0, 2)]
    b = [ints(3, 4), ints(4, 1), ints(2, 2)]
    c = [ints(2, 4), ints(5, 1), ints(0, 2)]
    bias = [ints(4), None, None]
    results = gpu.gemm_array(a, [gpu.put(b[0].T).T, gpu.put(b[1]), b[2]], c, alpha=2, bias=bias)
    for result, x, y, z, shift in zip(results, a, b, c, bias, strict=True):
        assert_array_equal(result, 2 * x @ y + z + (0 if shift is None else shift), strict=True)


def test_list_may_be_empty_but_not_ragged(gpu):
    assert gpu.gemm_array([], []) == []
    with pytest.raises(ValueError, match="b has 0 entries but a has 1"):
        gpu.gemm_array([np.eye(2)], [])


def test_stats_describe_the_last_call(gpu):
    assert gpu.last_stats is None
    gpu.with_options(reproducible=True).matmul(np.eye(2), np.eye(2), precision="tf32")
    assert gpu.last_stats.batch_size == 1
    assert gpu.last_stats.kernel
