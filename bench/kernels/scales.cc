// The scales/* cases: each scale kernel against a copy of as many bytes.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>

#include "bench/kernels/cases.h"
#include "bench/kernels/device.h"
#include "common/tensor/numbers.h"
#include "gemmd/kernels/matrix_ops.h"
#include "gemmd/kernels/swizzle.h"

namespace gemmd::bench {
namespace {

using ops::ScaleMove;

enum class Form { kSingle, kList, kGroup };

// Members with data of `rows[i]` x `cols`, back to back.
struct Workload {
  std::string name;
  ScaleMove move;
  Form form;
  bool columnwise;
  std::vector<int64_t> rows;
  int64_t cols;

  Recipe recipe() const {
    return move == ScaleMove::kBlock1dToMxfp8 ? Recipe::kBlock1d : Recipe::kMxfp8;
  }
};

std::vector<ops::ScaleArray<Tensor>> Members(const Workload& w, std::byte*& input,
                                             std::byte*& output) {
  std::vector<ops::ScaleArray<Tensor>> members;
  for (const int64_t rows : w.rows) {
    const auto layouts = ops::GroupMember(w.move, w.recipe(), w.columnwise, rows, w.cols);
    members.push_back(
        {{layouts.input, input}, {layouts.output, output}, {}, layouts.counted_lines});
    input += BytesOf(layouts.input.type, layouts.input.batch_stride);
    output += layouts.output.batch_stride;
  }
  return members;
}

void CheckMember(ScaleMove move, const ops::ScaleArray<Tensor>& member) {
  const auto input = Download<uint8_t>(member.input.data, member.input.SpanBytes());
  const auto output = Download<uint8_t>(member.output.data, member.output.SpanBytes());
  const int64_t scales = member.output.elements();
  for (int64_t sample = 0; sample < scales; sample += 1 + scales / 100003) {
    const int64_t i = sample / member.output.cols;
    const int64_t j = sample % member.output.cols;
    const int64_t tiled = SwizzledIndex(i, j, member.output.cols);
    uint32_t expected = 0;
    if (move == ScaleMove::kUnswizzle) {
      expected = input[tiled];
    } else if (move == ScaleMove::kSwizzle) {
      if (i < member.input.rows && j < member.input.cols)
        expected = input[member.input.Index(0, i, j)];
    } else if (i < member.input.rows) {
      std::memcpy(&expected, &input[4 * member.input.Index(0, i, j / 4)], 4);
      expected = expected >> 23 & 255;
    }
    if (output[move == ScaleMove::kUnswizzle ? member.output.Index(0, i, j) : tiled] != expected) {
      throw std::runtime_error("a scale is wrong");
    }
  }
}

void Measure(const Reporter& reporter, const Workload& w, double target) {
  const CudaStream stream = NewStream();
  int64_t in_bytes = 0;
  int64_t out_bytes = 0;
  int64_t all_rows = 0;
  for (const int64_t rows : w.rows) {
    const auto layouts = ops::GroupMember(w.move, w.recipe(), w.columnwise, rows, w.cols);
    in_bytes += BytesOf(layouts.input.type, layouts.input.batch_stride);
    out_bytes += layouts.output.batch_stride;
    all_rows += rows;
  }
  const int sets = SetsFor(in_bytes + out_bytes);
  const DeviceMemory inputs = AllocateDevice(in_bytes * sets);
  const DeviceMemory outputs = AllocateDevice(out_bytes * sets);
  const DeviceMemory dimensions = Upload(w.rows.data(), std::ssize(w.rows) * 8);
  const std::array<int64_t, 2> zeros = {};
  const DeviceMemory counters = Upload(zeros.data(), sizeof(zeros));
  const Tensor inexact = {Layout::RowMajor(DataType::kI64, 1, 1), counters.get()};
  const Tensor fault = {Layout::RowMajor(DataType::kI32, 1, 1),
                        static_cast<int64_t*>(counters.get()) + 1};
  FillRandom({Layout::RowMajor(DataType::kU8, 1, in_bytes * sets), inputs.get()}, stream.get());

  std::vector<std::vector<ops::ScaleArray<Tensor>>> members;
  std::vector<kernels::WorkList> lists;
  std::vector<DeviceMemory> tables;
  auto* input = static_cast<std::byte*>(inputs.get());
  auto* output = static_cast<std::byte*>(outputs.get());
  for (int set = 0; set < sets; ++set) {
    members.push_back(Members(w, input, output));
    for (auto& member : members.back()) member.inexact = inexact;
    lists.push_back(kernels::PackScaleArrays(w.move, members.back()));
    tables.push_back(Upload(lists.back().table.data(), std::ssize(lists.back().table)));
  }

  auto launch = [&](int set) {
    ops::ScaleArray<Tensor> first = members[set][0];
    if (w.form == Form::kList)
      return kernels::MoveScales(w.move, lists[set], tables[set].get(), stream.get());
    if (w.form == Form::kSingle) {
      first.input.batch = first.output.batch = std::ssize(w.rows);
      return kernels::MoveScales(w.move, first, stream.get());
    }
    const int64_t count = std::ssize(w.rows);
    return kernels::Launch(
        ops::ScaleGroup<Tensor>{
            .move = w.move,
            .recipe = w.recipe(),
            .columnwise = w.columnwise,
            .count = count,
            .rows = all_rows,
            .cols = w.cols,
            .member_rows = {Layout::RowMajor(DataType::kI64, 1, count), dimensions.get()},
            .input = {Layout::RowMajor(DataType::kU8, 1, in_bytes), first.input.data},
            .output = {Layout::RowMajor(DataType::kU8, 1, out_bytes), first.output.data},
            .inexact = inexact,
            .fault = fault},
        stream.get());
  };
  const Pair time = TimeAgainstCopy(stream.get(), in_bytes + out_bytes, sets,
                                    [&](int set) { Check(launch(set), "moving scales"); });
  for (const auto& member : members.back()) CheckMember(w.move, member);
  const bool oriented = w.move != ScaleMove::kBlock1dToMxfp8;
  reporter.LowerIsBetter({w.name + (!oriented      ? ""
                                    : w.columnwise ? ", column-wise"
                                                   : ", row-wise"),
                          "GPU copy", time.ours, time.baseline, "us", target});
}

// `members` arrays of MXFP8 scales, each of `lines` x `blocks`, in both orientations.
void MeasureScales(const Reporter& reporter, ScaleMove move, Form form, int members, int64_t lines,
                   int64_t blocks, double target) {
  const std::string name = (members > 1 ? std::to_string(members) + " of " : "") +
                           std::to_string(lines) + "x" + std::to_string(blocks);
  Measure(reporter, {name, move, form, false, std::vector(members, lines), blocks * 32}, target);
  Measure(reporter, {name, move, form, true, std::vector(members, blocks * 32), lines}, target);
}

// 64 members of 0 to 4032 rows, in a shuffled order.
std::vector<int64_t> RaggedRows() {
  std::vector<int64_t> rows;
  for (int64_t count = 0; count <= 4032; count += 64) rows.push_back(count);
  std::shuffle(rows.begin(), rows.end(),
               std::mt19937(1));  // NOLINT(bugprone-random-generator-seed)
  return rows;
}

void MeasureQuantize(const Reporter& reporter) {
  constexpr int64_t kSide = 16384;
  const CudaStream stream = NewStream();
  const Layout values = Layout::RowMajor(DataType::kBF16, kSide, kSide);
  const Layout elements = Layout::RowMajor(DataType::kF8E4M3, kSide, kSide);
  const Layout scales = ops::TiledLayout(Recipe::kMxfp8, kSide, kSide);
  const DeviceMemory input = AllocateDevice(values.SpanBytes());
  const DeviceMemory output = AllocateDevice(elements.SpanBytes());
  const DeviceMemory output_scales = AllocateDevice(scales.SpanBytes());
  const ops::Quantize<Tensor> op = {
      .input = {values, input.get()},
      .output = {
          {elements, output.get()}, Recipe::kMxfp8, false, true, {scales, output_scales.get()}}};
  FillRandom(op.input, stream.get());
  const Pair time =
      TimeAgainstCopy(stream.get(), values.SpanBytes() + elements.SpanBytes() + scales.SpanBytes(),
                      1, [&](int) { Check(kernels::Launch(op, stream.get()), "quantizing"); });

  const auto codes = Download<uint8_t>(output_scales.get(), scales.SpanBytes());
  for (const int64_t row : {int64_t{0}, int64_t{8229}, kSide - 1}) {
    const auto before =
        Download<uint16_t>(static_cast<uint16_t*>(input.get()) + row * kSide, kSide);
    const auto after = Download<uint8_t>(static_cast<uint8_t*>(output.get()) + row * kSide, kSide);
    for (int64_t j = 0; j < kSide; ++j) {
      const float x = Decode<float, DataType::kBF16>(before[j]);
      const float scale = DecodeE8M0(codes[SwizzledIndex(row, j / 32, scales.cols)]);
      const float error = std::fabs(Decode<float, DataType::kF8E4M3>(after[j]) * scale - x);
      if (!(error <= std::fabs(x) / 16 + 1e-4F))
        throw std::runtime_error("a quantized value is wrong");
    }
  }
  reporter.LowerIsBetter(
      {"BF16 16384x16384 to swizzled MXFP8", "GPU copy", time.ours, time.baseline, "us", 0.9});
}

}  // namespace

std::vector<Case> ScaleCases() {
  using enum ScaleMove;
  auto both_ways = [](Workload workload, double target) {
    return [=](const Reporter& reporter) mutable {
      Measure(reporter, workload, target);
      workload.columnwise = true;
      Measure(reporter, workload, target);
    };
  };
  return {
      {"scales/single",
       [](const Reporter& r) {
         MeasureScales(r, kSwizzle, Form::kSingle, 1, 16384, 512, 0.88);
         MeasureScales(r, kSwizzle, Form::kSingle, 1, 65536, 4096, 0.88);
       }},
      {"scales/unswizzle",
       [](const Reporter& r) { MeasureScales(r, kUnswizzle, Form::kSingle, 1, 16384, 512, 0.9); }},
      {"scales/list",
       [](const Reporter& r) { MeasureScales(r, kSwizzle, Form::kList, 256, 512, 128, 0.78); }},
      {"scales/grouped", both_ways({"64 of data 2048x4096", kSwizzle, Form::kSingle, false,
                                    std::vector<int64_t>(64, 2048), 4096},
                                   0.95)},
      {"scales/ragged",
       both_ways({"64 of data (0..4032)x4096", kSwizzle, Form::kGroup, false, RaggedRows(), 4096},
                 0.8)},
      {"scales/block",
       [](const Reporter& r) {
         Measure(r, {"data 16384x16384", kBlock1dToMxfp8, Form::kSingle, false, {16384}, 16384},
                 0.95);
       }},
      {"scales/block_ragged",
       [](const Reporter& r) {
         Measure(r,
                 {"64 of data (0..4032)x4096", kBlock1dToMxfp8, Form::kGroup, false, RaggedRows(),
                  4096},
                 0.8);
       }},
      {"scales/quantize", MeasureQuantize},
  };
}

}  // namespace gemmd::bench
