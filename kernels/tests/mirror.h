// Tensors that exist twice, on the host and on the GPU, so that a kernel can be compared byte for
// byte with the same op on the CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <list>
#include <span>
#include <vector>

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "common/tensor/elements.h"

namespace gemmd::kernels {

#define GEMMD_EXPECT_CUDA(call) EXPECT_STREQ(cudaGetErrorName(call), "cudaSuccess")

// Each tensor is an allocation of its own. An input ends where its allocation does, so that
// compute-sanitizer sees a read past it; an output lies between guard bands.
class Mirror {
 public:
  Mirror() = default;
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror() {
    for (const Block& block : blocks_) cudaFree(block.device);
  }

  // Elements from `least` to `most` in no simple order, `skew` elements off alignment.
  Tensor Input(const Layout& layout, int skew = 0, int least = 1, int most = 3) {
    const Tensor tensor = Add(layout, skew, 0);
    const int64_t count = layout.SpanBytes() * 8 / BitsOf(layout.type);
    const Tensor row = {Layout::RowMajor(layout.type, 1, count), tensor.data};
    for (int64_t j = 0; j < count; ++j) {
      state_ = state_ * 6364136223846793005U + 1442695040888963407U;
      const double value = least + static_cast<int>((state_ >> 33) % (most - least + 1));
      if (IsComplex(layout.type)) {
        Store(row, 0, 0, j, ComplexOf<double>{value, 1});
      } else {
        Store(row, 0, 0, j, value);
      }
    }
    return tensor;
  }

  Tensor Output(const Layout& layout, int skew = 0) { return Add(layout, skew, kGuardBytes); }

  // For the GPU alone. It starts as large positive integers, and is never compared.
  Tensor Scratch(const Layout& layout) {
    const Tensor tensor = Add(layout, 0, 0);
    std::ranges::fill(blocks_.back().host, std::byte{0x7F});
    blocks_.back().compared = false;
    return tensor;
  }

  // The address on the GPU of a copy of `bytes`.
  const void* Table(std::span<const std::byte> bytes) {
    const Tensor table = Add(Layout::RowMajor(DataType::kU8, 1, std::ssize(bytes)), 0, 0);
    std::memcpy(table.data, bytes.data(), bytes.size());
    return (*this)(table).data;
  }

  // As the argument of an op's Map, turns its host tensors into their twins.
  Tensor operator()(const Tensor& tensor, ops::Access /*access*/ = {}) const {
    const auto* at = static_cast<const std::byte*>(tensor.data);
    for (const Block& block : blocks_) {
      if (at >= block.host.data() && at < block.host.data() + block.host.size()) {
        return {tensor, static_cast<std::byte*>(block.device) + (at - block.host.data())};
      }
    }
    return tensor;
  }

  void Upload() const {
    for (const Block& block : blocks_) {
      GEMMD_EXPECT_CUDA(
          cudaMemcpy(block.device, block.host.data(), block.host.size(), cudaMemcpyHostToDevice));
    }
    GEMMD_EXPECT_CUDA(cudaDeviceSynchronize());
  }

  // Inputs, gaps and guard bands included.
  void ExpectSame() const {
    GEMMD_EXPECT_CUDA(cudaDeviceSynchronize());
    int index = 0;
    for (const Block& block : blocks_) {
      std::vector<std::byte> got(block.host.size());
      GEMMD_EXPECT_CUDA(cudaMemcpy(got.data(), block.device, got.size(), cudaMemcpyDeviceToHost));
      if (!block.compared) got = block.host;
      EXPECT_EQ(std::ranges::mismatch(got, block.host).in1 - got.begin(), std::ssize(got))
          << "is the first byte that differs in allocation " << index;
      ++index;
    }
  }

  // The same, but the elements of `result` may differ by `tolerance` of their size, which
  // counts as at least `least`.
  void ExpectClose(const Tensor& result, double tolerance, double least = 0) const {
    GEMMD_EXPECT_CUDA(cudaDeviceSynchronize());
    std::vector<ComplexOf<double>> copy(CeilDiv(result.SpanBytes(), sizeof(ComplexOf<double>)));
    const Tensor got = {result, copy.data()};
    GEMMD_EXPECT_CUDA(
        cudaMemcpy(got.data, (*this)(result).data, result.SpanBytes(), cudaMemcpyDeviceToHost));
    const int64_t bytes = BytesOf(result.type, 1);
    for (int64_t n = 0; n < result.elements(); ++n) {
      const int64_t b = n / result.cols / result.rows;
      const int64_t i = n / result.cols % result.rows;
      const int64_t j = n % result.cols;
      const auto ours = Load<ComplexOf<double>>(got, b, i, j);
      const auto wanted = Load<ComplexOf<double>>(result, b, i, j);
      const bool close = std::hypot(ours.re - wanted.re, ours.im - wanted.im) <=
                         tolerance * std::max(least, std::hypot(wanted.re, wanted.im));
      ASSERT_TRUE(ours == wanted || (close && std::isfinite(wanted.re)) ||
                  (std::isnan(ours.re) && std::isnan(wanted.re)))
          << ours.re << " is not " << wanted.re << " at " << b << ", " << i << ", " << j;
      const int64_t offset = bytes * result.Index(b, i, j);
      std::memcpy(static_cast<std::byte*>(result.data) + offset,
                  static_cast<const std::byte*>(got.data) + offset, bytes);
    }
    ExpectSame();
  }

 private:
  static constexpr int64_t kGuardBytes = 1024;

  struct Block {
    std::vector<std::byte> host;
    void* device = nullptr;
    bool compared = true;
  };

  Tensor Add(const Layout& layout, int skew, int64_t guard) {
    const int64_t start = guard + BytesOf(layout.type, skew);
    Block& block = blocks_.emplace_back();
    block.host.resize(start + std::max<int64_t>(layout.SpanBytes(), 1) + guard, std::byte{0xCD});
    GEMMD_EXPECT_CUDA(cudaMalloc(&block.device, block.host.size()));
    return {layout, block.host.data() + start};
  }

  std::list<Block> blocks_;
  uint64_t state_ = 0;
};

}  // namespace gemmd::kernels
