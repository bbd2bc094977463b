// Every refusal has its code and reason, names the field, and changes nothing.
#include "absl/strings/str_replace.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

struct BadOp {
  std::string op;  // Text, with the abbreviations that SetUp defines.
  std::string field;
  std::vector<std::string> words;
  v1::ErrorReason reason = v1::ERROR_REASON_INVALID_FIELD;
};

constexpr v1::ErrorReason kOutOfBounds = v1::ERROR_REASON_OUT_OF_BOUNDS;

class BadRequestTest : public ServerTest {
 protected:
  // Sends each as the op of this `kind` in a program whose first op would write a buffer and make
  // another.
  void ExpectRefusals(const std::string& kind, const std::vector<BadOp>& bad_ops) {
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
        {"$AB",
         "a {rows: 2 cols: 2 values: [1, 2, 3, 4]} b {rows: 2 cols: 2 values: [1, 2, 3, 4]}"},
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
};
GEMMD_SERVER_SUITE(BadRequestTest);

TEST_P(BadRequestTest, Matrices) {
  const std::string sixty(60, 'x');
  ExpectRefusals(
      "convert",
      {
          {"", "input"},
          {"input {rows: 2 cols: 2 $F32}", "input"},
          {"input {rows: 2 cols: 2 $RAW}", "input.type"},
          {"input {$2x2 type: 99}", "input.type", {"99"}},
          {"input {$2x2 order: 7}", "input.order", {"7"}},
          {"input {$2x2 $RAW}", "input"},
          {"input {$F32 rows: -1 cols: 2 $RAW}", "input.rows", {"-1"}},
          {"input {$F32 rows: 2 cols: -1 $RAW}", "input.cols", {"-1"}},
          {"input {$F32 rows: 4 cols: 4 data: '" + sixty + "'}", "input.data", {"60", "64"}},
          {"input {$F32 rows: 4 cols: 4 data: '" + sixty + "12345678'}",
           "input.data",
           {"68", "64"}},
          {"input {$2x2 rows: 3}", "input.values", {"4", "6"}},
          {"input {$2x2 type: DATA_TYPE_C64}", "input.values"},
          {"input {rows: 1 cols: 1 type: DATA_TYPE_I8 values: 128}", "input.values", {"128"}},
          {"input {rows: 1 cols: 1 type: DATA_TYPE_I32 values: 0.5}", "input.values", {"0.5"}},
          {"input {rows: 1 cols: 1 type: DATA_TYPE_I64 values: nan}", "input.values"},
          {"input {rows: 1 cols: 1 type: DATA_TYPE_U8 integers: -1}", "input.integers", {"-1"}},
          {"input {$F32 rows: 2 cols: 8 leading_dimension: 7 $RAW}",
           "input.leading_dimension",
           {"7", "8"}},
          {"input {$F32 rows: 2 cols: 8 leading_dimension: -8 $RAW}", "input.leading_dimension"},
          {"input {$F32 rows: 2 cols: 2 batch_count: 2 batch_stride: -4 $RAW}",
           "input.batch_stride"},
          {"input {$F32 rows: 2 cols: 2 batch_count: -1 $RAW}", "input.batch_count"},
          {"input {$F32 rows: $HUGE cols: $HUGE $RAW}", "input"},
          {"input {$F32 rows: 5 cols: 1 leading_dimension: $HUGE $RAW}", "input"},
          {"input {$F32 rows: 1 cols: 1 batch_count: 5 batch_stride: $HUGE $RAW}", "input"},
          {"input {type: DATA_TYPE_F4_E2M1 rows: 2 cols: 3 $RAW}", "input"},
          {"input {type: DATA_TYPE_F4_E2M1 rows: 2 cols: 4 window {col: 1 cols: 2} $RAW}",
           "input.window"},
          {"input {$F32 rows: 1 cols: 1 $RAW buffer {offset: 2}}", "input.buffer.offset"},
          {"input {$F32 rows: 1 cols: 1 $RAW buffer {offset: -4}}",
           "input.buffer",
           {"-4"},
           kOutOfBounds},
          {"input {$F32 rows: 32 cols: 32 $RAW buffer {offset: 4}}",
           "input",
           {"4096"},
           kOutOfBounds},
          {"input {$F32 rows: 65536 cols: 65536 $RAW}", "input", {"4096"}, kOutOfBounds},
          {"input {$F32 rows: 2 cols: 2 $RAW buffer {offset: 9223372036854775800}}",
           "input",
           {},
           kOutOfBounds},
          {"input {$F32 rows: 1 cols: 1 buffer {name: 'unknown'}}",
           "input.buffer",
           {"unknown"},
           kNotFound},
          {"input {$2x2 window {row: 1 rows: 2}}", "input.window", {}, kOutOfBounds},
          {"input {$2x2 window {col: 3}}", "input.window", {}, kOutOfBounds},
          {"input {$2x2 window {row: $HUGE rows: $HUGE}}", "input.window", {}, kOutOfBounds},
          {"input {value: 'unknown'}", "input.value", {"unknown"}},
          {"input {value: 'own'} output {name: 'own'}", "input.value"},
          {"input {value: 'first' rows: 3}", "input.rows", {"3", "2"}},
          {"input {$DESCRIBED type: DATA_TYPE_F16}", "input.type"},
          {"input {$DESCRIBED cols: 1}", "input.cols"},
          {"input {$DESCRIBED order: ORDER_COLUMN_MAJOR}", "input.order"},
          {"input {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} output {$F32}", "output.type"},
          {"input {$2x2} output {type: DATA_TYPE_F8_E8M0}", "output.type"},
      });
}

TEST_P(BadRequestTest, Outputs) {
  ExpectRefusals(
      "convert",
      {
          {"input {$2x2} output {name: 'first'}", "output.name", {"first"}},
          {"input {$2x2} output {name: '" + std::string(256, 'x') + "'}", "output.name"},
          {"input {$2x2} output {leading_dimension: 1}", "output.leading_dimension"},
          {"input {$2x2} output {leading_dimension: $HUGE}", "output"},
          {"input {$2x2} output {window {rows: 2}}", "output.window"},
          {"input {$2x2} output {reply: 9}", "output.reply"},
          {"input {$2x2} output {new_buffer {lease {seconds: -1}}}", "output.new_buffer.lease"},
          {"input {$2x2} output {$RAW buffer {offset: 4072}}", "output", {"4096"}, kOutOfBounds},
          {"input {$2x2} output {buffer {name: 'sealed'}}",
           "output.buffer",
           {},
           v1::ERROR_REASON_BUFFER_SEALED},
          {"input {$1x1} output {$DESCRIBED}", "output"},
          {"input {$2x2} output {$DESCRIBED type: DATA_TYPE_F16}", "output.type"},
          {"input {$2x2} output {$DESCRIBED window {row: 1 rows: 2}}",
           "output.window",
           {},
           kOutOfBounds},
          {"input {$F32 rows: 2 cols: 2 $RAW} output {$RAW buffer {offset: 12}}",
           "output",
           {"overlap"}},
          {"input {$F32 rows: 2 cols: 2 $RAW} transpose: TRANSPOSE_TRANSPOSE output {$RAW}",
           "output",
           {"overlap"}},
      });
}

TEST_P(BadRequestTest, Products) {
  const std::string integers = "a {rows: 1 cols: 1 integers: 1} b {rows: 1 cols: 1 integers: 1} ";
  const std::string complex = "a {type: DATA_TYPE_C64 rows: 1 cols: 1 values: [1, 2]} b {$1x1} ";
  const std::string resident = "{type: DATA_TYPE_F64 rows: 2 cols: 2 $RAW} ";
  ExpectRefusals(
      "gemm", {
                  {"b {$2x2}", "a"},
                  {"a {$2x2}", "b"},
                  {"a {$F32 rows: 1 cols: 128 $RAW} b {$F32 rows: 96 cols: 1 $RAW}",
                   "b.rows",
                   {"96", "128"}},
                  {"$AB transpose_a: 9", "transpose_a"},
                  {"$AB activation: 9", "activation"},
                  {"$AB precision: 9", "precision"},
                  {"$AB beta {real: 1}", "c"},
                  {"$AB beta {real: 1} c {rows: 1 cols: 2 values: [1, 2]}", "c"},
                  {"$AB bias {$2x2}", "bias"},
                  {"$AB bias {rows: 1 cols: 3 values: [1, 2, 3]}", "bias"},
                  {"$AB alpha {complex {imag: 1}}", "alpha"},
                  {"$AB alpha {matrix {$2x2}}", "alpha"},
                  {"$AB output {$E4M3}", "output"},
                  {"$AB amax {}", "amax"},
                  {"$AB quantization {}", "quantization.recipe"},
                  {"$AB options {reproducible: true}", "options"},
                  {integers + "alpha {real: 0.5}", "alpha"},
                  {integers + "activation: ACTIVATION_SILU", "activation"},
                  {complex + "activation: ACTIVATION_RELU", "activation"},
                  {complex + "output {$F32}", "output"},
                  {"a " + resident + "b {$2x2} output {$RAW}", "output", {"overlap"}},
                  {"$AB beta {real: 1} c " + resident + "output {$RAW buffer {offset: 8}}",
                   "output",
                   {"overlap"}},
                  {"$AB beta {real: 1} c " + resident + "output {$RAW order: ORDER_COLUMN_MAJOR}",
                   "output",
                   {"overlap"}},
                  {"$AB output {$RAW} pre_activation {$RAW}", "", {"overlap"}},
              });
}

TEST_P(BadRequestTest, StridedBatches) {
  const std::string three = "{$F32 rows: 2 cols: 2 batch_count: 3 $RAW} ";
  ExpectRefusals(
      "gemm_strided_batched",
      {
          {"$AB batch_count: -1", "batch_count"},
          {"$AB batch_count: 2", "a.values"},
          {"a " + three + "b {$F32 rows: 2 cols: 2 batch_count: 2 $RAW}", "b", {"2", "3"}},
          {"a " + three + "b " + three + "output {batch_stride: 0}", "output"},
          {"a " + three + "b " + three + "output {batch_stride: 3}", "output"},
          {"batch_count: 5 a {$F32 rows: 1 cols: 1 batch_stride: $HUGE $RAW} b {$1x1 batch_stride: "
           "0}",
           "a"},
      });
}

TEST_P(BadRequestTest, Lists) {
  ExpectRefusals(
      "gemm_array",
      {
          {"problems {$AB} problems {a {$2x2} b {$1x1}}", "problems[1].b"},
          {"problems {$AB} problems {$AB a {$F32}}", "problems[1]"},
          {"problems {$AB} problems {$AB output {$F32}}", "problems[1]"},
          {"problems {$AB output {$RAW}} problems {$AB output {$RAW buffer {offset: 24}}}",
           "problems[",
           {"overlap"}},
          {"problems {$AB output {$RAW}} problems {a {type: DATA_TYPE_F64 rows: 2 cols: 2 $RAW} b "
           "{$2x2}}",
           "problems[",
           {"overlap"}},
      });
}

TEST_P(BadRequestTest, Scales) {
  const std::string fp8 = "input {$E4M3 rows: 40 cols: 70 $RAW ";
  ExpectRefusals(
      "dequantize",
      {
          {"input {$2x2}", "input"},
          {fp8 + "scales {matrix {$1x1}}}", "input.scales.recipe"},
          {fp8 + "scales {recipe: RECIPE_PER_TENSOR}}", "input.scales.matrix"},
          {fp8 + "scales {recipe: RECIPE_NVFP4 matrix {$RAW}}}", "input"},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {rows: 40 cols: 2 $RAW}}}",
           "input.scales.matrix",
           {"40", "3"}},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {data: 'short'}}}",
           "input.scales.matrix",
           {"128", "4"}},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {$F32 rows: 40 cols: 3 $RAW}}}",
           "input.scales.matrix",
           {"f32", "e8m0"}},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {$RAW buffer {offset: 3585}}}}",
           "input.scales.matrix",
           {},
           kOutOfBounds},
          {fp8 + "scales {recipe: RECIPE_BLOCK_1D layout: SCALE_LAYOUT_SWIZZLED matrix {$RAW}}}",
           "input.scales.layout"},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {$RAW} multiplier {$2x2}}}",
           "input.scales.multiplier"},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {$RAW}} window {col: 16}}", "input.window"},
          {fp8 + "scales {recipe: RECIPE_MXFP8 layout: SCALE_LAYOUT_SWIZZLED matrix {$RAW}} window "
                 "{row: 32}}",
           "input.window"},
          {fp8 + "scales {recipe: RECIPE_MXFP8 matrix {$RAW}}} output {type: DATA_TYPE_I8}",
           "output.type"},
      });
  ExpectRefusals(
      "quantize",
      {
          {"input {$2x2}", "quantization"},
          {"input {$2x2} quantization {recipe: RECIPE_PER_LINE amax_floor: -1}",
           "quantization.amax_floor"},
          {"input {$2x2} quantization {recipe: RECIPE_PER_LINE amax_floor: nan}",
           "quantization.amax_floor"},
          {"input {$2x2} quantization {recipe: RECIPE_MXFP8 scale {$1x1}}", "quantization.scale"},
          {"input {$2x2} quantization {recipe: RECIPE_PER_TENSOR scale {$2x2}}",
           "quantization.scale"},
          {"input {$2x2} quantization {recipe: RECIPE_MXFP8} output {type: DATA_TYPE_I8}",
           "output.type"},
          {"input {$1x1} quantization {recipe: RECIPE_MXFP4}", "output"},
          {"input {$2x2} quantization {recipe: RECIPE_MXFP4} output {order: ORDER_COLUMN_MAJOR}",
           "output"},
          {"input {$2x2} quantization {recipe: RECIPE_MXFP8} output {$RAW buffer {offset: 3584}}",
           "output",
           {},
           kOutOfBounds},
      });
}

