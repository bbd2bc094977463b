// Reading and writing single elements of a tensor. Host and device.
#pragma once

#include <cstdint>

#include "common/tensor/numbers.h"
#include "gemmd/ops.h"
#include "gemmd/tensor.h"

namespace gemmd {

template <int kBits>
GEMMD_INLINE RawOf<kBits> LoadRaw(const void* data, int64_t index) {
  const auto* elements = static_cast<const RawOf<kBits>*>(data);
  if constexpr (kBits == 4) {
    return elements[index >> 1] >> (index & 1) * 4 & 15;
  } else {
    return elements[index];
  }
}

template <typename Acc, TypeSet kSet = kDecodable<Acc>>
GEMMD_INLINE Acc Load(const Tensor& tensor, int64_t b, int64_t i, int64_t j) {
  Acc value{};
  WithType<kSet>(tensor.type, [&]<DataType kType>() {
    value = Decode<Acc, kType>(LoadRaw<BitsOf(kType)>(tensor.data, tensor.Index(b, i, j)));
  });
  return value;
}

// An E2M1 element shares its byte: nothing else may write the other half at the same time.
template <typename Acc, TypeSet kSet = kEncodable<Acc>>
GEMMD_INLINE void Store(const Tensor& tensor, int64_t b, int64_t i, int64_t j, Acc value) {
  WithType<kSet>(tensor.type, [&]<DataType kType>() {
    auto* elements = static_cast<RawOf<BitsOf(kType)>*>(tensor.data);
    const int64_t index = tensor.Index(b, i, j);
    if constexpr (kType == DataType::kF4E2M1) {
      const int shift = (index & 1) * 4;
      elements[index >> 1] = (elements[index >> 1] & 0xF0 >> shift) | Encode<kType>(value) << shift;
    } else {
      elements[index] = Encode<kType>(value);
    }
  });
}

// Where the scale of (line, block) is in `matrix.scales`, in elements.
GEMMD_INLINE int64_t ScaleIndex(const ScaledTensor& matrix, int64_t b, int64_t line,
                                int64_t block) {
  const Tensor& scales = matrix.scales;
  return matrix.swizzled ? b * scales.batch_stride + SwizzledIndex(line, block, scales.cols)
                         : scales.Index(b, line, block);
}

// The stored scale of element (b, i, j) of a quantized matrix.
GEMMD_INLINE uint32_t ScaleBitsOf(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j) {
  const int64_t index =
      ScaleIndex(matrix, b, (matrix.columnwise ? j : i) >> LineShift(matrix.recipe),
                 (matrix.columnwise ? i : j) >> DepthShift(matrix.recipe));
  return HasByteScales(matrix.recipe) ? LoadRaw<8>(matrix.scales.data, index)
                                      : LoadRaw<32>(matrix.scales.data, index);
}

GEMMD_INLINE float DecodeScale(Recipe recipe, uint32_t bits) {
  if (!HasByteScales(recipe)) return std::bit_cast<float>(bits);
  return recipe == Recipe::kNvfp4 ? Decode<float, DataType::kF8E4M3>(bits & 0x7F)
                                  : DecodeE8M0(bits);
}

// Without the multiplier.
GEMMD_INLINE float ScaleOf(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j) {
  return DecodeScale(matrix.recipe, ScaleBitsOf(matrix, b, i, j));
}

GEMMD_INLINE float& FloatAt(const Tensor& tensor, int64_t b, int64_t i = 0, int64_t j = 0) {
  return static_cast<float*>(tensor.data)[tensor.Index(b, i, j)];
}

GEMMD_INLINE float MultiplierOf(const ScaledTensor& matrix, int64_t b) {
  return matrix.multiplier ? FloatAt(matrix.multiplier, b) : 1.0F;
}

// element * scale * multiplier.
GEMMD_INLINE float Dequantized(const ScaledTensor& matrix, int64_t b, int64_t i, int64_t j) {
  return Load<float, kQuantizedTypes>(matrix.elements, b, i, j) * ScaleOf(matrix, b, i, j) *
         MultiplierOf(matrix, b);
}

template <typename Acc, TypeSet kSet = ~TypeSet{0}>
GEMMD_INLINE Acc ValueOf(const ops::Coefficient<Tensor>& coefficient, int64_t b) {
  if (coefficient.matrix) return Load<Acc, kSet & kDecodable<Acc>>(coefficient.matrix, b, 0, 0);
  if constexpr (std::is_integral_v<Acc>) {
    return static_cast<Acc>(coefficient.integer);
  } else {
    Acc value = FromReal<Acc>(coefficient.real);
    if constexpr (kIsComplex<Acc>) value.im = coefficient.imag;
    return value;
  }
}

// A type of that width that is copied unchanged, which a signalling NaN or an FP8 infinity is
// not.
constexpr DataType OpaqueType(int bits) {
  using enum DataType;
  if (bits == 4) return kF4E2M1;
  if (bits == 8) return kU8;
  if (bits == 16) return kI16;
  if (bits == 32) return kI32;
  return bits == 64 ? kI64 : kC128;
}

// Readies a conversion to run in the accumulator that this returns.
inline DataType PrepareConvert(ops::Convert<Tensor>& op) {
  DataType& from = op.input.elements.type;
  DataType& to = op.output.type;
  if (op.input.quantized()) return ops::AccumulatorFor({DataType::kF32, to});
  if (from == to && !op.conjugate) from = to = OpaqueType(BitsOf(to));
  return ops::AccumulatorFor({from, to});
}

}  // namespace gemmd
