// A .safetensors file is refused with a FileError, or gives tensors that lie within it. Those are
// refused as weights, or each lies within the buffer that it is preloaded into. Each input also
// serves as a config.json and as a shard index.
#include <absl/log/check.h>

#include "common/files/safetensors.h"
#include "server/preload/shards.h"
#include "server/preload/weights.h"
#include "tests/fuzz/seeded.h"

namespace gemmd::files {
namespace {

std::string FileOf(std::string_view header, std::string_view data) {
  std::string file(8, 0);
  for (size_t i = 0; i < file.size(); ++i) file[i] = static_cast<char>(header.size() >> 8 * i);
  return file.append(header).append(data);
}

void CheckTensor(std::string_view file, const std::string& name) {
  try {
    const Array array = ParseSafetensors(file, name);
    CHECK_EQ(std::ssize(array.bytes), BytesOf(array.type, array.shape));
    CHECK(array.bytes.begin() >= file.begin() && array.bytes.end() <= file.end());
  } catch (const FileError&) {
    return;
  }
}

void CheckWeights(const server::Inventory& inventory) {
  const auto weights = server::AssembleWeights(inventory);
  if (!weights.ok()) return;
  for (const server::Weight& weight : weights->served) {
    int64_t end = 0;
    for (const auto& [tensor, offset, change] : weight.parts) {
      const int64_t widening =
          change == server::Weight::Change::kNone ? 1 : 32 / BitsOf(tensor->type);
      CHECK_GE(offset, end);
      end = offset + tensor->bytes * widening;
    }
    CHECK_EQ(end, weight.bytes);
    const server::Operand& matrix = weight.description;
    for (const server::View& view : {matrix.elements, matrix.scales, matrix.multiplier}) {
      if (view) CHECK_LE(view.offset + view.SpanBytes(), weight.bytes);
    }
  }
}

void Check(std::string_view file) {
  CheckTensor(file, "");
  std::vector<TensorEntry> entries;
  try {
    entries = ParseSafetensorsIndex(file.substr(0, SafetensorsHeaderBytes(file)), std::ssize(file));
  } catch (const FileError&) {
    return;
  }
  server::Inventory inventory;
  for (const TensorEntry& entry : entries) {
    CheckTensor(file, entry.name);
    if (!entry.type) continue;
    CHECK_EQ(entry.bytes, BytesOf(*entry.type, entry.shape));
    CHECK(entry.offset >= 0 && entry.bytes <= std::ssize(file) - entry.offset);
    inventory.tensors[entry.name] = {*entry.type, entry.shape, 0, entry.offset, entry.bytes};
  }
  CheckWeights(inventory);
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static const std::string kSamples[] = {
      FileOf(R"({"w":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]}})", "abcdefgh"),
      FileOf(R"({"__metadata__":{"a":"b"},"s":{"dtype":"F32","shape":[],"data_offsets":[0,4]},)"
             R"("q":{"dtype":"F4","shape":[2,4],"data_offsets":[4,8]},)"
             R"("m":{"dtype":"BOOL","shape":[0,1000000000000],"data_offsets":[8,8]},)"
             R"("u":{"dtype":"U16","shape":[0],"data_offsets":[8,8]}})",
             "abcdefgh"),
      FileOf(R"({"w":{"dtype":"U8","shape":[1,1,8],"data_offsets":[0,8]},)"
             R"("w_scale":{"dtype":"F8_E4M3","shape":[1,1],"data_offsets":[0,1]},)"
             R"("w_scale_2":{"dtype":"F32","shape":[],"data_offsets":[0,4]}})",
             "abcdefgh"),
      FileOf(R"({"w":{"dtype":"F8_E4M3","shape":[1,0,4],"data_offsets":[0,0]},)"
             R"("w_scale_inv":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]},)"
             R"("x_blocks":{"dtype":"U8","shape":[2,1,4],"data_offsets":[0,8]},)"
             R"("x_scales":{"dtype":"U8","shape":[2,1],"data_offsets":[0,2]}})",
             "abcdefgh"),
      FileOf(R"({"m.weight":{"dtype":"I8","shape":[2,4],"data_offsets":[0,8]},)"
             R"("m.SCB":{"dtype":"F16","shape":[1,4],"data_offsets":[0,8]},)"
             R"("m.weight_format":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})",
             "abcdefgh"),
      R"({"quantization_config":{"weight_block_size":[128,128],"w":{"group_size":32,"a":[NaN]}}})",
      R"({"metadata":{"total_size":8},"weight_map":{"w":"a.safetensors"}})"};
  return test::MutateOrRestart(data, size, max_size, seed, kSamples);
}

// Any change to the length of a header would need one to the number before it, so each input also
// serves as a bare header.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file = test::AsText(data, size);
  Check(file);
  server::ParseModelConfig(file).IgnoreError();
  server::ParseShardIndex(file).IgnoreError();
  if (size > 16) Check(FileOf(file.substr(8, size - 16), file.substr(size - 8)));
  return 0;
}

}  // namespace gemmd::files