TEST_P(BadRequestTest, Swizzles) {
  const std::string tensor = "recipe: RECIPE_MXFP8 tensors {rows: 200 cols: 160 ";
  const std::string group =
      "recipe: RECIPE_MXFP8 group {count: 2 rows: 128 cols: 128 scales {rows: 2 cols: 512 $RAW} ";
  ExpectRefusals(
      "swizzle_scales",
      {
          {"", "recipe"},
          {"recipe: RECIPE_BLOCK_1D", "recipe"},
          {tensor + "}", "tensors[0].scales"},
          {tensor + "rows: -1 scales {$RAW}}", "tensors[0].rows"},
          {tensor + "rows: $HUGE cols: $HUGE scales {$RAW}}", "tensors[0]"},
          {tensor + "scales {rows: 200 cols: 4 $RAW}}", "tensors[0].scales", {"200", "5"}},
          {tensor + "scales {rows: 200 cols: 8 $RAW}} unchecked: true",
           "tensors[0].scales",
           {"128"}},
          {tensor + "scales {$RAW} output {$RAW buffer {offset: 2047}}}",
           "tensors[0].output",
           {"overlap"}},
          {tensor + "scales {$RAW} output {$RAW buffer {offset: 2049}}}",
           "tensors[0].output",
           {},
           kOutOfBounds},
          {tensor + "scales {$RAW} output {order: ORDER_COLUMN_MAJOR}}", "tensors[0].output"},
          {group + "} tensors {}", ""},
          {group + "count: 0}", "group.count"},
          {group + "count: 3}", "group.scales", {"1024", "1536"}},
          {group + "member_rows {rows: 1 cols: 1 integers: 1}}", "group.member_rows"},
          {group + "member_rows {rows: 1 cols: 2 integers: [1, -1]}}", "group.member_rows", {"-1"}},
          {group + "member_rows {rows: 1 cols: 2 integers: [1, 2]} packing: GROUP_PACKING_TIGHT}",
           "group.packing"},
      });
  ExpectRefusals(
      "block_scales_to_mxfp8",
      {
          {"recipe: RECIPE_MXFP8", "recipe"},
          {"recipe: RECIPE_BLOCK_2D group {count: 1 scales {rows: 1 cols: 4 $RAW} "
           "member_rows {rows: 1 cols: 1 integers: 1} member_cols {rows: 1 cols: 1 integers: 1}}",
           "group"},
      });
}

