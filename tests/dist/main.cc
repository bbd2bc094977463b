// Multiplies through a server, and through the kernel library where there is a GPU.
#include <algorithm>
#include <array>
#include <cstdio>

#include "gemmd/client.h"
#include "gemmd/kernels/general_gemm.h"

namespace {

constexpr std::array<float, 2> kExpected = {17, 39};

bool MultipliesRemotely() {
  gemmd::Client gpu;
  const auto reply = gpu.Run(gemmd::Gemm{.a = gemmd::Matrix::Own<float>(2, 2, {1, 2, 3, 4}),
                                         .b = gemmd::Matrix::Own<float>(2, 1, {5, 6})});
  return std::ranges::equal(reply.d.elements<float>(), kExpected);
}

bool MultipliesLocally() {
  std::array<float, 8> values = {1, 2, 3, 4, 5, 6, 0, 0};
  void* memory = nullptr;
  if (cudaMalloc(&memory, sizeof(values)) != cudaSuccess) return false;
  auto* device = static_cast<float*>(memory);
  cudaMemcpy(device, values.data(), sizeof(values), cudaMemcpyHostToDevice);
  auto matrix = [device](int first, int cols) {
    return gemmd::Tensor{gemmd::Layout::RowMajor(gemmd::DataType::kF32, 2, cols), device + first};
  };
  const cudaError_t launched = gemmd::kernels::GeneralGemm(
      {}, {{matrix(0, 2)}, {matrix(4, 1)}, {.d = matrix(6, 1)}}, nullptr);
  cudaMemcpy(values.data(), device, sizeof(values), cudaMemcpyDeviceToHost);
  cudaFree(device);
  return launched == cudaSuccess && values[6] == kExpected[0] && values[7] == kExpected[1];
}

}  // namespace

int main() {
  int gpus = 0;
  const bool has_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess;
  const bool remote = MultipliesRemotely();
  const bool local = !has_gpu || MultipliesLocally();
  std::printf("gemmd::client: %s\ngemmd::kernels: %s\n", remote ? "right" : "WRONG",
              !has_gpu ? "linked; no GPU to run on"
              : local  ? "right"
                       : "WRONG");
  return remote && local ? 0 : 1;
}
