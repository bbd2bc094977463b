#include "tests/support/mutation.h"

#include <algorithm>
#include <vector>

namespace gemmd::test {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr std::string_view kPrograms[] = {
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
                     scales {rows: 1 cols: 128 $IN} output {$DST}}}})",
    R"(ops {gemm_grouped {a {type: DATA_TYPE_BF16 rows: 32 cols: 32 $IN} group_sizes {$SIZES}
              b_list {type: DATA_TYPE_BF16 rows: 32 cols: 16 $IN batch_count: 2}
              b_list {type: DATA_TYPE_BF16 rows: 32 cols: 16 $IN} output {$DST}}})",
    R"(ops {gemm_grouped {
              a {type: DATA_TYPE_F8_E4M3 rows: 4 cols: 32 $IN
                 scales {recipe: RECIPE_MXFP8 layout: SCALE_LAYOUT_SWIZZLED matrix {$IN}}}
              b {type: DATA_TYPE_F8_E4M3 rows: 32 cols: 16 batch_count: 9 $IN
                 scales {recipe: RECIPE_BLOCK_2D matrix {$IN}}}
              routing {expert_ids {rows: 4 cols: 2 $SIZES} weights {type: DATA_TYPE_F32 $IN}}
              output {name: 'y'}}}
       ops {gemm_grouped {a {value: 'y'} b {type: DATA_TYPE_F16 rows: 16 cols: 2 batch_count: 3 $IN}
              routing {expert_ids {rows: 2 cols: 2 integers: [2, -1, 0, 2]}} output {$DST}}})",
    R"(ops {convert {input {type: DATA_TYPE_F4_E2M1 rows: 8 cols: 16 $IN window {}
                            order: ORDER_COLUMN_MAJOR_INTERLEAVED interleave: 4}
              output {name: 'p' $DST
                      cute_layout {row_shape: [2, 4] row_stride: [16, 64] col_shape: 16 col_stride: 1
                                   swizzle {bits: 1 base: 2 shift: 2}}}}}
       ops {convert {input {value: 'p'}
              output {type: DATA_TYPE_F32 order: ORDER_ROW_MAJOR_INTERLEAVED interleave: 3}}})",
    R"(ops {convert {input {type: DATA_TYPE_F32 rows: 8 cols: 16 $IN window {}} output {name: 'x'}}}
       ops {gemm_strided_batched {transpose_b: TRANSPOSE_TRANSPOSE output {name: 'y'}
              a {value: 'x' view {shape: [2, 2, -1, 4] strides: [4, 8, 16, 1] offset: 0}}
              b {type: DATA_TYPE_F16 rows: 8 cols: 8 order: ORDER_COLUMN_MAJOR $IN
                 view {shape: [4, 3, 4] strides: [0, 9, 2] offset: 1}}}}
       ops {convert {input {value: 'y' view {shape: [2, 2, 2, 2, 2, 3]}} output {$DST}}})",
    R"(ops {elementwise {function: FUNCTION_LESS x {type: DATA_TYPE_F16 rows: 4 cols: 32 $IN}
                         y {type: DATA_TYPE_I8 rows: 1 cols: 32 $IN} output {name: 'less'}}}
       ops {elementwise {function: FUNCTION_REMAINDER x {type: DATA_TYPE_I64 rows: 4 cols: 1 $IN}
                         y {rows: 1 cols: 1 integers: -1} output {name: 'rest'}}}
       ops {elementwise {function: FUNCTION_WHERE condition {value: 'less'} x {value: 'rest'}
                         y {type: DATA_TYPE_BOOL rows: 1 cols: 1 integers: 1} output {$DST}}})",
    R"(ops {convert {input {type: DATA_TYPE_BF16 rows: 4 cols: 32 batch_count: 2 $IN} output {name: 'x'}}}
       ops {normalize {normalization: NORMALIZATION_LAYER axis: AXIS_COLUMNS input {value: 'x'}
                       weight {type: DATA_TYPE_F16 rows: 1 cols: 32 $IN} output {name: 'y'}}}
       ops {normalize {normalization: NORMALIZATION_SOFTMAX axis: AXIS_ROWS input {value: 'y'} output {name: 'z'}}}
       ops {reduce {reduction: REDUCTION_RUNNING_SUM axis: AXIS_ROWS input {value: 'z'} output {$DST}}}
       ops {reduce {reduction: REDUCTION_ARGMAX axis: AXIS_COLUMNS
                    input {type: DATA_TYPE_F8_E4M3 rows: 4 cols: 32 $IN scales {recipe: RECIPE_MXFP8 matrix {$IN}}}}})",
    R"(ops {gather {axis: AXIS_ROWS indices {type: DATA_TYPE_I64 rows: 3 cols: 1 $SIZES} output {name: 'rows'}
                    input {type: DATA_TYPE_F4_E2M1 rows: 9 cols: 32 $IN scales {recipe: RECIPE_MXFP4 matrix {$IN}}}}}
       ops {scatter {axis: AXIS_ROWS wrap_negative: true updates {value: 'rows'}
                     indices {rows: 3 cols: 1 integers: [3, -1, 0]}
                     input {type: DATA_TYPE_F32 rows: 4 cols: 32 $DST} output {$DST}}})",
    R"(ops {gather {axis: AXIS_COLUMNS indices {rows: 2 cols: 2 integers: [0, 7, 2, 2]} output {name: 'some'}
                    input {type: DATA_TYPE_I16 rows: 2 cols: 8 batch_count: 2 $IN}}}
       ops {scatter {axis: AXIS_COLUMNS updates {value: 'some'} indices {rows: 1 cols: 2 integers: [1, 1]}
                     input {type: DATA_TYPE_I16 rows: 2 cols: 3 batch_count: 2 $IN} output {name: 'all'}}}
       ops {concatenate {axis: AXIS_COLUMNS inputs {value: 'some'} inputs {value: 'all' window {}} output {$DST}}})",
    R"(ops {attention {causal_offset: 1 output {$DST}
              query {type: DATA_TYPE_F16 rows: 3 cols: 32 $IN view {shape: [4, -1, 8] strides: [8, 32, 1]}}
              key {type: DATA_TYPE_F16 rows: 4 cols: 8 batch_count: 2 $IN}
              value {type: DATA_TYPE_F16 rows: 4 cols: 2 batch_count: 2 $IN}
              mask {type: DATA_TYPE_BOOL rows: 1 cols: 4 integers: [0, 1, 1, 0]}}})"};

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
                                int64_t{1} << 62,
                                INT64_MAX,
                                INT64_MIN};

