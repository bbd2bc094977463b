// Several ops that run as one call, without their intermediate results leaving the server.
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "gemmd/error.h"
#include "gemmd/operations.h"

namespace gemmd {

namespace client {
class Prepared;
}

// A matrix that each call of a prepared program brings.
struct ProgramInput {
  DataType type = DataType::kF32;
  int64_t rows = 0;  // With `open_rows`, only an example to check the program with; 0 stands for 1.
  int64_t cols = 0;
  bool open_rows = false;  // Each call may have another number of rows.
  std::optional<int64_t> batch_count{};
  std::string name{};  // Optional: for Matrix::Value, and for messages.
};

// Later releases add alternatives to both.
using AnyOp =
    std::variant<Gemm, GemmArray, SwizzleScales, UnswizzleScales, BlockScalesToMxfp8, Convert,
                 Quantize, Dequantize, Elementwise, AddRmsNorm, TopK, GemmGrouped, ProgramInput,
                 Where, Reduce, Normalize, Gather, Scatter, Concatenate, Attention>;
using AnyResult = std::variant<GemmResult, GemmArrayResult, ScalesResult, MatrixResult,
                               QuantizeResult, AddRmsNormResult, TopKResult, GemmGroupedResult>;

template <typename T>
concept Operation = requires { typename T::Result; } && std::constructible_from<AnyOp, T>;

// Finds one op's results in the ProgramResult of its program.
template <typename Result>
struct Step {
  size_t index = 0;
};

//   Program program;
//   Matrix scores = program.Define(Gemm{.a = queries, .b = Matrix::Published("table")});
//   Step best = program.Add(TopK{.input = scores, .k = 10});
//   Matrix indices = client.Run(program)[best].indices;
class Program {
 public:
  template <typename Given, Operation Op = std::remove_cvref_t<Given>>
  Step<typename Op::Result> Add(Given&& op) {
    ops_.emplace_back(std::forward<Given>(op));
    return {ops_.size() - 1};
  }

  // Adds `op` and returns its `output` as an operand for later ops. The value stays on the server
  // unless the output has a destination.
  template <Operation Op>
  Matrix Define(Op op) {
    if (op.output.name.empty()) op.output.name = "%" + std::to_string(ops_.size());
    Matrix value = Matrix::Value(op.output.name);
    Add(std::move(op));
    return value;
  }

  // Declares the next input, and returns it as an operand for later ops. A program with inputs runs
  // only through Client::Prepare.
  Matrix Input(ProgramInput input) {
    if (input.name.empty()) input.name = "%" + std::to_string(ops_.size());
    Matrix value = Matrix::Value(input.name);
    ops_.emplace_back(std::move(input));
    return value;
  }

  // With the inputs, in the order added.
  const std::vector<AnyOp>& ops() const { return ops_; }

 private:
  std::vector<AnyOp> ops_;
};

// A program that servers check and plan once, so that a call brings only its inputs.
//
//   Program program;
//   Matrix queries = program.Input({.type = DataType::kF32, .cols = 768, .open_rows = true});
//   Step best = program.Add(TopK{program.Define(Gemm{.a = queries, .b = table}), 10});
//   PreparedProgram search = client.Prepare(program);
//   Matrix indices = client.Run(search, {some_queries})[best].indices;
//
// Copies are cheap, and any thread may use them with any client. They keep the program's buffers
// alive.
class PreparedProgram {
 public:
  // The same program, whose ops run `times` times in each call. Every round sees the same inputs,
  // and the buffers as the round before left them. The results are those of the last.
  [[nodiscard]] PreparedProgram Repeated(int64_t times) const {
    PreparedProgram repeated = *this;
    repeated.repeat_ = times;
    return repeated;
  }

 private:
  friend class Client;

  std::shared_ptr<client::Prepared> prepared_;
  std::vector<size_t> returning_steps_;
  int64_t repeat_ = 1;
};

// Where the server spent a call's time. Copy and compute times are those of the whole batch.
struct CallStats {
  double queue_seconds = 0;
  double copy_in_seconds = 0;
  double compute_seconds = 0;
  double copy_out_seconds = 0;
  int32_t batch_size = 0;  // The requests that shared its launches, itself included.
  std::string kernel{};    // For people to read.
};

struct ProgramResult {
  std::vector<AnyResult> results{};  // One for each of Program::ops.
  CallStats stats{};

  template <typename Result>
  const Result& operator[](Step<Result> step) const {
    return std::get<Result>(results.at(step.index));
  }
};

// The results of a prepared program's ops that return something to the host or make a buffer. The
// others cost a call nothing.
struct PreparedResult {
  std::vector<size_t> steps{};       // Their indices in Program::ops, ascending.
  std::vector<AnyResult> results{};  // One for each of those.
  CallStats stats{};

  // Throws Error for any other op.
  template <typename Result>
  const Result& operator[](Step<Result> step) const {
    const auto found = std::ranges::find(steps, step.index);
    if (found == steps.end()) {
      throw Error(ErrorCode::kInvalidArgument,
                  "step " + std::to_string(step.index) + " of the prepared program returns nothing",
                  ErrorReason::kInvalidField);
    }
    return std::get<Result>(results.at(found - steps.begin()));
  }
};

// The results of an op that ran by itself.
template <Operation Op>
struct Reply : Op::Result {
  CallStats stats{};
};

}  // namespace gemmd
