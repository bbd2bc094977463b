// Refusals of products, their scales and swizzles.
#include "tests/conformance/bad_requests/fixture.h"

namespace gemmd::test {
namespace {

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

}  // namespace
}  // namespace gemmd::test
