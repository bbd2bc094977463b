// What the kernels for narrow weights take, and how they are told about it.
#include <algorithm>
#include <cstring>

#include "gemmd/kernels/weights_gemm.h"
#include "kernels/gemm/weight_pairs.cuh"
#include "kernels/gemm/weights/job.cuh"

namespace gemmd::kernels {
namespace {

using namespace weights;
using enum DataType;

// Numbers of rows, tiles and slabs are 32-bit, and so are a few of their products.
constexpr int64_t kMostDepth = 1 << 28;
constexpr int64_t kMostCount = 1 << 28;
// A whole Hopper chip's.
constexpr int kMostMultiprocessors = 144;
// Decoding a tile's weights takes about as long as multiplying them by this many rows.
constexpr int kDecodingRows = 48;

bool WeightsFit(const ScaledTensor& weights, DataType row_type) {
  const Tensor& elements = weights.elements;
  const DataType type = elements.type;
  const Recipe recipe = weights.recipe;
  const bool decodes = HasFp4Elements(recipe)     ? type == kF4E2M1 && HasAlignedRows(elements, 1)
                       : recipe == Recipe::kMxfp8 ? IsFp8(type)
                                                  : IsFp8(type) || type == kI8;
  const bool pairs =
      IsHalf(row_type) ? decodes : row_type == kF8E4M3 && type == kF8E4M3 && !HasByteScales(recipe);
  return pairs && (elements.col_stride == 1 || elements.cols == 1) && HasScalesAlongK(weights) &&
         ScalesAlongK(weights).col_stride <= kMostCount / 8 &&
         (recipe != Recipe::kNvfp4 || HasAlignedRows(weights.scales, 2));
}

bool RowsFit(const ScaledTensor& rows, const Tensor& d, int64_t groups) {
  const Tensor& elements = rows.elements;
  const int64_t count = elements.batch * elements.rows;
  const bool scales_fit =
      !rows.quantized() ||
      (elements.type == kF8E4M3 && !HasByteScales(rows.recipe) && HasScalesAlongK(rows));
  return scales_fit && !d.empty() && elements.cols > 0 &&
         std::max({elements.cols, d.cols}) <= kMostDepth && count + groups <= kMostCount &&
         count * CeilDiv(elements.cols, kSlabDepth) <= 16 * kMostCount &&
         (count / 8 + d.batch + groups) * CeilDiv(d.cols, kTileCols) <= kMostCount;
}

ScaledTensor LinesOf(const ScaledTensor& b) {
  ScaledTensor weights = Transposed(b);
  weights.scales = ScalesAlongK(weights);
  return weights;
}

bool OnlyRounds(const ops::Arithmetic<Tensor>& arithmetic, const ops::Results<Tensor>& results) {
  const auto& [c, bias, d, pre_activation] = results;
  return !arithmetic.alpha.matrix && arithmetic.alpha.real == 1 && !c && !bias && !pre_activation &&
         arithmetic.activation == Activation::kNone && IsHalf(d.type) && d.col_stride == 1 &&
         HasWholeRuns<2>(d);
}

// The quickest for `rows` that meet one matrix.
int HeightFor(int64_t rows, Recipe recipe) {
  return std::ranges::min(kHeights, {}, [=](int height) {
    return height > MostHeight(recipe) ? INT64_MAX
                                       : CeilDiv(rows, height) * (height + kDecodingRows);
  });
}

// Completes a job whose operands are set, and returns the bytes of workspace that it takes.
int64_t LayOut(Job& job, int multiprocessors, void* workspace) {
  const Tensor& rows = job.rows.elements;
  const Recipe recipe = job.weights.recipe;
  job.pieces = rows.type == kF16 && ScaleTypeOf(recipe) == kF8E8M0 ? 2 : 1;
  const DataType type = job.pieces == 2 ? kBF16 : rows.type;
  const int64_t count = rows.batch * rows.rows;
  // Groups differ in size, and one that outgrows a tile has its weights decoded again.
  const int64_t usual = job.offsets ? std::min(count, 3 * count / job.groups / 2 + 4) : rows.rows;
  job.height = HeightFor(usual * job.pieces, recipe);
  job.slabs = CeilDiv(rows.cols, kSlabDepth);
  job.across = CeilDiv(job.results.d.cols, kTileCols);
  job.blocks = multiprocessors * BlocksPerMultiprocessor(job.weights.elements.type, job.height);
  job.sum_factor = SumFactor(type, recipe);
  job.bands_in_member = CeilDiv(job.results.d.rows, job.band_rows());
  job.plain = job.pieces == 1 && OnlyRounds(job.arithmetic, job.results);

  int64_t used = 0;
  auto take = [&]<typename T>(T*& address, int64_t bytes) {
    address = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(workspace) + used);
    used += RoundUp(bytes, 256);
  };
  job.packed = {Layout::RowMajor(type, count * job.pieces, int64_t{job.slabs} * kSlabDepth)};
  take(job.packed.data, job.packed.SpanBytes());
  if (type == kF8E4M3) {
    job.row_scales = {Layout::RowMajor(kF32, job.slabs, RoundUp(count, 4) + job.height + 4)};
    take(job.row_scales.data, job.row_scales.SpanBytes());
  }
  const int64_t bands =
      job.offsets ? std::min(count, job.groups + count / job.band_rows()) : job.CountBands();
  if (job.offsets) {
    take(job.bands, bands * sizeof(Band));
    take(job.band_count, sizeof(int));
  }
  const int64_t shared = std::min<int64_t>(bands * job.across, job.blocks);
  const int64_t sharers =
      std::min<int64_t>(CeilDiv(shared * job.slabs, Schedule::kLeastShare), job.blocks);
  take(job.parts, BytesOf(kF32, (shared + sharers) * job.height * kTileCols));
  return used;
}

cudaError_t LaunchJob(Job job, void* workspace, cudaStream_t stream) {
  LayOut(job, std::min(MultiprocessorsOf(stream), kMostMultiprocessors), workspace);
  if (const cudaError_t error = MapRows(job.packed, job.height, job.packed_map)) return error;
  if (const cudaError_t error = weights::Pack(job, stream)) return error;
  const DataType type = job.packed.type;
  const auto multiply = type == kBF16  ? Multiply<kBF16>
                        : type == kF16 ? Multiply<kF16>
                                       : Multiply<kF8E4M3>;
  if (const cudaError_t error = multiply(job, stream)) return error;
  return Join(job, stream);
}

Job JobOf(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product) {
  return {.rows = product.a,
          .weights = LinesOf(product.b),
          .arithmetic = arithmetic,
          .results = product.results};
}

Job JobOf(const ops::GroupedRows<Tensor>& rows, std::span<const ops::Experts<Tensor>> experts) {
  Job job = JobOf({}, {rows.a, experts[0].b, {.d = rows.d}});
  job.offsets = static_cast<const int64_t*>(rows.offsets.data);
  job.skip = static_cast<const int64_t*>(rows.skip.data);
  job.groups = rows.offsets.cols - 1;
  return job;
}

}  // namespace

