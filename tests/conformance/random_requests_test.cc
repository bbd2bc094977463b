// Properties that hold for random requests, valid and nearly valid. The seed is the suite's.
#include "absl/strings/str_replace.h"
#include "tests/reference/arrays.h"
#include "tests/support/mutation.h"
#include "tests/support/random_cases.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

class RandomRequestTest : public ServerTest {};
GEMMD_SERVER_SUITE(RandomRequestTest);

bool IsRefusal(const Outcome& outcome) {
  return outcome.reason != v1::ERROR_REASON_UNSPECIFIED &&
         outcome.reason != v1::ERROR_REASON_EXECUTION_FAILED &&
         outcome.reason != v1::ERROR_REASON_DEVICE_FAILED;
}

TEST_P(RandomRequestTest, ValidProductsAreRight) {
  for (int round = 0; round < 400; ++round) Check(RandomGemmCase(rng_));
}

TEST_P(RandomRequestTest, ValidGroupedProductsAreRight) {
  for (int round = 0; round < 200; ++round) {
    Case("grouped product", [&] {
      EXPECT_TRUE(Right(GroupedProduct(server(), RandomGroupedCase(rng_), rng_).Run()));
    });
  }
}

// What is wrong with the result of a product of small integers, going by the request alone; or "".
// `after` holds the whole of D's buffer, which was poison.
std::string MismatchWithRequest(const Client& client, const v1::GemmRequest& request,
                                const v1::Matrix& reply, const std::string& after) {
  const auto factor = [&](const v1::Matrix& matrix, v1::Transpose transpose) {
    const bool turned =
        transpose == v1::TRANSPOSE_TRANSPOSE || transpose == v1::TRANSPOSE_CONJUGATE_TRANSPOSE;
    return turned ? Transposed(Read(client, matrix)) : Read(client, matrix);
  };
  int64_t written = 0;
  for (int64_t i = 0; Bytes(reply.type(), i) < std::ssize(after); ++i)
    written += !std::isnan(Load(reply.type(), after, i).real());
  if (reply.rows() == 0 || reply.cols() == 0 || reply.batch_count() == 0)
    return written == 0 ? "" : "an empty result was written";

  const Dense d = Read(client, reply);
  if (written != d.shape.size()) return absl::StrCat(written, " elements were written");
  const Dense a = factor(request.a(), request.transpose_a());
  const Dense b = factor(request.b(), request.transpose_b());
  if (a.shape.cols != b.shape.rows) return "the shapes do not match";
  const Dense product = Multiply({.a = a, .b = b, .result = d.type}).values;
  const Dense bias = Read(client, request.bias());
  Shape shape = product.shape;
  shape.batch = std::max(shape.batch, bias.shape.batch);
  return Mismatch(d, Exact(d.type, shape, [&](At at) { return product[at] + bias[at]; }));
}

// The operands lie in a buffer full of small integers, so whatever geometry the server accepts has
// an exact answer.
TEST_P(RandomRequestTest, MutatedGeometryIsRightOrRefused) {
  constexpr int kRounds = 400;
  constexpr std::string_view kGeometry[] = {
      "rows",        "cols",         "row",    "col",         "order",      "leading_dimension",
      "batch_count", "batch_stride", "offset", "transpose_a", "transpose_b"};
  for (const Type type : {kBf16, kF32, kF64}) {
    const std::string in =
        server().Upload(Pack(Random(type, {1, 160}, Values::kSmallIntegers, rng_)));
    const std::string poison(Bytes(type, 160), kPoison);
    const std::string out = server().Upload(poison);
    const auto valid = Parse<v1::GemmRequest>(absl::Substitute(
        R"(a {$0 rows: 9 cols: 8 window {row: 1}} b {$0 rows: 8 cols: 8 batch_count: 2}
           bias {$0 rows: 1 cols: 8} output {buffer {id: '$1'}})",
        absl::Substitute("type: $0 buffer {id: '$1'}", v1::DataType_Name(type), in), out));
    int ran = 0;
    for (int round = 0; round < kRounds; ++round) {
      v1::GemmRequest request = valid;
      for (int changes = round % 3; changes >= 0; --changes) Mutate(request, rng_, kGeometry);
      const Reply<v1::GemmResponse> reply = server().Try(request);
      const std::string after = server().Download(out);
      if (reply.ok()) {
        ASSERT_TRUE(Right(MismatchWithRequest(server(), request, reply.response.d(), after)))
            << " | " << Brief(request);
        server().Write(out, poison);
        ++ran;
      } else {
        ASSERT_TRUE(IsRefusal(reply) && after == poison)
            << reply.ToString() << " | " << Brief(request);
      }
    }
    EXPECT_GT(ran, kRounds / 10);
    EXPECT_LT(ran, kRounds * 9 / 10);
  }
}

