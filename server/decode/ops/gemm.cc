// The three product requests, which all become one Gemm op.
#include <cmath>
#include <optional>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

// The fields that hold for every problem of a request.
struct Settings {
  const v1::Scalar& alpha;
  const v1::Scalar& beta;
  int transpose_a;
  int transpose_b;
  int activation;
  int precision;
  const v1::Quantization* quantization;

  template <typename Request>
  static Settings Of(const Request& r) {
    return {r.alpha(),
            r.beta(),
            r.transpose_a(),
            r.transpose_b(),
            r.activation(),
            r.precision(),
            r.has_quantization() ? &r.quantization() : nullptr};
  }
};

// The fields of one problem, null where unset, and where to describe its results.
struct Problem {
  const v1::Matrix* a;
  const v1::Matrix* b;
  const v1::Matrix* c;
  const v1::Matrix* bias;
  const v1::Output& output;
  const v1::Output* pre_activation;
  const v1::Output* amax;
  v1::Matrix& d_reply;
  v1::Matrix* pre_activation_reply;
  v1::Matrix* amax_reply;
  std::optional<int64_t> batch;

  template <typename Request, typename Response>
  static Problem Of(const Request& p, Response& r) {
    return {p.has_a() ? &p.a() : nullptr,
            p.has_b() ? &p.b() : nullptr,
            p.has_c() ? &p.c() : nullptr,
            p.has_bias() ? &p.bias() : nullptr,
            p.output(),
            p.has_pre_activation() ? &p.pre_activation() : nullptr,
            p.has_amax() ? &p.amax() : nullptr,
            *r.mutable_d(),
            p.has_pre_activation() ? r.mutable_pre_activation() : nullptr,
            p.has_amax() ? r.mutable_amax() : nullptr};
  }
};

bool HasUntypedNumbers(const v1::Matrix& matrix) {
  return matrix.type() == 0 && HasNumbers(matrix);
}

class GemmDecoder {
 public:
  GemmDecoder(Decoder& decoder, const Settings& settings, const Field& field)
      : decoder_(decoder), settings_(settings), field_(field) {}

  absl::Status ReadSettings() {
    ABSL_ASSIGN_OR_RETURN(turn_a_, ReadTranspose(settings_.transpose_a, field_ / "transpose_a"));
    ABSL_ASSIGN_OR_RETURN(turn_b_, ReadTranspose(settings_.transpose_b, field_ / "transpose_b"));
    ABSL_ASSIGN_OR_RETURN(
        arithmetic().activation,
        EnumIn<Activation>(settings_.activation, 0, v1::Activation_MAX, field_ / "activation"));
    ABSL_ASSIGN_OR_RETURN(
        arithmetic().precision,
        EnumIn<Precision>(settings_.precision, 0, v1::Precision_MAX, field_ / "precision"));
    ABSL_RETURN_IF_ERROR(ReadScalar(settings_.alpha, field_ / "alpha", arithmetic().alpha));
    return ReadScalar(settings_.beta, field_ / "beta", arithmetic().beta);
  }

  absl::Status Add(const Problem& problem, const Field& field) {
    decoder_.NextItem();
    Product product;
    ABSL_RETURN_IF_ERROR(ReadFactors(problem, field, product));
    ABSL_ASSIGN_OR_RETURN(const DataType type, ReadAddends(problem, field, product));
    ABSL_RETURN_IF_ERROR(CheckTypes(product, type, field));
    ABSL_ASSIGN_OR_RETURN(Layout result, BroadcastOperands(problem, field, product));
    result.type = type;
    ABSL_RETURN_IF_ERROR(PlaceResults(problem, field, result, product.results));
    if (!result.empty()) gemm_.products.push_back(Simplified(product));
    return absl::OkStatus();
  }

  void Emit() {
    if (!gemm_.products.empty()) decoder_.Emit(std::move(gemm_));
    for (Op& op : quantizing_) decoder_.Emit(std::move(op));
  }

 private:
  struct Types {
    DataType a;
    DataType b;
    DataType d;
    DataType accumulator;
    bool operator==(const Types&) const = default;
  };

  ops::Arithmetic<View>& arithmetic() { return gemm_.arithmetic; }