struct Target {
  Message* message;
  const FieldDescriptor* field;
  int index;  // In a repeated field.
};

void FindTargets(Message& message, std::vector<Target>& found) {
  const auto& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    const bool repeated = field->is_repeated();
    const bool number = field->type() == FieldDescriptor::TYPE_INT64 ||
                        field->type() == FieldDescriptor::TYPE_INT32 ||
                        field->enum_type() != nullptr;
    const int count = repeated ? reflection.FieldSize(message, field)
                               : number || reflection.HasField(message, field);
    for (int j = 0; j < count; ++j) {
      if (number) found.push_back({&message, field, j});
      if (field->message_type() == nullptr) continue;
      FindTargets(repeated ? *reflection.MutableRepeatedMessage(&message, field, j)
                           : *reflection.MutableMessage(&message, field),
                  found);
    }
  }
}

int64_t Changed(int64_t value, std::mt19937_64& rng) {
  if (rng() % 2 == 0) return kNumbers[rng() % std::size(kNumbers)];
  return static_cast<int64_t>(value + rng() % 5 - 2);
}

}  // namespace

std::span<const std::string_view> SamplePrograms() { return kPrograms; }

void Mutate(Message& request, std::mt19937_64& rng, std::span<const std::string_view> names) {
  std::vector<Target> targets;
  FindTargets(request, targets);
  std::erase_if(targets, [&](const Target& target) {
    return !names.empty() && std::ranges::count(names, target.field->name()) == 0;
  });
  if (targets.empty()) return;
  const auto [message, field, index] = targets[rng() % targets.size()];
  const auto& r = *message->GetReflection();
  if (const auto* type = field->enum_type()) {
    r.SetEnumValue(message, field, static_cast<int>(rng() % (type->value_count() + 1)));
  } else if (field->is_repeated()) {
    r.SetRepeatedInt64(message, field, index,
                       Changed(r.GetRepeatedInt64(*message, field, index), rng));
  } else if (field->type() == FieldDescriptor::TYPE_INT32) {
    r.SetInt32(message, field, static_cast<int32_t>(Changed(r.GetInt32(*message, field), rng)));
  } else {
    r.SetInt64(message, field, Changed(r.GetInt64(*message, field), rng));
  }
}

}  // namespace gemmd::test
