// Takes the place of libcublasLt at link time, and loads it when it is first needed. The library
// is over 500 MB, and a server that runs on the CPU should start without it.
//
// To call another cuBLASLt function from the server, define it below.
#include <dlfcn.h>

#include <string>

#include <absl/log/check.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>
#include <cublasLt.h>

namespace gemmd::server {
namespace {

// The loader searches as it would for a linked library, so each package says in the program's run
// path where its cuBLAS is. It is never unloaded.
const absl::StatusOr<void*>& Library() {
  static const auto& library = *new auto([]() -> absl::StatusOr<void*> {
    const std::string name = absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR);
    if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) return handle;
    return absl::NotFoundError(dlerror());
  }());
  return library;
}

// The library's own `kFunction`. Every release with this major version has all of those below.
template <auto kFunction>
auto Real(const char* name) {
  static void* const address = [name] {
    CHECK_OK(Library().status());
    void* found = dlsym(*Library(), name);
    CHECK(found != nullptr) << dlerror();
    return found;
  }();
  return reinterpret_cast<decltype(kFunction)>(address);
}

}  // namespace

absl::Status LoadCublas() { return Library().status(); }

}  // namespace gemmd::server

using gemmd::server::Real;

size_t cublasLtGetVersion() { return Real<cublasLtGetVersion>(__func__)(); }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return Real<cublasLtGetStatusString>(__func__)(status);
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return Real<cublasLtCreate>(__func__)(handle);
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return Real<cublasLtDestroy>(__func__)(handle);
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t size,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t ld) {
  return Real<cublasLtMatrixLayoutInit_internal>(__func__)(layout, size, type, rows, cols, ld);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t size) {
  return Real<cublasLtMatrixLayoutSetAttribute>(__func__)(layout, attribute, value, size);
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t matmul, size_t size,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
  return Real<cublasLtMatmulDescInit_internal>(__func__)(matmul, size, compute, scale);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmul,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  return Real<cublasLtMatmulDescSetAttribute>(__func__)(matmul, attribute, value, size);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference,
                                                     size_t size) {
  return Real<cublasLtMatmulPreferenceInit_internal>(__func__)(preference, size);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  return Real<cublasLtMatmulPreferenceSetAttribute>(__func__)(preference, attribute, value, size);
}

cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    void* value, size_t size, size_t* written) {
  return Real<cublasLtMatmulAlgoConfigGetAttribute>(__func__)(algorithm, attribute, value, size,
                                                              written);
}

cublasStatus_t cublasLtMatmulAlgoConfigSetAttribute(cublasLtMatmulAlgo_t* algorithm,
                                                    cublasLtMatmulAlgoConfigAttributes_t attribute,
                                                    const void* value, size_t size) {
  return Real<cublasLtMatmulAlgoConfigSetAttribute>(__func__)(algorithm, attribute, value, size);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* found) {
  return Real<cublasLtMatmulAlgoGetHeuristic>(__func__)(handle, matmul, a, b, c, d, preference,
                                                        wanted, results, found);
}

cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                       cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                       cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                       const cublasLtMatmulAlgo_t* algorithm,
                                       cublasLtMatmulHeuristicResult_t* result) {
  return Real<cublasLtMatmulAlgoCheck>(__func__)(handle, matmul, a, b, c, d, algorithm, result);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return Real<cublasLtMatmul>(__func__)(handle, matmul, alpha, a, a_layout, b, b_layout, beta, c,
                                        c_layout, d, d_layout, algorithm, workspace,
                                        workspace_bytes, stream);
}
