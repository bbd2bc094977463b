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
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kRsqrt,
  kNegate,
  kAbs,
  kSign,
  kFloor,
  kCeil,
  kRound,
  kPower,
  kFloorDivide,
  kRemainder,
  kMinimum,
  kMaximum,
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
  kNot,
  kAnd,
  kOr,
  kXor,
  kWhere,
};
inline constexpr Function kLastFunction = Function::kWhere;

enum class Reduction : uint8_t {
  kSum = 1,
  kMean,
  kProduct,
  kSumOfSquares,
  kMaximum,
  kMinimum,
  kArgmax,
  kArgmin,
  kAny,
  kAll,
  kRunningSum,
};

enum class Normalization : uint8_t { kSoftmax = 1, kLogSoftmax, kLayer };

// The index of a matrix that an op runs over: a sum over kRows leaves one row.
enum class Axis : uint8_t { kRows = 1, kColumns };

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
  int arguments;  // Without the condition of kWhere.
  Domain domain;
  Activation activation = Activation::kNone;  // The one that computes it, if any does.
  bool booleans = false;                      // It takes booleans to booleans.
  bool predicate = false;                     // Its result is boolean, whatever it takes.
  bool bitwise = false;                       // It takes no floating-point numbers.
};

// A table, written as a switch so that the compiler asks for a row for each new function.
constexpr FunctionInfo InfoOf(Function function) {
  using enum Function;
  constexpr auto kOf = [](Activation same) { return FunctionInfo{1, DomainOf(same), same}; };
  constexpr Domain kFloats = {.integers = false, .complex = false};
  constexpr Domain kReals = {.integers = true, .complex = false};
  constexpr Domain kNumbers = {.integers = true, .complex = true};
  switch (function) {
    case kAdd:
    case kSubtract:
    case kMultiply:
      return {2, kNumbers};
    case kDivide:
      return {2, {.integers = false, .complex = true}};
    case kSqrt:
    case kExp:
    case kExpm1:
    case kLog:
    case kLog1p:
    case kTanh:
    case kSigmoid:
    case kErf:
    case kSin:
    case kCos:
    case kRsqrt:
      return {1, kFloats};
    case kRelu:
      return kOf(Activation::kRelu);
    case kGeluTanh:
      return kOf(Activation::kGeluTanh);
    case kGeluErf:
      return kOf(Activation::kGeluErf);
    case kSilu:
      return kOf(Activation::kSilu);
    case kNegate:
      return {1, kNumbers};
    case kAbs:
    case kSign:
    case kFloor:
    case kCeil:
    case kRound:
      return {1, kReals};
    case kPower:
    case kFloorDivide:
    case kRemainder:
      return {2, kReals};
    case kMinimum:
    case kMaximum:
      return {.arguments = 2, .domain = kReals, .booleans = true};
    case kEqual:
    case kNotEqual:
    case kLess:
    case kLessEqual:
    case kGreater:
    case kGreaterEqual:
      return {.arguments = 2, .domain = kReals, .predicate = true};
    case kNot:
      return {.arguments = 1, .domain = kReals, .predicate = true};
    case kAnd:
    case kOr:
    case kXor:
      return {.arguments = 2, .domain = kReals, .booleans = true, .bitwise = true};
    case kWhere:
      return {.arguments = 2, .domain = kNumbers, .booleans = true};
  }
  return {};
}

constexpr bool IsBinary(Function function) { return InfoOf(function).arguments == 2; }

}  // namespace gemmd