  absl::Status ReadScalar(const v1::Scalar& scalar, const Field& field,
                          ops::Coefficient<View>& value) {
    if (scalar.has_integer()) value = {static_cast<double>(scalar.integer()), 0, scalar.integer()};
    if (scalar.has_real()) value = {scalar.real()};
    if (scalar.has_complex()) value = {scalar.complex().real(), scalar.complex().imag()};
    if (!scalar.has_integer() && std::fabs(value.real) < 0x1p63)
      value.integer = static_cast<int64_t>(value.real);
    if (!scalar.has_matrix()) return absl::OkStatus();

    const Defaults defaults = {.shape = Layout::RowMajor(DataType::kF64, 1, 1)};
    ABSL_ASSIGN_OR_RETURN(View matrix,
                          decoder_.ReadParameter(scalar.matrix(), defaults, field / "matrix"));
    if (matrix.elements() != 1)
      return Invalid(field / "matrix", "is ", ShapeText(matrix), "; it must be 1 x 1");
    matrix.batch_stride = 0;
    value = {.matrix = matrix};
    return absl::OkStatus();
  }

  absl::Status CheckScalar(const v1::Scalar& scalar, const ops::Coefficient<View>& value,
                           const Field& field) {
    const DataType accumulator = arithmetic().accumulator;
    if (value.matrix) return CheckEnters(value.matrix, field / "matrix");
    if (value.imag != 0 && !IsComplex(accumulator))
      return Invalid(field, "is complex, but the result is real");
    if (IsInteger(accumulator) && !scalar.has_integer() &&
        static_cast<double>(value.integer) != value.real) {
      return Invalid(
          field, "is ", value.real,
          ", but the result is an integer; use a whole number, or ask for a floating result");
    }
    return absl::OkStatus();
  }

  absl::Status CheckEnters(const View& view, const Field& field) {
    const DataType accumulator = arithmetic().accumulator;
    if (!view || CanEnter(view.type, accumulator)) return absl::OkStatus();
    return Invalid(field / "type", "is ", NameOf(view.type), ", but the result is ",
                   IsInteger(accumulator) ? "an integer" : "real");
  }

  absl::Status ReadFactors(const Problem& problem, const Field& field, Product& product) {
    if (!problem.a || !problem.b)
      return Invalid(field / (problem.a ? "b" : "a"), "is unset; it is required");
    const Defaults defaults = {.batch = problem.batch.value_or(1)};
    ABSL_ASSIGN_OR_RETURN(product.a, decoder_.Read(*problem.a, field / "a", defaults));
    ABSL_ASSIGN_OR_RETURN(product.b, decoder_.Read(*problem.b, field / "b", defaults));
    if (turn_a_.transpose) product.a = Transposed(product.a);
    if (turn_b_.transpose) product.b = Transposed(product.b);
    product.conjugate_a = turn_a_.conjugate && IsComplex(product.a.elements.type);
    product.conjugate_b = turn_b_.conjugate && IsComplex(product.b.elements.type);
    if (product.b.elements.rows != product.k()) {
      return Invalid(field / "b" / (turn_b_.transpose ? "cols" : "rows"), "is ",
                     product.b.elements.rows, " but ",
                     field / "a" / (turn_a_.transpose ? "rows" : "cols"), " is ", product.k(),
                     "; they must match");
    }
    return absl::OkStatus();
  }

  // Reads C and the bias, and returns the type of the result before any quantizing.
  absl::StatusOr<DataType> ReadAddends(const Problem& problem, const Field& field,
                                       Product& product) {
    auto result_type = [&](DataType fallback) -> absl::StatusOr<DataType> {
      if (settings_.quantization) return DataType::kF32;
      return decoder_.TypeOf(problem.output, field / "output", fallback);
    };
    ABSL_ASSIGN_OR_RETURN(DataType type,
                          result_type(ProductType(ValueType(product.a), ValueType(product.b))));
    auto read = [&](const v1::Matrix& matrix, const char* name, Access access) {
      Defaults defaults = {.batch = problem.batch.value_or(1)};
      if (HasUntypedNumbers(matrix)) defaults.type = type;
      return decoder_.ReadPlain(matrix, field / name, defaults, access);
    };
    if (problem.c) {
      ABSL_ASSIGN_OR_RETURN(product.results.c, read(*problem.c, "c", Access::kReadInPlace));
      if (!HasUntypedNumbers(*problem.c)) {
        ABSL_ASSIGN_OR_RETURN(type, result_type(product.results.c.type));
      }
    } else if (!arithmetic().beta.Is(0)) {
      return Invalid(field / "c", "is unset, but beta is not 0; give C or leave beta unset");
    }
    if (problem.bias) {
      ABSL_ASSIGN_OR_RETURN(product.results.bias, read(*problem.bias, "bias", Access::kRead));
    }
    return type;
  }

