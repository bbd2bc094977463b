#include "client/cpp/calls/product_work.h"

#include <algorithm>
#include <array>
#include <utility>

#include "client/cpp/replicas/staging.h"
#include "client/cpp/wire/cords.h"
#include "client/cpp/wire/ops.h"
#include "client/cpp/wire/signature.h"

namespace gemmd::client {
namespace {

// Beyond these, a message holds too few calls for packing them to matter.
constexpr int64_t kMostOperandBytes = 128 << 10;
constexpr double kMostResultBytes = 512 << 10;

constexpr std::array kOperands = {&Gemm::a, &Gemm::b, &Gemm::c, &Gemm::bias};

bool OnHost(const Matrix& matrix) { return std::holds_alternative<Bytes>(matrix.source); }

// Whether it is absent or in a buffer, without a view, and so are its scales.
bool BringsNoData(const Matrix& matrix) {
  if (OnHost(matrix) || std::holds_alternative<ViewRef>(matrix.source)) return false;
  return !matrix.scales ||
         (BringsNoData(matrix.scales->matrix) && BringsNoData(matrix.scales->multiplier));
}

bool CanBeInput(const Matrix& matrix) {
  return OnHost(matrix) && matrix.type && !matrix.bytes().empty() &&
         matrix.bytes().size() <= kMostOperandBytes && matrix.order <= Order::kColumnMajor &&
         !matrix.batch_count && !matrix.window && !matrix.scales && !matrix.cute_layout;
}

// As if its elements were F64.
double GuessResultBytes(const Gemm& product) {
  const auto guess = [](const Matrix& matrix) {
    return Guess{static_cast<double>(matrix.batch_count.value_or(1)),
                 static_cast<double>(matrix.rows), static_cast<double>(matrix.cols)};
  };
  const Guess a = guess(product.a).After(product.transpose_a);
  const Guess b = guess(product.b).After(product.transpose_b);
  return std::max(a.batch, b.batch) * a.rows * b.cols * sizeof(double);
}

void AddWithScales(const Matrix& matrix, Footprint& footprint) {
  footprint.AddOperand(matrix);
  if (!matrix.scales) return;
  AddWithScales(matrix.scales->matrix, footprint);
  AddWithScales(matrix.scales->multiplier, footprint);
}

// The structs are taken apart by position, so that a new field stops the build until it is either
// added here or ruled out by Suits.
void Sign(const Gemm& product, Signature& signature) {
  const auto& [a, b, c, alpha, beta, transpose_a, transpose_b, bias, activation, precision, output,
               no_pre_activation, no_quantization, no_amax, no_batch_count] = product;
  const auto& [type, the_host, order, leading_dimension, batch_stride, no_window, no_name,
               interleave, no_cute_layout] = output;
  signature.Add(a, b, c, alpha, beta, transpose_a, transpose_b, bias, activation, precision, type,
                order, leading_dimension, batch_stride, interleave);
}

// The program with an input for each host operand, and the form of its calls.
FrequentCalls::Proposal Propose(Gemm product, const CallOptions& options) {
  Program program;
  std::vector<Matrix> inputs;
  for (const auto member : kOperands) {
    Matrix& operand = product.*member;
    if (!OnHost(operand)) continue;
    inputs.push_back(operand);
    operand = program.Input({*operand.type, operand.rows, operand.cols});
  }
  program.Add(std::move(product));
  FrequentCalls::Proposal proposal;
  Encode(program, /*open_rows=*/1, proposal.program);
  Encode(inputs, /*repeat=*/1, options, proposal.form);
  return proposal;
}

// Whether an ordinary call might fare better, or would be refused in other words.
bool MayComeOfPreparing(const Error& error) {
  using enum ErrorCode;
  const ErrorCode code = error.code();
  return code == kNotFound || code == kInvalidArgument || code == kOutOfRange ||
         code == kFailedPrecondition || error.reason() == ErrorReason::kReplyTooLarge ||
         error.reason() == ErrorReason::kLimitExceeded;
}

}  // namespace

bool ProductWork::Suits(const Program& program, const CallOptions& options) {
  const auto* product = program.ops().size() == 1 ? std::get_if<Gemm>(&program.ops()[0]) : nullptr;
  if (product == nullptr || !options.request_id.empty()) return false;
  const Output& output = product->output;
  const auto suits = [&](auto member) {
    return BringsNoData(product->*member) || CanBeInput(product->*member);
  };
  return (output.destination.index() == 0 || std::holds_alternative<ToHost>(output.destination)) &&
         !output.window && output.name.empty() && !output.cute_layout && !product->pre_activation &&
         !product->quantization && !product->amax && !product->batch_count &&
         !std::holds_alternative<Matrix>(product->alpha) &&
         !std::holds_alternative<Matrix>(product->beta) && std::ranges::all_of(kOperands, suits) &&
         GuessResultBytes(*product) <= kMostResultBytes;
}

ProductWork::ProductWork(Program program)
    : program_(std::move(program)), product_(std::get<Gemm>(program_.ops()[0])) {
  for (const auto member : kOperands) AddWithScales(product_.*member, footprint_);
  footprint_.guessed_result_bytes = GuessResultBytes(product_);
}

const Payload* ProductWork::Stage(Instance& instance, const CallContext& context, bool may_block) {
  payload_ = {};
  if (!must_be_ordinary_ && !NeedsUpload(footprint_, instance) &&
      FitsInReply(footprint_.guessed_result_bytes, instance)) {
    Signature signature;
    signature.Add(context.options.reproducible);
    Sign(product_, signature);
    payload_.form = instance.frequent_calls().Count(
        signature.text(), [&] { return Propose(product_, context.options); });
  }
  if (!payload_.form) {
    must_be_ordinary_ = true;
    if (!ordinary_) ordinary_ = std::make_unique<ProgramWork>(program_, context.options);
    return ordinary_->Stage(instance, context, may_block);
  }
  for (const auto member : kOperands) {
    if (OnHost(product_.*member)) payload_.data.push_back(ToCord((product_.*member).bytes()));
  }
  return &payload_;
}

bool ProductWork::Recover(Instance& instance, const Error& error) {
  if (ordinary_) return ordinary_->Recover(instance, error);
  if (!MayComeOfPreparing(error)) return false;
  instance.frequent_calls().Forget(payload_.form);
  must_be_ordinary_ = true;
  return true;
}

ProgramResult ProductWork::Finish(Instance& instance, const Answer& answer, Fetches& fetches) {
  if (ordinary_) return ordinary_->Finish(instance, answer, fetches);
  ExpectResults(answer);
  const ResultSlot slot = {.output = &product_.output, .to_host = true};
  return Decode(answer, program_, {&slot, 1}, instance.leases(), fetches);
}

}  // namespace gemmd::client
