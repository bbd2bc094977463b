// Plans around cuBLAS: [repack or decode A and B] -> the product -> [finish or copy D].
#include <algorithm>

#include "server/backend/cuda/plan/algorithm_tuner.h"
#include "server/backend/cuda/plan/lt_method.h"
#include "server/backend/cuda/plan/plan_builder.h"

namespace gemmd::server {
namespace {

using Arithmetic = ops::Arithmetic<View>;
using Scaling = LtMethod::Scaling;

// From here on, copying misaligned operands costs less than the slower kernels that they would get.
constexpr double kRealignWork = 1 << 28;
constexpr int64_t kRealignSide = 112;
// In F64 the kernels that fuse an epilogue run at half speed. From here on, a pass costs less.
constexpr int64_t kLeastUnfusedDepth = 256;
// cuBLASLt does not say how block scales advance through a batch, so each member is a launch.
constexpr double kLeastWorkPerLaunch = 1 << 24;

// One try at a product, with one method and one way to finish.
class Attempt {
 public:
  enum class Ending : uint8_t {
    kFused,     // cuBLASLt writes the results.
    kCopied,    // It finishes D in an aligned temporary, which is then copied.
    kEpilogue,  // It writes bare sums, which our kernel finishes.
  };

  // `product` has a D that is best taken as column-major.
  Attempt(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& product,
          const LtMethod& method)
      : plan_(plan),
        arithmetic_(arithmetic),
        product_(product),
        method_(method),
        m_(product.m()),
        n_(product.n()),
        k_(product.k()) {
    const bool tensor_cores = BitsOf(method.a.type) == 16 || method.precision == Precision::kTf32;
    align_ = method.narrow || (tensor_cores && product.work() * product.batch() >= kRealignWork &&
                               std::min({m_, n_, k_}) >= kRealignSide);
    if (!align_) return;
    m_ = RoundUp(m_, 8);
    k_ = RoundUp(k_, method.narrow ? 16 : 8);
    if (method.a.scaling == Scaling::kNative) n_ = RoundUp(n_, 4);
    if (!method.narrow && product.b.elements.RunsAlongRows()) n_ = RoundUp(n_, 8);
  }

  bool Try(Ending ending) {
    const PlanBuilder::Mark mark = plan_.mark();
    if (Build(ending, mark)) return true;
    plan_.Rewind(mark);
    return false;
  }

 private:
  bool Build(Ending ending, PlanBuilder::Mark mark) {
    const ops::Results<View>& wanted = product_.results;
    const bool padded = m_ != product_.m() || n_ != product_.n();
    const bool reads_scalars = arithmetic_.alpha.matrix || arithmetic_.beta.matrix;
    if (ending == Ending::kFused &&
        (reads_scalars || padded || (align_ && !IsVectorAligned(wanted.d))))
      return false;
    if (ending != Ending::kEpilogue && method_.accumulator == DataType::kF64 &&
        (wanted.bias || arithmetic_.activation != Activation::kNone) &&
        product_.work() >= kRealignWork && k_ >= kLeastUnfusedDepth)
      return false;
    if (ending == Ending::kCopied &&
        (reads_scalars || wanted.c || wanted.bias || wanted.pre_activation))
      return false;

    factors_ = {};
    Product call = {.conjugate_a = product_.conjugate_a, .conjugate_b = product_.conjugate_b};
    call.a = Prepare(product_.a, method_.a, m_, call.conjugate_a, /*is_b=*/false);
    call.b =
        Transposed(Prepare(Transposed(product_.b), method_.b, n_, call.conjugate_b, /*is_b=*/true));
    Arithmetic arithmetic = {.accumulator = method_.accumulator, .precision = method_.precision};
    if (ending != Ending::kEpilogue && !Fuse(arithmetic)) return false;
    call.results = wanted;
    if (ending != Ending::kFused) {
      const DataType type = ending == Ending::kCopied ? wanted.d.type : method_.accumulator;
      call.results = {.d = plan_.Temporary(Layout::ColumnMajor(type, m_, n_, product_.batch()))};
    }

    if (IsSmall(product_) && (ending != Ending::kFused || plan_.StepsSince(mark) > 0)) return false;
    const std::optional<LtShape> shape = ShapeForLt(arithmetic, call);
    const std::optional<LtAlgorithm> algorithm = shape ? plan_.AlgorithmFor(*shape) : std::nullopt;
    if (!algorithm) return false;
    plan_.Emit(Gemm{arithmetic, {call}},
               {Launch::Kernel::kCublasLt, *shape, *algorithm,
                /*tunable=*/!plan_.reproducible() && AlgorithmTuner::Suits(*shape)});

    const View sums = Slice(call.results.d, {0, product_.m()}, {0, product_.n()});
    if (ending == Ending::kCopied) plan_.Emit(ops::Convert<View>{{sums}, wanted.d});
    if (ending == Ending::kEpilogue)
      plan_.Emit(ops::Epilogue<View>{arithmetic_, sums, factors_, wanted});
    return true;
  }