  absl::Status CheckTypes(const Product& product, DataType d, const Field& field) {
    const Types types = {product.a.elements.type, product.b.elements.type, d,
                         ops::AccumulatorFor({ValueType(product.a), ValueType(product.b), d})};
    if (!CanLeave(types.accumulator, d)) {
      return Invalid(field / "output" / "type", "is ", NameOf(d),
                     ", which cannot hold the product of ", NameOf(types.a), " and ",
                     NameOf(types.b),
                     IsResultType(d) ? "" : "; FP8 and FP4 results need quantization");
    }
    if (types_ && *types_ != types) {
      return Invalid(field, "has a, b and output types ", NameOf(types.a), ", ", NameOf(types.b),
                     " and ", NameOf(d), ", but the first problem has ", NameOf(types_->a), ", ",
                     NameOf(types_->b), " and ", NameOf(types_->d),
                     "; all must agree in type and in having scales");
    }
    if (!types_) {
      types_ = types;
      arithmetic().accumulator = types.accumulator;
      ABSL_RETURN_IF_ERROR(CheckScalar(settings_.alpha, arithmetic().alpha, field_ / "alpha"));
      ABSL_RETURN_IF_ERROR(CheckScalar(settings_.beta, arithmetic().beta, field_ / "beta"));
      const Domain domain = DomainOf(arithmetic().activation);
      if ((IsComplex(d) && !domain.complex) || (IsInteger(d) && !domain.integers)) {
        return Invalid(field_ / "activation", "is ", v1::Activation_Name(settings_.activation),
                       ", which is not defined for ", NameOf(d));
      }
    }
    ABSL_RETURN_IF_ERROR(CheckEnters(product.results.c, field / "c"));
    return CheckEnters(product.results.bias, field / "bias");
  }

  // Checks the shapes of C and the bias, gives every operand the batch, and returns D's shape.
  static absl::StatusOr<Layout> BroadcastOperands(const Problem& problem, const Field& field,
                                                  Product& product) {
    const int64_t m = product.a.elements.rows;
    const int64_t n = product.b.elements.cols;
    auto& [c, bias, d, pre_activation] = product.results;
    if (c && (c.rows != m || c.cols != n)) {
      return Invalid(field / "c", "is ", c.rows, " x ", c.cols, ", but the product is ", m, " x ",
                     n, "; they must match");
    }
    if (bias && !(bias.rows == 1 && bias.cols == n) && !(bias.rows == m && bias.cols == 1)) {
      return Invalid(field / "bias", "is ", bias.rows, " x ", bias.cols, "; it must be 1 x ", n,
                     " or ", m, " x 1");
    }
    int64_t batch = problem.batch.value_or(1);
    for (const auto& [view, name] :
         {std::pair(&product.a.elements, "a"), std::pair(&product.b.elements, "b"),
          std::pair(&c, "c"), std::pair(&bias, "bias")}) {
      ABSL_RETURN_IF_ERROR(JoinBatch(batch, *view, field / name));
      if (batch != problem.batch.value_or(batch)) {
        return Invalid(field / name / "batch_count", "is ", batch,
                       ", but the request's is 1; they must match");
      }
    }
    product.a = BroadcastBatch(product.a, batch);
    product.b = BroadcastBatch(product.b, batch);
    c = Broadcast(c, batch, m, n);
    bias = Broadcast(bias, batch, m, n);
    return Layout{.batch = batch, .rows = m, .cols = n};
  }