TEST_P(BadRequestTest, OtherOps) {
  ExpectRefusals(
      "elementwise",
      {
          {"x {$2x2}", "function"},
          {"function: FUNCTION_ADD x {$2x2}", "y"},
          {"function: FUNCTION_SQRT x {$2x2} y {$2x2}", "y"},
          {"function: FUNCTION_ADD x {$2x2} y {rows: 1 cols: 3 values: [1, 2, 3]}",
           "y",
           {"2", "3"}},
          {"function: FUNCTION_DIVIDE x {$1x1} y {$1x1} output {type: DATA_TYPE_I32}", ""},
          {"function: FUNCTION_RELU x {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW}", ""},
          {"function: FUNCTION_ADD x {$2x2 $F32} y {$F32 rows: 1 cols: 2 $RAW} output {$RAW}",
           "output",
           {"overlap"}},
      });
  ExpectRefusals("add_rms_norm", {
                                     {"x {$2x2 type: DATA_TYPE_I32}", "x"},
                                     {"x {$2x2 $F32} residual {$1x1 $F32}", "residual"},
                                     {"x {$2x2 $F32} weight {$2x2 $F32}", "weight"},
                                     {"x {$2x2 $F32} epsilon: -1", "epsilon"},
                                     {"x {$2x2 $F32} output {$RAW} sum {$RAW}", "", {"overlap"}},
                                 });
  ExpectRefusals("top_k",
                 {
                     {"input {$2x2}", "k"},
                     {"input {$2x2} k: 3", "k", {"3", "2"}},
                     {"input {type: DATA_TYPE_I8 rows: 1 cols: 3000 $RAW} k: 2049", "k", {"2048"}},
                     {"input {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} k: 1", "input"},
                     {"input {$2x2} k: 1 indices {type: DATA_TYPE_I8}", "indices"},
                 });
}