  // Hands the coefficients and the activation to cuBLASLt. Scales that are one number for the whole
  // launch go into alpha, on the device.
  bool Fuse(Arithmetic& arithmetic) {
    if (method_.accumulator != arithmetic_.accumulator) return false;
    arithmetic.alpha = arithmetic_.alpha;
    arithmetic.beta = arithmetic_.beta;
    arithmetic.activation = arithmetic_.activation;
    if (std::ranges::none_of(factors_, &View::operator bool) && !AddsInItsStore(arithmetic_,
                                                                                product_))
      return true;
    if (method_.accumulator != DataType::kF32) return false;

    ops::Epilogue<View> fold = {.arithmetic = {.alpha = arithmetic_.alpha},
                                .product = plan_.Constant(DataType::kF32, 1.0F)};
    for (size_t i = 0; i < factors_.size(); ++i) {
      if (factors_[i] && factors_[i].SpanBytes() != sizeof(float)) return false;
      fold.factors[i] = Slice(Member(factors_[i], 0), {0, 1}, {0, 1});
    }
    fold.results.d = plan_.Temporary({DataType::kF32, 1, 1, 1});
    plan_.Emit(fold);
    arithmetic.alpha = {.matrix = fold.results.d};
    arithmetic.beta = {
        .matrix = plan_.Constant(DataType::kF32, static_cast<float>(arithmetic_.beta.real))};
    return true;
  }

  // Makes an operand, given as lines x k, what the method needs, with `lines` lines.
  Operand Prepare(Operand operand, LtMethod::Side side, int64_t lines, bool& conjugate, bool is_b) {
    auto scale_after = [&](const View& scales, int64_t rows, size_t index) {
      const View column = Slice(scales, {0, rows}, {0, 1});
      factors_[2 * size_t{is_b} + index] = Broadcast(is_b ? Transposed(column) : column,
                                                     product_.batch(), product_.m(), product_.n());
    };
    Operand prepared;
    if (operand.multiplier) scale_after(std::exchange(operand.multiplier, {}), 1, 0);
    if (side.scaling == Scaling::kAfter && operand.quantized()) {
      scale_after(operand.scales, operand.recipe == Recipe::kPerLine ? operand.lines() : 1, 1);
    }
    if (side.scaling == Scaling::kNative) prepared = NativeScales(operand, lines, is_b);
    if (side.scaling != Scaling::kBefore) operand = {operand.elements};

    const View& elements = operand.elements;
    const bool along_k = ColumnMajorLd(Transposed(elements)).has_value();
    const bool along_lines = ColumnMajorLd(elements).has_value();
    const bool order_fits = method_.narrow ? along_k
                            : conjugate    ? (is_b ? along_lines : along_k)
                                           : along_k || along_lines;
    const bool usable = order_fits && !operand.quantized() && elements.type == side.type &&
                        elements.rows == lines && elements.cols == k_ &&
                        (!align_ || IsVectorAligned(elements));
    prepared.elements =
        usable ? elements : Repack(operand, side.type, lines, std::exchange(conjugate, false));
    return prepared;
  }

  // Keeps the contiguous axis where it can, and copies an operand that the batch shares only once.
  View Repack(Operand operand, DataType type, int64_t lines, bool conjugate) {
    const bool shared =
        operand.elements.batch_stride == 0 && (!operand.scales || operand.scales.batch_stride == 0);
    if (shared) operand.elements.batch = operand.scales.batch = 1;
    const bool along_k = method_.narrow || operand.elements.RunsAlongRows();
    const int64_t ld = RoundUp(along_k ? k_ : lines, 128 / BitsOf(type));
    const int64_t batch = operand.elements.batch;
    const View packed = Slice(plan_.Temporary(along_k ? Layout::RowMajor(type, lines, ld, batch)
                                                      : Layout::ColumnMajor(type, ld, k_, batch)),
                              {0, lines}, {0, k_});
    plan_.Emit(ops::Convert<View>{operand, packed, conjugate});
    return Broadcast(packed, product_.batch(), lines, k_);
  }

