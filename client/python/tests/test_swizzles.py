import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmd


def random_bytes(*shape):
    return np.random.default_rng(sum(shape)).integers(1, 255, shape, np.uint8)


def tiles(scales):
    """Lines x blocks, padded and in the tensor cores' order."""
    padded = np.pad(scales, ((0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)))
    lines, blocks = padded.shape
    return padded.reshape(lines // 128, 4, 32, blocks // 4, 4).transpose(0, 3, 2, 1, 4).ravel()


@pytest.mark.parametrize(
    ("recipe", "orientation", "stored", "used"),
    [
        ("mxfp8", "rowwise", (256, 8), (200, 5)),
        ("mxfp8", "columnwise", (8, 256), (7, 160)),
        ("nvfp4", "rowwise", (256, 12), (200, 10)),
        ("mxfp4", "columnwise", (256, 8), (160, 7)),
    ],
)
def test_round_trip_in_transformer_engines_shapes(gpu, recipe, orientation, stored, used):
    settings = {"shape": (200, 160), "recipe": recipe, "orientation": orientation}
    scales = random_bytes(*stored)
    unpadded = scales[: used[0], : used[1]]
    expected = tiles(unpadded.T if stored[0] == 8 else unpadded).reshape(stored)
    for source in (scales, unpadded, scales.ravel(), np.asfortranarray(scales), gpu.put(scales)):
        assert_array_equal(gpu.swizzle_scales(source, **settings), expected, strict=True)

    for out in (np.empty_like(scales), gpu.shared_zeros(stored, np.uint8)):
        assert_array_equal(gpu.swizzle_scales(scales, **settings, out=out), expected)

    zeroed = np.zeros_like(scales)
    zeroed[: used[0], : used[1]] = unpadded
    assert_array_equal(gpu.unswizzle_scales(expected, **settings), zeroed, strict=True)
    kept = gpu.unswizzle_scales(
        gpu.swizzle_scales(scales, **settings, keep=True), **settings, keep=True
    )
    assert_array_equal(kept.numpy().view(np.uint8), zeroed)


def test_lists_and_batches(gpu):
    scales = [random_bytes(200, 5), random_bytes(3, 2, 1)]
    single, batch = gpu.swizzle_scales(scales, [(200, 160), (2, 32)], "mxfp8")
    assert_array_equal(single.ravel(), tiles(scales[0]))
    assert_array_equal(batch, [tiles(member).reshape(128, 4) for member in scales[1]])
    assert gpu.swizzle_scales([], [], "mxfp8") == []


def test_unchecked_takes_the_declared_shape(gpu):
    scales = random_bytes(256, 4)
    swizzled = gpu.swizzle_scales(scales, (512, 256), "mxfp8", unchecked=True)
    assert_array_equal(swizzled.ravel(), tiles(scales))


@pytest.mark.parametrize("resident", [False, True])
def test_groups(gpu, resident):
    rows = np.array([128, 0, 256])
    members = [random_bytes(count, 4) for count in rows]
    group = gemmd.Group(3, rows=384, cols=128, member_rows=gpu.put(rows) if resident else rows)
    flat = np.concatenate(members).ravel()
    swizzled = gpu.swizzle_scales(flat, group, "mxfp8")
    assert_array_equal(swizzled, np.concatenate([tiles(member) for member in members]))
    assert_array_equal(gpu.unswizzle_scales(swizzled, group, "mxfp8"), flat)

    converted = gpu.block_scales_to_mxfp8(np.full(384, 0.25, np.float32), group, "block_1d")
    assert gpu.mxfp8_scales_size(group) == 4 * (384 + 127 * 3)
    assert converted.tolist() == [125] * 1536 + [0] * (1524 if resident else 0)


def test_a_tight_group(gpu):
    scales = random_bytes(2, 64, 4)
    group = gemmd.Group(2, rows=64, cols=128, tight=True)
    assert_array_equal(
        gpu.swizzle_scales(scales, group, "mxfp8"), np.concatenate(list(map(tiles, scales)))
    )


@pytest.mark.parametrize(("recipe", "stored"), [("block_1d", (2, 256)), ("block_2d", (2, 4))])
def test_block_scales_become_exponents(gpu, recipe, stored):
    exponents = random_bytes(*stored)
    by_line = exponents.T if recipe == "block_1d" else exponents[:, :2].repeat(128, axis=0)
    scales = np.ldexp(np.float32(1), exponents.astype(int) - 127)
    converted = gpu.block_scales_to_mxfp8(scales, (256, 256), recipe)
    assert_array_equal(converted, tiles(by_line.repeat(4, axis=1)).reshape(256, 8), strict=True)


def test_inexact_block_scales_warn(gpu):
    with pytest.warns(gemmd.InexactScalesWarning) as caught:
        gpu.block_scales_to_mxfp8(np.float32([[1, 3, 0.375, 2]]), (4, 128), "block_1d")
    assert (caught[0].message.count, caught[0].filename) == (2, __file__)


def test_the_wrong_size_gets_the_expected_shape(gpu):
    with pytest.raises(gemmd.InvalidArgumentError, match="200"):
        gpu.swizzle_scales(random_bytes(100, 5), (200, 160), "mxfp8")
