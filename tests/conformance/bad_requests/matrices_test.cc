// Refusals of operands and outputs, whichever op has them.
#include "tests/conformance/bad_requests/fixture.h"

namespace gemmd::test {
namespace {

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
