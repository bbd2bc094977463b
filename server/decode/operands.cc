// The part of Decoder that finds operands.
#include <functional>

#include "server/decode/array_view.h"
#include "server/decode/decoder.h"
#include "server/decode/geometry.h"
#include "server/decode/numbers_wire.h"

namespace gemmd::server {
namespace {

int SourcesOf(const v1::Matrix& matrix) {
  return !matrix.data().empty() + !matrix.values().empty() + !matrix.integers().empty() +
         matrix.has_buffer() + !matrix.value().empty();
}

// Checks a matrix's own fields against what its source is known to hold.
absl::StatusOr<Stored> Confirm(const v1::Matrix& matrix, const Stored& known, const Field& field) {
  ABSL_RETURN_IF_ERROR(CheckAgrees(Geometry::Of(matrix), known, field));
  const View view = Logical(known).elements;
  for (const auto& [name, given, actual] :
       {std::tuple("rows", matrix.rows() != 0 ? matrix.rows() : view.rows, view.rows),
        std::tuple("cols", matrix.cols() != 0 ? matrix.cols() : view.cols, view.cols),
        std::tuple("batch_count", matrix.has_batch_count() ? matrix.batch_count() : view.batch,
                   view.batch)}) {
    if (given != actual) {
      return Invalid(field / name, "is ", given, ", but the matrix is known to have ", actual,
                     "; leave it unset, or use a window");
    }
  }
  return known;
}

bool SameScales(const Operand& a, const Operand& b) {
  return a.recipe == b.recipe && a.columnwise == b.columnwise && a.swizzled == b.swizzled &&
         SameElements(a.scales, b.scales) && SameElements(a.multiplier, b.multiplier);
}

}  // namespace

absl::StatusOr<Stored> Decoder::LocateInline(const v1::Matrix& matrix, const Defaults& defaults,
                                             const Field& field) {
  ABSL_ASSIGN_OR_RETURN(Stored stored, DeclaredLayout(matrix, defaults, field));
  Layout& layout = stored.elements;
  const bool numbers = HasNumbers(matrix);
  const int64_t given =
      numbers ? matrix.values_size() + matrix.integers_size() : matrix.data().size();
  auto size = [&](int64_t elements) {
    return numbers ? NumbersFor(layout.type, elements) : BytesOf(layout.type, elements);
  };
  if (defaults.single_if_short && !matrix.has_batch_count() && given > 0 &&
      given <= size(MostElements(Member({layout}, 0)))) {
    layout.batch = 1;
  }

  const int64_t least =
      layout.empty() ? 0
                     : size(layout.Index(layout.batch - 1, layout.rows - 1, layout.cols - 1) + 1);
  const int64_t most = size(MostElements(layout));
  if (given == 0 && least > 0) {
    return Invalid(field, "is ", ShapeText(Logical(stored).elements), " ", NameOf(layout.type),
                   " but has no source; set data, values, integers, buffer or value");
  }
  if (given < least || given > most) {
    const char* source = !numbers ? "data" : matrix.values().empty() ? "integers" : "values";
    return Invalid(field / source, "has ", given, numbers ? " numbers" : " bytes", ", but ",
                   ShapeText(Logical(stored).elements), " ", NameOf(layout.type), " needs ", least,
                   least == most || least == 0 ? "" : absl::StrCat(" to ", most));
  }

  const auto payload = input_of_.find(&matrix);
  absl::Cord contents = matrix.data();
  if (numbers) {
    ABSL_ASSIGN_OR_RETURN(contents, EncodeNumbers(matrix, layout.type, field));
  }
  const int64_t bytes = std::ssize(contents);
  const int input = payload != input_of_.end() ? payload->second : AddConstant(std::move(contents));
  stored.elements = flow_.Add(layout, {.bytes = bytes, .input = input});
  return stored;
}

absl::StatusOr<Stored> Decoder::LocateSource(const v1::Matrix& matrix, const Defaults& defaults,
                                             const Field& field) {
  if (SourcesOf(matrix) > 1) {
    return Invalid(
        field,
        "has more than one source; set just one of data, values, integers, buffer and value");
  }
  if (!matrix.value().empty()) {
    const auto named = names_.find(matrix.value());
    if (named == names_.end() || named->second.op_index == op_index_) {
      return Invalid(field / "value", "is ", Quoted(matrix.value()),
                     ", but no earlier op has a result of that name");
    }
    return Confirm(matrix, named->second.matrix, field);
  }
  if (!matrix.has_buffer()) return LocateInline(matrix, defaults, field);
  ABSL_ASSIGN_OR_RETURN(const Resident buffer,
                        FindBuffer(matrix.buffer(), field / "buffer", false));
  if (const auto description = DescriptionAt(matrix.buffer(), buffer))
    return Confirm(matrix, *description, field);
  if (matrix.type() == 0 && !defaults.type) {
    return Invalid(field / "type",
                   "is unset; only the start of a described buffer brings a type and a shape");
  }
  ABSL_ASSIGN_OR_RETURN(Stored stored, DeclaredLayout(matrix, defaults, field));
  ABSL_ASSIGN_OR_RETURN(stored.elements,
                        PlaceInBuffer(stored.elements, matrix.buffer(), buffer, field));
  return stored;
}

Operand Decoder::Unpack(const Stored& stored) {
  Operand operand = Logical(stored);
  if (!stored.packing) return operand;
  operand.elements = flow_.AddTemporary(operand.elements);
  if (!operand.elements.empty())
    Emit(Rearrangement(*stored.packing, operand.elements, stored.elements, /*packs=*/false));
  return operand;
}

View Decoder::PackedRowMajor(const View& view) {
  if (IsPackedRowMajor(view)) return view;
  const View copy =
      flow_.AddTemporary(Layout::RowMajor(view.type, view.rows, view.cols, view.batch));
  Emit(ops::Convert<View>{{view}, copy});
  return copy;
}

absl::StatusOr<View> Decoder::ReadView(const Operand& matrix, const v1::View& view,
                                       bool any_strides, const Field& field) {
  if (matrix.quantized())
    return Invalid(field, "is set, but a matrix with scales has no views; use a window");
  ABSL_ASSIGN_OR_RETURN(const ArrayView array, ArrayView::Read(view, matrix.elements, field));
  if (array.shape().empty()) return View{array.shape(), matrix.elements.slot};
  const View whole = PackedRowMajor(matrix.elements);
  if (const auto part = array.Within(whole, any_strides)) return *part;
  if (const auto part = array.Within(whole, /*any_strides=*/true)) return PackedRowMajor(*part);
  const View copy = flow_.AddTemporary(array.shape());
  Emit(array.Copy(copy, whole, /*packs=*/false));
  return copy;
}

absl::StatusOr<Operand> Decoder::Locate(const v1::Matrix& matrix, const Defaults& defaults,
                                        const Field& field) {
  ABSL_RETURN_IF_ERROR(CheckInterrupt());
  ABSL_ASSIGN_OR_RETURN(const Stored stored, LocateSource(matrix, defaults, field));
  if (stored.packing) Note({stored.elements}, field, Access::kReadInPlace);
  Operand operand = Unpack(stored);
  if (matrix.has_scales()) {
    const v1::Scales& scales = matrix.scales();
    Operand given = operand;
    if (operand.quantized() && SourcesOf(scales.matrix()) == 0) {
      ABSL_RETURN_IF_ERROR(ReadRecipe(scales.recipe(), scales.orientation(), scales.layout(),
                                      field / "scales", given));
    } else {
      ABSL_ASSIGN_OR_RETURN(given, ReadScaled(operand.elements, scales, field,
                                              std::bind_front(&Decoder::LocatePlain, this)));
    }
    if (operand.quantized() && !operand.elements.empty() && !SameScales(given, operand)) {
      return Invalid(field / "scales",
                     "are not the scales that the matrix is known to have; leave them unset");
    }
    operand = given;
  }
  if (matrix.has_window()) {
    ABSL_ASSIGN_OR_RETURN(operand, ApplyWindow(operand, matrix.window(), field / "window"));
  }
  if (matrix.has_view()) {
    ABSL_ASSIGN_OR_RETURN(operand.elements,
                          ReadView(operand, matrix.view(), defaults.any_strides, field / "view"));
  }
  if (!defaults.booleans) operand.elements.type = StoredType(operand.elements.type);
  return operand;
}

absl::StatusOr<View> Decoder::LocatePlain(const v1::Matrix& matrix, const Defaults& defaults,
                                          const Field& field) {
  if (!matrix.has_scales()) {
    ABSL_ASSIGN_OR_RETURN(const Operand operand, Locate(matrix, defaults, field));
    if (!operand.quantized()) return operand.elements;
  }
  return Invalid(field, "has scales, which it cannot have here; dequantize it first");
}

absl::StatusOr<Operand> Decoder::Read(const v1::Matrix& matrix, const Field& field,
                                      const Defaults& defaults, Access access) {
  ABSL_ASSIGN_OR_RETURN(const Operand operand, Locate(matrix, defaults, field));
  saw_numbers_ |= HasNumbers(matrix);
  Note(operand, field, access);
  return operand;
}

absl::StatusOr<View> Decoder::ReadPlain(const v1::Matrix& matrix, const Field& field,
                                        const Defaults& defaults, Access access) {
  ABSL_ASSIGN_OR_RETURN(const View view, LocatePlain(matrix, defaults, field));
  saw_numbers_ |= HasNumbers(matrix);
  Note({view}, field, access);
  return view;
}

absl::StatusOr<View> Decoder::ReadParameter(const v1::Matrix& matrix, const Defaults& defaults,
                                            const Field& field) {
  ABSL_ASSIGN_OR_RETURN(const View view, LocatePlain(matrix, defaults, field));
  Note({view}, field, Access::kRead);
  return view;
}

absl::StatusOr<View> Decoder::ReadInput(const v1::Matrix& matrix, const Defaults& defaults,
                                        const Field& field) {
  ABSL_ASSIGN_OR_RETURN(const View view, LocatePlain(matrix, defaults, field));
  // The ops that use it note it themselves.
  touches_.clear();
  uses_.clear();
  return view;
}

absl::Status Decoder::NameInput(const std::string& name, const View& view, const Field& field) {
  ABSL_RETURN_IF_ERROR(CheckName(name, field));
  names_[name] = {{{view}}, /*op_index=*/-1};
  input_slots_ = static_cast<int>(flow_.slots.size());
  return absl::OkStatus();
}

std::optional<std::string_view> Decoder::InlineBytes(const View& view) {
  const int input = flow_.slots[view.slot].input;
  if (input == Slot::kNone || view.slot < input_slots_) return std::nullopt;
  const auto payloads = arguments_.payloads();
  if (input >= std::ssize(payloads)) return constants_[input - payloads.size()].Flatten();
  return payloads_seen_.try_emplace(input, payloads[input]->data()).first->second.Flatten();
}

int Decoder::AddConstant(absl::Cord bytes) {
  constants_.push_back(std::move(bytes));
  return static_cast<int>(arguments_.payloads().size() + constants_.size()) - 1;
}

}  // namespace gemmd::server