TEST_P(BadRequestTest, Views) {
  ExpectRefusals(
      "convert",
      {
          {"input {$2x2 view {shape: 5}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 view {shape: [2, 2] offset: 1}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 view {offset: 4}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 view {shape: 1 offset: -1}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 view {shape: [2, 2] strides: [3, 1]}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 window {rows: 1} view {shape: 3}}", "input.view", {}, kOutOfBounds},
          {"input {$F32 rows: 2 cols: 2 $RAW view {shape: 5}}", "input.view", {}, kOutOfBounds},
          {"input {value: 'first' view {shape: [2, 1, 1, 3]}}", "input.view", {}, kOutOfBounds},
          {"input {$F32 rows: 0 cols: 2 view {shape: 1 strides: 0}}",
           "input.view",
           {},
           kOutOfBounds},
          {"input {$2x2 view {shape: 5 strides: $HUGE}}", "input.view", {}, kOutOfBounds},
          {"input {$2x2 view {shape: [2, 2, 2, 2] strides: [$HUGE, $HUGE, $HUGE, $HUGE]}}",
           "input.view",
           {},
           kOutOfBounds},
          {"input {$2x2 view {shape: 2 offset: 9223372036854775807}}",
           "input.view",
           {},
           kOutOfBounds},
          {"input {$2x2 view {shape: [$HUGE, 4] strides: [0, 0]}}", "input.view"},
          {"input {$2x2 view {shape: [65536, 65536, 65536, 65536, 1, 1] strides: [0, 0, 0, 0, 0, "
           "0]}}",
           "input.view"},
          {"input {$2x2 view {shape: [1, 1, 1, 1, 1, 1, 1, 1, 1]}}", "input.view.shape", {"8"}},
          {"input {$2x2 view {shape: -2}}", "input.view.shape"},
          {"input {$2x2 view {shape: [-1, -1]}}", "input.view.shape"},
          {"input {$2x2 view {shape: -1 strides: 0}}", "input.view"},
          {"input {$2x2 view {shape: [2, 2] strides: 1}}", "input.view.strides"},
          {"input {$2x2 view {shape: 2 strides: -1 offset: 1}}", "input.view.strides"},
          {"input {$FP4 view {shape: 4}}", "input.view"},
          {"input {$2x2} output {view {shape: [2, 2]}}", "output.view"},
          {"input {$2x2} output {new_buffer {} view {shape: [2, 2]}}", "output.view"},
          {"input {$2x2} output {$RAW view {shape: [2, 2]}}", "output.view"},
          {"input {$2x2} output {$DESCRIBED window {} view {shape: [2, 2]}}", "output"},
          {"input {$2x2} output {$DESCRIBED view {shape: 4}}", "output"},
          {"input {$2x2} output {$DESCRIBED type: DATA_TYPE_F16 view {shape: [2, 2]}}",
           "output.type"},
          {"input {$2x2} output {$DESCRIBED view {shape: [2, 2] offset: 1}}",
           "output.view",
           {},
           kOutOfBounds},
      });
  ExpectRefusals("dequantize", {{"input {$SCALED view {shape: [2, 2]}}", "input.view"}});
  ExpectRefusals("gemm", {{"a {$SCALED view {shape: [2, 2] strides: [1, 2]}} b {$2x2}", "a.view"}});
}

