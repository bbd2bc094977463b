// Tensors that exist twice, on the host and on the GPU, so that a kernel can be compared byte for
// byte with the same op on the CPU.
#pragma once

#include <algorithm>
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
      EXPECT_EQ(std::ranges::mismatch(got, block.host).in1 - got.begin(), std::ssize(got))
          << "is the first byte that differs in allocation " << index;
      ++index;
    }
  }

 private:
  static constexpr int64_t kGuardBytes = 1024;

  struct Block {
    std::vector<std::byte> host;
    void* device = nullptr;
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
