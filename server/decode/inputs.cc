#include "server/decode/inputs.h"

#include <algorithm>

#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

absl::StatusOr<Layout> Declared(const v1::ProgramInput& input, const Field& field) {
  if (input.name().empty()) return Invalid(field / "name", "is unset; it is required");
  ABSL_ASSIGN_OR_RETURN(const DataType type, ReadType(input.type(), field / "type"));
  const int64_t rows = input.open_rows() && input.rows() == 0 ? 1 : input.rows();
  return MakeLayout({type, input.has_batch_count() ? input.batch_count() : 1, rows, input.cols()},
                    {}, field);
}

// Enough rows for what the matrix brings inline. A size between two counts is then refused as too
// small for the larger.
int64_t RowsIn(const v1::Matrix& matrix, const Layout& declared) {
  const int64_t elements =
      HasNumbers(matrix)
          ? CeilDiv(matrix.values_size() + matrix.integers_size(), NumbersFor(declared.type, 1))
          : CeilDiv(8 * std::ssize(matrix.data()), BitsOf(declared.type));
  return CeilDiv(elements, std::max<int64_t>(declared.batch * declared.cols, 1));
}

absl::StatusOr<View> Given(Decoder& decoder, const v1::ProgramInput& input, Layout expected,
                           const v1::Matrix& matrix, const Field& field) {
  if (!matrix.value().empty())
    return Invalid(field / "value", "is set; an input comes inline or from a buffer");
  if (input.open_rows()) expected.rows = RowsIn(matrix, expected);
  const Defaults defaults = {.type = expected.type,
                             .batch = expected.batch,
                             .shape = Layout::RowMajor(expected.type, expected.rows, expected.cols),
                             .each_extent = true,
                             .booleans = true};
  ABSL_ASSIGN_OR_RETURN(const View view, decoder.ReadInput(matrix, defaults, field));
  if (input.open_rows()) {
    if (matrix.rows() == 0 && matrix.has_buffer() && !decoder.IsDescribed(matrix.buffer()))
      return Invalid(field / "rows", "is unset, and the buffer has no description that gives it");
    expected.rows = view.rows;
  }
  if (view.type == expected.type && view.batch == expected.batch && view.rows == expected.rows &&
      view.cols == expected.cols) {
    return view;
  }
  return Invalid(field, "is ", ShapeText(view), " ", NameOf(view.type), ", but the input ",
                 Quoted(input.name()), " is ", ShapeText(expected), " ", NameOf(expected.type));
}

}  // namespace

absl::Status DecodeInputs(Decoder& decoder, const v1::PrepareProgramRequest& definition,
                          const v1::RunProgramRequest* call) {
  const Field list = Field() / "inputs";
  ABSL_RETURN_IF_ERROR(decoder.CountEntries(definition.inputs_size(), list));
  if (call != nullptr && call->inputs_size() != definition.inputs_size()) {
    return Invalid(list, "has ", call->inputs_size(), " entries, but the program has ",
                   definition.inputs_size(), " inputs");
  }
  for (int i = 0; i < definition.inputs_size(); ++i) {
    const v1::ProgramInput& input = definition.inputs(i);
    ABSL_ASSIGN_OR_RETURN(const Layout layout, Declared(input, list[i]));
    ABSL_ASSIGN_OR_RETURN(const View view,
                          call != nullptr ? Given(decoder, input, layout, call->inputs(i), list[i])
                                          : decoder.flow().AddTemporary(layout));
    ABSL_RETURN_IF_ERROR(decoder.NameInput(input.name(), view, list[i] / "name"));
  }
  return absl::OkStatus();
}

}  // namespace gemmd::server
