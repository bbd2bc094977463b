#include "tests/reference/scales.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace gemmd::test {
namespace {

float Float(Number x) { return static_cast<float>(x.real()); }

// What maps `amax` to `largest`.
float MultiplierFor(float amax, float largest) {
  return amax == 0 || std::isinf(amax) ? 1 : std::min(largest / amax, FLT_MAX);
}

// A stored scale, and what the elements under it are multiplied by before their cast.
struct Scale {
  Real stored;
  float multiplier;
};

Scale F32Scale(float amax, float largest, const v1::Quantization& how) {
  const bool blocks = how.recipe() == kBlock1d || how.recipe() == kBlock2d;
  float multiplier = MultiplierFor(std::max(amax, how.amax_floor()), largest);
  if (how.has_power_of_two() ? how.power_of_two() : blocks) {
    multiplier = std::ldexp(1.0F, std::ilogb(multiplier));
  }
  return {1 / multiplier, multiplier};
}

Scale E8m0Scale(float amax, float largest) {
  const float least = amax * (1 / largest);
  int exponent = -127;
  while (exponent < 127 && std::ldexp(1.0F, exponent) < least) ++exponent;
  return {std::ldexp(1.0F, exponent), std::ldexp(1.0F, -exponent)};
}

Scale Nvfp4Scale(float amax, float tensor_multiplier) {
  const float stored = Float(Round(kE4m3, amax * (tensor_multiplier * (1.0F / 6))));
  return {stored, std::min(1 / (stored * (1 / tensor_multiplier)), FLT_MAX)};
}

}  // namespace

Type ScaleType(Recipe recipe) {
  return recipe == kNvfp4 ? kE4m3 : recipe == kMxfp8 || recipe == kMxfp4 ? kE8m0 : kF32;
}

Type DefaultElementType(Recipe recipe) {
  return recipe == kMxfp4 || recipe == kNvfp4 ? kE2m1 : kE4m3;
}

ScaleGrid::ScaleGrid(Recipe recipe, bool columnwise, Shape data)
    : columnwise(columnwise),
      lines_adjacent(recipe == kBlock1d || (recipe == kMxfp8 && columnwise)) {
  constexpr int64_t kAll = int64_t{1} << 40;
  if (recipe == kPerTensor) lines_per_scale = kAll;
  if (recipe == kBlock2d) lines_per_scale = 128;
  if (recipe == kPerTensor || recipe == kPerLine) block_length = kAll;
  if (recipe == kBlock1d || recipe == kBlock2d) block_length = 128;
  if (CanSwizzle(recipe)) block_length = recipe == kNvfp4 ? 16 : 32;
  lines = CeilDiv(columnwise ? data.cols : data.rows, lines_per_scale);
  blocks = CeilDiv(columnwise ? data.rows : data.cols, block_length);
  padded_lines = RoundUp(lines, CanSwizzle(recipe) ? 128 : recipe == kBlock1d ? 4 : 1);
  padded_blocks = RoundUp(blocks, CanSwizzle(recipe) || recipe == kBlock2d ? 4 : 1);
}

At ScaleGrid::ScaleOf(At element) const {
  if (columnwise) std::swap(element.i, element.j);
  return {element.b, element.i / lines_per_scale, element.j / block_length};
}

int64_t ScaleGrid::CompactIndex(int64_t line, int64_t block) const {
  return lines_adjacent ? block * padded_lines + line : line * padded_blocks + block;
}

int64_t ScaleGrid::SwizzledIndex(int64_t line, int64_t block) const {
  const int64_t tile = line / 128 * (padded_blocks / 4) + block / 4;
  return 512 * tile + 16 * (line % 32) + 4 * (line / 32 % 4) + block % 4;
}