  // The operand's recipe and scales as cuBLASLt reads them: lines adjacent and packed, or for
  // 128 x 128 blocks, rows of scales padded to four.
  Operand NativeScales(const Operand& operand, int64_t lines, bool is_b) {
    Operand native = {.recipe = operand.recipe};
    const ScaleShape real =
        ScaleShapeOf(native.recipe, operand.elements.rows, operand.elements.cols);
    Operand source = {Slice(operand.columnwise ? Transposed(operand.scales) : operand.scales,
                            {0, real.lines}, {0, real.blocks})};
    // Only one side may have 128 x 128 blocks. The scales of the shorter one are repeated for each
    // line, by decoding a matrix of ones with them.
    if (native.recipe == Recipe::kBlock2d &&
        (is_b ? product_.a : product_.b).recipe == Recipe::kBlock2d &&
        is_b == (product_.n() <= product_.m())) {
      constexpr uint8_t kOne = 0x38;
      source = {
          Broadcast(plan_.Constant(DataType::kF8E4M3, kOne), 1, operand.elements.rows, real.blocks),
          Recipe::kBlock1d,
          /*columnwise=*/true, false, Transposed(source.elements)};
      native.recipe = Recipe::kBlock1d;
    }

    const Layout layout =
        native.recipe == Recipe::kBlock2d
            ? Layout::RowMajor(DataType::kF32, real.lines, RoundUp(real.blocks, 4))
            : Layout::ColumnMajor(DataType::kF32, lines, real.blocks);
    native.scales = {layout, source.elements.slot, source.elements.offset};
    const bool usable =
        !source.quantized() && native.scales.offset % 16 == 0 &&
        native.scales.offset + layout.SpanBytes() <= plan_.slot(native.scales).bytes &&
        SameElements(Slice(native.scales, {0, real.lines}, {0, real.blocks}), source.elements);
    if (!usable) {
      native.scales = plan_.Temporary(layout);
      plan_.Emit(ops::Convert<View>{source, native.scales});
    }
    return native;
  }

  PlanBuilder& plan_;
  const Arithmetic& arithmetic_;
  const Product& product_;
  const LtMethod& method_;
  int64_t m_;  // The dimensions that cuBLASLt sees, with zeros for padding.
  int64_t n_;
  int64_t k_;
  bool align_;
  std::array<View, 4> factors_;
};

Product ColumnMajorResult(const Product& product) {
  return product.results.d.RunsAlongRows() ? product.Transposed() : product;
}

bool PlanWithMethod(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& product,
                    const LtMethod& method) {
  if (method.a.scaling != Scaling::kNative || product.batch() == 1) {
    Attempt attempt(plan, arithmetic, product, method);
    using enum Attempt::Ending;
    return attempt.Try(kFused) || attempt.Try(kCopied) || attempt.Try(kEpilogue);
  }
  if (product.work() < kLeastWorkPerLaunch || product.batch() > kMostMembersApart) return false;
  const PlanBuilder::Mark mark = plan.mark();
  for (int64_t i = 0; i < product.batch(); ++i) {
    auto member = [i](const View& view, Access) { return Member(view, i); };
    if (!PlanWithMethod(plan, arithmetic.Map(member), product.Map(member), method)) {
      plan.Rewind(mark);
      return false;
    }
  }
  return true;
}

}  // namespace

bool PlanWithLt(PlanBuilder& plan, const Arithmetic& arithmetic, const Product& given) {
  if (given.k() == 0) return false;
  const Product product = ColumnMajorResult(given);
  return std::ranges::any_of(
      MethodsFor(arithmetic, product.a, Transposed(product.b), plan.gpu()),
      [&](const LtMethod& method) { return PlanWithMethod(plan, arithmetic, product, method); });
}

bool PlanWithCublasBatched(PlanBuilder& plan, const Gemm& gemm) {
  const Arithmetic& arithmetic = gemm.arithmetic;
  if (arithmetic.alpha.matrix || arithmetic.beta.matrix ||
      arithmetic.activation != Activation::kNone)
    return false;
  Gemm call = {arithmetic};
  std::optional<LtShape> common;
  for (const Product& given : gemm.products) {
    const Product& product = call.products.emplace_back(ColumnMajorResult(given));
    const auto& [c, bias, d, pre_activation] = product.results;
    std::optional<LtShape> shape = ShapeForLt(arithmetic, product);
    if (!shape || shape->batch > 1 || bias || pre_activation || (c && !SameElements(c, d)) ||
        BitsOf(product.a.elements.type) == 8) {
      return false;
    }
    // The library cannot see the pointers, and assumes that they are aligned.
    if ((product.a.elements.offset | product.b.elements.offset | d.offset) % 16 != 0) return false;
    shape->a.alignment = shape->b.alignment = shape->c.alignment = shape->d.alignment = 16;
    if (common.value_or(*shape) != *shape) return false;
    common = shape;
  }
  common->batch = std::ssize(call.products);
  common->by_address = true;
  const std::optional<LtAlgorithm> algorithm = plan.AlgorithmFor(*common);
  if (!algorithm) return false;
  plan.Emit(std::move(call), {Launch::Kernel::kCublasBatched, *common, *algorithm});
  return true;
}

}  // namespace gemmd::server
