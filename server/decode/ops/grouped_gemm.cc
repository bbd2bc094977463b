// The grouped product, with the steps that sort its rows into groups and put its results back.
#include <cstring>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"
#include "server/program/type_rules.h"

namespace gemmd::server {
namespace {

// Element (i, j) of a matrix of integers whose slot holds `bytes`.
int64_t IntegerAt(std::string_view bytes, const View& view, int64_t i, int64_t j) {
  uint64_t bits = 0;
  std::memcpy(&bits, bytes.data() + view.offset + BytesOf(view.type, view.Index(0, i, j)),
              BytesOf(view.type, 1));
  const int unused = view.type == DataType::kU8 ? 0 : 64 - BitsOf(view.type);
  return static_cast<int64_t>(bits << unused) >> unused;
}

// What all matrices of B have in common.
auto KindOf(const Operand& b) {
  return std::tuple(b.elements.rows, b.elements.cols, b.elements.type, b.recipe, b.columnwise,
                    b.swizzled, !b.multiplier);
}

// Whether every row has the same scales.
bool RowsShareScales(const Operand& a) {
  return IsUniform(a.recipe) || (a.recipe == Recipe::kPerLine && a.columnwise);
}

// Whether rows can change places without being decoded.
bool RowsComeApart(const Operand& a) {
  if (a.elements.type == DataType::kF4E2M1 && IsColumnMajor(a.elements)) return false;
  return RowsShareScales(a) || !a.columnwise || a.recipe == Recipe::kBlock2d;
}

class GroupedDecoder {
 public:
  GroupedDecoder(Decoder& decoder, const v1::GemmGroupedRequest& request, const Field& field,
                 v1::Matrix& reply)
      : decoder_(decoder), request_(request), field_(field), reply_(reply) {}

  absl::Status Decode() {
    ABSL_RETURN_IF_ERROR(ReadA());
    ABSL_RETURN_IF_ERROR(ReadExperts());
    const Operand& b = experts_.front().b;
    ABSL_ASSIGN_OR_RETURN(type_, decoder_.TypeOf(request_.output(), field_ / "output",
                                                 ProductType(ValueType(a_), ValueType(b))));
    accumulator_ = ops::AccumulatorFor({ValueType(a_), ValueType(b), type_});
    if (!CanLeave(accumulator_, type_)) {
      return Invalid(field_ / "output" / "type", "is ", NameOf(type_),
                     ", which cannot hold the product of ", NameOf(a_.elements.type), " and ",
                     NameOf(b.elements.type));
    }
    std::erase_if(experts_, [](const auto& experts) { return experts.b.elements.batch == 0; });
    if (request_.has_group_sizes()) return DecodeSizes();
    if (request_.has_routing()) return DecodeRouting();
    return Invalid(field_ / "group_sizes", "is unset, and so is routing; set one of them");
  }

 private:
  int64_t m() const { return a_.elements.rows; }
  int64_t k() const { return a_.elements.cols; }

  absl::StatusOr<View> Temporary(DataType type, int64_t rows, int64_t cols, int64_t batch = 1) {
    ABSL_ASSIGN_OR_RETURN(const Layout layout,
                          MakeLayout({type, batch, rows, cols}, {}, field_ / "a"));
    return decoder_.flow().AddTemporary(layout);
  }
  View Indices(int64_t rows, int64_t cols) {
    return decoder_.flow().AddTemporary(Layout::RowMajor(DataType::kI64, rows, cols));
  }

  absl::StatusOr<Operand> ReadFactor(const v1::Matrix& matrix, const Field& field, Turn turn) {
    ABSL_ASSIGN_OR_RETURN(Operand factor, decoder_.Read(matrix, field));
    if (turn.transpose) factor = Transposed(factor);
    const View& view = factor.elements;
    if (!turn.conjugate || !IsComplex(view.type) || view.empty()) return factor;
    ABSL_ASSIGN_OR_RETURN(const View conjugate,
                          Temporary(view.type, view.rows, view.cols, view.batch));
    decoder_.Emit(ops::Convert<View>{factor, conjugate, /*conjugate=*/true});
    return Operand{conjugate};
  }

