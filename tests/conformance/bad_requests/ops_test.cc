// Refusals of the ops between products.
#include "tests/conformance/bad_requests/fixture.h"

namespace gemmd::test {
namespace {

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

}  // namespace
}  // namespace gemmd::test
