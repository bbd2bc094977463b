#include "server/program/ops.h"

#include <limits>

namespace gemmd::server {
namespace {

GemmWork WorkOf(const Operand& a, const Operand& b, DataType accumulator, double multiply_adds) {
  return {a.elements.type, b.elements.type, accumulator,
          multiply_adds * (IsComplex(accumulator) ? 8 : 2)};
}

GemmWork WorkOf(const ops::Search<View>& search) {
  return WorkOf({search.queries}, {search.table}, DataType::kF32,
                static_cast<double>(search.queries.rows) * search.table.elements());
}

double MultiplyAdds(const View& d, int64_t k, int64_t tile) {
  return static_cast<double>(d.batch) * RoundUp(d.rows, tile) * RoundUp(d.cols, tile) * k;
}

}  // namespace

GemmWork Gemm::work(int64_t tile) const {
  double multiply_adds = 0;
  for (const Product& product : products) {
    multiply_adds += MultiplyAdds(product.results.d, product.k(), tile);
  }
  return WorkOf(products[0].a, products[0].b, arithmetic.accumulator, multiply_adds);
}

GemmWork GroupedGemm::work(int64_t tile) const {
  return WorkOf(rows.a, experts[0].b, rows.accumulator,
                MultiplyAdds(rows.d, rows.a.elements.cols, tile));
}

void ForEachView(const Op& op, absl::FunctionRef<void(const View&, Access)> f) {
  ForEachPart(op, [f](const auto& part) {
    part.Map([f](const View& view, Access access) {
      if (view) f(view, access);
      return 0;
    });
  });
}

void MapViews(Op& op, absl::FunctionRef<View(const View&, Access)> f) {
  ForEachPart(op, [f](auto& part) {
    part = part.Map([f](const View& view, Access access) { return view ? f(view, access) : view; });
  });
}

std::string_view NameOf(const Op& op) {
  return std::visit([](const auto& kind) { return kind.name(); }, op);
}

int64_t PartsOf(const Op& op) {
  int64_t parts = 0;
  ForEachPart(op, [&parts](const auto&) { ++parts; });
  return parts;
}

int64_t MostVisited(const Op& op) {
  return std::visit(
      [](const auto& kind) -> int64_t {
        if constexpr (requires { kind.most_visited(); }) return kind.most_visited();
        return std::numeric_limits<int64_t>::max();
      },
      op);
}

std::optional<GemmWork> GemmWorkOf(const Op& op, int64_t tile) {
  return std::visit(
      [tile](const auto& kind) -> std::optional<GemmWork> {
        if constexpr (requires { kind.work(tile); }) return kind.work(tile);
        if constexpr (requires { WorkOf(kind); }) return WorkOf(kind);
        return std::nullopt;
      },
      op);
}

}  // namespace gemmd::server
