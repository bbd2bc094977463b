// Which requests share a program, and what decoding costs. The conformance suite has the answers.
#include <absl/strings/str_join.h>
#include <absl/strings/substitute.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/in_process.h"

namespace gemmd::server {
namespace {

using testing::HasSubstr;

class DecodeTest : public testing::Test, protected InProcess {
 protected:
  DecodeTest() {
    for (const char* id : {"p", "q"}) Add({.id = id, .bytes = 64});
  }

  std::shared_ptr<const Decoded> Decode(std::string_view text) {
    auto request = FromText<v1::ExecuteRequest>(text);
    const std::string before = request.SerializeAsString();
    const auto bound = Bind(request);
    EXPECT_EQ(request.SerializeAsString(), before);
    EXPECT_TRUE(bound.ok()) << bound.status();
    return bound.ok() ? bound->decoded : nullptr;
  }

  static std::string Sum(std::string_view x, std::string_view y, std::string_view rest = "") {
    return absl::Substitute("ops {elementwise {function: FUNCTION_ADD x {$0 $1} y {$0 $2}}} $3",
                            "type: DATA_TYPE_U8 rows: 1 cols: 2", x, y, rest);
  }
};

TEST_F(DecodeTest, PayloadsBuffersAndRequestIdsDoNotMakeAnotherProgram) {
  const auto first = Decode(Sum("data: 'ab'", "buffer {id: 'p'}", "options {request_id: '1'}"));
  EXPECT_EQ(Decode(Sum("data: 'cd'", "buffer {id: 'q'}", "options {request_id: '22'}")), first);
  EXPECT_EQ(programs.decoded_usage().hits, 1);
}

TEST_F(DecodeTest, AnythingElseDoes) {
  Add({.id = "larger", .bytes = 65});
  Add({.id = "described",
       .bytes = 64,
       .description = {{{Layout::RowMajor(DataType::kU8, 1, 2), 0}}}});
  Add({.id = "sealed", .bytes = 64});
  const BufferStore::Publication name = {"sealed", "name"};
  size_t culprit = 0;
  ASSERT_TRUE(store.Publish(tenant, {&name, 1}, &culprit).ok());

  const std::string p = "buffer {id: 'p'}";
  std::set<std::shared_ptr<const Decoded>> seen;
  for (const std::string& text :
       {Sum(p, "data: 'ab'"), Sum("data: 'ab'", p), Sum(p, "integers: [1, 2]"),
        Sum(p, "integers: [1, 3]"), Sum(p, p), Sum(p, "buffer {id: 'q'}"),
        Sum(p, "buffer {id: 'q' offset: 1}"), Sum(p, "buffer {id: 'larger'}"),
        Sum(p, "buffer {id: 'described'}"), Sum(p, "buffer {id: 'sealed'}"),
        Sum(p, p, "options {reproducible: true}")}) {
    EXPECT_TRUE(seen.insert(Decode(text)).second) << text;
  }
}

TEST_F(DecodeTest, APayloadOfAnotherSizeIsCheckedAnew) {
  Decode(Sum("data: 'ab'", "data: 'cd'"));
  auto request = FromText<v1::ExecuteRequest>(Sum("data: 'a'", "data: 'bcd'"));
  EXPECT_THAT(Bind(request).status().message(), HasSubstr("x.data has 1 bytes"));
}

TEST_F(DecodeTest, AProgramThatLookedAtAPayloadIsNotShared) {
  const auto grouped = [&](std::string_view sizes) {
    return Decode(absl::Substitute(
        R"(ops {gemm_grouped {a {rows: 2 cols: 1 values: [1, 2]}
                              b {rows: 1 cols: 1 batch_count: 2 values: [3, 4]}
                              group_sizes {type: DATA_TYPE_U8 data: '$0'}}})",
        sizes));
  };
  EXPECT_NE(grouped("\\1\\1")->constants.back(), grouped("\\2\\0")->constants.back());
}

TEST_F(DecodeTest, AViewIsCopiedOnlyWhereItsOpCannotFollowItsStrides) {
  const auto steps = [&](std::string_view op, std::string_view view) {
    const std::string matrix =
        absl::Substitute("{type: DATA_TYPE_U8 rows: 8 cols: 8 buffer {id: 'p'} view {$0}}", view);
    const auto decoded = Decode(absl::StrCat("ops {", absl::Substitute(op, matrix), "}"));
    std::vector<std::string_view> names;
    for (const Step& step : decoded->program->flow().steps) names.push_back(NameOf(step.op));
    return absl::StrJoin(names, " ");
  };
  constexpr std::string_view kNegate = "elementwise {function: FUNCTION_NEGATE x $0}";
  constexpr std::string_view kTopK = "top_k {k: 1 input $0}";
  EXPECT_EQ(steps(kTopK, "shape: [2, 2, 4, 4]"), "top_k");
  EXPECT_EQ(steps(kTopK, "shape: [4, 8, 2] strides: [2, 8, 1]"), "top_k");
  EXPECT_EQ(steps(kTopK, "shape: [4, 4] strides: [16, 2]"), "convert top_k");
  EXPECT_EQ(steps(kNegate, "shape: [4, 4] strides: [16, 2]"), "elementwise");
  EXPECT_EQ(steps(kNegate, "shape: [2, 4, 4, 2] strides: [32, 2, 8, 1]"), "rearrange elementwise");
}

