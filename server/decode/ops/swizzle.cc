// The scale moves. Tensors, and groups whose dimensions are known, all become one list.
#include <cstring>

#include "gemmd/scale_ops.h"
#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

using ops::ScaleMove;
using ScalesList = google::protobuf::RepeatedPtrField<v1::Scales>;

absl::Status CheckExtent(int64_t value, const Field& field) {
  if (value >= 0 && value <= ops::kMaxGroupExtent) return absl::OkStatus();
  return Invalid(field, "is ", value, "; it must be from 0 to ", ops::kMaxGroupExtent);
}

// Also keeps the sizes that follow from the dimensions far from overflow.
absl::Status CheckSize(int64_t count, int64_t rows, int64_t cols, const Field& field) {
  if (static_cast<double>(count) * (rows + kTileLines) * (cols + kTileLines) <= 0x1p56)
    return absl::OkStatus();
  return Invalid(field, "describes ", count, " matrices of ", rows, " x ", cols,
                 "; no memory holds their scales");
}

// One dimension of a group's members.
struct Dimension {
  int64_t extent = 0;           // Of every member, or the sum (or a bound on it) if it varies.
  View varying;                 // 1 x count, if it varies.
  std::vector<int64_t> values;  // The same, if it came with the request.

  bool on_device() const { return varying && values.empty(); }
  int64_t operator[](int64_t member) const { return varying ? values[member] : extent; }
};

class MoveDecoder {
 public:
  // `input` has the recipe, orientation and layout of the scales that come in.
  MoveDecoder(Decoder& decoder, ScaleMove move, const Operand& input, View inexact = {})
      : decoder_(decoder), input_(input), inexact_(inexact), list_{move} {
    output_ = input;
    output_.swizzled = !input.swizzled;
    if (!HasByteScales(input.recipe)) output_.recipe = Recipe::kMxfp8;
  }

  template <typename Request>
  absl::Status Decode(const Request& request, const Field& field, ScalesList& reply,
                      bool unchecked = false) {
    if (request.has_group() && (unchecked || !request.tensors().empty())) {
      return Invalid(field / "group", "is set together with ", unchecked ? "unchecked" : "tensors",
                     "; use one of them");
    }
    ABSL_RETURN_IF_ERROR(decoder_.CountEntries(request.tensors_size(), field / "tensors"));
    for (int i = 0; i < request.tensors_size(); ++i) {
      decoder_.NextItem();
      ABSL_RETURN_IF_ERROR(
          AddTensor(request.tensors(i), (field / "tensors")[i], unchecked, *reply.Add()));
    }
    if (request.has_group()) {
      ABSL_RETURN_IF_ERROR(AddGroup(request.group(), field / "group", *reply.Add()));
    }
    if (!list_.arrays.empty()) decoder_.Emit(std::move(list_));
    return absl::OkStatus();
  }

 private:
  ScaleMove move() const { return list_.move; }

  void Append(const ops::ScaleArray<View>& array) {
    if (!array.output.empty()) list_.arrays.push_back(array);
  }

  absl::StatusOr<View> Write(const v1::Output& output, const Field& field, Layout natural,
                             bool any_order, v1::Scales& reply, Access access = Access::kWrite) {
    const DataType scale_type = ScaleTypeOf(output_.recipe);
    ABSL_ASSIGN_OR_RETURN(natural.type, decoder_.TypeOf(output, field, scale_type));
    if (natural.type != scale_type && natural.type != DataType::kU8) {
      return Invalid(field / "type", "is ", NameOf(natural.type), "; it must be ",
                     NameOf(scale_type), " or u8");
    }
    DescribeRecipe(output_, reply);
    ABSL_ASSIGN_OR_RETURN(const View view,
                          decoder_.Write(output, field, natural, *reply.mutable_matrix(), access));
    if (!IsDense(view) || (!any_order && !view.empty() && view.col_stride != 1) ||
        (view.batch > 1 && !IsDense(Member(view, 0)))) {
      return Invalid(field, "has strides of its own, but these scales are packed",
                     any_order ? "" : " in one order");
    }
    return view;
  }