TEST_P(BadRequestTest, Booleans) {
  ExpectRefusals("convert", {
                                {"input {$BOOL rows: 1 cols: 1 values: 2}", "input.values"},
                                {"input {$BOOL rows: 1 cols: 1 values: 0.5}", "input.values"},
                                {"input {$BOOL rows: 1 cols: 1 integers: -1}", "input.integers"},
                                {"input {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} output {$BOOL}",
                                 "output.type"},
                            });
  ExpectRefusals("gemm", {{"$AB output {$BOOL}", "output.type"},
                          {"a {$INDEX $BOOL} b {$INDEX $BOOL} output {$BOOL}", "output.type"}});
  ExpectRefusals(
      "quantize",
      {{"input {$2x2} quantization {recipe: RECIPE_PER_TENSOR} output {$BOOL}", "output.type"}});
  ExpectRefusals("dequantize", {{"input {$SCALED} output {$BOOL}", "output.type"}});
  ExpectRefusals("add_rms_norm", {{"x {$2x2 $F32} output {$BOOL}", "output.type"}});
  ExpectRefusals(
      "elementwise",
      {
          {"function: FUNCTION_ADD x {$INDEX $BOOL} y {$INDEX $BOOL} output {$BOOL}",
           "output.type"},
          {"function: FUNCTION_AND x {$INDEX} y {$INDEX} output {$BOOL}", "output.type"},
          {"function: FUNCTION_MAXIMUM x {$1x1} y {$1x1} output {$BOOL}", "output.type"},
          {"function: FUNCTION_WHERE condition {$INDEX $BOOL} x {$INDEX} y {$INDEX} output {$BOOL}",
           "output.type"},
      });
}

TEST_P(BadRequestTest, Functions) {
  const std::string complex = "{type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW}";
  ExpectRefusals(
      "elementwise",
      {
          {"function: 42 x {$1x1}", "function", {"42"}},
          {"function: FUNCTION_POWER x {$1x1}", "y"},
          {"function: FUNCTION_NOT x {$1x1} y {$1x1}", "y"},
          {"function: FUNCTION_XOR x {$1x1} y {$1x1}", ""},
          {"function: FUNCTION_AND x {$INDEX} y {$INDEX} output {$F32}", ""},
          {"function: FUNCTION_EXP x {$INDEX} output {type: DATA_TYPE_I64}", ""},
          {"function: FUNCTION_EXP x " + complex, ""},
          {"function: FUNCTION_ABS x " + complex, ""},
          {"function: FUNCTION_LESS y {$1x1} x " + complex, ""},
          {"function: FUNCTION_EXP x {$SCALED}", "x"},
          {"function: FUNCTION_WHERE x {$1x1} y {$1x1}", "condition"},
          {"function: FUNCTION_WHERE x {$1x1} y {$1x1} condition {$INDEX type: DATA_TYPE_U8}",
           "condition"},
          {"function: FUNCTION_WHERE x {$2x2} y {$1x1} condition {$BOOL rows: 1 cols: 3 values: "
           "[1, 0, 1]}",
           "",
           {"2", "3"}},
          {"function: FUNCTION_ADD x {$1x1} y {$1x1} condition {$INDEX $BOOL}", "condition"},
      });
}

