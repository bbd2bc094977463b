#include "server/batching/merger.h"

#include <deque>

#include <absl/strings/substitute.h>
#include <gtest/gtest.h>

#include "tests/planned/leftovers.h"
#include "tests/support/in_process.h"

namespace gemmd::server {
namespace {

class MergerTest : public testing::Test, protected InProcess {
 protected:
  struct Call {
    std::shared_ptr<const Program> program;
    Bindings bindings;
  };

  MergerTest() {
    for (const char* id : {"w", "v"})
      std::memcpy(Add({.id = id, .bytes = 4})->data(), std::array<char, 4>{1, 2, 3, 4}.data(), 4);
  }

  Call& Decode(std::string_view text) {
    auto request = FromText<v1::ExecuteRequest>(text);
    const Programs::Bound bound = Bind(request).value();
    return calls_.emplace_back(bound.decoded->program, bound.bindings());
  }

  // `rows` rows of two bytes times the 2 x 2 weights, and then `more` ops on the result.
  Call& Rows(int rows, std::string_view weights = "w", std::string_view more = "") {
    std::string data(2 * rows, '\0');
    for (char& byte : data) byte = static_cast<char>('a' + next_byte_++ % 26);
    return Decode(absl::Substitute(
        R"(ops {gemm {a {type: DATA_TYPE_U8 rows: $0 cols: 2 data: '$1'}
                      b {type: DATA_TYPE_U8 rows: 2 cols: 2 buffer {id: '$2'}}
                      output {name: 'd' reply: ENCODING_DATA}}} $3)",
        rows, data, weights, more));
  }

  static bool Can(Merging merging, const Call& a, const Call& b) {
    return CanMerge(merging, *a.program, a.bindings, *b.program, b.bindings);
  }

  void Run(const Program& program, Bindings& bindings) {
    Dataflow flow = program.flow();
    AddLeftovers('\xFF', flow);
    ASSERT_TRUE(RunOnce(*backend, *lane, flow, bindings).ok());
  }

  // Runs all calls so far as one, and compares each one's results with those that it gets alone.
  std::shared_ptr<const Program> ExpectSameAsAlone(Merging merging) {
    std::vector<Invocation> members;
    for (Call& call : calls_) {
      EXPECT_TRUE(Can(merging, calls_[0], call));
      members.push_back({call.program.get(), &call.bindings});
    }
    MergedCall merged = merger_.Merge(merging, members);
    Run(*merged.program, merged.bindings);
    Merger::Distribute(merging, merged, members);
    for (Call& call : std::exchange(calls_, {})) {
      Bindings alone = call.bindings;
      Run(*call.program, alone);
      EXPECT_EQ(call.bindings.results, alone.results);
    }
    return merged.program;
  }

 private:
  Merger merger_{backend->info().speeds};
  std::deque<Call> calls_;
  int next_byte_ = 0;
};

TEST_F(MergerTest, StacksOfAboutOneSizeShareAProgram) {
  for (const int rows : {1, 30, 2}) Rows(rows);
  const auto first = ExpectSameAsAlone(Merging::kStackRows);
  for (const int rows : {7, 29}) Rows(rows);
  EXPECT_EQ(ExpectSameAsAlone(Merging::kStackRows), first);
  for (const int rows : {7, 30}) Rows(rows);
  EXPECT_NE(ExpectSameAsAlone(Merging::kStackRows), first);
}

TEST_F(MergerTest, StacksEqualShapesAsAPaddedBatch) {
  for (int i = 0; i < 17; ++i) Rows(3);
  const auto merged = ExpectSameAsAlone(Merging::kStackBatch);
  EXPECT_EQ(std::get<Gemm>(merged->flow().steps[0].op).products[0].batch(), 18);
}

TEST_F(MergerTest, JoinsListsOnAnyBuffers) {
  Rows(1, "w");
  Rows(4, "v");
  Rows(2, "w");
  ExpectSameAsAlone(Merging::kJoinLists);
}

TEST_F(MergerTest, StacksOnlyOnTheSameBuffersAndWithoutRepeats) {
  EXPECT_FALSE(Can(Merging::kStackRows, Rows(1, "w"), Rows(1, "v")));
  Call& repeated = Rows(1);
  repeated.bindings.repeat = 2;
  for (const Merging merging : kMergings) EXPECT_FALSE(Can(merging, Rows(1), repeated));
}

TEST_F(MergerTest, AnOpMergesOnlyInTheWaysThatItDeclares) {
  const auto ways = [&](std::string_view op) {
    const Call& call = Rows(2, "w", absl::StrCat("ops {", op, "}"));
    return std::pair(Can(Merging::kStackRows, call, call), Can(Merging::kStackBatch, call, call));
  };
  EXPECT_EQ(ways("top_k {input {value: 'd'} k: 1}"), std::pair(true, true));
  EXPECT_EQ(ways("reduce {input {value: 'd'} reduction: REDUCTION_SUM axis: AXIS_COLUMNS}"),
            std::pair(true, true));
  // These would reach from one caller's rows into the next one's.
  EXPECT_EQ(ways("reduce {input {value: 'd'} reduction: REDUCTION_SUM axis: AXIS_ROWS}"),
            std::pair(false, true));
  EXPECT_EQ(ways("convert {input {value: 'd' view {shape: [2, 2] strides: [1, 2]}}}"),
            std::pair(false, true));
  EXPECT_EQ(
      ways(
          "gather {input {value: 'd'} indices {rows: 2 cols: 1 integers: [1, 0]} axis: AXIS_ROWS}"),
      std::pair(false, false));
  // One scale would cover the rows of all callers.
  EXPECT_EQ(ways("quantize {input {value: 'd'} quantization {recipe: RECIPE_PER_TENSOR}}"),
            std::pair(false, true));
  EXPECT_EQ(
      ways(
          "convert {input {value: 'd'} output {order: ORDER_ROW_MAJOR_INTERLEAVED interleave: 2}}"),
      std::pair(false, false));
}

TEST(PaddedStackSizeTest, AddsAtMostAnEighth) {
  std::set<int64_t> sizes;
  for (int64_t size = 1; size <= 1024; ++size) {
    const int64_t padded = *sizes.insert(PaddedStackSize(size)).first;
    EXPECT_TRUE(padded >= size && 8 * padded <= 9 * size) << size;
  }
  EXPECT_EQ(sizes.size(), 64);
}

}  // namespace
}  // namespace gemmd::server