  absl::Status AddTensor(const v1::ScaleTensor& tensor, const Field& field, bool unchecked,
                         v1::Scales& reply) {
    ABSL_RETURN_IF_ERROR(CheckExtent(tensor.rows(), field / "rows"));
    ABSL_RETURN_IF_ERROR(CheckExtent(tensor.cols(), field / "cols"));
    Operand data = input_;
    data.elements = {{.rows = tensor.rows(), .cols = tensor.cols()}};
    auto locate = [&](const v1::Matrix& matrix, const Defaults& defaults, const Field& at) {
      return decoder_.ReadPlain(matrix, at, defaults);
    };
    ABSL_ASSIGN_OR_RETURN(
        View input, ReadScaleArray(tensor.scales(), data, field / "scales", locate, unchecked));

    const auto member =
        ops::GroupMember(move(), data.recipe, data.columnwise, tensor.rows(), tensor.cols());
    Layout result =
        unchecked ? Layout::RowMajor(input.type, input.rows, input.cols) : member.output;
    ABSL_RETURN_IF_ERROR(CheckExtent(std::max(result.rows, result.cols) / 2, field / "scales"));
    result.batch = input.batch;
    const bool compact = !output_.swizzled;
    const bool turned = compact && data.columnwise;
    ABSL_ASSIGN_OR_RETURN(const View output, Write(tensor.output(), field / "output",
                                                   LikeData(result, turned), compact, reply));
    input = Slice(input, {0, std::min(input.rows, member.input.rows)},
                  {0, std::min(input.cols, member.input.cols)});
    Append({input, LikeData(output, turned), inexact_, member.counted_lines});
    return absl::OkStatus();
  }

  absl::StatusOr<Dimension> ReadDimension(int64_t extent, const Field& extent_field,
                                          const v1::Matrix* varying, const Field& field,
                                          int64_t count) {
    Dimension dimension = {extent};
    if (varying != nullptr) {
      const Defaults defaults = {.type = DataType::kI64,
                                 .shape = Layout::RowMajor(DataType::kI64, 1, count)};
      ABSL_ASSIGN_OR_RETURN(const View view, decoder_.ReadParameter(*varying, defaults, field));
      dimension.varying = view.rows == 1 ? view : Transposed(view);
      if (view.type != DataType::kI64 || view.batch != 1 || dimension.varying.rows != 1 ||
          dimension.varying.cols != count) {
        return Invalid(field, "is ", ShapeText(view), " ", NameOf(view.type),
                       "; it must be a vector of ", count, " i64");
      }
    }
    const auto bytes = varying != nullptr ? decoder_.InlineBytes(dimension.varying) : std::nullopt;
    if (!bytes) {
      ABSL_RETURN_IF_ERROR(CheckExtent(extent, extent_field));
      return dimension;
    }
    dimension.extent = 0;
    dimension.values.resize(count);
    for (int64_t i = 0; i < count; ++i) {
      int64_t& value = dimension.values[i];
      std::memcpy(&value,
                  bytes->data() + dimension.varying.offset +
                      sizeof(value) * dimension.varying.Index(0, 0, i),
                  sizeof(value));
      ABSL_RETURN_IF_ERROR(CheckExtent(value, field[i]));
      dimension.extent += value;
      if (dimension.extent > ops::kMaxGroupExtent)
        return Invalid(field, "adds up to more than ", ops::kMaxGroupExtent);
    }
    return dimension;
  }

  // The group's input as one row. `needed` is its length where that is known.
  absl::StatusOr<View> ReadGroupScales(const v1::Matrix& matrix, const Field& field,
                                       std::optional<int64_t> needed) {
    const DataType type = ScaleTypeOf(input_.recipe);
    const bool bytes = HasByteScales(input_.recipe);
    const int64_t inline_length = std::ssize(matrix.data()) / BytesOf(type, 1) +
                                  matrix.values_size() + matrix.integers_size();
    const Defaults defaults = {
        .type = bytes && !matrix.integers().empty() ? DataType::kU8 : type,
        .shape =
            Layout::RowMajor(type, 1, matrix.has_buffer() ? needed.value_or(0) : inline_length)};
    ABSL_ASSIGN_OR_RETURN(const View view, decoder_.ReadPlain(matrix, field, defaults));
    if (view.type != type && !(bytes && view.type == DataType::kU8)) {
      return Invalid(field / "type", "is ", NameOf(view.type), "; it must be ", NameOf(type));
    }
    if (!IsDense(view)) return Invalid(field, "has gaps; it must be packed");
    if (view.elements() < needed.value_or(0)) {
      return Invalid(field, "has ", view.elements(), " scales, but the members need ", *needed);
    }
    if (!needed && view.empty() && matrix.has_buffer() && matrix.rows() == 0) {
      return Invalid(
          field,
          "has no shape; with sizes that are read on the device, it must say how long it is");
    }
    return View{Layout::RowMajor(type, 1, view.elements()), view.slot, view.offset};
  }