// The cache must tell views apart, and a view that is accepted must stay inside its matrix.
TEST_P(RandomRequestTest, MutatedViewsAreRightOrRefused) {
  constexpr int kRounds = 600;
  const TestServer& limited = server({"--max_run_time=2ms", "--max_message_bytes=16384"});
  const Dense stored = Random(kI16, {10, 12}, Values::kFull, rng_);
  auto valid = Parse<v1::ExecuteRequest>(
      "ops {convert {input {window {row: 1} view {shape: [2, -1, 3, 2] strides: [3, 24, 1, 12] "
      "offset: 1}}}}");
  valid.mutable_ops(0)->mutable_convert()->mutable_input()->MergeFrom(
      Put(limited, stored, kResident));
  constexpr std::string_view kGeometry[] = {"shape", "strides", "row", "col", "offset"};
  int ran = 0;
  for (int round = 0; round < kRounds; ++round) {
    v1::ExecuteRequest request = valid;
    v1::Matrix& input = *request.mutable_ops(0)->mutable_convert()->mutable_input();
    for (int changes = round % 3; changes >= 0; --changes) Mutate(input, rng_, kGeometry);
    const Reply<v1::ExecuteResponse> reply = limited.Try(request);
    ASSERT_TRUE(reply.ok() || IsRefusal(reply)) << reply.ToString() << " | " << Brief(request);
    if (!reply.ok()) continue;
    const v1::Matrix& output = reply.response.results(0).convert().output();
    // An empty array may have more rows than any loop could count.
    if (output.data().empty()) continue;
    ASSERT_TRUE(Right(Mismatch(Read(limited, output), Through(input.view(), Read(limited, input)))))
        << " | " << Brief(request);
    ++ran;
  }
  EXPECT_GT(ran, kRounds / 10);
  EXPECT_LT(ran, kRounds * 9 / 10);
}

// The first call leaves its program in the cache, where no changed one may find it.
TEST_P(RandomRequestTest, MutatedCallsOfAPreparedProgramAreRightOrRefused) {
  constexpr int kRounds = 600;
  const std::string in =
      server().Upload(Pack(Random(kF32, {1, 160}, Values::kSmallIntegers, rng_)));
  auto valid = Parse<v1::RunProgramRequest>(absl::Substitute(
      "inputs {$0 rows: 9 cols: 8 window {row: 1}} inputs {type: DATA_TYPE_F32 rows: 8 cols: 2}",
      "type: DATA_TYPE_F32 buffer {id: '" + in + "'}"));
  valid.mutable_inputs(1)->set_data(Pack(Random(kF32, {8, 2}, Values::kSmallIntegers, rng_)));
  valid.set_handle(server()
                       .Call(Parse<v1::PrepareProgramRequest>(R"(
      inputs {name: 'a' type: DATA_TYPE_F32 cols: 8 open_rows: true}
      inputs {name: 'b' type: DATA_TYPE_F32 rows: 8 cols: 2}
      ops {gemm {a {value: 'a'} b {value: 'b'}}})"))
                       .handle());
  constexpr std::string_view kGeometry[] = {"row",    "order", "leading_dimension",
                                            "offset", "type",  "batch_count"};
  int ran = 0;
  for (int round = 0; round < kRounds; ++round) {
    v1::RunProgramRequest run = valid;
    for (int changes = round % 3; changes > 0; --changes) Mutate(run, rng_, kGeometry);
    const Reply<v1::RunProgramResponse> reply = server().Try(run);
    ASSERT_TRUE(reply.ok() || IsRefusal(reply)) << reply.ToString() << " | " << Brief(run);
    if (!reply.ok()) continue;
    v1::GemmRequest ordinary;
    *ordinary.mutable_a() = run.inputs(0);
    *ordinary.mutable_b() = run.inputs(1);
    for (v1::Matrix* matrix : {ordinary.mutable_a(), ordinary.mutable_b()})
      matrix->set_type(v1::DATA_TYPE_F32);
    const Dense want = Read(server(), server().Call(ordinary).d());
    ASSERT_TRUE(Right(Mismatch(Read(server(), reply.response.results(0).gemm().d()),
                               Exact(kF32, want.shape, [&](At at) { return want[at]; }))))
        << " | " << Brief(run);
    ++ran;
  }
  EXPECT_GT(ran, kRounds * 2 / 5);
  EXPECT_LT(ran, kRounds * 9 / 10);
}

// Whatever comes of changing a few fields, the server must run or refuse it promptly, and stay
// inside the buffers that it names.
TEST_P(RandomRequestTest, MutatedProgramsAreRunOrRefused) {
  constexpr int kRounds = 500;
  // The limit keeps what is accepted small.
  const TestServer& limited = server({"--max_run_time=2ms"});
  const std::string bytes = Pack(Random(kU8, {1, 65'536}, Values::kFull, rng_));
  const std::string before = limited.Upload(bytes);
  const std::string out = limited.Upload(bytes);
  const std::string in = limited.Upload(bytes);
  const std::string sizes = limited.Upload(Pack(Filled(kI64, {1, 16}, 8)));
  const auto buffer = [](const std::string& id) { return "buffer {id: '" + id + "'}"; };

  for (const std::string_view text : SamplePrograms()) {
    const auto valid = Parse<v1::ExecuteRequest>(absl::StrReplaceAll(
        text, {{"$IN", buffer(in)}, {"$DST", buffer(out)}, {"$SIZES", buffer(sizes)}}));
    limited.Call(valid);
    int ran = 0;
    for (int round = 0; round < kRounds; ++round) {
      v1::ExecuteRequest request = valid;
      for (int changes = round % 4; changes >= 0; --changes) Mutate(request, rng_);
      const Outcome outcome = limited.Start(request, absl::Seconds(10)).Wait();
      ASSERT_TRUE(outcome.ok() || IsRefusal(outcome))
          << outcome.ToString() << " | " << Brief(request);
      ran += outcome.ok();
    }
    EXPECT_GT(ran, kRounds / 20) << text;
  }
  EXPECT_TRUE(Right(ByteMismatch(limited.Download(before) + limited.Download(in), bytes + bytes)));
}

}  // namespace
}  // namespace gemmd::test
