// Gathering and scattering against the CPU backend, in words of every width.
#include "gemmd/kernels/matrix_ops.h"
#include "kernels/tests/products.h"
#include "server/backend/cpu/cpu_ops.h"

namespace gemmd::kernels {
namespace {

using enum DataType;

constexpr int64_t kBatch = 2;
constexpr int64_t kExtent = 50;
constexpr int64_t kPicks = 130;  // More than the extent, so that many indices are equal.

struct Form {
  DataType type;
  int64_t cols;
  bool column_major;
  int skew;
  bool whole_rows;

  Layout Of(int64_t rows) const {
    return PaddedLayout(type, rows, cols, column_major, skew, kBatch);
  }
};

constexpr Form kForms[] = {{kBF16, 64, false, 0, true}, {kBF16, 36, false, 0, true},
                           {kU8, 33, false, 1, true},   {kF32, 16, false, 0, false},
                           {kF64, 9, true, 1, true},    {kC128, 5, true, 0, false}};

Tensor Flag(Mirror& mirror, int value) {
  return mirror.Input(Layout::RowMajor(kI64, 1, 1), 0, value, value);
}

// Broadcast to the picked elements. Whole rows are the same in each member.
Tensor Indices(Mirror& mirror, const Form& form, int least) {
  if (!form.whole_rows)
    return mirror.Input(Layout::RowMajor(kI64, kPicks, form.cols, kBatch), 0, least, kExtent - 1);
  return {{kI64, kBatch, kPicks, form.cols, 0, 1, 0},
          mirror.Input(Layout::RowMajor(kI64, kPicks, 1), 0, least, kExtent - 1).data};
}

template <typename Op>
void Check(const Mirror& mirror, const Op& op) {
  mirror.Upload();
  GEMMD_EXPECT_CUDA(Launch(op.Map(mirror), nullptr));
  server::cpu::Run(op);
  mirror.ExpectSame();
}

TEST_F(KernelTest, CheckIndices) {
  for (const bool wrap : {false, true}) {
    for (const int reach : {kExtent - 1, kExtent + 1}) {
      Mirror mirror;
      const Layout layout = PaddedLayout(kI16, kPicks, 7, /*column_major=*/true, 1, kBatch);
      Check(mirror, ops::CheckIndices<Tensor>{
                        kExtent, wrap, mirror.Input(layout, 1, -reach, reach),
                        mirror.Output(Layout::RowMajor(kI64, kPicks, 7, kBatch)), Flag(mirror, 0)});
    }
  }
}

TEST_F(KernelTest, Gather) {
  for (const Form& form : kForms) {
    for (const int skip : {0, 1}) {
      SCOPED_TRACE(testing::Message() << "form " << &form - kForms << ", skip " << skip);
      Mirror mirror;
      Check(mirror, ops::Gather<Tensor>{{mirror.Input(form.Of(kExtent), form.skew, 1, 200)},
                                        Indices(mirror, form, ops::kNowhere),
                                        Flag(mirror, skip),
                                        mirror.Output(form.Of(kPicks), form.skew)});
    }
  }
}

TEST_F(KernelTest, GathersQuantizedRows) {
  for (const Recipe recipe : {Recipe::kBlock1d, Recipe::kMxfp4}) {
    Mirror mirror;
    const Form form = {kF32, 256, false, 0, true};
    Check(mirror,
          ops::Gather<Tensor>{NarrowLines(mirror, recipe, kExtent, form.cols, false, kBatch),
                              Indices(mirror, form, ops::kNowhere),
                              {},
                              mirror.Output(form.Of(kPicks))});
  }
}

TEST_F(KernelTest, ScatterLetsTheLastOfEqualIndicesWin) {
  for (const Form& form : kForms) {
    for (const int skip : {0, 1}) {
      SCOPED_TRACE(testing::Message() << "form " << &form - kForms << ", skip " << skip);
      Mirror mirror;
      const ops::Scatter<Tensor> op = {
          .indices = Indices(mirror, form, 0),
          .updates = mirror.Input(form.Of(kPicks), form.skew, 1, 200),
          .skip = Flag(mirror, skip),
          .winners =
              mirror.Scratch(form.whole_rows ? Layout{kI64, 1, kExtent, 1, 0, 1, 0}
                                             : Layout::RowMajor(kI64, kExtent, form.cols, kBatch)),
          .output = mirror.Output(form.Of(kExtent), form.skew)};
      Check(mirror, op);
    }
  }
}

}  // namespace
}  // namespace gemmd::kernels
