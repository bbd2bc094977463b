#include "server/preload/weights.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <gmock/gmock.h>

#include "common/files/array.h"

namespace gemmd::server {
namespace {

using enum DataType;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;

struct Named {
  std::string name;
  std::optional<DataType> type;  // Unset for one that gemmd lacks.
  std::vector<int64_t> shape;
};

std::string Describe(const Weight& weight) {
  constexpr const char* kRecipes[] = {"plain",    "per tensor", "per line", "block 1d",
                                      "block 2d", "mxfp8",      "mxfp4",    "nvfp4"};
  const Operand& matrix = weight.description;
  return absl::StrCat(weight.name, ": ", matrix.elements.rows, "x", matrix.elements.cols, " ",
                      kRecipes[static_cast<int>(matrix.recipe)],
                      matrix.columnwise ? ", columns" : "",
                      matrix.multiplier ? ", multiplier" : "");
}

// The served matrices of two or more rows and columns, then those left out; or the refusal.
std::string Outcome(const std::vector<Named>& tensors, const std::string& quantization = "null") {
  Inventory inventory;
  for (const auto& [name, type, shape] : tensors) {
    if (type) inventory.tensors[name] = {*type, shape, 0, 0, files::BytesOf(*type, shape)};
    if (!type) inventory.unreadable[name] = "of its type";
  }
  inventory.configs[""] =
      ParseModelConfig(absl::StrCat(R"({"quantization_config": )", quantization, "}"));
  const absl::StatusOr<Weights> weights = AssembleWeights(inventory);
  if (!weights.ok()) return absl::StrCat("refused: ", weights.status().message());
  std::vector<std::string> lines;
  for (const Weight& weight : weights->served) {
    const View& elements = weight.description.elements;
    if (elements.rows > 1 && elements.cols > 1) lines.push_back(Describe(weight));
  }
  for (const auto& [name, why] : weights->left_out) {
    lines.push_back(absl::StrCat("not ", name, ", because ", why));
  }
  return absl::StrJoin(lines, "; ");
}

std::string Fp8(std::vector<int64_t> shape, std::vector<int64_t> scales,
                const std::string& quantization = "null") {
  return Outcome({{"w", kF8E4M3, std::move(shape)}, {"w_scale", kF32, std::move(scales)}},
                 quantization);
}

auto Refused(const std::string& cause) { return AllOf(StartsWith("refused"), HasSubstr(cause)); }

TEST(WeightsTest, FindsScalesUnderEachToolsName) {
  for (const char* scales : {"x.weight_scale", "x.weight_scale_inv", "x.scale", "x.qscale_weight",
                             "x.scale_weight", "x.SCB"}) {
    EXPECT_EQ(Outcome({{"x.weight", kI8, {4, 32}}, {scales, kF32, {4}}}),
              "x.weight: 4x32 per line");
  }
  EXPECT_EQ(Outcome({{"x._weight_qdata", kF8E4M3, {4, 32}}, {"x._weight_scale", kF32, {4, 1}}}),
            "x.weight: 4x32 per line");
  EXPECT_EQ(Outcome({{"x.weight._data", kI8, {4, 32}}, {"x.weight._scale", kF16, {4, 1}}}),
            "x.weight: 4x32 per line");
  EXPECT_EQ(Outcome({{"x.w.blocks", kU8, {2, 4, 3, 16}}, {"x.w.scales", kU8, {2, 4, 3}}}),
            "x.w: 4x96 mxfp4");
  EXPECT_EQ(Outcome({{"x.up", kU8, {2, 4, 16}},
                     {"x.up_weight_scale", kF8E4M3, {2, 4, 2}},
                     {"x.up_weight_scale_2", kF32, {2}},
                     {"x.up_input_scale", kF32, {}}}),
            "x.up: 4x32 nvfp4, multiplier");
}

TEST(WeightsTest, ANarrowMatrixWithAnUnusedSiblingIsLeftOut) {
  for (const auto& [matrix, sibling] :
       {std::pair("x.weight", "x.mystery"), std::pair("x.weight", "x.quantizer.step"),
        std::pair("x.weight", "x.weight_bias"), std::pair("x.up", "x.up_factor"),
        std::pair("x.codes", "x.Scales"), std::pair("x.qweight", "x.qscale"),
        std::pair("weight", "s_scale"), std::pair("x.weight._data._data", "x.weight._scale")}) {
    for (const std::optional<DataType> type : {std::optional(kF32), std::optional<DataType>()}) {
      EXPECT_THAT(Outcome({{matrix, kF8E4M3, {4, 32}}, {sibling, type, {4}}}),
                  AllOf(HasSubstr(absl::StrCat("not ", matrix, ", because gemmd cannot apply")),
                        Not(HasSubstr("plain"))));
    }
  }
  EXPECT_THAT(Outcome({{"x.weight", kF8E4M3, {4, 32}}}, R"({"quant_method": "fp8"})"),
              StartsWith("not x.weight"));
}

TEST(WeightsTest, UnrelatedTensorsLeaveANarrowMatrixPlain) {
  for (const auto& [matrix, other] :
       {std::pair("x.weight", "x.bias"), std::pair("x.weight", "x2.scale"),
        std::pair("x.weight", "x.input_scale"), std::pair("attn.bias", "attn.masked_bias"),
        std::pair("images", "labels"), std::pair("weights", "biases"), std::pair("w", "w_1")}) {
    EXPECT_EQ(Outcome({{matrix, kI8, {4, 32}}, {other, kF32, {4}}}),
              absl::StrCat(matrix, ": 4x32 plain"));
  }
  EXPECT_EQ(Outcome({{"x.weight", kBF16, {4, 32}}, {"x.weight_scale", kF32, {4}}}),
            "x.weight: 4x32 plain");
}

TEST(WeightsTest, OnlySiblingsThatChangeNothingMayAccompanyScales) {
  const auto with = [](const std::string& sibling) {
    return Outcome({{"x.weight", kU8, {4, 16}},
                    {"x.weight_scale", kF8E4M3, {4, 2}},
                    {"x.weight_scale_2", kF32, {}},
                    {"x." + sibling, kF32, {32}}});
  };
  for (const char* leaf : {"bias", "input_scale", "input_global_scale", "input_scale_ub", "k_scale",
                           "qscale_act", "activation_scale", "weight_shape"}) {
    EXPECT_EQ(with(leaf), "x.weight: 4x32 nvfp4, multiplier") << leaf;
  }
  for (const char* leaf : {"pre_quant_scale", "input_quantizer._pre_quant_scale", "weight_g_idx",
                           "input_rotation", "v_input.weight", "weight_offset", "comfy_quant"}) {
    EXPECT_THAT(with(leaf), Refused(leaf));
  }
  EXPECT_THAT(
      Outcome({{"weight", kI8, {4, 8}}, {"scale", kF32, {}}, {"pre_quant_scale", kF32, {8}}}),
      Refused("pre_quant_scale"));
}

TEST(WeightsTest, Nvfp4NeedsItsSecondLevelScale) {
  EXPECT_THAT(Outcome({{"x.weight", kU8, {4, 16}}, {"x.weight_scale", kF8E4M3, {4, 2}}}),
              Refused("x.weight_scale_2"));
}

TEST(WeightsTest, NamesTheFormatsThatGemmdLacks) {
  const std::pair<std::vector<Named>, const char*> formats[] = {
      {{{"x.qweight", kI32, {4, 8}}, {"x.qzeros", kI32, {1, 1}}, {"x.scales", kF16, {8}}}, "GPTQ"},
      {{{"x.weight", kU8, {64, 1}}, {"x.weight.absmax", kF32, {2}}}, "bitsandbytes"},
      {{{"x.weight_packed", kI32, {4, 8}}, {"x.weight_scale", kF16, {4}}}, "compressed-tensors"},
      {{{"x.weight", {}, {}}, {"x.scales", kF16, {4}}, {"x.biases", kF16, {4}}}, "MLX"},
      {{{"x._weight_qdata", kU8, {128, 64}}, {"x._weight_scale", kU8, {128, 4}}}, "torchao"}};
  for (const auto& [tensors, format] : formats) {
    EXPECT_THAT(Outcome(tensors), AllOf(StartsWith("not x."), HasSubstr(format)));
  }
  EXPECT_THAT(Outcome({{"x.packed", kI32, {4, 8}}, {"x.scales", kF16, {4}}},
                      R"({"quant_method": "novel"})"),
              AllOf(StartsWith("not x.packed"), HasSubstr("novel")));
}

TEST(WeightsTest, TheAxesOfScalesSayWhereTheyApply) {
  EXPECT_EQ(Fp8({64, 64}, {64}), "w: 64x64 per line");
  EXPECT_EQ(Fp8({64, 64}, {64, 1}), "w: 64x64 per line");
  EXPECT_EQ(Fp8({64, 64}, {1, 64}), "w: 64x64 per line, columns");
  EXPECT_EQ(Fp8({3, 64, 64}, {3, 1, 64}), "w: 64x64 per line, columns");
  EXPECT_EQ(Fp8({8, 64}, {1, 8}), "w: 8x64 per line");
  EXPECT_EQ(Fp8({2, 256}, {1, 2}), "w: 2x256 block 2d");
  EXPECT_EQ(Fp8({256, 384}, {2, 1, 3, 1}), "w: 256x384 block 2d");
  EXPECT_EQ(Fp8({5, 256, 384}, {5, 2, 1, 3, 1}), "w: 256x384 block 2d");
  EXPECT_EQ(Fp8({4, 4, 8}, {4, 1, 1}), "w: 4x8 per tensor");
  EXPECT_THAT(Fp8({4, 4, 8}, {1, 4, 1}), Refused("fits no recipe"));
  EXPECT_THAT(Fp8({256, 384}, {3, 2}), Refused("fits no recipe"));
  EXPECT_THAT(Fp8({2, 3, 4, 8}, {3, 2, 4, 1}), Refused("fits no recipe"));
}

TEST(WeightsTest, SignedBytesWithExponentsMayBePairsOfFp4) {
  EXPECT_EQ(Outcome({{"x.weight", kI8, {4, 32}}, {"x.scale", kF8E8M0, {4, 2}}}),
            "x.weight: 4x64 mxfp4");
  EXPECT_EQ(Outcome({{"x.weight", kI8, {4, 16}}, {"x.scale", kF8E8M0, {4, 1}}}),
            "x.weight: 4x32 mxfp4");
  EXPECT_EQ(Outcome({{"x.weight", kI8, {4, 32}}, {"x.scale", kF8E8M0, {4, 1}}}),
            "x.weight: 4x32 per line");
}

TEST(WeightsTest, TheConfigSaysWhatShapesCannot) {
  EXPECT_EQ(Fp8({200, 200}, {2, 2}, R"({"weight_block_size": [128, 128], "limit": Infinity})"),
            "w: 200x200 block 2d");
  EXPECT_THAT(Fp8({200, 200}, {2, 2}, R"({"weight_block_size": [100, 100]})"),
              Refused("100 x 100"));
  EXPECT_THAT(Fp8({4, 192}, {4, 2}, R"({"groups": {"a": {"weights": {"group_size": 96}}}})"),
              Refused("1 x 96"));
  EXPECT_EQ(Fp8({4, 192}, {4, 2}, R"({"a": {"input_activations": {"group_size": 96}}})"),
            "w: 4x192 block 1d");
  EXPECT_EQ(Fp8({256, 256}, {2, 2}, R"({"other_layers": {"group_size": 16}})"),
            "w: 256x256 block 2d");
  EXPECT_EQ(Fp8({8, 8}, {8}, R"({"weight": {"qscheme": "per_channel", "ch_axis": 1}})"),
            "w: 8x8 per line, columns");
  EXPECT_EQ(Fp8({2, 8, 8}, {2, 8, 1}, R"({"quant_method": "fbgemm_fp8"})"),
            "w: 8x8 per line, columns");
  EXPECT_THAT(Fp8({8, 8}, {}, R"({"transform_config": {"apply": [{"location": "input"}]}})"),
              Refused("transform their inputs"));
}

TEST(WeightsTest, ADamagedConfigMattersOnlyToQuantizedMatrices) {
  EXPECT_THAT(Fp8({8, 8}, {}, "{"), Refused("not JSON"));
  EXPECT_THAT(Fp8({8, 8}, {}, R"({"weight_block_size": "128"})"), Refused("two numbers"));
  EXPECT_EQ(Outcome({{"w", kBF16, {8, 8}}}, "{"), "w: 8x8 plain");
}

}  // namespace
}  // namespace gemmd::server
