// Attention becomes, for each tile of heads and queries, a product, a softmax and a product.
#include <algorithm>
#include <cmath>

#include "server/decode/decode_ops.h"
#include "server/decode/geometry.h"

namespace gemmd::server {
namespace {

constexpr int64_t kTileScores = int64_t{1} << 24;
// Past this many for one op, tiles get larger instead.
constexpr int64_t kMostTiles = 256;
// A tile's steps take about as much of the host's memory as this many entries of a list.
constexpr int64_t kEntriesPerTile = 4;
// Rows of scores start at multiples of this, as tensor cores need.
constexpr int64_t kScoreAlignment = 8;

struct Attention {
  View query;
  View key;
  View value;
  View output;
  ops::Visibility<View> visibility = {.attends = true};
  double scale = 1;

  int64_t group() const { return query.batch / key.batch; }  // The heads that share their keys.
};

// The rows of each `group` neighbouring members as one matrix, if strides can say that.
std::optional<View> Folded(View view, int64_t group) {
  if (group == 1) return view;
  if (view.rows == 1) view.row_stride = view.batch_stride;
  if (view.col_stride != 1 || view.row_stride < view.cols ||
      view.batch_stride != view.rows * view.row_stride) {
    return std::nullopt;
  }
  view.batch /= group;
  view.batch_stride *= group;
  view.rows *= group;
  return view;
}

void EmitProduct(Decoder& decoder, double alpha, View a, View b, const View& d) {
  if (d.empty()) return;
  const ops::Arithmetic<View> arithmetic = {ops::AccumulatorFor({a.type, d.type}), {alpha}};
  if (a.cols == 0 || alpha == 0) {
    a = {{a.type, d.batch, d.rows, 0}};
    b = {{b.type, d.batch, 0, d.cols}};
  }
  decoder.Emit(Gemm{arithmetic, {{{a}, {b}, {.d = d}}}});
}

// Attends with the queries `rows` of the heads that use the members `keys` of the key.
void EmitTile(Decoder& decoder, const Attention& op, Range keys, Range rows) {
  const int64_t group = op.group();
  const Range heads = {keys.first * group, keys.count * group};
  ops::Visibility<View> visibility = op.visibility;
  visibility.causal_offset += rows.first;
  visibility.first_head = heads.first;
  const Range seen = {0, visibility.Reach(rows.count - 1, op.key.rows)};
  visibility.mask = Slice(visibility.mask, rows, seen);
  auto temporary = [&](DataType type, int64_t cols, int64_t alignment) {
    const Layout padded = Layout::RowMajor(type, rows.count, RoundUp(cols, alignment), heads.count);
    return Slice(decoder.flow().AddTemporary(padded), {0, rows.count}, {0, cols});
  };
  auto folded = [&](const View& packed) { return Folded(packed, group).value_or(packed); };

  View query = Slice(Members(op.query, heads), rows, {0, op.query.cols});
  if (!query.empty() && !Folded(query, group)) {
    const View copy = temporary(query.type, query.cols, 1);
    decoder.Emit(ops::Convert<View>{{std::exchange(query, copy)}, copy});
  }
  const DataType accumulator = ops::AccumulatorFor({query.type});
  const View scores = temporary(accumulator, seen.count, kScoreAlignment);
  const View weights =
      query.type == accumulator ? scores : temporary(query.type, seen.count, kScoreAlignment);
  const View key = Slice(Members(op.key, keys), seen, {0, op.key.cols});
  EmitProduct(decoder, op.scale, folded(query), Transposed(key), folded(scores));
  if (!scores.empty()) {
    decoder.Emit(ops::Normalize<View>{
        .accumulator = accumulator, .input = scores, .output = weights, .visibility = visibility});
  }

  const View output = Slice(Members(op.output, heads), rows, {0, op.output.cols});
  const View sums = Folded(output, group) ? output : temporary(output.type, output.cols, 1);
  EmitProduct(decoder, 1, folded(weights), Slice(Members(op.value, keys), seen, {0, output.cols}),
              folded(sums));
  if (sums != output) decoder.Emit(ops::Convert<View>{{sums}, output});
}

absl::Status EmitTiles(Decoder& decoder, const Attention& op, const Field& field) {
  const int64_t queries = op.query.rows;
  const double scores =
      static_cast<double>(op.query.batch) * queries * (op.key.rows + kScoreAlignment);
  if (scores > kMostElements) return Invalid(field, "has more than the limit of 2^50 scores");
  const int64_t per_row = op.group() * std::max<int64_t>(op.key.rows, 1);
  const int64_t all_rows = op.key.batch * queries;
  const int64_t tile_rows = std::max(kTileScores / per_row, CeilDiv(all_rows, kMostTiles));
  const int64_t members = std::max<int64_t>(tile_rows / queries, 1);
  const int64_t tiles = CeilDiv(op.key.batch, members) * CeilDiv(queries, tile_rows);
  ABSL_RETURN_IF_ERROR(decoder.CountEntries((tiles - 1) * kEntriesPerTile, field));
  for (int64_t member = 0; member < op.key.batch; member += members) {
    for (int64_t row = 0; row < queries; row += tile_rows) {
      EmitTile(decoder, op, {member, std::min(members, op.key.batch - member)},
               {row, std::min(tile_rows, queries - row)});
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDividesHeads(const View& view, const View& query, const Field& field) {
  if (view.batch == 0 ? query.batch == 0 : query.batch % view.batch == 0) return absl::OkStatus();
  return Invalid(field / "batch_count", "is ", view.batch, ", which does not divide the query's, ",
                 query.batch);
}

absl::Status ReadOperands(Decoder& decoder, const v1::AttentionOp& request, const Field& field,
                          Attention& op) {
  for (const auto& [name, set, matrix, view] :
       {std::tuple("query", request.has_query(), &request.query(), &op.query),
        std::tuple("key", request.has_key(), &request.key(), &op.key),
        std::tuple("value", request.has_value(), &request.value(), &op.value)}) {
    ABSL_RETURN_IF_ERROR(Required(set, field / name));
    ABSL_ASSIGN_OR_RETURN(*view, decoder.ReadPlain(*matrix, field / name, {.booleans = true}));
    ABSL_RETURN_IF_ERROR(CheckWideFloat(view->type, field / name));
    if (view->type != op.query.type) {
      return Invalid(field / name / "type", "is ", NameOf(view->type), "; it must be the query's, ",
                     NameOf(op.query.type));
    }
  }
  ABSL_RETURN_IF_ERROR(CheckDividesHeads(op.key, op.query, field / "key"));
  if (op.key.cols != op.query.cols) {
    return Invalid(field / "key" / "cols", "is ", op.key.cols, " but the query's is ",
                   op.query.cols, "; they must match");
  }
  if (op.value.batch != op.key.batch || op.value.rows != op.key.rows) {
    return Invalid(field / "value", "is ", ShapeText(op.value), ", but the key is ",
                   ShapeText(op.key), "; they must match except in their columns");
  }
  return absl::OkStatus();
}

absl::Status ReadMask(Decoder& decoder, const v1::Matrix& matrix, const Field& field,
                      Attention& op) {
  ABSL_ASSIGN_OR_RETURN(const View mask, decoder.ReadPlain(matrix, field, kAsItIs));
  if (mask.type != DataType::kBool && !IsWideFloat(mask.type)) {
    return Invalid(field / "type", "is ", NameOf(mask.type),
                   "; it must be bool, f64, f32, f16 or bf16");
  }
  ABSL_RETURN_IF_ERROR(CheckDividesHeads(mask, op.query, field));
  ABSL_ASSIGN_OR_RETURN(
      op.visibility.mask,
      BroadcastTo({mask.type, mask.batch, op.query.rows, op.key.rows}, mask, field));
  if (mask.batch > 0) op.visibility.heads_per_mask = op.query.batch / mask.batch;
  return absl::OkStatus();
}

}  // namespace

absl::Status Decode(Decoder& decoder, const v1::AttentionOp& request, const Field& field,
                    v1::MatrixResult& result) {
  Attention op;
  ABSL_RETURN_IF_ERROR(ReadOperands(decoder, request, field, op));
  if (request.has_mask()) {
    ABSL_RETURN_IF_ERROR(ReadMask(decoder, request.mask(), field / "mask", op));
  }
  op.visibility.causal = request.has_causal_offset();
  op.visibility.causal_offset = std::clamp(request.causal_offset(), -op.query.rows, op.key.rows);
  op.scale =
      request.has_scale() ? request.scale() : 1 / std::sqrt(std::max<double>(op.query.cols, 1));
  if (!std::isfinite(op.scale))
    return Invalid(field / "scale", "is ", op.scale, "; it must be finite");

  const Field at = field / "output";
  Layout shape = {op.query.type, op.query.batch, op.query.rows, op.value.cols};
  ABSL_ASSIGN_OR_RETURN(shape.type, decoder.TypeOf(request.output(), at, shape.type));
  ABSL_RETURN_IF_ERROR(CheckWideFloat(shape.type, at));
  ABSL_ASSIGN_OR_RETURN(op.output,
                        decoder.Write(request.output(), at, shape, *result.mutable_output()));
  return shape.empty() ? absl::OkStatus() : EmitTiles(decoder, op, field);
}

}  // namespace gemmd::server
