#include "server/preload/siblings.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

namespace gemmd::server {
namespace {

// What a layer quantizes beside its weight, and the words that can be said of those.
constexpr std::string_view kOtherSubjects[] = {"act", "activation", "bias",   "in",   "input", "k",
                                               "kv",  "out",        "output", "prob", "q",     "v"};
constexpr std::string_view kTheirParameters[] = {"2",     "amax",   "cache", "fake",   "global",
                                                 "inv",   "offset", "point", "qscale", "quantizer",
                                                 "scale", "ub",     "zero"};

constexpr std::string_view kQuantizationTerms[] = {"absmax", "codebook", "quant",
                                                   "scale",  "scb",      "zero"};

// The leaves that give each format away. The first that is present names it.
struct Signature {
  std::string_view leaf;
  std::string_view format;
  std::string_view second_leaf = leaf;
};
constexpr Signature kForeignFormats[] = {
    {"g_idx", "GPTQ", "qweight"},
    {"qzeros", "GPTQ or AWQ"},
    {"weight.absmax", "bitsandbytes' 4-bit format"},
    {"weight_packed", "compressed-tensors' packed integers"},
    {"bitmask", "compressed-tensors' sparse format", "compressed"},
    {"W_q", "HQQ"},
    {"codebooks", "AQLM"},
    {"weight_scales", "EETQ"},
    {"q_invperm", "EXL2"},
    {"trellis", "EXL3"},
    {"weight._shift", "Quanto's 2- or 4-bit format"},
    {"_weight_qdata", "one of torchao's packed formats"},
    {"biases", "MLX's format", "scales"}};

std::vector<std::string_view> WordsOf(std::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar("._"), absl::SkipEmpty());
}

auto AmongThe(std::span<const std::string_view> list) {
  return [list](std::string_view word) { return std::ranges::find(list, word) != list.end(); };
}

// Whether a tensor with this in its name leaves the weight's values alone, as "input_scale" does.
bool IsBystander(std::string_view text) {
  const std::vector<std::string_view> words = WordsOf(text);
  if (words.empty()) return false;
  const auto known = [](std::string_view word) {
    return AmongThe(kOtherSubjects)(word) || AmongThe(kTheirParameters)(word);
  };
  return (words.back() == "bias" && words.front() != "weight") || words.back() == "shape" ||
         (std::ranges::any_of(words, AmongThe(kOtherSubjects)) &&
          std::ranges::all_of(words, known));
}

bool SpeaksOfQuantization(std::string_view leaf) {
  const std::string lower = absl::AsciiStrToLower(leaf);
  return std::ranges::any_of(kQuantizationTerms,
                             [&](std::string_view term) { return absl::StrContains(lower, term); });
}

}  // namespace

TensorName::TensorName(std::string_view name) {
  const size_t weight = name.find(".weight.", name.rfind('/') + 1);
  const size_t start = (weight != std::string_view::npos ? weight : name.find_last_of("./")) + 1;
  module = name.substr(0, start);
  leaf = name.substr(start);
}

Siblings::Siblings(std::set<std::string_view> unused) : unused_(std::move(unused)) {
  for (const std::string_view name : unused_) {
    const TensorName parts(name);
    if (SpeaksOfQuantization(parts.leaf) && !IsBystander(parts.leaf)) {
      strays_.emplace(parts.module, name);
    }
  }
}

std::optional<std::string_view> Siblings::Owned(std::string_view matrix) const {
  const TensorName parts(matrix);
  const bool whole_module = parts.IsWeight() && parts.module.ends_with('.');
  const std::vector<std::string> starts =
      whole_module ? std::vector{std::string(parts.module)}
                   : std::vector{absl::StrCat(matrix, "."), absl::StrCat(matrix, "_")};
  for (const std::string& start : starts) {
    for (auto name = unused_.lower_bound(start); name != unused_.end() && name->starts_with(start);
         ++name) {
      const std::string_view rest = name->substr(start.size());
      // "w_1" is the next of a series that began with "w".
      const bool numbered = !whole_module && std::ranges::all_of(rest, absl::ascii_isdigit);
      if (*name != matrix && !numbered && !IsBystander(rest)) return *name;
    }
  }
  return std::nullopt;
}

std::optional<std::string_view> Siblings::Stray(std::string_view matrix) const {
  for (auto [stray, end] = strays_.equal_range(TensorName(matrix).module); stray != end; ++stray) {
    if (stray->second != matrix) return stray->second;
  }
  return std::nullopt;
}

std::optional<std::string_view> Siblings::ForeignFormat(std::string_view matrix) const {
  const std::string_view module = TensorName(matrix).module;
  const auto has = [&](std::string_view leaf) {
    return unused_.contains(absl::StrCat(module, leaf));
  };
  for (const auto& [leaf, format, second_leaf] : kForeignFormats) {
    if (has(leaf) && has(second_leaf)) return format;
  }
  return std::nullopt;
}

}  // namespace gemmd::server
