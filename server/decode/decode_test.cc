// Which requests share a program, and what decoding costs. The conformance suite has the answers.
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