TEST_P(BadRequestTest, ReductionsAndNorms) {
  const std::string sum = "reduction: REDUCTION_SUM axis: AXIS_ROWS ";
  ExpectRefusals(
      "reduce",
      {
          {sum, "input"},
          {"input {$2x2} axis: AXIS_ROWS", "reduction"},
          {"input {$2x2} axis: AXIS_ROWS reduction: 12", "reduction", {"12"}},
          {"input {$2x2} reduction: REDUCTION_SUM", "axis"},
          {"input {$2x2} reduction: REDUCTION_SUM axis: 3", "axis", {"3"}},
          {"input {$F32 rows: 0 cols: 2} reduction: REDUCTION_MAXIMUM axis: AXIS_ROWS", "input"},
          {"input {$F32 rows: 2 cols: 0} reduction: REDUCTION_ARGMIN axis: AXIS_COLUMNS", "input"},
          {"input {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} reduction: REDUCTION_MINIMUM axis: "
           "AXIS_ROWS",
           ""},
          {"input {$2x2} reduction: REDUCTION_ARGMAX axis: AXIS_ROWS output {type: DATA_TYPE_I8}",
           "output.type"},
          {sum + "input {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} output {$F32}", "output.type"},
          {sum + "input {$INDEX} output {$BOOL}", "output.type"},
          {sum + "input {$2x2} output {$DESCRIBED}", "output"},
          {sum + "input {$F32 rows: 2 cols: 2 $RAW} output {$RAW}", "output", {"overlap"}},
      });
  const std::string softmax = "normalization: NORMALIZATION_SOFTMAX axis: AXIS_ROWS ";
  const std::string layer = "normalization: NORMALIZATION_LAYER axis: AXIS_ROWS input {$2x2} ";
  ExpectRefusals(
      "normalize",
      {
          {softmax, "input"},
          {"input {$2x2} axis: AXIS_ROWS", "normalization"},
          {"input {$2x2} normalization: NORMALIZATION_LAYER", "axis"},
          {softmax + "input {$INDEX}", "input"},
          {softmax + "input {$SCALED}", "input"},
          {softmax + "input {$2x2} output {$E4M3}", "output.type"},
          {softmax + "input {$2x2} weight {$1x1}", "weight"},
          {softmax + "input {$2x2} bias {$1x1}", "bias"},
          {softmax + "input {$2x2} epsilon: 1", "epsilon"},
          {softmax + "input {$F32 rows: 2 cols: 2 $RAW} output {$RAW buffer {offset: 4}}",
           "output",
           {"overlap"}},
          {layer + "epsilon: -1", "epsilon"},
          {layer + "epsilon: nan", "epsilon"},
          {layer + "epsilon: inf", "epsilon"},
          {layer + "weight {rows: 1 cols: 3 values: [1, 2, 3]}", "weight"},
          {layer + "bias {rows: 1 cols: 1 batch_count: 2 values: [1, 2]}", "bias"},
          {layer + "bias {$INDEX}", "bias"},
          {layer + "weight {$F32 rows: 1 cols: 2 $RAW} output {$RAW}", "output", {"overlap"}},
      });
}

TEST_P(BadRequestTest, Indexing) {
  const std::string rows = "axis: AXIS_ROWS ";
  const std::string both = rows + "input {$2x2} indices {$INDEX} ";
  for (const std::string kind : {"gather", "scatter"}) {
    const std::string rest = kind == "scatter" ? "updates {$1x1} " : "";
    ExpectRefusals(
        kind,
        {
            {rest + rows + "indices {$INDEX}", "input"},
            {rest + rows + "input {$2x2}", "indices"},
            {rest + "input {$2x2} indices {$INDEX}", "axis"},
            {rest + rows + "input {$2x2} indices {$1x1}", "indices"},
            {rest + rows + "input {$2x2} indices {rows: 1 cols: 3 integers: [0, 0, 0]}", "indices"},
            {rest + rows + "input {$1x1} indices {rows: 1 cols: 2 integers: [0, 0]}", "indices"},
            {rest + rows +
                 "input {rows: 1 cols: 1 batch_count: 2 values: [1, 2]} indices {rows: 1 cols: 1 "
                 "batch_count: 3 integers: [0, 0, 0]}",
             "indices"},
            {rest + rows + "input {$FP4} indices {$INDEX}", "input"},
            {rest + both + "output {$F32}", "output.type"},
            {rest + rows +
                 "input {$2x2} indices {type: DATA_TYPE_I64 rows: 1 cols: 1 $RAW} output {$RAW}",
             "output",
             {"overlap"}},
        });
  }
  ExpectRefusals(
      "gather",
      {
          {rows + "input {$SCALED} indices {$INDEX} output {$E4M3}", "output.type"},
          {rows +
               "input {$DESCRIBED} indices {rows: 2 cols: 1 integers: [1, 0]} output {$DESCRIBED}",
           "output",
           {"overlap"}},
      });
  ExpectRefusals("scatter",
                 {
                     {both, "updates"},
                     {both + "updates {$1x1 $F32}", "updates"},
                     {both + "updates {$2x2}", "updates"},
                     {both + "updates {type: DATA_TYPE_F64 rows: 1 cols: 2 $RAW} output {$RAW}",
                      "output",
                      {"overlap"}},
                     {both + "updates {$SCALED}", "updates"},
                     {rows + "input {$SCALED} indices {$INDEX} updates {$1x1}", ""},
                     {rows + "input {$DESCRIBED} indices {$INDEX} updates {$DESCRIBED "
                             "window {row: 1}} output {$DESCRIBED}",
                      "output",
                      {"overlap"}},
                 });
  ExpectRefusals(
      "concatenate",
      {
          {rows, "inputs"},
          {"inputs {$2x2}", "axis"},
          {rows + "inputs {$2x2} inputs {$1x1}", "inputs[1]"},
          {rows + "inputs {$1x1} inputs {rows: 1 cols: 1 batch_count: 2 values: [1, 2]}",
           "inputs[1]"},
          {rows + "inputs {$SCALED}", "inputs[0]"},
          {rows + "inputs {$2x2} output {type: DATA_TYPE_F4_E2M1}", "output.type"},
          {rows + "inputs {type: DATA_TYPE_C64 rows: 1 cols: 1 $RAW} output {$F32}", "output.type"},
          {rows + "inputs {$1x1 $F32} inputs {$F32 rows: 1 cols: 1 $RAW} output {$RAW}",
           "output",
           {"overlap"}},
      });
}