Quantized RandomQuantized(Recipe recipe, bool columnwise, Type type, Shape shape, Values values,
                          Rng& rng) {
  const auto random_scales = [&](Type scale_type, Shape scale_shape) {
    return Rounded(scale_type, scale_shape, [&](At) -> Real {
      if (values == Values::kSmallIntegers) return std::ldexp(1.0, Between(-1, 1, rng));
      if (scale_type == kE8m0) return std::ldexp(1.0, Between(-3, 3, rng));
      const Real scale = Between(300, 3000, rng) / 1000.0L;
      return scale_type == kE4m3 && rng() % 4 == 0 ? -scale : scale;  // The sign is ignored.
    });
  };
  const ScaleGrid grid(recipe, columnwise, shape);
  Quantized matrix{recipe, columnwise, Random(type, shape, values, rng),
                   random_scales(ScaleType(recipe), {grid.lines, grid.blocks, shape.batch})};
  if (recipe == kNvfp4) matrix.multiplier = random_scales(kF32, {1, 1, shape.batch});
  return matrix;
}

Quantized Quantize(const Dense& input, const v1::Quantization& how, Type type,
                   const std::optional<Dense>& given) {
  Quantized result{how.recipe(), how.orientation() == v1::ORIENTATION_COLUMNWISE};
  const ScaleGrid grid(result.recipe, result.columnwise, input.shape);
  const Shape scale_shape{grid.lines, grid.blocks, input.shape.batch};
  const auto largest = static_cast<float>(Largest(type));

  Dense amaxes = Filled(kF32, scale_shape, 0);
  ForEach(input.shape, [&](At at) {
    Number& amax = amaxes[grid.ScaleOf(at)];
    amax = std::fmax(Float(amax), std::abs(Float(input[at])));
  });
  const Dense tensor_amax = Amax(input);
  if (result.recipe == kNvfp4) {
    result.multiplier = Rounded(kF32, tensor_amax.shape, [&](At at) {
      return given ? (*given)[at] : Number(Float(tensor_amax[at]) / 2688);
    });
  }

  std::vector<float> multipliers;
  result.scales = Exact(ScaleType(result.recipe), scale_shape, [&](At at) {
    const float amax = Float(amaxes[at]);
    Scale scale;
    if (result.recipe == kNvfp4) {
      scale = Nvfp4Scale(
          amax, given ? 1 / Float((*given)[at]) : MultiplierFor(Float(tensor_amax[at]), 2688));
    } else if (CanSwizzle(result.recipe)) {
      scale = E8m0Scale(amax, largest);
    } else {
      scale = given ? Scale{(*given)[at].real(), 1 / Float((*given)[at])}
                    : F32Scale(amax, largest, how);
    }
    multipliers.push_back(scale.multiplier);
    return scale.stored;
  });
  result.elements = Rounded(type, input.shape, [&](At at) {
    const float scaled = Float(input[at]) * multipliers[amaxes.Index(grid.ScaleOf(at))];
    return type == kI8 ? std::rint(scaled) : scaled;
  });
  return result;
}

Dense Dequantize(const Quantized& matrix, Type type) {
  const ScaleGrid grid = matrix.grid();
  return Exact(type, matrix.elements.shape, [&](At at) {
    const Real scale = matrix.scales[grid.ScaleOf(at)].real();
    return matrix.elements[at].real() * (matrix.recipe == kNvfp4 ? std::abs(scale) : scale) *
           (matrix.multiplier ? (*matrix.multiplier)[at].real() : 1);
  });
}

Dense Amax(const Dense& matrix) {
  Dense amax = Filled(kF32, {1, 1, matrix.shape.batch}, 0);
  ForEach(matrix.shape,
          [&](At at) { amax[at] = std::fmax(Float(amax[at]), std::abs(Float(matrix[at]))); });
  return amax;
}

std::string ScaleBytes(const Quantized& matrix, bool swizzled, char padding) {
  const ScaleGrid grid = matrix.grid();
  const Dense& scales = matrix.scales;
  std::string bytes(Bytes(scales.type, scales.shape.batch * grid.padded_size()), padding);
  ForEach(scales.shape, [&](At at) {
    const int64_t index = swizzled ? grid.SwizzledIndex(at.i, at.j) : grid.CompactIndex(at.i, at.j);
    Store(scales.type, bytes, at.b * grid.padded_size() + index, scales[at]);
  });
  return bytes;
}

}  // namespace gemmd::test
