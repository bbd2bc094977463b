#include "common/tensor/elements.h"
#include "server/backend/cuda/run/probe.h"

namespace gemmd::server {
namespace {

constexpr int kBlocks = 1024;
constexpr int kThreads = 256;

// Multiplicative hashing; the top bit depends on all the others.
__device__ bool RandomBit(uint64_t x) {
  x = (x ^ x >> 29) * 0x9E3779B97F4A7C15;
  return (x ^ x >> 32) * 0xD6E8FEB86659FD93 >> 63;
}

__global__ void FillKernel(Tensor row, uint64_t seed) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < row.cols; i += kBlocks * kThreads) {
    Store(row, 0, 0, i, RandomBit(seed + i) ? 1.0 : -1.0);
  }
}

__global__ void CompareKernel(Tensor a, Tensor b, int* differs) {
  for (int64_t e = blockIdx.x * kThreads + threadIdx.x; e < a.elements(); e += kBlocks * kThreads) {
    const int64_t i = e % a.rows;
    const int64_t j = e / a.rows % a.cols;
    const int64_t member = e / a.rows / a.cols;
    if (Load<double>(a, member, i, j) != Load<double>(b, member, i, j)) *differs = 1;
  }
}

}  // namespace

cudaError_t FillWithSigns(const Tensor& tensor, uint32_t seed, cudaStream_t stream) {
  const Layout row = Layout::RowMajor(tensor.type, 1, tensor.SpanBytes() * 8 / BitsOf(tensor.type));
  FillKernel<<<kBlocks, kThreads, 0, stream>>>({row, tensor.data}, uint64_t{seed + 1} << 40);
  return cudaGetLastError();
}

cudaError_t FlagDifference(const Tensor& a, const Tensor& b, int* differs, cudaStream_t stream) {
  CompareKernel<<<kBlocks, kThreads, 0, stream>>>(a, b, differs);
  return cudaGetLastError();
}

}  // namespace gemmd::server
