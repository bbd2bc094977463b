// --preload.
#include <map>

#include <gmock/gmock.h>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "tests/serving/requests.h"
#include "tests/serving/tenants.h"

namespace gemmd::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

struct Tensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string bytes;
};

std::string Safetensors(const std::map<std::string, Tensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    absl::SubstituteAndAppend(
        &header, R"(,"$0":{"dtype":"$1","shape":[$2],"data_offsets":[$3,$4]})", name, tensor.dtype,
        absl::StrJoin(tensor.shape, ","), data.size(), data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  header += "}";
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

Tensor Scalar(double value) { return {"F32", {}, Pack(Filled(kF32, {}, value))}; }

class PreloadTest : public TenantsTest {
 protected:
  std::string Flag() const { return "--preload=" + weights_.Path(); }

  // The values of a named matrix, after any scales.
  static Dense ValuesOf(const Client& client, const std::string& name) {
    const bool scaled =
        client.Call(Naming<v1::GetBufferRequest>(name)).buffer().matrix().has_scales();
    const v1::OpResult result = client.Run(Parse<v1::Op>(
        absl::Substitute("$0 {input {buffer {name: '$1'}} output {type: DATA_TYPE_F32}}",
                         scaled ? "dequantize" : "convert", name)));
    return Read(client, (scaled ? result.dequantize() : result.convert()).output());
  }
  double ValueOf(const std::string& name) const {
    return ValuesOf(*ann_, name).elements.at(0).real();
  }

  static std::vector<std::string> Names(const Client& client) {
    std::vector<std::string> names;
    auto request = Parse<v1::ListBuffersRequest>("page_size: 2");
    do {
      const v1::ListBuffersResponse page = client.Call(request);
      for (const v1::Buffer& buffer : page.buffers()) names.push_back(buffer.name());
      request.set_page_token(page.next_page_token());
    } while (!request.page_token().empty());
    return names;
  }

  bool Failing() const {
    return ann_->Metric("gemmd_reload_failing", {R"(source="preload")"}) == 1;
  }

  ScratchFolder weights_;
};
GEMMD_SERVER_SUITE(PreloadTest);

TEST_P(PreloadTest, EveryTenantReadsAndNoneChanges) {
  const Dense matrix = Random(kBf16, {5, 7}, Values::kSmallIntegers, rng_);
  const Dense stack = Random(kI32, {2, 3, 6}, Values::kSmallIntegers, rng_);
  const Dense bias = Random(kF16, {1, 7}, Values::kSmallIntegers, rng_);
  const Dense mask = {kBool, {1, 3}, {1, 0, 1}};
  std::string large(20 << 20, 0);  // Several chunks.
  for (size_t i = 0; i < large.size(); i += 4099) large[i] = static_cast<char>(rng_());
  weights_.Write("a.safetensors", Safetensors({{"w", {"BF16", {5, 7}, Pack(matrix)}},
                                               {"mask", {"BOOL", {1, 3}, Pack(mask)}},
                                               {"odd", {"U16", {1}, "xx"}},
                                               {"none", {"F32", {0, 3}, ""}},
                                               {"large", {"U8", {20, 1 << 20}, large}}}));
  weights_.Write("model/b.safetensors", Safetensors({{"w", {"I32", {2, 3, 2, 3}, Pack(stack)}},
                                                     {"bias", {"F16", {7}, Pack(bias)}}}));
  weights_.Write("config.json", "{}");
  weights_.Write(".cache/c.safetensors", "half a download");
  StartForTenants({Flag(), "--max_tenant_resident_bytes=100"});

  for (const Client* client : {static_cast<Client*>(ann_.get()), bob_.get()}) {
    for (const auto& [name, want] : {std::pair("w", &matrix), std::pair("model/w", &stack),
                                     std::pair("model/bias", &bias), std::pair("mask", &mask)}) {
      const v1::Buffer buffer = client->Call(Naming<v1::GetBufferRequest>(name)).buffer();
      EXPECT_TRUE(buffer.preloaded());
      EXPECT_TRUE(Right(BitMismatch(Read(*client, buffer.matrix()), *want))) << name;
    }
  }
  EXPECT_TRUE(Right(
      ByteMismatch(std::string(bob_->Call(Naming<v1::ReadBufferRequest>("large")).data()), large)));
  auto product = Parse<v1::GemmRequest>("b {buffer {name: 'w'}}");
  const Dense row = Random(kBf16, {1, 5}, Values::kSmallIntegers, rng_);
  *product.mutable_a() = Put(*bob_, row);
  EXPECT_TRUE(Right(Mismatch(Read(*bob_, bob_->Call(product).d()),
                             Multiply({.a = row, .b = matrix, .result = kBf16}).values)));

  constexpr v1::ErrorReason kSealed = v1::ERROR_REASON_BUFFER_SEALED;
  const std::string own = ann_->Call(NewBuffer(100)).buffer().id();
  EXPECT_TRUE(Refused(ann_->Try(Naming<v1::WriteBufferRequest>("w")), kSealed));
  EXPECT_TRUE(Refused(ann_->Try(Naming<v1::DeleteBufferRequest>("w")), kSealed));
  EXPECT_TRUE(Refused(ann_->Try(Publication(own, "w")), kSealed));
  EXPECT_TRUE(Refused(
      bob_->Try(Publication(bob_->Call(Naming<v1::GetBufferRequest>("w")).buffer().id(), "w")),
      kSealed));
  ann_->Call(Publication(own, "own"));
  EXPECT_THAT(Names(*ann_),
              ElementsAre("own", "large", "mask", "model/bias", "model/w", "none", "w"));

  const int64_t bytes = std::ssize(large) + 70 + 144 + 14 + 3;
  EXPECT_EQ(Connect(As("root"))->Call(v1::ListTenantsRequest()).preloaded_bytes(), bytes);
  EXPECT_EQ(ann_->Metric("gemmd_preloaded_bytes"), bytes);
  EXPECT_THAT(ann_->process().Log(), HasSubstr("not preloading \"odd\""));
}

TEST_P(PreloadTest, AnEmptyBatchHasRoomForItsScale) {
  weights_.Write("a.safetensors",
                 Safetensors({{"w", {"F8_E4M3", {0, 2, 4}, ""}}, {"w_scale", Scalar(3)}}));
  StartForTenants({Flag()});
  EXPECT_EQ(ann_->Call(Naming<v1::ReadBufferRequest>("w")).data(), Scalar(3).bytes);
}

TEST_P(PreloadTest, JoinsQuantizedTensorsWithTheirScales) {
  const std::map<Type, std::string> dtypes = {{kF32, "F32"},      {kBf16, "BF16"},
                                              {kE4m3, "F8_E4M3"}, {kE8m0, "F8_E8M0"},
                                              {kI8, "I8"},        {kE2m1, "U8"}};
  constexpr int64_t kAll = 1 << 20;
  const struct {
    std::string name;
    v1::Recipe recipe;
    Type type;
    Shape shape;
    std::vector<int64_t> stored_shape;
    const char* scales_ending;
    Type scales_type;
    std::vector<int64_t> scales_shape;
    Shape block;
    const char* ending = "";
    const char* factor_ending = nullptr;  // Of a tensor that holds 4.
    double factor = 1;
  } cases[] = {
      {"a.weight",
       v1::RECIPE_BLOCK_2D,
       kE4m3,
       {200, 288},
       {200, 288},
       "_scale_inv",
       kF32,
       {2, 3},
       {128, 128}},
      {"b.weight",
       v1::RECIPE_BLOCK_2D,
       kE4m3,
       {256, 256},
       {256, 256},
       "_scale_inv",
       kBf16,
       {2, 2},
       {128, 128}},
      {"c.weight",
       v1::RECIPE_BLOCK_2D,
       kE4m3,
       {256, 128},
       {256, 128},
       "_scale",
       kE8m0,
       {2, 1},
       {128, 128}},
      {"d",
       v1::RECIPE_BLOCK_2D,
       kE4m3,
       {130, 130, 2},
       {2, 130, 130},
       "_scale_inv",
       kF32,
       {2, 2, 2},
       {128, 128}},
      {"e.weight",
       v1::RECIPE_PER_TENSOR,
       kE4m3,
       {5, 16},
       {5, 16},
       "_scale",
       kF32,
       {},
       {kAll, kAll}},
      {"f.weight", v1::RECIPE_PER_LINE, kI8, {5, 16}, {5, 16}, "_scale", kBf16, {5, 1}, {1, kAll}},
      {"g.weight",
       v1::RECIPE_NVFP4,
       kE2m1,
       {6, 48},
       {6, 24},
       "_scale",
       kE4m3,
       {6, 3},
       {1, 16},
       "",
       "_scale_2",
       4},
      {"h.weight",
       v1::RECIPE_NVFP4,
       kE2m1,
       {6, 48},
       {6, 24},
       "_scale",
       kE4m3,
       {6, 3},
       {1, 16},
       "_packed",
       "_global_scale",
       0.25},
      {"i",
       v1::RECIPE_MXFP4,
       kE2m1,
       {4, 96, 2},
       {2, 4, 3, 16},
       "_scales",
       kE8m0,
       {2, 4, 3},
       {1, 32},
       "_blocks"},
      {"j.weight", v1::RECIPE_MXFP8, kE4m3, {4, 64}, {4, 64}, "_scale", kE8m0, {4, 2}, {1, 32}}};

  // The scales are in another shard than their elements.
  std::map<std::string, Tensor> first;
  std::map<std::string, Tensor> second;
  std::map<std::string, Dense> wanted;
  for (const auto& c : cases) {
    const Dense elements = Random(c.type, c.shape, Values::kSmallIntegers, rng_);
    const Shape blocks = {(c.shape.rows - 1) / c.block.rows + 1,
                          (c.shape.cols - 1) / c.block.cols + 1, c.shape.batch};
    const Dense scales =
        Exact(c.scales_type, blocks, [&](At) { return Number(1 << Between(0, 5, rng_)); });
    first[c.name + c.ending] = {dtypes.at(c.type), c.stored_shape, Pack(elements)};
    second[c.name + c.scales_ending] = {
        c.recipe == v1::RECIPE_MXFP4 ? "U8" : dtypes.at(c.scales_type), c.scales_shape,
        Pack(scales)};
    if (c.factor_ending != nullptr) second[c.name + c.factor_ending] = Scalar(4);
    wanted[c.name] = Exact(kF32, c.shape, [&](At at) {
      return elements[at] * scales[{at.b, at.i / c.block.rows, at.j / c.block.cols}] *
             Number(c.factor);
    });
  }
  weights_.Write("model-00001-of-00002.safetensors", Safetensors(first));
  weights_.Write("model-00002-of-00002.safetensors", Safetensors(second));
  const auto own = StartServer({Flag()});

  EXPECT_EQ(Names(*own).size(), std::size(cases));
  for (const auto& c : cases) {
    Case(c.name, [&] {
      const v1::Matrix described =
          own->Call(Naming<v1::GetBufferRequest>(c.name)).buffer().matrix();
      EXPECT_EQ(described.scales().recipe(), c.recipe);
      EXPECT_TRUE(Right(Mismatch(ValuesOf(*own, c.name), wanted[c.name])));
      // As a linear layer, through the description that a client is given.
      const Dense x = Random(kBf16, {3, c.shape.cols, c.shape.batch}, Values::kSmallIntegers, rng_);
      auto request = Parse<v1::GemmStridedBatchedRequest>(absl::Substitute(
          "batch_count: $0 transpose_b: TRANSPOSE_TRANSPOSE output {type: DATA_TYPE_F32}",
          c.shape.batch));
      *request.mutable_a() = Put(*own, x);
      *request.mutable_b() = described;
      EXPECT_TRUE(Right(
          Mismatch(Read(*own, own->Call(request).d()),
                   Multiply({.a = x, .b = Transposed(wanted[c.name]), .result = kF32}).values)));
    });
  }
}

// A row of ones against rows of 32 equal elements, each of which stands for 1.
TEST_P(PreloadTest, ScalesUnderOtherNamesReachTheProduct) {
  const auto all = [](const char* dtype, Type type, double value) {
    return Tensor{dtype, {4, 32}, Pack(Filled(type, {4, 32}, value))};
  };
  const Tensor zero = {"U8", {}, std::string(1, 0)};
  weights_.Write(
      "a.safetensors",
      Safetensors({{"mistral.weight", all("F8_E4M3", kE4m3, 256)},
                   {"mistral.qscale_weight", Scalar(1.0 / 256)},
                   {"mistral.qscale_act", Scalar(7)},
                   {"experts.gate_up_proj", all("F8_E4M3", kE4m3, 256)},
                   {"experts.gate_up_proj_weight_scale", Scalar(1.0 / 256)},
                   {"bnb.weight", all("I8", kI8, 127)},
                   {"bnb.SCB", {"F32", {4}, Pack(Filled(kF32, {1, 4}, 1))}},
                   {"bnb.weight_format", zero},
                   {"symmetric.weight", all("I8", kI8, 4)},
                   {"symmetric.weight_scale", Scalar(0.25)},
                   {"symmetric.weight_zero_point", zero},
                   {"pairs.weight", {"I8", {4, 16}, Pack(Filled(kE2m1, {4, 32}, 4))}},
                   {"pairs.scale", {"F8_E8M0", {4, 1}, Pack(Filled(kE8m0, {4, 1}, 0.25))}}}));
  const auto own = StartServer({Flag()});
  for (const std::string name : {"mistral.weight", "experts.gate_up_proj", "bnb.weight",
                                 "symmetric.weight", "pairs.weight"}) {
    auto request = Parse<v1::GemmRequest>(
        absl::Substitute("b {buffer {name: '$0'}} transpose_b: TRANSPOSE_TRANSPOSE "
                         "output {type: DATA_TYPE_F32 reply: ENCODING_VALUES}",
                         name));
    *request.mutable_a() = Put(*own, Filled(kBf16, {1, 32}, 1));
    EXPECT_NEAR(own->Call(request).d().values(3), 32, 1e-4) << name;
  }
}

TEST_P(PreloadTest, ARowOfScalesAppliesToColumns) {
  const Dense elements = Random(kE4m3, {64, 64}, Values::kSmallIntegers, rng_);
  const Dense scales = Exact(kF32, {1, 64}, [](At at) { return Number(at.j + 1); });
  weights_.Write("a.safetensors", Safetensors({{"w", {"F8_E4M3", {64, 64}, Pack(elements)}},
                                               {"w_scale", {"F32", {1, 64}, Pack(scales)}}}));
  const Dense wanted =
      Exact(kF32, {64, 64}, [&](At at) { return elements[at] * Number(at.j + 1); });
  EXPECT_TRUE(Right(Mismatch(ValuesOf(*StartServer({Flag()}), "w"), wanted)));
}

TEST_P(PreloadTest, WarnsOnceOfAFormatThatGemmdLacks) {
  std::map<std::string, Tensor> tensors;
  for (const std::string layer : {"a.", "b."}) {
    tensors[layer + "qweight"] = tensors[layer + "qzeros"] = {"I32", {1, 1}, "1234"};
    tensors[layer + "scales"] = Scalar(1);
  }
  weights_.Write("a.safetensors", Safetensors(tensors));
  const auto own = StartServer({Flag()});
  EXPECT_THAT(Names(*own), ElementsAre("a.scales", "b.scales"));
  EXPECT_THAT(own->process().Log(),
              HasSubstr(R"("a.qweight" and 3 more, because gemmd does not have GPTQ)"));
}

TEST_P(PreloadTest, WaitsForEveryShardThatTheIndexNames) {
  const auto shard = [](int number) {
    return absl::StrCat("model-0000", number, "-of-00002.safetensors");
  };
  const auto write = [&](int number, double value) {
    weights_.Write(shard(number), Safetensors({{absl::StrCat("w", number), Scalar(value)}}));
  };
  weights_.Write("model.safetensors.index.json",
                 absl::Substitute(R"({"weight_map": {"w0": "$0", "w1": "./$1", "w2": "$2", )"
                                  R"("tied": "$2"}})",
                                  shard(0), shard(1), shard(2)));
  weights_.Write("consolidated.safetensors.index.json", R"({"weight_map": {"w": "not fetched"}})");
  write(0, 1);
  write(1, 1);
  EXPECT_THAT(StartFailure({Flag()}), HasSubstr("lacks the shard \"" + shard(2)));

  write(2, 1);
  StartForTenants({Flag()});
  std::filesystem::remove(weights_.Path(shard(2)));
  write(0, 2);
  ASSERT_TRUE(Eventually([&] { return Failing(); }));
  EXPECT_EQ(ValueOf("w0"), 1);
  EXPECT_EQ(ValueOf("w2"), 1);
}

TEST_P(PreloadTest, FollowsAChangedConfig) {
  weights_.Write("m/a.safetensors",
                 Safetensors({{"w", {"I8", {2, 2}, std::string(4, 1)}},
                              {"w_scale", {"F32", {2}, Scalar(2).bytes + Scalar(3).bytes}}}));
  StartForTenants({Flag()});
  const auto top_right = [&] { return ValuesOf(*ann_, "m/w").elements.at(1).real(); };
  EXPECT_EQ(top_right(), 2);
  weights_.Write(
      "m/config.json",
      R"({"quantization_config": {"weight": {"qscheme": "per_channel", "ch_axis": 1}}})");
  EXPECT_TRUE(Eventually([&] { return top_right() == 3; }));
}

TEST_P(PreloadTest, PublishesAChangedFolderInOneStep) {
  const auto install = [&](int value) {
    const std::string version = absl::StrCat("..", value);
    for (const std::string name : {"x", "y"}) {
      weights_.Write(absl::StrCat(version, "/", name, ".safetensors"),
                     Safetensors({{name, Scalar(value)}}));
    }
    weights_.Link("..data", version);
  };
  install(2);
  for (const std::string file : {"x.safetensors", "y.safetensors"})
    weights_.Link(file, "..data/" + file);
  weights_.Write("kept.safetensors", Safetensors({{"kept", Scalar(1)}}));
  weights_.Write("gone.safetensors", Safetensors({{"gone", Scalar(1)}}));
  StartForTenants({Flag()});
  const std::string kept = ann_->Call(Naming<v1::GetBufferRequest>("kept")).buffer().id();
  bob_->Call(Publication(bob_->Upload("bob's"), "new"));

  std::filesystem::remove(weights_.Path("gone.safetensors"));
  weights_.Write("new.safetensors", Safetensors({{"new", Scalar(5)}}));
  install(3);
  const auto product = Parse<v1::GemmRequest>(
      "a {buffer {name: 'x'}} b {buffer {name: 'y'}} output {reply: ENCODING_VALUES}");
  double value = 4;
  for (const absl::Time end = absl::Now() + absl::Seconds(20); value == 4 && absl::Now() < end;) {
    value = ann_->Call(product).d().values(0);
  }
  EXPECT_EQ(value, 9);
  EXPECT_THAT(Names(*ann_), ElementsAre("kept", "new", "x", "y"));
  EXPECT_EQ(ann_->Call(Naming<v1::GetBufferRequest>("kept")).buffer().id(), kept);
  EXPECT_EQ(ValueOf("new"), 5);
  EXPECT_EQ(bob_->Call(Naming<v1::ReadBufferRequest>("new")).data(), "bob's");
  EXPECT_TRUE(Eventually([&] { return ann_->Metric("gemmd_preloaded_bytes") == 16; }));
}

TEST_P(PreloadTest, KeepsTheOldWeightsWhileTheFolderIsBad) {
  weights_.Write("a.safetensors", Safetensors({{"a", Scalar(1)}}));
  StartForTenants({Flag()});
  const std::string b = Safetensors({{"b", Scalar(3)}});
  weights_.Write("b.safetensors", b.substr(0, b.size() - 1));
  weights_.Write("a.safetensors", Safetensors({{"a", Scalar(2)}}));
  ASSERT_TRUE(Eventually([&] { return Failing(); }));
  EXPECT_EQ(ValueOf("a"), 1);
  EXPECT_THAT(ann_->process().Log(), AllOf(HasSubstr("b.safetensors"), HasSubstr("truncated")));

  weights_.Write("b.safetensors", b);
  ASSERT_TRUE(Eventually([&] { return !Failing(); }));
  EXPECT_EQ(ValueOf("a"), 2);
  EXPECT_EQ(ValueOf("b"), 3);
}

TEST_P(PreloadTest, ABadFolderStopsStartUp) {
  const auto stops = [&](const std::map<std::string, std::string>& files, const char* cause) {
    const ScratchFolder folder;
    for (const auto& [name, contents] : files) folder.Write(name + ".safetensors", contents);
    EXPECT_THAT(StartFailure({"--preload=" + folder.Path(), "--max_resident_bytes=1000"}),
                AllOf(HasSubstr("exit status 1"), HasSubstr("--preload"), HasSubstr(cause)));
  };
  const auto bytes = [](const char* dtype, int64_t rows, int64_t cols) {
    return Tensor{dtype, {rows, cols}, std::string(rows * cols, 0)};
  };
  const std::string good = Safetensors({{"w", Scalar(1)}});
  EXPECT_THAT(StartFailure({"--preload=" + weights_.Path("absent")}), HasSubstr("No such file"));
  stops({}, "no .safetensors file");
  stops({{"a", ""}}, "truncated");
  stops({{"a", "version https://git-lfs.github.com/spec/v1"}}, "git lfs pull");
  stops({{"a", good}, {"b", good}}, "in both");
  stops({{"model-00002-of-00002", good}}, "1 of the 2 shards");
  stops({{"a", Safetensors({{"two\\nlines", Scalar(1)}})}}, "control characters");
  stops({{"a", Safetensors({{"w", bytes("U8", 4, 16)}, {"w_scale", bytes("F8_E4M3", 4, 3)}})}},
        "fits no recipe");
  stops({{"a",
          Safetensors(
              {{"w", bytes("I8", 4, 16)}, {"w_scale", Scalar(1)}, {"w_zero_point", Scalar(8)}})}},
        "only if it is all zeros");
  stops({{"a", Safetensors({{"w", bytes("U8", 1, 1001)}})}}, "needs 1001 bytes");
}

}  // namespace
}  // namespace gemmd::test