  absl::Status ReadA() {
    if (!request_.has_a()) return Invalid(field_ / "a", "is unset; it is required");
    ABSL_ASSIGN_OR_RETURN(const Turn turn,
                          ReadTranspose(request_.transpose_a(), field_ / "transpose_a"));
    ABSL_ASSIGN_OR_RETURN(a_, ReadFactor(request_.a(), field_ / "a", turn));
    if (a_.elements.batch == 1) return absl::OkStatus();
    return Invalid(field_ / "a" / "batch_count", "is ", a_.elements.batch, "; it must be 1");
  }

  absl::Status ReadExperts() {
    if (request_.has_b() == !request_.b_list().empty()) {
      return Invalid(field_ / "b", request_.has_b() ? "is set" : "is unset",
                     ", and so is b_list; set one of them");
    }
    ABSL_ASSIGN_OR_RETURN(const Turn turn,
                          ReadTranspose(request_.transpose_b(), field_ / "transpose_b"));
    if (request_.has_b()) return AddExperts(request_.b(), field_ / "b", turn);
    for (int i = 0; i < request_.b_list_size(); ++i) {
      ABSL_RETURN_IF_ERROR(AddExperts(request_.b_list(i), (field_ / "b_list")[i], turn));
    }
    return absl::OkStatus();
  }

  absl::Status AddExperts(const v1::Matrix& matrix, const Field& field, Turn turn) {
    ABSL_ASSIGN_OR_RETURN(const Operand b, ReadFactor(matrix, field, turn));
    ABSL_RETURN_IF_ERROR(decoder_.CountEntries(std::max<int64_t>(b.elements.batch, 1), field));
    if (b.elements.rows != k()) {
      return Invalid(field / (turn.transpose ? "cols" : "rows"), "is ", b.elements.rows,
                     " but the rows of op(A) have ", k(), " elements; they must match");
    }
    if (!experts_.empty() && KindOf(b) != KindOf(experts_.front().b)) {
      return Invalid(field, "differs from the first entry in its shape, type or kind of scales; ",
                     "all must agree");
    }
    n_ = b.elements.cols;
    groups_ += b.elements.batch;
    experts_.push_back({b});
    return absl::OkStatus();
  }

  absl::StatusOr<View> ReadIntegers(const v1::Matrix& matrix, const Field& field,
                                    const std::optional<Layout>& shape) {
    ABSL_ASSIGN_OR_RETURN(
        const View view,
        decoder_.ReadParameter(matrix, {.type = DataType::kI64, .shape = shape}, field));
    if (IsInteger(view.type) && view.batch == 1) return view;
    return Invalid(field, "is ", ShapeText(view), " ", NameOf(view.type),
                   "; it must be one matrix of an integer type");
  }

  // Makes `fault_`, through which the device reports that `field` has what `problem` says.
  void CheckOnDevice(const Field& field, std::string_view problem) {
    fault_ = decoder_.Check(DataType::kI64,
                            absl::StrCat(field, " has ", problem,
                                         "; this op stored nothing, but other ops may have written "
                                         "their destinations"));
  }

  absl::StatusOr<View> WriteResult(int64_t rows) {
    return decoder_.Write(request_.output(), field_ / "output", Layout{type_, 1, rows, n_}, reply_,
                          fault_ ? Access::kUpdate : Access::kWrite);
  }

  // Deals with a result that needs no multiplying: it is empty, or all its sums are.
  bool SettleWithoutProducts(const View& d, int64_t rows_to_multiply) {
    if (d.empty()) return true;
    if (rows_to_multiply > 0 && k() > 0 && groups_ > 0) return false;
    decoder_.Emit(ops::Combine<View>{.accumulator = accumulator_, .skip = fault_, .output = d});
    return true;
  }

