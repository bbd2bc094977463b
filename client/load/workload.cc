#include "client/load/workload.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>

namespace gemmd::load {
namespace {

float FromBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Multiples of 1/128 in [-1, 1), which BF16 holds exactly.
Matrix RandomMatrix(int64_t rows, int64_t cols, std::mt19937_64& random) {
  std::vector<uint16_t> elements(rows * cols);
  uint64_t bits = 0;
  for (size_t i = 0; i < elements.size(); ++i, bits >>= 8) {
    if (i % 8 == 0) bits = random();
    const float value = static_cast<float>(static_cast<int8_t>(bits)) / 128;
    elements[i] = std::bit_cast<uint32_t>(value) >> 16;
  }
  return {DataType::kBF16, rows, cols, Bytes::Own(std::move(elements))};
}

}  // namespace

Workload::Workload(Shape shape) : shape_(shape) {
  const auto [m, n, k] = shape;
  std::mt19937_64 random(m ^ n ^ k);
  b_ = RandomMatrix(k, n, random);
  const auto b = b_.bytes().As<uint16_t>();
  const bool small = m * std::max(n, k) <= 1 << 20;
  variants_.resize(small ? 7 : 1);
  for (Variant& variant : variants_) {
    variant.a = RandomMatrix(m, k, random);
    const auto a = variant.a.bytes().As<uint16_t>();
    // One in each of these equal parts of the result, and its two ends.
    const int64_t parts = std::min<int64_t>(small ? 14 : 254, m * n);
    std::vector<int64_t> indices = {0, m * n - 1};
    for (int64_t part = 0; part < parts; ++part) {
      indices.push_back(part * (m * n / parts) + static_cast<int64_t>(random() % (m * n / parts)));
    }
    for (const int64_t index : indices) {
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) {
        sum += FromBf16(a[index / n * k + i]) * FromBf16(b[i * n + index % n]);
      }
      variant.samples.push_back({index, sum});
    }
  }
}

bool Workload::IsProduct(int64_t call, std::span<const std::byte> d) const {
  if (std::ssize(d) != result_bytes()) return false;
  // One rounding to BF16, after k additions in FP32.
  const double summing_error = static_cast<double>(shape_.k) * 0x1p-20;
  return std::ranges::all_of(VariantOf(call).samples, [&](const Sample& sample) {
    uint16_t bits = 0;
    std::memcpy(&bits, &d[sample.index * sizeof(bits)], sizeof(bits));
    return std::abs(FromBf16(bits) - sample.value) <=
           std::abs(sample.value) * 0x1p-8 + summing_error;
  });
}

}  // namespace gemmd::load
