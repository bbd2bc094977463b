// Finds the tensors that may change what a matrix means, by their names alone.
//
// A name is a module and a leaf, as in "layers.0.q_proj." and "weight". Everything in a module
// belongs to its "weight". Any other matrix owns the names that extend its own, as
// "gate_up_proj_scale" does "gate_up_proj".
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace gemmd::server {

struct TensorName {
  explicit TensorName(std::string_view name);

  // "weight", or a piece of it such as "weight._data".
  bool IsWeight() const { return leaf == "weight" || leaf.starts_with("weight."); }

  std::string_view module;  // Empty, or ends with a dot or a slash.
  std::string_view leaf;
};

class Siblings {
 public:
  // `unused` are the tensors that are no part of a quantized matrix. Their text must outlive this.
  explicit Siblings(std::set<std::string_view> unused);

  // One that belongs to the matrix, and is not known to leave its values alone as a bias does.
  std::optional<std::string_view> Owned(std::string_view matrix) const;
  // One in the matrix's module whose name speaks of quantization.
  std::optional<std::string_view> Stray(std::string_view matrix) const;
  // The format that gemmd lacks which the matrix's module is in, if it is a known one.
  std::optional<std::string_view> ForeignFormat(std::string_view matrix) const;

 private:
  const std::set<std::string_view> unused_;
  std::multimap<std::string_view, std::string_view> strays_;  // By module.
};

}  // namespace gemmd::server
