#include "tests/conformance/bad_requests/fixture.h"

#include "absl/strings/str_replace.h"

namespace gemmd::test {

void BadRequestTest::ExpectRefusals(const std::string& kind, const std::vector<BadOp>& bad_ops) {
  const std::string poison(4096, kPoison);
  const std::string raw = server().Upload(poison);
  const std::string witness = server().Upload(poison);
  const std::string described =
      Put(server(), Filled(kF32, {2, 2}, 1), {Place::kDescribed}).buffer().id();
  server().Call(Parse<v1::PublishBuffersRequest>(
      absl::Substitute("buffers {id: '$0' name: 'sealed'}", server().Upload(poison))));
  const std::vector<std::pair<std::string, std::string>> abbreviations = {
      {"$2x2", "rows: 2 cols: 2 values: [1, 2, 3, 4]"},
      {"$1x1", "rows: 1 cols: 1 values: 1"},
      {"$AB", "a {rows: 2 cols: 2 values: [1, 2, 3, 4]} b {rows: 2 cols: 2 values: [1, 2, 3, 4]}"},
      {"$F32", "type: DATA_TYPE_F32"},
      {"$E4M3", "type: DATA_TYPE_F8_E4M3"},
      {"$BOOL", "type: DATA_TYPE_BOOL"},
      {"$INDEX", "rows: 1 cols: 1 integers: 0"},
      {"$SCALED",
       "type: DATA_TYPE_F8_E4M3 rows: 2 cols: 2 data: '8888' scales {recipe: RECIPE_PER_LINE "
       "matrix {rows: 2 cols: 1 values: [1, 1]}}"},
      {"$FP4", "type: DATA_TYPE_F4_E2M1 rows: 2 cols: 2 data: '11'"},
      {"$RAW", absl::Substitute("buffer {id: '$0'}", raw)},
      {"$DESCRIBED", absl::Substitute("buffer {id: '$0'}", described)},
      {"$HUGE", "4611686018427387904"}};
  const std::string first = absl::Substitute(
      R"(gemm {$$AB output {name: 'first' buffer {id: '$0'}} pre_activation {new_buffer {}}})",
      witness);
  ASSERT_TRUE(server().AwaitQueued(0));
  // This may count a buffer that has just been deleted.
  const double buffers = server().Metric("gemmd_buffers");

  for (const BadOp& bad : bad_ops) {
    const auto request = Parse<v1::ExecuteRequest>(absl::StrReplaceAll(
        absl::Substitute("ops {$0} ops {$1 {$2}}", first, kind, bad.op), abbreviations));
    EXPECT_TRUE(Refused(server().Try(request), bad.reason,
                        absl::StrCat("ops[1].", kind, bad.field.empty() ? "" : ".", bad.field),
                        bad.words))
        << " | " << bad.op;
  }
  EXPECT_TRUE(server().AwaitQueued(0));
  EXPECT_TRUE(Eventually([&] { return server().Metric("gemmd_buffers") <= buffers; }))
      << server().InUse();
  EXPECT_TRUE(
      Right(ByteMismatch(server().Download(raw) + server().Download(witness), poison + poison)));
  Check(Plain(kRagged, {kF32, kF32, kF32}));
}

GEMMD_SERVER_SUITE(BadRequestTest);

}  // namespace gemmd::test