  absl::StatusOr<View> OffsetsOf(const View& sizes, const Field& field) {
    const auto bytes = decoder_.InlineBytes(sizes);
    if (!bytes && groups_ > 0) {
      CheckOnDevice(field, absl::StrCat("sizes that are negative or add up to more than the ", m(),
                                        " rows of op(A)"));
      const View offsets = Indices(1, groups_ + 1);
      decoder_.Emit(ops::GroupOffsets<View>{m(), sizes, offsets, fault_});
      return offsets;
    }
    std::vector<int64_t>& offsets = known_offsets_ = {0};
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t size = IntegerAt(*bytes, sizes, 0, group);
      if (size < 0 || size > m() - offsets.back()) {
        return Invalid(field[group], "is ", size, ", but op(A) has ", m() - offsets.back(),
                       " of its ", m(), " rows left; it must be from 0 to that");
      }
      offsets.push_back(offsets.back() + size);
    }
    const Layout layout = Layout::RowMajor(DataType::kI64, 1, groups_ + 1);
    const std::string_view contents(reinterpret_cast<const char*>(offsets.data()),
                                    layout.SpanBytes());
    return decoder_.flow().Add(
        layout, {.bytes = layout.SpanBytes(), .input = decoder_.AddConstant(absl::Cord(contents))});
  }

  absl::Status DecodeSizes() {
    const Field field = field_ / "group_sizes";
    ABSL_ASSIGN_OR_RETURN(View sizes, ReadIntegers(request_.group_sizes(), field,
                                                   Layout::RowMajor(DataType::kI64, 1, groups_)));
    if (sizes.elements() != groups_ || std::min(sizes.rows, sizes.cols) > 1) {
      return Invalid(field, "is ", ShapeText(sizes), ", but there are ", groups_,
                     " matrices of B; it must be a vector with a size for each");
    }
    if (sizes.rows != 1) sizes = Transposed(sizes);
    ABSL_ASSIGN_OR_RETURN(const View offsets, OffsetsOf(sizes, field));
    ABSL_ASSIGN_OR_RETURN(const View d, WriteResult(m()));
    if (!SettleWithoutProducts(d, m()))
      decoder_.Emit(GroupedGemm{
          {accumulator_, a_, offsets, fault_, d}, std::move(experts_), std::move(known_offsets_)});
    return absl::OkStatus();
  }

  absl::Status CheckIds(const View& ids, const Field& field) {
    if (ids.empty()) return absl::OkStatus();
    const auto bytes = decoder_.InlineBytes(ids);
    if (!bytes) {
      CheckOnDevice(field, absl::StrCat("an id that is neither -1 nor one of the ", groups_,
                                        " matrices of B"));
      return absl::OkStatus();
    }
    for (int64_t i = 0; i < ids.rows; ++i) {
      for (int64_t j = 0; j < ids.cols; ++j) {
        const int64_t id = IntegerAt(*bytes, ids, i, j);
        if (id >= ops::kNowhere && id < groups_) continue;
        return Invalid(field, "has ", id, " at (", i, ", ", j, "), but there are ", groups_,
                       " matrices of B; an id must be below that, and at least -1");
      }
    }
    return absl::OkStatus();
  }

  // Absent if the request has none.
  absl::StatusOr<View> ReadWeights(const View& ids, const Field& field) {
    if (!request_.routing().has_weights()) return View{};
    const v1::Matrix& matrix = request_.routing().weights();
    Defaults defaults = {.shape = Layout::RowMajor(accumulator_, ids.rows, ids.cols)};
    if (HasNumbers(matrix) || ids.empty()) defaults.type = accumulator_;
    ABSL_ASSIGN_OR_RETURN(const View weights, decoder_.ReadParameter(matrix, defaults, field));
    if (weights.batch != 1 || weights.rows != ids.rows || weights.cols != ids.cols) {
      return Invalid(field, "is ", ShapeText(weights), ", but expert_ids is ", ShapeText(ids),
                     "; they must match");
    }
    if (CanEnter(weights.type, accumulator_)) return weights;
    return Invalid(field / "type", "is ", NameOf(weights.type), ", but the result is ",
                   IsInteger(accumulator_) ? "an integer" : "real");
  }