  absl::Status AddGroup(const v1::ScaleGroup& group, const Field& field, v1::Scales& reply) {
    const int64_t count = group.count();
    if (count < 1) return Invalid(field / "count", "is ", count, "; it must be at least 1");
    ABSL_RETURN_IF_ERROR(decoder_.CountEntries(count, field / "count"));
    ABSL_ASSIGN_OR_RETURN(const Dimension rows,
                          ReadDimension(group.rows(), field / "rows",
                                        group.has_member_rows() ? &group.member_rows() : nullptr,
                                        field / "member_rows", count));
    ABSL_ASSIGN_OR_RETURN(const Dimension cols,
                          ReadDimension(group.cols(), field / "cols",
                                        group.has_member_cols() ? &group.member_cols() : nullptr,
                                        field / "member_cols", count));
    const bool uniform = !rows.varying && !cols.varying;
    if (rows.varying && cols.varying && !HasByteScales(input_.recipe)) {
      return Invalid(field / "member_cols",
                     "is set together with member_rows; only one dimension may vary here");
    }
    ABSL_RETURN_IF_ERROR(
        EnumIn<int>(group.packing(), 0, v1::GroupPacking_MAX, field / "packing").status());
    if (group.packing() == v1::GROUP_PACKING_TIGHT && !(uniform && move() == ScaleMove::kSwizzle)) {
      return Invalid(field / "packing",
                     "is tight, which only the swizzle of members of one shape takes");
    }
    ABSL_RETURN_IF_ERROR(CheckSize(uniform ? count : 1, rows.extent, cols.extent, field));
    if (rows.on_device() || cols.on_device())
      return AddDeviceGroup(group, field, rows, cols, reply);

    // Members of one shape are one strided batch.
    std::vector<ops::ScaleArray<View>> members;
    int64_t read = 0;
    int64_t written = 0;
    for (int64_t i = 0; i < (uniform ? 1 : count); ++i) {
      auto [from, to, unused, counted_lines] =
          ops::GroupMember(move(), input_.recipe, input_.columnwise, rows[i], cols[i]);
      from.batch = to.batch = uniform ? count : 1;
      if (group.packing() == v1::GROUP_PACKING_TIGHT) {
        from.batch_stride = StoresLinesAdjacent(input_.recipe, input_.columnwise)
                                ? from.cols * from.col_stride
                                : from.rows * from.row_stride;
      }
      members.push_back(
          {{from, 0, BytesOf(from.type, read)}, {to, 0, written}, inexact_, counted_lines});
      read += from.batch * from.batch_stride;
      written += to.batch * to.batch_stride;
    }
    ABSL_ASSIGN_OR_RETURN(const View input,
                          ReadGroupScales(group.scales(), field / "scales", read));
    ABSL_ASSIGN_OR_RETURN(const View output, Write(group.output(), field / "output",
                                                   {.rows = 1, .cols = written}, true, reply));
    for (auto& member : members) {
      member.input = {member.input, input.slot, input.offset + member.input.offset};
      member.output = {member.output, output.slot, output.offset + member.output.offset};
      Append(member);
    }
    return absl::OkStatus();
  }

  absl::Status AddDeviceGroup(const v1::ScaleGroup& group, const Field& field,
                              const Dimension& rows, const Dimension& cols, v1::Scales& reply) {
    ABSL_ASSIGN_OR_RETURN(const View input,
                          ReadGroupScales(group.scales(), field / "scales", std::nullopt));
    const int64_t bytes = HasByteScales(input_.recipe)
                              ? input.cols
                              : ops::Mxfp8GroupBytes(group.count(), rows.extent, cols.extent,
                                                     static_cast<bool>(rows.varying),
                                                     static_cast<bool>(cols.varying));
    ABSL_ASSIGN_OR_RETURN(const View output,
                          Write(group.output(), field / "output", {.rows = 1, .cols = bytes}, true,
                                reply, Access::kUpdate));
    const View fault = decoder_.Check(
        DataType::kI32,
        absl::StrCat(field,
                     " has member sizes that are negative, add up to more than its rows or cols, "
                     "or need more than its ",
                     input.cols,
                     " scales; this op stored nothing, but other ops may have written their "
                     "destinations"));
    decoder_.Emit(ops::ScaleGroup<View>{move(), input_.recipe, input_.columnwise, group.count(),
                                        rows.extent, cols.extent, rows.varying, cols.varying, input,
                                        output, inexact_, fault});
    return absl::OkStatus();
  }

