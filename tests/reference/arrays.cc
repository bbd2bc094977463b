#include "tests/reference/arrays.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tests/reference/functions.h"

namespace gemmd::test {
namespace {

using enum v1::Reduction;

bool IsWhole(Type type) { return IsInteger(type) || type == kBool; }

std::vector<int64_t> StridesOf(const v1::View& view, const std::vector<int64_t>& shape) {
  if (!view.strides().empty()) return {view.strides().begin(), view.strides().end()};
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

__int128 LastNumberOf(const v1::View& view, const std::vector<int64_t>& shape) {
  const std::vector<int64_t> strides = StridesOf(view, shape);
  __int128 last = view.offset();
  for (size_t axis = 0; axis < shape.size(); ++axis)
    last += static_cast<__int128>(shape[axis] - 1) * strides[axis];
  return last;
}

using Line = std::vector<Number>;
// A result, and how far from it an answer may be.
using Estimate = std::pair<Number, Real>;

// Replaces each line along `axis` by the `length` estimates that `map(first, line, estimates)`
// appends, where `first` is the position of the line's first element.
template <typename Map>
Expected MapLines(const Dense& input, Axis axis, int64_t length, Type type, const Map& map) {
  Shape shape = input.shape;
  Line line(Along(axis, shape));
  Along(axis, shape) = length;
  Expected want = {Filled(type, shape, 0), std::vector<Real>(shape.size())};
  std::vector<Estimate> estimates;
  ForEach(WithLength(shape, axis, 1), [&](const At first) {
    At at = first;
    int64_t& index = Along(axis, at);
    for (index = 0; index < std::ssize(line); ++index) line[index] = input[at];
    estimates.clear();
    map(first, line, estimates);
    for (index = 0; index < length; ++index) {
      want.values[at] = estimates.at(index).first;
      want.tolerance[want.values.Index(at)] = estimates[index].second;
    }
  });
  return want;
}

// The first NaN, or else the first that nothing exceeds in the direction of `sign`.
int64_t IndexOfExtreme(const Line& line, int sign) {
  int64_t best = 0;
  for (int64_t i = 0; i < std::ssize(line); ++i) {
    if (std::isnan(line[i].real())) return i;
    if (sign * line[i].real() > sign * line[best].real()) best = i;
  }
  return best;
}

// A sum or a product so far, in the arithmetic of the input's kind.
class Total {
 public:
  Total(v1::Reduction reduction, Type input, Type result)
      : reduction_(reduction),
        input_(input),
        result_(result),
        bits_(reduction == REDUCTION_PRODUCT ? 1 : 0),
        value_(static_cast<Real>(bits_)) {}

  void Add(Number x) {
    ++count_;
    const uint64_t bits = IsWhole(input_) ? BitsOf(x) : 0;
    if (reduction_ == REDUCTION_PRODUCT) {
      bits_ *= bits;
      value_ = IsComplex(input_) ? value_ * x : value_.real() * x.real();
      magnitude_ = 4 * std::abs(value_);
      return;
    }
    const bool squares = reduction_ == REDUCTION_SUM_OF_SQUARES;
    const Number term = squares ? x.real() * x.real() : x;
    bits_ += squares ? bits * bits : bits;
    value_ += term;
    magnitude_ += std::abs(term.real()) + std::abs(term.imag());
  }

  // The bound holds for any order of the terms.
  Estimate Get() const {
    if (IsWhole(input_) && IsInteger(result_)) return {Wrap(result_, bits_), 0};
    const Real error = (count_ + 1) * magnitude_ * DBL_EPSILON;
    if (reduction_ != REDUCTION_MEAN) return {value_, error};
    return {Number(value_.real() / count_, IsComplex(input_) ? value_.imag() / count_ : 0),
            error / count_};
  }

 private:
  v1::Reduction reduction_;
  Type input_;
  Type result_;
  uint64_t bits_;
  Number value_;
  Real magnitude_ = 0;
  Real count_ = 0;
};

// Rounding errors of random inputs add up like a random walk.
Real SumError(int64_t terms, Real epsilon) {
  return (8 + 2 * std::sqrt(static_cast<Real>(terms))) * epsilon;
}

At Indexed(At at, const Dense& indices, Shape input, Axis axis) {
  const auto index = static_cast<int64_t>(indices[at].real());
  Along(axis, at) = index < 0 ? index + Along(axis, input) : index;
  return at;
}

Shape GatheredShape(Shape input, Shape indices, Axis axis) {
  return Broadcast(WithLength(input, axis, 1), indices);
}

// T is a type that is quick, and has more bits than the scores.
template <typename T>
Expected AttendIn(const AttentionTerms& terms, Type type) {
  const auto [queries, depth, heads] = terms.query.shape;
  const int64_t keys = terms.key.shape.rows;
  const int64_t width = terms.value.shape.cols;
  const auto reals = [](const Dense& matrix) {
    std::vector<T> parts;
    parts.reserve(matrix.elements.size());
    for (const Number x : matrix.elements) parts.push_back(static_cast<T>(x.real()));
    return parts;
  };
  const std::vector<T> q = reals(terms.query);
  const std::vector<T> k = reals(terms.key);
  const std::vector<T> v = reals(terms.value);
  const T scale = terms.scale ? *terms.scale : 1 / std::sqrt(static_cast<T>(depth));
  const Type stored = terms.query.type;
  const Real epsilon = stored == kF64 ? DBL_EPSILON : FLT_EPSILON;
  // Tensor cores take the weights of the values in the values' type, in which some are subnormal.
  const Real rounding = stored == kBf16 ? 0x1p-8L : stored == kF16 ? 0x1p-11L + keys * 0x1p-24L : 0;

  Expected want = {{type, {queries, width, heads}}};
  std::vector<T> weights(keys);
  ForEach({queries, 1, heads}, [&](At at) {
    const auto member = [&](const Dense& shared) {
      return at.b / (terms.query.shape.batch / shared.shape.batch);
    };
    const int64_t length = terms.query.shape.cols;
    const int64_t query = (at.b * terms.query.shape.rows + at.i) * length;
    const int64_t first_key = member(terms.key) * keys;
    const int64_t mask_member = terms.mask ? member(*terms.mask) : 0;
    constexpr T kHidden = -std::numeric_limits<T>::infinity();
    T best = kHidden;
    T largest = 0;  // Of the sums of the magnitudes of a score's terms.
    for (int64_t j = 0; j < keys; ++j) {
      T& score = weights[j] = 0;
      if (terms.mask) score = static_cast<T>((*terms.mask)[{mask_member, at.i, j}].real());
      if (terms.mask && terms.mask->type == kBool) score = score != 0 ? 0 : kHidden;
      if (terms.causal_offset && j - at.i > *terms.causal_offset) score = kHidden;
      if (score == kHidden) continue;
      T magnitude = std::abs(score);
      for (int64_t p = 0; p < length; ++p) {
        const T term = scale * q[query + p] * k[(first_key + j) * length + p];
        score += term;
        magnitude += std::abs(term);
      }
      best = std::max(best, score);
      largest = std::max(largest, magnitude);
    }
    T total = 0;
    for (T& weight : weights) total += weight = weight == kHidden ? 0 : std::exp(weight - best);
    const Real error =
        2 * largest * SumError(length, epsilon) + 2 * SumError(keys, epsilon) + rounding;
    for (int64_t column = 0; column < width; ++column) {
      T sum = 0;
      T magnitude = 0;
      for (int64_t j = 0; j < keys; ++j) {
        const T term = weights[j] * v[(first_key + j) * width + column];
        sum += term;
        magnitude += std::abs(term);
      }
      want.values.elements.emplace_back(total == 0 ? 0 : sum / total);
      want.tolerance.push_back(total == 0 ? 0 : error * magnitude / total);
    }
  });
  return want;
}

}  // namespace

Dense NumbersOf(const v1::View& view, int64_t size) {
  std::vector<int64_t> shape(view.shape().begin(), view.shape().end());
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    for (*open = 1; LastNumberOf(view, shape) < size;) ++*open;
    --*open;
  }
  const std::vector<int64_t> strides = StridesOf(view, shape);
  Shape folded;
  for (const int64_t length : shape) folded = {folded.cols, length, folded.batch * folded.rows};
  int64_t next = 0;
  return Exact(kI64, folded, [&](At) -> Real {
    int64_t number = view.offset();
    int64_t rest = next++;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
      number += rest % shape[axis] * strides[axis];
    return number;
  });
}

Dense Through(const v1::View& view, const Dense& matrix) {
  const Dense numbers = NumbersOf(view, matrix.shape.size());
  return Exact(matrix.type, numbers.shape,
               [&](At at) { return matrix.elements.at(BitsOf(numbers[at])); });
}

Type DefaultType(v1::Reduction reduction, Type input) {
  if (reduction == REDUCTION_ARGMAX || reduction == REDUCTION_ARGMIN) return kI64;
  if (reduction == REDUCTION_ANY || reduction == REDUCTION_ALL) return kBool;
  if (IsFp8(input) || input == kE2m1) return kF32;
  if (!IsWhole(input) || reduction == REDUCTION_MAXIMUM || reduction == REDUCTION_MINIMUM)
    return input;
  return reduction == REDUCTION_MEAN ? kF64 : kI64;
}

Expected Reduce(v1::Reduction reduction, const Dense& input, Axis axis, Type type) {
  const bool running = reduction == REDUCTION_RUNNING_SUM;
  Shape shape = input.shape;
  const auto reduce = [&](At /*first*/, const Line& line, std::vector<Estimate>& results) {
    if (reduction == REDUCTION_MAXIMUM || reduction == REDUCTION_MINIMUM) {
      results.emplace_back(line.at(IndexOfExtreme(line, reduction == REDUCTION_MAXIMUM ? 1 : -1)),
                           0);
    } else if (reduction == REDUCTION_ARGMAX || reduction == REDUCTION_ARGMIN) {
      results.emplace_back(
          static_cast<Real>(IndexOfExtreme(line, reduction == REDUCTION_ARGMAX ? 1 : -1)), 0);
    } else if (reduction == REDUCTION_ANY || reduction == REDUCTION_ALL) {
      const int64_t zeros = std::ranges::count(line, Number(0));
      results.emplace_back(
          static_cast<Real>(reduction == REDUCTION_ANY ? zeros < std::ssize(line) : zeros == 0), 0);
    } else {
      Total total(reduction, input.type, type);
      for (const Number x : line) {
        total.Add(x);
        if (running) results.push_back(total.Get());
      }
      if (!running) results.push_back(total.Get());
    }
  };
  return MapLines(input, axis, running ? Along(axis, shape) : 1, type, reduce);
}

Expected Normalize(v1::Normalization normalization, const Dense& input, Axis axis, Type type,
                   const LayerTerms& layer) {
  Shape shape = input.shape;
  const int64_t length = Along(axis, shape);
  const Real epsilon = Epsilon(input.type, input.type, type);
  const Real sum_error = SumError(length, epsilon);
  const auto softmax = [&](At /*first*/, const Line& line, std::vector<Estimate>& results) {
    Real best = -kInf;
    for (const Number x : line) best = std::fmax(best, x.real());
    Real total = 0;
    for (const Number x : line) total += std::exp(x.real() - best);
    const Real log_total = std::log(total);
    for (const Number x : line) {
      const Real logarithm = x.real() - best - log_total;
      const Real error =
          sum_error + (std::isinf(logarithm) ? 0 : 4 * epsilon * std::abs(logarithm));
      if (normalization == v1::NORMALIZATION_LOG_SOFTMAX) {
        results.emplace_back(logarithm, error);
      } else {
        const Real value = std::exp(logarithm);
        results.emplace_back(value, std::isinf(logarithm) ? 0 : value * error + FLT_MIN);
      }
    }
  };
  const auto layer_norm = [&](At at, const Line& line, std::vector<Estimate>& results) {
    Real mean = 0;
    Real magnitude = 0;
    Real variance = 0;
    for (const Number x : line) {
      mean += x.real() / length;
      magnitude += std::abs(x.real()) / length;
    }
    for (const Number x : line) variance += (x.real() - mean) * (x.real() - mean) / length;
    for (const Number x : line) {
      const Real gain =
          (layer.weight ? (*layer.weight)[at].real() : 1) / std::sqrt(variance + layer.epsilon);
      const Real bias = layer.bias ? (*layer.bias)[at].real() : 0;
      const Real centred = x.real() - mean;
      results.emplace_back(centred * gain + bias,
                           sum_error * (std::abs(centred) + magnitude) * std::abs(gain) +
                               2 * epsilon * std::abs(bias));
      ++Along(axis, at);
    }
  };
  return normalization == v1::NORMALIZATION_LAYER ? MapLines(input, axis, length, type, layer_norm)
                                                  : MapLines(input, axis, length, type, softmax);
}

Dense Gather(const Dense& input, const Dense& indices, Axis axis) {
  return Exact(input.type, GatheredShape(input.shape, indices.shape, axis),
               [&](At at) { return input[Indexed(at, indices, input.shape, axis)]; });
}

Dense Scatter(Dense input, const Dense& indices, const Dense& updates, Axis axis) {
  ForEach(GatheredShape(input.shape, indices.shape, axis),
          [&](At at) { input[Indexed(at, indices, input.shape, axis)] = updates[at]; });
  return input;
}

Dense Concatenate(const std::vector<Dense>& inputs, Axis axis, Type type) {
  int64_t length = 0;
  for (const Dense& input : inputs) length += axis == kRows ? input.shape.rows : input.shape.cols;
  Dense joined = Filled(type, WithLength(inputs.front().shape, axis, length), 0);
  int64_t start = 0;
  for (const Dense& input : inputs) {
    ForEach(input.shape, [&](At at) {
      const Number x = input[at];
      Along(axis, at) += start;
      joined[at] =
          IsInteger(input.type) && IsInteger(type) ? Wrap(type, BitsOf(x)) : Round(type, x);
    });
    start += axis == kRows ? input.shape.rows : input.shape.cols;
  }
  return joined;
}

Expected Attend(const AttentionTerms& terms, Type type) {
  return terms.query.type == kF64 ? AttendIn<Real>(terms, type) : AttendIn<double>(terms, type);
}

}  // namespace gemmd::test