bool WeightsGemmTakes(const ops::Arithmetic<Tensor>& arithmetic,
                      const ops::Product<Tensor>& product) {
  return FinishesInF32(arithmetic, product.results) && RowsFit(product.a, product.results.d, 0) &&
         WeightsFit(Transposed(product.b), product.a.elements.type);
}

int64_t WeightsGemmWorkspaceBytes(const ops::Product<Tensor>& product) {
  Job job = JobOf({}, product);
  return LayOut(job, kMostMultiprocessors, nullptr);
}

cudaError_t WeightsGemm(const ops::Arithmetic<Tensor>& arithmetic,
                        const ops::Product<Tensor>& product, void* workspace, cudaStream_t stream) {
  return LaunchJob(JobOf(arithmetic, product), workspace, stream);
}

bool WeightsGemmTakes(const ops::GroupedRows<Tensor>& rows,
                      std::span<const ops::Experts<Tensor>> experts) {
  return !experts.empty() && FinishesInF32({rows.accumulator}, {.d = rows.d}) &&
         RowsFit(rows.a, rows.d, rows.offsets.cols) &&
         std::ranges::all_of(experts, [&](const ops::Experts<Tensor>& some) {
           const ScaledTensor& b = some.b;
           return b.elements.type == experts[0].b.elements.type &&
                  b.recipe == experts[0].b.recipe &&
                  (experts.size() == 1 || b.elements.batch == 1) &&
                  WeightsFit(Transposed(b), rows.a.elements.type);
         });
}

int64_t WeightsGemmWorkspaceBytes(const ops::GroupedRows<Tensor>& rows,
                                  std::span<const ops::Experts<Tensor>> experts) {
  Job job = JobOf(rows, experts);
  return LayOut(job, kMostMultiprocessors, nullptr);
}

WorkList PackWeightsGemm(std::span<const ops::Experts<Tensor>> experts) {
  static_assert(sizeof(ScaledTensor) <= WorkList::kMostBytesPerEntry);
  WorkList list = {.entries = std::ssize(experts)};
  if (experts.size() == 1) return list;
  list.table.resize(experts.size() * sizeof(ScaledTensor));
  for (size_t i = 0; i < experts.size(); ++i) {
    const ScaledTensor weights = LinesOf(experts[i].b);
    std::memcpy(list.table.data() + i * sizeof(weights), &weights, sizeof(weights));
  }
  return list;
}

cudaError_t WeightsGemm(const ops::GroupedRows<Tensor>& rows,
                        std::span<const ops::Experts<Tensor>> experts, const void* device_table,
                        void* workspace, cudaStream_t stream) {
  Job job = JobOf(rows, experts);
  if (experts.size() > 1) job.list = static_cast<const ScaledTensor*>(device_table);
  return LaunchJob(job, workspace, stream);
}

}  // namespace gemmd::kernels