TEST_P(BadRequestTest, Attention) {
  const std::string all = "query {$2x2} key {$2x2} value {$2x2} ";
  const std::string two = "{rows: 1 cols: 1 batch_count: 2 values: [1, 2]} ";
  const std::string three = "{rows: 1 cols: 1 batch_count: 3 values: [1, 2, 3]} ";
  const std::string none = "{type: DATA_TYPE_F64 rows: 1 cols: 1 batch_count: 0} ";
  ExpectRefusals("attention",
                 {
                     {"key {$2x2} value {$2x2}", "query"},
                     {"query {$2x2} value {$2x2}", "key"},
                     {"query {$2x2} key {$2x2}", "value"},
                     {"query {$INDEX} key {$INDEX} value {$INDEX}", "query"},
                     {"query {$2x2} key {$SCALED} value {$2x2}", "key"},
                     {"query {$2x2} key {$2x2 $F32} value {$2x2 $F32}", "key"},
                     {"query {$2x2} key {$2x2} value {$2x2 $F32}", "value"},
                     {"query {$2x2} key {$1x1} value {$1x1}", "key"},
                     {"query {$2x2} key {$2x2} value {$1x1}", "value"},
                     {"query " + three + "key " + two + "value " + two, "key"},
                     {"query " + two + "key " + none + "value " + none, "key"},
                     {"query " + two + "key " + two + "value {$1x1}", "value"},
                     {"query " + three + "key {$1x1} value {$1x1} mask " + two, "mask"},
                     {all + "mask " + none, "mask"},
                     {all + "mask {rows: 1 cols: 3 values: [1, 2, 3]}", "mask"},
                     {all + "mask {rows: 3 cols: 1 values: [1, 2, 3]}", "mask"},
                     {all + "mask {$INDEX type: DATA_TYPE_U8}", "mask"},
                     {all + "scale: nan", "scale"},
                     {all + "scale: -inf", "scale"},
                     {all + "output {type: DATA_TYPE_I32}", "output.type"},
                     {"query {$2x2 $F32} key {$2x2 $F32} value {$DESCRIBED} output {$DESCRIBED}",
                      "output",
                      {"overlap"}},
                 });
}

TEST_P(BadRequestTest, FieldsOfAPlainCallHaveNoPrefix) {
  const auto request =
      Parse<v1::GemmRequest>("a {rows: 1 cols: 2 values: [1, 2]} b {rows: 1 cols: 1 values: 1}");
  EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_INVALID_FIELD, "b.rows", {"a.cols"}));
  EXPECT_TRUE(Refused(server().Try(Parse<v1::ExecuteRequest>("ops {}")),
                      v1::ERROR_REASON_INVALID_FIELD, "ops[0]"));
  for (const size_t size : {10, 10'000'000}) {
    EXPECT_TRUE(Refused(server().TryBytes("/gemmd.v1.GemmService/Gemm", std::string(size, '\x7F')),
                        v1::ERROR_REASON_INVALID_FIELD));
  }
  Check(Plain(kTiny, {kF32, kF32, kF32}));
}

TEST_P(BadRequestTest, GroupedProducts) {
  const std::string ab = "a {$2x2} b {rows: 2 cols: 1 batch_count: 2 values: [1, 2, 3, 4]} ";
  const std::string sizes = " group_sizes {integers: [1, 1]} ";
  const std::string ids = "routing {expert_ids {rows: 2 cols: 1 integers: [0, 1]} ";
  ExpectRefusals(
      "gemm_grouped",
      {
          {"b {$2x2}" + sizes, "a"},
          {"a {$2x2}" + sizes, "b", {"b_list"}},
          {ab + "b_list {$2x2}" + sizes, "b", {"b_list"}},
          {ab, "group_sizes", {"routing"}},
          {"a {rows: 1 cols: 2 batch_count: 2 values: [1, 2, 3, 4]} b {$2x2}" + sizes,
           "a.batch_count"},
          {"a {$2x2} b {$1x1}" + sizes, "b.rows", {"1", "2"}},
          {"a {$2x2} b_list {$2x2} b_list {$2x2 $F32}" + sizes, "b_list[1]"},
          {"a {$2x2} b_list {$2x2} b_list {rows: 2 cols: 1 values: [1, 2]}" + sizes, "b_list[1]"},
          {"a {$2x2} b {$2x2 batch_count: 1000000 batch_stride: 0}" + sizes,
           "b",
           {"max_list_entries"},
           v1::ERROR_REASON_LIMIT_EXCEEDED},
          {ab + sizes + "transpose_b: 9", "transpose_b"},
          {ab + sizes + "output {type: DATA_TYPE_I32}", "output.type"},
          {ab + sizes + "options {}", "options"},
          {ab + "group_sizes {integers: [1, 2]}", "group_sizes[1]", {"2"}},
          {ab + "group_sizes {type: DATA_TYPE_I8 integers: [-1, 2]}", "group_sizes[0]", {"-1"}},
          {ab + "group_sizes {integers: [1, 9223372036854775807]}", "group_sizes[1]"},
          {ab + "group_sizes {integers: [1, 1, 0]}", "group_sizes.integers", {"3", "2"}},
          {ab + "group_sizes {rows: 3 cols: 1 $RAW}", "group_sizes", {"3", "2"}},
          {ab + "group_sizes {$F32 values: [1, 1]}", "group_sizes", {"f32"}},
          {ab + "group_sizes {$RAW} output {$RAW}", "output", {"overlaps"}},
          {ab + "routing {}", "routing.expert_ids"},
          {ab + "routing {expert_ids {rows: 3 cols: 1 $RAW}}", "routing.expert_ids", {"3", "2"}},
          {ab + "routing {expert_ids {rows: 2 cols: 1 integers: [0, 2]}}",
           "routing.expert_ids",
           {"(1, 0)"}},
          {ab + "routing {expert_ids {rows: 2 cols: 1 integers: [-2, 0]}}",
           "routing.expert_ids",
           {"-2"}},
          {ab + ids + "weights {$2x2}}", "routing.weights"},
          {ab + ids + "weights {type: DATA_TYPE_C64 $RAW}}", "routing.weights.type"},
      });
}

