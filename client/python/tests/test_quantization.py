import dataclasses

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmd

# Transformer Engine's shapes for the scales of 200 x 160 data: row-wise, then column-wise.
STORED_SHAPES = {
    "per_tensor": ((1,), (1,)),
    "per_line": ((200,), (160,)),
    "block_1d": ((2, 200), (2, 160)),
    "block_2d": ((2, 4), (2, 4)),
    "mxfp8": ((256, 8), (8, 256)),
    "mxfp4": ((256, 8), (256, 8)),
    "nvfp4": ((256, 12), (256, 16)),
}
BLOCKS = {"block_1d": 128, "block_2d": 128, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def decoded(q):
    """The values, from the definition of the stored layouts."""
    columnwise = q.orientation == "columnwise"
    elements = q.elements.astype(np.float64)
    line, depth = np.indices(elements.shape)[:: -1 if columnwise else 1]
    block = depth // BLOCKS.get(q.recipe, 1)
    if q.recipe in ("per_tensor", "per_line"):
        scale = q.scales[line if q.recipe == "per_line" else 0]
    elif q.recipe == "block_1d" or (q.recipe == "mxfp8" and columnwise):
        scale = q.scales[block, line]
    else:
        scale = q.scales[line // 128 if q.recipe == "block_2d" else line, block]
    return elements * scale.astype(np.float64) * (1 if q.multiplier is None else q.multiplier)


@pytest.fixture
def weights(normal):
    """The magnitudes differ from block to block, so that a misplaced scale shows."""
    return normal(200, 160) * np.outer(np.linspace(1, 30, 200), np.linspace(1, 9, 160)).astype("f4")


@pytest.mark.parametrize("recipe", STORED_SHAPES)
@pytest.mark.parametrize("orientation", ["rowwise", "columnwise"])
def test_a_quantized_matrix_is_an_operand_wherever_it_is(gpu, weights, normal, recipe, orientation):
    q = gpu.quantize(weights, recipe, orientation=orientation)
    assert q.scales.shape == STORED_SHAPES[recipe][orientation == "columnwise"]
    values = decoded(q)
    loss = np.linalg.norm(values - weights) / np.linalg.norm(weights)
    assert loss < (0.2 if "fp4" in recipe else 0.04)

    x = normal(3, 160)
    kept = gpu.quantize(weights, recipe, orientation=orientation, keep=True)
    for operand in (q, gpu.put(q), kept, gpu.fetch(kept), gpu.fetch(kept.T).T):
        assert_allclose(gpu.dequantize(operand), values, 1e-6)
        assert_allclose(gpu.dequantize(operand.T), values.T, 1e-6)
        assert_allclose(gpu.matmul(x, operand.T), x @ values.T, atol=0.1)
        assert_allclose(gpu.matmul(operand, x[0]), values @ x[0], atol=0.1)


@pytest.mark.parametrize("recipe", STORED_SHAPES)
def test_each_member_of_a_batch_has_its_own_scales(gpu, weights, recipe):
    batch = np.stack([weights, weights * 1000])
    amax = np.empty(2, np.float32)
    q = gpu.quantize(batch, recipe, amax_out=amax)
    assert_array_equal(amax, abs(batch).max((1, 2)))
    expected = [gpu.dequantize(gpu.quantize(member, recipe)) for member in batch]
    assert_array_equal(gpu.dequantize(q), expected)
    assert_array_equal(gpu.put(q).numpy(), expected)


@pytest.mark.parametrize("recipe", STORED_SHAPES)
def test_one_matrix_of_scales_can_serve_a_batch(gpu, weights, recipe):
    q = gpu.quantize(weights, recipe)
    twice = dataclasses.replace(q, elements=np.stack([q.elements] * 2))
    for operand in (twice, gpu.put(twice), gpu.fetch(gpu.put(twice))):
        assert_array_equal(gpu.dequantize(operand), [gpu.dequantize(q)] * 2)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("orientation", ["rowwise", "columnwise"])
def test_swizzled_scales_are_an_operands_as_they_stand(gpu, weights, recipe, orientation):
    q = gpu.quantize(weights, recipe, orientation=orientation)
    direct = gpu.quantize(weights, recipe, orientation=orientation, layout="swizzled")
    for keep in (False, True):
        scales = gpu.swizzle_scales(q.scales, q.shape, recipe, orientation, keep=keep)
        assert np.asarray(scales).tobytes() == direct.scales.tobytes()
        swizzled = dataclasses.replace(q, scales=scales, layout="swizzled")
        assert_array_equal(gpu.dequantize(swizzled.T), gpu.dequantize(q).T)


def test_a_checkpoints_packed_and_unpadded_arrays(gpu):
    packed = np.full((2, 8), 0xF3, np.uint8)
    scales = np.array([[1], [2]], ml_dtypes.float8_e4m3fn)
    q = gemmd.Quantized(gemmd.unpack_fp4(packed), scales, "nvfp4", multiplier=0.5)
    assert gpu.dequantize(q).tolist() == [[0.75, -3] * 8, [1.5, -6] * 8]


def test_calibrated_scales_and_element_types(gpu):
    x = np.float32([[4, 8], [4, 1000]])
    q = gpu.quantize(x, "per_line", scale=[2, 4], out_dtype=np.int8)
    assert_array_equal(q.elements, np.int8([[2, 4], [1, 127]]), strict=True)
    assert gpu.quantize(x, "per_tensor", power_of_two=True, amax_floor=3000).scales == [8]


def test_a_product_can_be_quantized(gpu, ints):
    a = ints(32, 32)
    amax = np.empty((), np.float32)
    settings = gemmd.Quantization("mxfp8", orientation="columnwise")
    q = gpu.gemm(a, a, quantize=settings, amax_out=amax)
    assert amax == abs(a @ a).max()
    assert_array_equal(decoded(q), decoded(gpu.quantize(a @ a, "mxfp8", orientation="columnwise")))


def test_slices_of_a_resident_quantized_matrix(gpu, weights):
    q = gpu.quantize(weights, "mxfp8", keep=True)
    assert_array_equal(q[7:20, 32:].numpy(), q.numpy()[7:20, 32:])


def test_misuse_is_named(gpu, weights):
    with pytest.raises(ValueError, match=r"recipe is 'fp8'.*mxfp8"):
        gpu.quantize(weights, "fp8")
    with pytest.raises(TypeError, match="x is quantized"):
        gpu.add(gpu.quantize(weights, "mxfp8"), 1)
    with pytest.raises(TypeError, match="not quantized"):
        gpu.dequantize(weights)
