#include "client/cli/arrays.h"

#include <cmath>
#include <complex>
#include <format>
#include <functional>
#include <iostream>
#include <numeric>

#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/cli/text.h"
#include "common/files/npy.h"
#include "common/files/tensor_file.h"

namespace gemmd::cli {
namespace {

constexpr int64_t kMostPrinted = 4096;

int64_t Product(std::span<const int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
}

// Packed and row-major, in host memory.
Matrix FetchAs(Session& session, const Shaped& array, DataType type) {
  const Matrix& matrix = array.matrix;
  const CallOptions options = session.ShowingProgress("downloading");
  const Layout layout = matrix.storage();
  // A fetch comes in chunks, between which another client could write. An op sees one state.
  if (!array.writable && !matrix.scales && matrix.order <= Order::kColumnMajor &&
      layout == Layout::RowMajor(type, layout.rows, layout.cols, layout.batch)) {
    return session.client().Fetch(matrix, options);
  }
  const Output output = {.type = type, .order = Order::kRowMajor};
  if (matrix.scales) return session.client().Run(Dequantize{matrix, output}, options).output;
  return session.client().Run(Convert{matrix, output}, options).output;
}

// JSON has no NaN or infinity.
Json Number(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::format("{}", value));
}

// Each element as JSON and as text.
struct Cells {
  std::vector<Json> json;
  std::vector<std::string> text;
};

Cells FetchCells(Session& session, const Shaped& array) {
  const Matrix& matrix = array.matrix;
  Cells cells;
  const auto add = [&](Json json, std::string text) {
    cells.json.push_back(std::move(json));
    cells.text.push_back(std::move(text));
  };
  if (IsComplex(*matrix.type)) {
    const Matrix host = FetchAs(session, array, DataType::kC128);
    for (const std::complex<double> z : host.elements<std::complex<double>>()) {
      add(Json::array({Number(z.real()), Number(z.imag())}),
          std::format("{:g}{:+g}i", z.real(), z.imag()));
    }
  } else if (matrix.type == DataType::kBool) {
    const Matrix host = FetchAs(session, array, DataType::kBool);
    for (const uint8_t byte : host.bytes().As<uint8_t>())
      add(byte != 0, byte != 0 ? "true" : "false");
  } else if (IsInteger(*matrix.type) && !matrix.scales) {
    const Matrix host = FetchAs(session, array, DataType::kI64);
    for (const int64_t value : host.elements<int64_t>()) add(value, std::to_string(value));
  } else {
    const Matrix host = FetchAs(session, array, DataType::kF64);
    for (const double value : host.elements<double>())
      add(Number(value), std::format("{:g}", value));
  }
  return cells;
}

Json Nest(std::span<const Json> elements, std::span<const int64_t> shape) {
  if (shape.empty()) return elements.front();
  Json nested = Json::array();
  const int64_t part = Product(shape.subspan(1));
  for (int64_t i = 0; i < shape.front() && part > 0; ++i) {
    nested.push_back(Nest(elements.subspan(i * part, part), shape.subspan(1)));
  }
  return nested;
}

// The members of a batch have an empty line between them.
Table Tabulate(const std::vector<std::string>& elements, const std::vector<int64_t>& shape) {
  const int64_t cols = shape.empty() ? 1 : shape.back();
  const int64_t member = shape.size() < 2 ? cols : cols * shape[shape.size() - 2];
  Table table;
  for (int64_t i = 0; i < std::ssize(elements); i += cols) {
    if (i > 0 && i % member == 0) table.emplace_back();
    table.emplace_back(elements.begin() + i, elements.begin() + i + cols);
  }
  return table;
}

void Show(Session& session, const Shaped& array) {
  const std::string_view type = NameOf(*array.matrix.type);
  const bool small = Product(array.shape) <= kMostPrinted;
  const Cells cells = small ? FetchCells(session, array) : Cells();
  if (session.json) {
    Json result = {{"type", type}, {"shape", array.shape}};
    if (small) result["values"] = Nest(cells.json, array.shape);
    return Print(result);
  }
  std::cout << type << ", " << ShapeText(array.shape)
            << (small ? "\n" : ": too large to print; save it with -o FILE.npy\n");
  Print(Tabulate(cells.text, array.shape), Align::kRight);
}

void Save(Session& session, const Shaped& array, const std::string& path) {
  const bool plain = !array.matrix.scales && files::NpyCanHold(*array.matrix.type);
  const DataType type = plain ? *array.matrix.type : DataType::kF32;
  const Bytes bytes = FetchAs(session, array, type).bytes();
  files::WriteNpy(path, {.type = type,
                         .shape = array.shape,
                         .bytes = {reinterpret_cast<const char*>(bytes.data()),
                                   static_cast<size_t>(bytes.size())}});
  if (session.json) {
    return Print(Json{{"type", NameOf(type)}, {"shape", array.shape}, {"file", path}});
  }
  std::cerr << std::format("wrote {}: {}, {}\n", Printable(path), NameOf(type),
                           ShapeText(array.shape));
}

}  // namespace

std::vector<int64_t> ShapeOf(const Matrix& matrix) {
  if (matrix.batch_count.value_or(1) == 1) return {matrix.rows, matrix.cols};
  return {*matrix.batch_count, matrix.rows, matrix.cols};
}

Shaped ReadFile(const std::string& path) {
  const files::Array array = files::ReadArray(path);
  const size_t axes = array.shape.size();
  Matrix matrix = {.type = array.type,
                   .rows = axes < 2 ? 1 : array.shape[axes - 2],
                   .cols = axes < 1 ? 1 : array.shape[axes - 1],
                   .source = Bytes(std::as_bytes(std::span(array.bytes)), array.owner),
                   .order = array.column_major ? Order::kColumnMajor : Order::kRowMajor};
  if (axes > 2) matrix.batch_count = Product(std::span(array.shape).first(axes - 2));
  return {matrix, array.shape};
}

Shaped LookUp(Session& session, const std::string& name) {
  const Buffer buffer = session.client().GetBuffer({.name = name}, session.call_options());
  const Matrix& matrix = buffer.matrix;
  if (!matrix) throw UsageError("buffer '" + name + "' holds raw bytes, with no type or shape");
  return {matrix, ShapeOf(matrix), buffer.writable};
}

Shaped OpenOperand(Session& session, const std::string& operand) {
  return operand.starts_with('@') ? LookUp(session, operand.substr(1)) : ReadFile(operand);
}

void Emit(Session& session, const Shaped& array, const std::string& path) {
  if (path.empty()) return Show(session, array);
  Save(session, array, path);
}

}  // namespace gemmd::cli