  Decoder& decoder_;
  Operand input_;
  Operand output_;
  View inexact_;
  MoveScales list_;
};

absl::StatusOr<Operand> ReadByteRecipe(int recipe, int orientation, bool swizzled,
                                       const Field& field) {
  Operand input;
  ABSL_RETURN_IF_ERROR(ReadRecipe(recipe, orientation, 0, field, input));
  if (!HasByteScales(input.recipe)) {
    return Invalid(field / "recipe", "is ", v1::Recipe_Name(recipe),
                   "; only RECIPE_MXFP8, RECIPE_MXFP4 and RECIPE_NVFP4 scales are swizzled");
  }
  input.swizzled = swizzled;
  return input;
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::SwizzleScalesRequest& request, const Field& field,
                    v1::SwizzleScalesResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const Operand input,
                        ReadByteRecipe(request.recipe(), request.orientation(), false, field));
  return MoveDecoder(decoder, ScaleMove::kSwizzle, input)
      .Decode(request, field, *response.mutable_scales(), request.unchecked());
}

absl::Status Decode(Decoder& decoder, const v1::UnswizzleScalesRequest& request, const Field& field,
                    v1::UnswizzleScalesResponse& response) {
  ABSL_ASSIGN_OR_RETURN(const Operand input,
                        ReadByteRecipe(request.recipe(), request.orientation(), true, field));
  return MoveDecoder(decoder, ScaleMove::kUnswizzle, input)
      .Decode(request, field, *response.mutable_scales());
}

absl::Status Decode(Decoder& decoder, const v1::BlockScalesToMxfp8Request& request,
                    const Field& field, v1::BlockScalesToMxfp8Response& response) {
  Operand input;
  ABSL_RETURN_IF_ERROR(ReadRecipe(request.recipe(), 0, 0, field, input));
  if (input.recipe != Recipe::kBlock1d && input.recipe != Recipe::kBlock2d) {
    return Invalid(field / "recipe", "is ", v1::Recipe_Name(request.recipe()),
                   "; it must be RECIPE_BLOCK_1D or RECIPE_BLOCK_2D");
  }
  const View inexact =
      decoder.Counter(response, v1::BlockScalesToMxfp8Response::kInexactScalesFieldNumber);
  const ScaleMove move =
      input.recipe == Recipe::kBlock1d ? ScaleMove::kBlock1dToMxfp8 : ScaleMove::kBlock2dToMxfp8;
  return MoveDecoder(decoder, move, input, inexact)
      .Decode(request, field, *response.mutable_scales());
}

absl::StatusOr<int64_t> Mxfp8ScalesSize(const v1::GetMxfp8ScalesSizeRequest& request,
                                        const Limits& limits) {
  const Field field;
  if (request.count() < 1 || request.count() > limits.max_list_entries) {
    return Invalid(field / "count", "is ", request.count(), "; it must be from 1 to ",
                   limits.max_list_entries);
  }
  ABSL_RETURN_IF_ERROR(CheckExtent(request.rows(), field / "rows"));
  ABSL_RETURN_IF_ERROR(CheckExtent(request.cols(), field / "cols"));
  ABSL_RETURN_IF_ERROR(
      EnumIn<int>(request.varying(), 0, v1::Varying_MAX, field / "varying").status());
  ABSL_RETURN_IF_ERROR(CheckSize(request.varying() == 0 ? request.count() : 1, request.rows(),
                                 request.cols(), field / "count"));
  return ops::Mxfp8GroupBytes(request.count(), request.rows(), request.cols(),
                              request.varying() == v1::VARYING_ROWS,
                              request.varying() == v1::VARYING_COLS);
}

}  // namespace gemmd::server
