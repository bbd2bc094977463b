#include "bench/service/in_process.h"

#include <cstring>

#include "bench/service/timing.h"

namespace gemmd::bench {

InProcess::Mirrored::Mirrored(int64_t rows, int64_t cols)
    : layout(Layout::RowMajor(DataType::kBF16, rows, cols)),
      device(AllocateDevice(layout.SpanBytes())),
      host(AllocatePinned(layout.SpanBytes())) {}

void InProcess::Mirrored::Copy(cudaMemcpyKind kind, cudaStream_t stream) const {
  const bool up = kind == cudaMemcpyHostToDevice;
  Check(cudaMemcpyAsync(up ? device.get() : host.get(), up ? host.get() : device.get(),
                        layout.SpanBytes(), kind, stream),
        "copying a matrix");
}

InProcess::InProcess(const load::Workload& workload)
    : workload_(workload),
      stream_(NewStream()),
      a_(workload.shape().m, workload.shape().k),
      b_(workload.shape().k, workload.shape().n),
      d_(workload.shape().m, workload.shape().n),
      product_(Upload(workload.a(0), a_), Upload(workload.b(), b_), d_.tensor(), stream_.get()) {}

Tensor InProcess::Upload(const Matrix& matrix, const Mirrored& place) {
  std::memcpy(place.host.get(), matrix.bytes().data(), matrix.bytes().size());
  place.Copy(cudaMemcpyHostToDevice, stream_.get());
  return place.tensor();
}

double InProcess::SecondsPerResidentProduct(int count) {
  const double seconds = SecondsPerLaunch(stream_.get(), count, [&](int /*i*/) { Multiply(); });
  Download();
  CheckResult();
  return seconds;
}

double InProcess::SecondsWithCopies() {
  const double seconds = SecondsOf([&] {
    a_.Copy(cudaMemcpyHostToDevice, stream_.get());
    b_.Copy(cudaMemcpyHostToDevice, stream_.get());
    Multiply();
    Download();
  });
  CheckResult();
  return seconds;
}

void InProcess::Download() const {
  d_.Copy(cudaMemcpyDeviceToHost, stream_.get());
  Check(cudaStreamSynchronize(stream_.get()), "waiting for the result");
}

void InProcess::CheckResult() const {
  const std::span d(static_cast<const std::byte*>(d_.host.get()), workload_.result_bytes());
  Require(workload_.IsProduct(0, d), "cuBLASLt's product is wrong");
}

}  // namespace gemmd::bench
