// Valid programs with a few sizes, strides, offsets and types changed at random. Whatever comes of
// that, the server must run or refuse it promptly, and stay inside the buffers that it names.
#include "absl/strings/str_replace.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// `$IN` and `$DST` are buffers of 64 KiB, and `$SIZES` holds small I64.
constexpr const char* kPrograms[] = {
    R"(ops {gemm {a {type: DATA_TYPE_F16 rows: 32 cols: 32 $IN window {}}
                  b {type: DATA_TYPE_F16 rows: 32 cols: 32 $IN} beta {real: 1}
                  c {type: DATA_TYPE_F16 rows: 32 cols: 32 $DST} output {$DST} pre_activation {}}})",
    R"(ops {gemm_strided_batched {batch_count: 2 a {type: DATA_TYPE_I8 rows: 2 cols: 128 $IN}
                  b {type: DATA_TYPE_I8 rows: 128 cols: 2 $IN} output {$DST}
                  bias {type: DATA_TYPE_I8 rows: 1 cols: 2 $IN}}})",
    R"(ops {gemm_array {quantization {recipe: RECIPE_MXFP8}
         problems {a {rows: 1 cols: 2 values: [1, 2]} b {rows: 2 cols: 1 values: [1, 2]} amax {}}
         problems {a {type: DATA_TYPE_F64 rows: 2 cols: 2 $IN}
                   b {type: DATA_TYPE_F64 rows: 2 cols: 2 $IN} output {$DST}}}})",
    R"(ops {gemm {a {type: DATA_TYPE_F8_E4M3 rows: 128 cols: 128 $IN window {}
                     scales {recipe: RECIPE_BLOCK_1D matrix {$IN} multiplier {$IN}}}
                  b {type: DATA_TYPE_F8_E4M3 rows: 128 cols: 128 $IN
                     scales {recipe: RECIPE_BLOCK_2D matrix {$IN}}}
                  transpose_b: TRANSPOSE_TRANSPOSE output {name: 'scores'}}}
       ops {top_k {input {value: 'scores'} k: 2 indices {$DST}}})",
    R"(ops {quantize {input {type: DATA_TYPE_F32 rows: 32 cols: 32 $IN} amax {}
                      quantization {recipe: RECIPE_NVFP4} output {name: 'q' $DST}}}
       ops {dequantize {input {value: 'q' window {}} output {name: 'x'}}}
       ops {convert {input {value: 'x'} output {$DST}}})",
    R"(ops {elementwise {function: FUNCTION_ADD x {type: DATA_TYPE_F32 rows: 2 cols: 32 $IN}
                         y {type: DATA_TYPE_F32 rows: 1 cols: 32 $IN} output {name: 'x'}}}
       ops {add_rms_norm {x {value: 'x'} residual {value: 'x'} output {$DST} sum {}}})",
    R"(ops {swizzle_scales {recipe: RECIPE_MXFP8
                            tensors {rows: 128 cols: 128 scales {$IN} output {name: 's'}}}}
       ops {unswizzle_scales {recipe: RECIPE_MXFP8
                              tensors {rows: 128 cols: 128 scales {value: 's'} output {$DST}}}})",
    R"(ops {swizzle_scales {recipe: RECIPE_NVFP4
              group {count: 2 rows: 32 cols: 32 scales {$IN} output {$DST}}}})",
    R"(ops {block_scales_to_mxfp8 {recipe: RECIPE_BLOCK_1D
              group {count: 2 rows: 128 cols: 128 member_rows {$SIZES}
                     scales {rows: 1 cols: 128 $IN} output {$DST}}}})"};

constexpr int64_t kNumbers[] = {0,
                                0,
                                1,
                                1,
                                2,
                                2,
                                3,
                                4,
                                8,
                                16,
                                31,
                                32,
                                33,
                                127,
                                128,
                                129,
                                4096,
                                65'520,
                                65'536,
                                -1,
                                int64_t{1} << 31,
                                int64_t{1} << 40,
                                int64_t{1} << 49,
                                int64_t{1} << 62};

// The integer and enum fields, set or not, of `message` and of the messages that are set in it.
void FindFields(Message& message, std::vector<std::pair<Message*, const FieldDescriptor*>>& found) {
  const auto& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (field->message_type() == nullptr) {
      const bool number =
          field->type() == FieldDescriptor::TYPE_INT64 || field->enum_type() != nullptr;
      if (number && !field->is_repeated()) found.emplace_back(&message, field);
    } else if (field->is_repeated()) {
      for (int j = 0; j < reflection.FieldSize(message, field); ++j) {
        FindFields(*reflection.MutableRepeatedMessage(&message, field, j), found);
      }
    } else if (reflection.HasField(message, field)) {
      FindFields(*reflection.MutableMessage(&message, field), found);
    }
  }
}

void Mutate(Message& request, Rng& rng) {
  std::vector<std::pair<Message*, const FieldDescriptor*>> fields;
  FindFields(request, fields);
  const auto [message, field] = fields[rng() % fields.size()];
  if (const auto* type = field->enum_type()) {
    message->GetReflection()->SetEnumValue(message, field,
                                           Between(0, type->value_count() - 1, rng));
  } else {
    message->GetReflection()->SetInt64(message, field, kNumbers[rng() % std::size(kNumbers)]);
  }
}

class MutatedRequestTest : public ServerTest {};
GEMMD_SERVER_SUITE(MutatedRequestTest);

TEST_P(MutatedRequestTest, AreRunOrRefused) {
  constexpr int kRounds = 500;
  // The limit keeps what is accepted small.
  const TestServer& limited = server({"--max_run_time=2ms"});
  const std::string bytes = Pack(Random(kU8, {1, 65'536}, Values::kFull, rng_));
  const std::string before = limited.Upload(bytes);
  const std::string out = limited.Upload(bytes);
  const std::string in = limited.Upload(bytes);
  const std::string sizes = limited.Upload(Pack(Filled(kI64, {1, 16}, 8)));
  const auto buffer = [](const std::string& id) { return "buffer {id: '" + id + "'}"; };

  for (const char* text : kPrograms) {
    const auto valid = Parse<v1::ExecuteRequest>(absl::StrReplaceAll(
        text, {{"$IN", buffer(in)}, {"$DST", buffer(out)}, {"$SIZES", buffer(sizes)}}));
    limited.Call(valid);
    int ran = 0;
    for (int round = 0; round < kRounds; ++round) {
      v1::ExecuteRequest request = valid;
      for (int changes = round % 4; changes >= 0; --changes) Mutate(request, rng_);
      const Outcome outcome = limited.Start(request, absl::Seconds(10)).Wait();
      ASSERT_TRUE(outcome.ok() || (outcome.reason != v1::ERROR_REASON_UNSPECIFIED &&
                                   outcome.reason != v1::ERROR_REASON_EXECUTION_FAILED))
          << outcome.ToString() << " | " << Brief(request);
      ran += outcome.ok();
    }
    EXPECT_GT(ran, kRounds / 20) << text;
  }
  EXPECT_TRUE(Right(ByteMismatch(limited.Download(before) + limited.Download(in), bytes + bytes)));
}

}  // namespace
}  // namespace gemmd::test
