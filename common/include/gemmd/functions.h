// The functions that ops apply to elements. The numbers are those of the API's enums.
#pragma once

#include <cstdint>

namespace gemmd {

enum class Activation : uint8_t { kNone, kRelu, kGeluTanh, kGeluErf, kSilu };

enum class Precision : uint8_t {
  kFull,
  kTf32,   // F32 and C64 operands may be rounded to a 10-bit mantissa.
  kSplit,  // F32 operands may be split for tensor cores, with no loss of accuracy.
};

enum class Function : uint8_t {
  kAdd = 1,
  kSubtract,
  kMultiply,
  kDivide,
  kSqrt,
  kRelu,
  kGeluTanh,
  kGeluErf,
  kSilu,
};

// What a function takes beside real floating-point numbers.
struct Domain {
  bool integers;  // It takes integers to integers.
  bool complex;   // It is defined for complex numbers.
};

constexpr Domain DomainOf(Activation activation) {
  return {activation == Activation::kNone || activation == Activation::kRelu,
          activation == Activation::kNone};
}

struct FunctionInfo {
  int arguments;
  Domain domain;
  Activation activation = Activation::kNone;  // The one that computes it, if any does.
};

// A table, written as a switch so that the compiler asks for a row for each new function.
constexpr FunctionInfo InfoOf(Function function) {
  constexpr auto kOf = [](Activation same) { return FunctionInfo{1, DomainOf(same), same}; };
  switch (function) {
    case Function::kAdd:
    case Function::kSubtract:
    case Function::kMultiply:
      return {2, {.integers = true, .complex = true}};
    case Function::kDivide:
      return {2, {.integers = false, .complex = true}};
    case Function::kSqrt:
      return {1, {.integers = false, .complex = false}};
    case Function::kRelu:
      return kOf(Activation::kRelu);
    case Function::kGeluTanh:
      return kOf(Activation::kGeluTanh);
    case Function::kGeluErf:
      return kOf(Activation::kGeluErf);
    case Function::kSilu:
      return kOf(Activation::kSilu);
  }
  return {};
}

constexpr bool IsBinary(Function function) { return InfoOf(function).arguments == 2; }

}  // namespace gemmd