TEST_P(BadRequestTest, Layouts) {
  const std::string rows = " order: ORDER_ROW_MAJOR_INTERLEAVED ";
  const auto cute = [](std::string_view row_modes, std::string_view rest = "") {
    return absl::StrCat("input {$2x2} output {cute_layout {col_shape: 2 col_stride: 1 ", row_modes,
                        "} ", rest, "}");
  };
  const std::string plain = "row_shape: 2 row_stride: 2 ";
  ExpectRefusals(
      "convert",
      {
          {"input {$2x2" + rows + "}", "input.interleave"},
          {"input {$2x2" + rows + "interleave: 65537}", "input.interleave", {"65537"}},
          {"input {$2x2 interleave: 2}", "input.interleave"},
          {"input {$2x2" + rows + "interleave: 3}", "input.values", {"4", "6"}},
          {"input {$2x2" + rows + "interleave: 2 leading_dimension: 3}", "input.leading_dimension"},
          {"input {$F32 rows: -1 cols: 2 $RAW" + rows + "interleave: 2}", "input.rows"},
          {"input {$F32 cols: 1000000000000000 $RAW" + rows + "interleave: 65536}",
           "input",
           {"2^50"}},
          {"input {$2x2 type: DATA_TYPE_F4_E2M1" + rows + "interleave: 3}", "input", {"even"}},
          {"input {$DESCRIBED" + rows + "interleave: 2}", "input.order"},
          {"input {$2x2} output {$DESCRIBED $F32" + rows + "interleave: 2}", "output.order"},
          {"input {$2x2} output {$RAW" + rows + "interleave: 257}",
           "output.buffer",
           {"4112", "4096"},
           kOutOfBounds},
          {"input {$F32 rows: 2 cols: 2 $RAW} output {$RAW" + rows + "interleave: 2}",
           "output",
           {"overlaps"}},
          {"input {$2x2 order: ORDER_CUTE}", "input.cute_layout"},
          {cute(plain, "order: ORDER_ROW_MAJOR"), "output.cute_layout"},
          {cute(plain, "leading_dimension: 4"), "output.leading_dimension"},
          {cute(""), "output.cute_layout.row_shape"},
          {cute("row_shape: [1, 1, 1, 1, 1, 1, 1, 1, 2]"), "output.cute_layout.row_shape", {"9"}},
          {cute("row_shape: [1, 2] row_stride: 2"), "output.cute_layout.row_stride"},
          {cute("row_shape: [2, 0] row_stride: [2, 4]"), "output.cute_layout.row_shape[1]"},
          {cute("row_shape: 2 row_stride: -2"), "output.cute_layout.row_stride[0]"},
          {cute("row_shape: 1 row_stride: 2"), "output.cute_layout", {"1 x 2", "2 x 2"}},
          {cute("row_shape: 2 row_stride: $HUGE"), "output.cute_layout", {"2^50"}},
          {cute("row_shape: [$HUGE, 4] row_stride: [0, 0]"), "output.cute_layout", {"2^50"}},
          {cute("row_shape: 2 row_stride: 1"), "output.cute_layout", {"overlaps itself"}},
          {cute("row_shape: [1500, 1500] row_stride: [3002, 3004]"),
           "output.cute_layout",
           {"interlock"},
           v1::ERROR_REASON_LIMIT_EXCEEDED},
          {cute("row_shape: 2 row_stride: 511", "$RAW"),
           "output.buffer",
           {"4104", "4096"},
           kOutOfBounds},
          {cute(plain + "swizzle {bits: 1 shift: -9}", "$RAW"),
           "output.buffer",
           {"8192", "4096"},
           kOutOfBounds},
          {cute(plain + "swizzle {bits: 2 shift: 1}"), "output.cute_layout.swizzle"},
          {cute(plain + "swizzle {bits: 1 shift: -2147483648}"), "output.cute_layout.swizzle"},
          {cute(plain + "swizzle {bits: 1 shift: 1}", "type: DATA_TYPE_F4_E2M1"),
           "output",
           {"base"}},
      });
}

}  // namespace
}  // namespace gemmd::test
