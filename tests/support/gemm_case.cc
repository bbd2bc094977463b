#include "tests/support/gemm_case.h"

#include "absl/strings/str_cat.h"

namespace gemmd::test {
namespace {

v1::Scalar ScalarOf(Number x, Type result) {
  v1::Scalar scalar;
  if (x.imag() != 0) {
    scalar.mutable_complex()->set_real(static_cast<double>(x.real()));
    scalar.mutable_complex()->set_imag(static_cast<double>(x.imag()));
  } else if (IsInteger(result)) {
    scalar.set_integer(static_cast<int64_t>(x.real()));
  } else {
    scalar.set_real(static_cast<double>(x.real()));
  }
  return scalar;
}

// Copies the fields of `from` that `to` has too. The GEMM messages differ in little else.
void CopySharedFields(const google::protobuf::Message& from, google::protobuf::Message& to) {
  const google::protobuf::Reflection& source = *from.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  source.ListFields(from, &fields);
  for (const auto* field : fields) {
    const auto* twin = to.GetDescriptor()->FindFieldByName(field->name());
    if (twin == nullptr) continue;
    if (field->enum_type() != nullptr) {
      to.GetReflection()->SetEnumValue(&to, twin, source.GetEnumValue(from, field));
    } else {
      to.GetReflection()->MutableMessage(&to, twin)->CopyFrom(source.GetMessage(from, field));
    }
  }
}

}  // namespace

Operand RandomOperand(const Client& client, const OperandCase& operand, Shape shape, Values values,
                      Rng& rng) {
  const bool both = operand.transpose == v1::TRANSPOSE_CONJUGATE_TRANSPOSE;
  const bool transposed = both || operand.transpose == v1::TRANSPOSE_TRANSPOSE;
  if (transposed) std::swap(shape.rows, shape.cols);
  if (operand.broadcast) shape.batch = 1;

  Operand result;
  if (operand.recipe == kNoRecipe) {
    result.values = Random(operand.type, shape, values, rng);
    result.matrix = Put(client, result.values, operand.storage);
  } else {
    const Quantized quantized =
        RandomQuantized(operand.recipe, operand.columnwise, operand.type, shape, values, rng);
    result = {Put(client, quantized, operand.storage, operand.scales),
              Dequantize(quantized, operand.type)};
  }
  if (transposed) result.values = Transposed(result.values);
  if (both || operand.transpose == v1::TRANSPOSE_CONJUGATE) {
    for (Number& element : result.values.elements) element = std::conj(element);
  }
  return result;
}

Product::Product(const Client& client, const GemmCase& gemm, Rng& rng,
                 const std::optional<Operand>& a, const std::optional<Operand>& b)
    : client_(&client), case_(gemm) {
  const auto [m, n, k] = gemm.size;
  const Shape shape{m, n, gemm.batch};
  const Type type = gemm.quantization ? kF32 : gemm.d.type;
  const auto add = [&](const std::optional<Operand>& given, const OperandCase& operand,
                       Shape operand_shape, v1::Matrix* field) {
    Operand made = given ? *given : RandomOperand(client, operand, operand_shape, gemm.values, rng);
    field->Swap(&made.matrix);
    return std::move(made.values);
  };

  ProductTerms terms{.a = add(a, gemm.a, {m, k, gemm.batch}, request_.mutable_a()),
                     .b = add(b, gemm.b, {k, n, gemm.batch}, request_.mutable_b()),
                     .alpha = gemm.alpha,
                     .beta = gemm.beta,
                     .result = type,
                     .scaled = gemm.a.recipe != kNoRecipe || gemm.b.recipe != kNoRecipe,
                     .tf32 = gemm.tf32};
  if (gemm.in_place) {
    terms.c = Random(type, shape, gemm.values, rng);
    *request_.mutable_c() = d_.emplace(client, *terms.c, gemm.d.storage).operand();
  } else {
    if (gemm.c) terms.c = add({}, *gemm.c, shape, request_.mutable_c());
    d_.emplace(client, gemm.d.type, shape, gemm.d.storage);
  }
  if (gemm.bias != Bias::kNone) {
    terms.bias = add({}, gemm.bias_operand.value_or(OperandCase{type}),
                     gemm.bias == Bias::kPerRow ? Shape{m, 1, gemm.batch} : Shape{1, n, gemm.batch},
                     request_.mutable_bias());
  }

  *request_.mutable_output() = d_->output();
  if (gemm.alpha != Number(1)) *request_.mutable_alpha() = ScalarOf(gemm.alpha, type);
  if (gemm.beta != Number(0)) *request_.mutable_beta() = ScalarOf(gemm.beta, type);
  request_.set_transpose_a(gemm.a.transpose);
  request_.set_transpose_b(gemm.b.transpose);
  request_.set_activation(gemm.activation);
  if (gemm.tf32) request_.set_precision(v1::PRECISION_TF32);
  if (gemm.quantization) {
    *request_.mutable_quantization() = *gemm.quantization;
    request_.mutable_amax();
  }

  Expected sum = Multiply(terms);
  if (gemm.values == Values::kSmallIntegers) sum.tolerance.clear();
  const Real epsilon = Epsilon(gemm.a.type, gemm.b.type, type);
  if (const auto& pre = gemm.pre_activation) {
    *request_.mutable_pre_activation() =
        pre_activation_.emplace(client, pre->type, shape, pre->storage).output();
    want_pre_activation_ = Activate(sum, v1::ACTIVATION_UNSPECIFIED, epsilon, pre->type);
  }
  want_d_ = Activate(std::move(sum), gemm.activation, epsilon, type);
}

v1::GemmStridedBatchedRequest Product::StridedRequest() const {
  v1::GemmStridedBatchedRequest strided;
  CopySharedFields(request_, strided);
  return strided;
}

std::string Product::ResultMismatch(const v1::GemmResponse& response) const {
  if (pre_activation_) {
    const std::string wrong =
        test::Mismatch(pre_activation_->Fetch(response.pre_activation()), want_pre_activation_);
    if (!wrong.empty()) return "pre_activation: " + wrong;
  }
  const Dense d = d_->Fetch(response.d());
  if (!case_.quantization) return test::Mismatch(d, want_d_);

  const Quantized want = Quantize(want_d_.values, *case_.quantization, case_.d.type);
  const bool swizzled = case_.quantization->layout() == v1::SCALE_LAYOUT_SWIZZLED;
  return test::Mismatch(Read(*client_, response.amax()), Amax(want_d_.values)) +
         ScalesMismatch(*client_, response.d().scales(), want, swizzled) +
         test::Mismatch(d, want.elements);
}

std::string Product::Mismatch(const v1::GemmResponse& response) const {
  std::string wrong;
  try {
    wrong = ResultMismatch(response);
  } catch (const std::exception& error) {
    wrong = error.what();
  }
  if (wrong.empty()) return "";
  return absl::StrCat(wrong, " | kernel: ", response.stats().kernel(), " | ", Brief(request_));
}

std::string Product::Mismatch(const v1::GemmStridedBatchedResponse& response) const {
  v1::GemmResponse plain;
  CopySharedFields(response, plain);
  return Mismatch(plain);
}

std::string Product::Run() const {
  const auto check = [this](const auto& reply) {
    return reply.ok() ? Mismatch(reply.response)
                      : absl::StrCat(reply.ToString(), " | ", Brief(request_));
  };
  return case_.batch == 1 ? check(client_->Try(request_)) : check(client_->Try(StridedRequest()));
}

std::string RunArray(const Client& client, const std::vector<Product>& products) {
  v1::GemmArrayRequest request;
  CopySharedFields(products.at(0).request(), request);
  for (const Product& product : products) {
    CopySharedFields(product.request(), *request.add_problems());
  }
  const Reply<v1::GemmArrayResponse> reply = client.Try(request);
  if (!reply.ok()) return absl::StrCat(reply.ToString(), " | ", Brief(request));
  if (reply.response.results_size() != request.problems_size()) return "wrong number of results";
  for (int i = 0; i < request.problems_size(); ++i) {
    v1::GemmResponse result = reply.response.results(i);
    *result.mutable_stats() = reply.response.stats();
    if (const std::string wrong = products[i].Mismatch(result); !wrong.empty()) {
      return absl::StrCat("problem ", i, " of ", products.size(), ": ", wrong);
    }
  }
  return "";
}

}  // namespace gemmd::test