TEST_F(DecodeTest, TheScoresOfASearchOrOfAttentionNeverExistWhole) {
  Add({.id = "table", .bytes = 4 << 20});
  const auto scratch_mib = [&](std::string_view ops) {
    const auto decoded = Decode(absl::Substitute(ops, "type: DATA_TYPE_F32 buffer {id: 'table'}"));
    return backend->Compile(decoded->program->flow(), NeverInterrupt).value()->arena().bytes() >>
           20;
  };
  // 4 GiB of scores each.
  EXPECT_LT(scratch_mib(R"(
      ops {gemm {a {$0 rows: 1024 cols: 1} b {$0 rows: 1 cols: 1048576} output {name: 'dot'}}}
      ops {elementwise {function: FUNCTION_MULTIPLY x {$0 rows: 1 cols: 1048576} y {value: 'dot'}
                        output {name: 'cosine'}}}
      ops {top_k {k: 5 input {value: 'cosine'}}})"),
            130);
  EXPECT_LT(scratch_mib(R"(
      ops {attention {query {$0 rows: 32768 cols: 1} key {$0 rows: 32768 cols: 1}
                      value {$0 rows: 32768 cols: 1}}})"),
            66);
}

TEST_F(DecodeTest, ACheckThatFailsInOneRoundFailsTheRun) {
  // The index is out of range in the first round alone.
  Add({.id = "index", .bytes = 1})->data()[0] = std::byte{2};
  auto request = FromText<v1::ExecuteRequest>(absl::Substitute(
      R"(ops {gather {input {rows: 2 cols: 1 values: [1, 2]} indices {$0} axis: AXIS_ROWS}}
         ops {elementwise {function: FUNCTION_XOR x {$0} y {$0} output {buffer {id: 'index'}}}})",
      "type: DATA_TYPE_U8 rows: 1 cols: 1 buffer {id: 'index'}"));
  const Programs::Bound bound = Bind(request).value();
  const Program& program = *bound.decoded->program;
  for (const Reason reason : {Reason::kDeviceCheck, Reason::kNone}) {
    Bindings bindings = bound.bindings();
    bindings.repeat = 2;
    ASSERT_TRUE(RunOnce(*backend, *lane, program.flow(), bindings).ok());
    EXPECT_EQ(ReasonOf(program.CheckResults(bindings)), reason);
  }
}

TEST_F(DecodeTest, TheOverlapCheckHasOneBudgetForAllOps) {
  Add({.id = "wide", .bytes = 8 << 20});
  // Its members interleave in half a million pieces.
  const auto op = FromText<v1::Op>(R"(
      convert {input {type: DATA_TYPE_U8 rows: 700 cols: 1 batch_count: 700 batch_stride: 0
                      buffer {id: 'wide' offset: 8000000}}
               output {leading_dimension: 701 batch_stride: 702 buffer {id: 'wide'}}})");
  v1::ExecuteRequest request;
  *request.add_ops() = op;
  EXPECT_TRUE(Bind(request).ok());
  for (int i = 0; i < 100; ++i) *request.add_ops() = op;
  const absl::Status status = Bind(request).status();
  EXPECT_EQ(ReasonOf(status), Reason::kLimitExceeded);
  EXPECT_THAT(status.message(), HasSubstr("ops[17].convert.output interleaves"));
}

TEST_F(DecodeTest, CanBeInterruptedAndHoldsNoLockMeanwhile) {
  auto request = FromText<v1::ExecuteRequest>("ops {gemm_array {}}");
  const auto problem = FromText<v1::GemmProblem>(
      "a {type: DATA_TYPE_F32 rows: 1 cols: 1 buffer {id: 'p'}} b {rows: 1 cols: 1 values: 1}");
  for (int i = 0; i < 1000; ++i)
    *request.mutable_ops(0)->mutable_gemm_array()->add_problems() = problem;
  int checks = 0;
  const auto interrupt = [&] {
    if (++checks == 1) return absl::OkStatus();
    EXPECT_TRUE(store.Delete(tenant, {"q"}).ok());
    return absl::CancelledError();
  };
  EXPECT_TRUE(absl::IsCancelled(Bind(request, interrupt).status()));
}

// The server sends the one in place of the other.
TEST(ResponseTest, ThoseOfPreparedAndOrdinaryProgramsHaveTheSameFields) {
  const auto& prepared = *v1::RunProgramResponse::descriptor();
  const auto& ordinary = *v1::ExecuteResponse::descriptor();
  ASSERT_EQ(prepared.field_count(), ordinary.field_count());
  for (int i = 0; i < prepared.field_count(); ++i)
    EXPECT_EQ(prepared.field(i)->DebugString(), ordinary.field(i)->DebugString());
}

}  // namespace
}  // namespace gemmd::server