  // The rows of op(A) in the order of `sources`, still quantized where their recipe allows it.
  absl::StatusOr<Operand> GatherA(const View& sources) {
    Operand a = a_;
    if (!RowsComeApart(a)) {
      ABSL_ASSIGN_OR_RETURN(const View values, Temporary(DataType::kF32, m(), k()));
      decoder_.Emit(ops::Convert<View>{a, values});
      a = {values};
    }
    const int64_t picks = sources.cols;
    ABSL_ASSIGN_OR_RETURN(const View elements, Temporary(a.elements.type, picks, k()));
    decoder_.Emit(ops::GatherRows<View>{a.elements, sources, {}, elements});
    a.elements = elements;
    if (RowsShareScales(a)) return a;

    View scales = LikeData(a.scales, a.columnwise);
    if (a.swizzled) {
      ABSL_ASSIGN_OR_RETURN(scales, Temporary(scales.type, scales.rows, scales.cols));
      decoder_.Emit(MoveScales{ops::ScaleMove::kUnswizzle, {{a.scales, scales}}});
    }
    scales.cols = ScaleShapeOf(a.recipe, m(), k()).blocks;
    const int shift = LineShift(a.recipe);
    // Each row takes along a copy of the scales that it shared with its neighbours.
    if (a.recipe == Recipe::kBlock2d) a.recipe = Recipe::kBlock1d;
    a.columnwise = a.swizzled = false;
    // Tensor cores take 1 x 128 scales with their lines adjacent.
    a.scales = decoder_.flow().AddTemporary(
        a.recipe == Recipe::kBlock1d
            ? Layout::ColumnMajor(scales.type, RoundUp(picks, 4), scales.cols)
            : Layout::RowMajor(scales.type, picks, scales.cols));
    a.scales.rows = picks;
    decoder_.Emit(ops::GatherRows<View>{scales, sources, {}, a.scales, shift});
    return a;
  }

  ops::Route<View> EmitRoute(const View& ids) {
    const int64_t picks = ids.elements();
    const ops::Route<View> route = {.picks_per_row = m() == picks ? 1 : ids.cols,
                                    .ids = ids,
                                    .offsets = Indices(1, groups_ + 1),
                                    .sources = Indices(1, picks),
                                    .places = Indices(ids.rows, ids.cols),
                                    .workspace = Indices(1, ops::RouteWorkspace(picks, groups_)),
                                    .fault = fault_};
    if (picks > 0) decoder_.Emit(route);
    return route;
  }

  absl::Status DecodeRouting() {
    const Field field = field_ / "routing";
    if (!request_.routing().has_expert_ids())
      return Invalid(field / "expert_ids", "is unset; it is required");
    ABSL_ASSIGN_OR_RETURN(const View ids, ReadIntegers(request_.routing().expert_ids(),
                                                       field / "expert_ids", std::nullopt));
    const int64_t picks = ids.elements();
    if (m() != ids.rows && m() != picks) {
      return Invalid(field / "expert_ids", "is ", ShapeText(ids), ", but op(A) has ", m(),
                     " rows; it must have ", ids.rows, " (one for each token) or ", picks,
                     " (one for each pick)");
    }
    ABSL_RETURN_IF_ERROR(CheckIds(ids, field / "expert_ids"));
    ABSL_ASSIGN_OR_RETURN(const View weights, ReadWeights(ids, field / "weights"));
    ABSL_ASSIGN_OR_RETURN(const View d, WriteResult(weights ? ids.rows : picks));

    const ops::Route<View> route = EmitRoute(ids);
    if (SettleWithoutProducts(d, picks)) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const Operand a, GatherA(route.sources));
    ABSL_ASSIGN_OR_RETURN(const View sorted, Temporary(weights ? accumulator_ : type_, picks, n_));
    decoder_.Emit(GroupedGemm{{accumulator_, a, route.offsets, {}, sorted}, std::move(experts_)});
    if (weights) {
      decoder_.Emit(ops::Combine<View>{accumulator_, sorted, route.places, weights, fault_, d});
    } else {
      decoder_.Emit(ops::GatherRows<View>{sorted, route.places, fault_, d});
    }
    return absl::OkStatus();
  }

  Decoder& decoder_;
  const v1::GemmGroupedRequest& request_;
  const Field field_;
  v1::Matrix& reply_;

  Operand a_;
  std::vector<ops::Experts<View>> experts_;
  std::vector<int64_t> known_offsets_;
  int64_t groups_ = 0;
  int64_t n_ = 0;
  DataType type_ = DataType::kF32;  // Of D.
  DataType accumulator_ = DataType::kF32;
  View fault_;  // Present if the sizes or ids are checked on the device.
};

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::GemmGroupedRequest& request, const Field& field,
                    v1::GemmGroupedResponse& response) {
  return GroupedDecoder(decoder, request, field, *response.mutable_d()).Decode();
}

}  // namespace gemmd::server