  absl::Status PlaceResults(const Problem& problem, const Field& field, const Layout& shape,
                            ops::Results<View>& results) {
    if (settings_.quantization) {
      ABSL_ASSIGN_OR_RETURN(const Layout unquantized, MakeLayout(shape, {}, field / "output"));
      results.d = decoder_.flow().AddTemporary(unquantized);
      ABSL_RETURN_IF_ERROR(
          DecodeQuantization(decoder_, results.d,
                             {*settings_.quantization, field_ / "quantization", field,
                              problem.output, problem.d_reply, problem.amax, problem.amax_reply},
                             quantizing_));
    } else if (problem.amax) {
      return Invalid(field / "amax", "is set without quantization; it needs it");
    } else {
      ABSL_ASSIGN_OR_RETURN(
          results.d, decoder_.Write(problem.output, field / "output", shape, problem.d_reply));
    }
    if (!problem.pre_activation) return absl::OkStatus();

    const Field at = field / "pre_activation";
    Layout before = shape;
    ABSL_ASSIGN_OR_RETURN(before.type, decoder_.TypeOf(*problem.pre_activation, at, shape.type));
    if (!CanLeave(arithmetic().accumulator, before.type)) {
      return Invalid(at / "type", "is ", NameOf(before.type), ", which cannot hold a result like ",
                     NameOf(shape.type));
    }
    ABSL_ASSIGN_OR_RETURN(
        results.pre_activation,
        decoder_.Write(*problem.pre_activation, at, before, *problem.pre_activation_reply));
    return absl::OkStatus();
  }

  // Drops what the rules of BLAS say is not read, and puts resident weights on the right, where
  // batching looks for them.
  Product Simplified(Product product) {
    if (arithmetic().beta.Is(0)) product.results.c = {};
    if (product.k() == 0 || arithmetic().alpha.Is(0)) {
      product.a = {{{product.a.elements.type, product.batch(), product.m(), 0}}};
      product.b = {{{product.b.elements.type, product.batch(), 0, product.n()}}};
      return product;
    }
    auto resident = [&](const Operand& m) {
      return decoder_.flow().slots[m.elements.slot].resident();
    };
    const bool same_types = product.a.elements.type == product.b.elements.type;
    const bool turn = resident(product.a) && !resident(product.b);
    // All products of a list must agree on which type is on which side.
    if (gemm_.products.empty()) first_turned_ = turn;
    return (same_types ? turn : first_turned_) ? product.Transposed() : product;
  }

  Decoder& decoder_;
  const Settings settings_;
  const Field field_;
  Turn turn_a_;
  Turn turn_b_;
  std::optional<Types> types_;
  bool first_turned_ = false;
  Gemm gemm_;
  std::vector<Op> quantizing_;
};

absl::Status DecodeOne(Decoder& decoder, const Settings& settings, const Problem& problem,
                       const Field& field) {
  GemmDecoder gemm(decoder, settings, field);
  ABSL_RETURN_IF_ERROR(gemm.ReadSettings());
  ABSL_RETURN_IF_ERROR(gemm.Add(problem, field));
  gemm.Emit();
  return absl::OkStatus();
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::GemmRequest& request, const Field& field,
                    v1::GemmResponse& response) {
  return DecodeOne(decoder, Settings::Of(request), Problem::Of(request, response), field);
}

absl::Status Decode(Decoder& decoder, const v1::GemmStridedBatchedRequest& request,
                    const Field& field, v1::GemmStridedBatchedResponse& response) {
  Problem problem = Problem::Of(request, response);
  if (request.batch_count() < 0)
    return Invalid(field / "batch_count", "is ", request.batch_count(), "; it cannot be negative");
  if (request.has_batch_count()) problem.batch = request.batch_count();
  return DecodeOne(decoder, Settings::Of(request), problem, field);
}

absl::Status Decode(Decoder& decoder, const v1::GemmArrayRequest& request, const Field& field,
                    v1::GemmArrayResponse& response) {
  ABSL_RETURN_IF_ERROR(decoder.CountEntries(request.problems_size(), field / "problems"));
  GemmDecoder gemm(decoder, Settings::Of(request), field);
  ABSL_RETURN_IF_ERROR(gemm.ReadSettings());
  for (int i = 0; i < request.problems_size(); ++i) {
    ABSL_RETURN_IF_ERROR(gemm.Add(Problem::Of(request.problems(i), *response.add_results()),
                                  (field / "problems")[i]));
  }
  gemm.Emit();
  return absl::OkStatus();
}

}  // namespace gemmd::server
