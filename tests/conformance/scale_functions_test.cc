// Swizzle, unswizzle and block scales to MXFP8: against the index formulas, and against vectors
// that Transformer Engine wrote.
#include <cmath>
#include <cstdlib>
#include <fstream>

#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "tests/support/server_test.h"

namespace gemmd::test {
namespace {

// What a resident destination holds beforehand, here and in the vectors.
constexpr char kUnwritten = '\xCD';

enum class Function { kSwizzle, kUnswizzle, kToMxfp8 };

// kResidentSizes also has a group's sizes read on the device.
enum class Mode { kInline, kResident, kResidentSizes };

struct ScaleCall {
  Function function;
  Recipe recipe;
  bool columnwise = false;
  std::vector<Shape> shapes;
  std::vector<Shape> declared;  // The stored shapes of an unchecked swizzle.
  bool group = false;
  bool rows_vary = false;
  bool cols_vary = false;
  bool tight = false;
  std::string input;  // The members back to back.

  ScaleGrid InputGrid(size_t member) const { return {recipe, columnwise, shapes[member]}; }
  ScaleGrid OutputGrid(size_t member) const {
    return {function == Function::kToMxfp8 ? kMxfp8 : recipe, columnwise, shapes[member]};
  }
  int64_t InputBytes(size_t member) const {
    return declared.empty() ? Bytes(ScaleType(recipe), InputGrid(member).padded_size())
                            : declared[member].size();
  }
  int64_t OutputBytes(size_t member) const {
    return declared.empty() ? OutputGrid(member).padded_size() : declared[member].size();
  }
  Shape Total() const {
    Shape total{rows_vary ? 0 : shapes[0].rows, cols_vary ? 0 : shapes[0].cols};
    for (const Shape shape : shapes) {
      total.rows += rows_vary ? shape.rows : 0;
      total.cols += cols_vary ? shape.cols : 0;
    }
    return total;
  }
};

struct ScaleResult {
  std::string output;
  int64_t inexact = 0;
};

// Output byte (line, block) of one member, whose input starts `input`.
char ExpectedByte(const ScaleCall& call, const ScaleGrid& grid, std::string_view input,
                  int64_t line, int64_t block) {
  if (call.function == Function::kUnswizzle) return input.at(grid.SwizzledIndex(line, block));
  if (call.function == Function::kSwizzle) {
    return line < grid.lines && block < grid.blocks ? input.at(grid.CompactIndex(line, block))
                                                    : '\0';
  }
  line /= grid.lines_per_scale;
  if (line >= grid.padded_lines) return 0;
  const size_t at = 4 * grid.CompactIndex(line, block / 4);
  return static_cast<char>((input.at(at + 3) << 1) | ((input.at(at + 2) >> 7) & 1));
}

ScaleResult Reference(const ScaleCall& call) {
  ScaleResult result;
  std::string_view input = call.input;
  for (size_t member = 0; member < call.shapes.size(); ++member) {
    const ScaleGrid from = call.InputGrid(member);
    const ScaleGrid to = call.OutputGrid(member);
    std::string bytes(to.padded_size(), 0);
    ForEach({to.padded_lines, to.padded_blocks}, [&](At at) {
      const bool compact = call.function == Function::kUnswizzle;
      bytes[compact ? to.CompactIndex(at.i, at.j) : to.SwizzledIndex(at.i, at.j)] =
          ExpectedByte(call, from, input, at.i, at.j);
    });
    result.output += bytes;
    if (call.function == Function::kToMxfp8) {
      ForEach({from.lines, from.blocks}, [&](At at) {
        const Real scale = Load(kF32, input, from.CompactIndex(at.i, at.j)).real();
        int exponent = 0;
        result.inexact += std::frexp(scale, &exponent) != 0.5 || scale < 0x1p-127L;
      });
    }
    input.remove_prefix(!call.tight           ? call.InputBytes(member)
                        : from.lines_adjacent ? from.blocks * from.padded_lines
                                              : from.lines * from.padded_blocks);
  }
  return result;
}

v1::GetMxfp8ScalesSizeRequest SizeQuery(const ScaleCall& call) {
  v1::GetMxfp8ScalesSizeRequest request;
  request.set_count(std::ssize(call.shapes));
  request.set_rows(call.Total().rows);
  request.set_cols(call.Total().cols);
  if (call.rows_vary) request.set_varying(v1::VARYING_ROWS);
  if (call.cols_vary) request.set_varying(v1::VARYING_COLS);
  return request;
}

ScaleCall FromVector(const nlohmann::json& vector) {
  const std::string function = vector["function"];
  const nlohmann::json& parameters = vector["parameters"];
  const std::string varying = parameters.value("varying", "");
  ScaleCall call{.function = absl::StrContains(function, "to_mxfp8")    ? Function::kToMxfp8
                             : absl::StrContains(function, "unswizzle") ? Function::kUnswizzle
                                                                        : Function::kSwizzle,
                 .columnwise = parameters["orientation"] == "columnwise",
                 .group = !varying.empty(),
                 .rows_vary = varying == "first" || varying == "both",
                 .cols_vary = varying == "last" || varying == "both",
                 .tight = parameters.value("input_packing", "") == "tight"};
  const std::string recipe = parameters["recipe"];
  EXPECT_TRUE(v1::Recipe_Parse("RECIPE_" + absl::AsciiStrToUpper(recipe), &call.recipe));
  EXPECT_TRUE(absl::Base64Unescape(vector.value("input", ""), &call.input));
  for (const auto& shape : parameters["shapes"]) call.shapes.push_back({shape[0], shape[1]});
  for (const auto& shape : parameters.value("scale_shapes", nlohmann::json::array())) {
    call.declared.push_back({shape[0], shape[1]});
  }
  // Transformer Engine drops a last partial block. An unchecked call can be told to do the same.
  if (parameters.value("drops_partial_block", false)) {
    const ScaleGrid grid = call.InputGrid(0);
    call.declared = {call.columnwise ? Shape{grid.padded_blocks, grid.padded_lines}
                                     : Shape{grid.padded_lines, grid.padded_blocks}};
    int64_t& length = call.columnwise ? call.shapes[0].rows : call.shapes[0].cols;
    length -= length % grid.block_length;
  }
  return call;
}

class ScaleFunctionTest : public ServerTest {
 protected:
  // Returns the bytes of the results, without the unwritten ones after them.
  ScaleResult Send(const ScaleCall& call, Mode mode) {
    if (call.function == Function::kToMxfp8) return Send<v1::BlockScalesToMxfp8Request>(call, mode);
    if (call.function == Function::kSwizzle) return Send<v1::SwizzleScalesRequest>(call, mode);
    return Send<v1::UnswizzleScalesRequest>(call, mode);
  }

  void CheckEveryMode(std::string_view name, const ScaleCall& call, std::string_view want) {
    for (const Mode mode : {Mode::kInline, Mode::kResident, Mode::kResidentSizes}) {
      if (mode == Mode::kResidentSizes && !call.rows_vary && !call.cols_vary) continue;
      Case(absl::StrCat(name, ", mode ", mode), [&] {
        const ScaleResult got = Send(call, mode);
        EXPECT_TRUE(Right(ByteMismatch(got.output, want)));
        if (call.function == Function::kToMxfp8) {
          EXPECT_EQ(got.inexact, Reference(call).inexact);
        }
      });
    }
  }

  // Fills the input, padding too, with junk. Most F32 scales are powers of two.
  void CheckRandom(ScaleCall call) {
    constexpr float kOdd[] = {0, -2, 0x1p-127F, 0x1p-128F, 0x1p127F, INFINITY, NAN, 0.375};
    for (size_t member = 0; member < call.shapes.size(); ++member) {
      std::string bytes(call.InputBytes(member), 0);
      for (char& byte : bytes) byte = static_cast<char>(rng_());
      for (size_t i = 0; call.function == Function::kToMxfp8 && i < bytes.size() / 4; ++i) {
        Store(kF32, bytes, i,
              rng_() % 4 == 0 ? kOdd[rng_() % 8] : std::ldexp(1.0, Between(-126, 127, rng_)));
      }
      call.input += bytes;
    }
    CheckEveryMode(absl::StrCat("function ", call.function, ", ", v1::Recipe_Name(call.recipe),
                                call.columnwise ? ", column-wise, " : ", row-wise, ",
                                call.shapes.size(), " members from ", Name(call.shapes[0])),
                   call, Reference(call).output);
  }

  // One call for each function, recipe and orientation, without its shapes.
  static std::vector<ScaleCall> EveryKind() {
    std::vector<ScaleCall> calls = {{Function::kToMxfp8, kBlock1d}, {Function::kToMxfp8, kBlock2d}};
    for (const Function function : {Function::kSwizzle, Function::kUnswizzle}) {
      for (const Recipe recipe : {kMxfp8, kMxfp4, kNvfp4}) {
        for (const bool columnwise : {false, true}) calls.push_back({function, recipe, columnwise});
      }
    }
    return calls;
  }

  int64_t AnyExtent() { return rng_() % 6 == 0 ? 0 : Between(1, 300, rng_); }

 private:
  template <typename Request>
  ScaleResult Send(const ScaleCall& call, Mode mode) {
    constexpr bool kToMxfp8 = std::is_same_v<Request, v1::BlockScalesToMxfp8Request>;
    int64_t written = 0;
    for (size_t member = 0; member < call.shapes.size(); ++member)
      written += call.OutputBytes(member);
    std::string from;
    std::string to;
    if (mode != Mode::kInline) {
      const int64_t room =
          kToMxfp8 && call.group ? server().Call(SizeQuery(call)).bytes() : std::ssize(call.input);
      from = server().Upload(call.input);
      to = server().Upload(std::string(std::max(room, written) + 512, kUnwritten));
    }
    const auto locate = [&](auto& item, int64_t in, int64_t bytes, int64_t out) {
      if (mode == Mode::kInline)
        return item.mutable_scales()->set_data(call.input.substr(in, bytes));
      MergeText(absl::Substitute(
                    "scales {buffer {id: '$0' offset: $1}} output {buffer {id: '$2' offset: $3}}",
                    from, in, to, out),
                item);
    };

    Request request;
    request.set_recipe(call.recipe);
    if constexpr (!kToMxfp8) request.set_orientation(OrientationOf(call.columnwise));
    if constexpr (std::is_same_v<Request, v1::SwizzleScalesRequest>) {
      request.set_unchecked(!call.declared.empty());
    }
    if (call.group) {
      *request.mutable_group() = Group(call, mode);
      locate(*request.mutable_group(), 0, std::ssize(call.input), 0);
    }
    for (size_t member = 0, in = 0, out = 0; !call.group && member < call.shapes.size(); ++member) {
      v1::ScaleTensor& tensor = *request.add_tensors();
      tensor.set_rows(call.shapes[member].rows);
      tensor.set_cols(call.shapes[member].cols);
      if (!call.declared.empty()) {
        tensor.mutable_scales()->set_rows(call.declared[member].rows);
        tensor.mutable_scales()->set_cols(call.declared[member].cols);
      }
      locate(tensor, in, call.InputBytes(member), out);
      in += call.InputBytes(member);
      out += call.OutputBytes(member);
    }

    const auto response = server().Call(request);
    ScaleResult result;
    if constexpr (kToMxfp8) result.inexact = response.inexact_scales();
    EXPECT_EQ(response.scales_size(), call.group ? 1 : request.tensors_size());
    for (const v1::Scales& scales : response.scales())
      result.output += std::string(scales.matrix().data());
    if (mode != Mode::kInline) result.output = server().Download(to);
    EXPECT_EQ(result.output.find_first_not_of(mode == Mode::kInline ? '\0' : kUnwritten, written),
              std::string::npos)
        << "a byte past the last member";
    result.output.resize(std::min<size_t>(result.output.size(), written));
    return result;
  }

  v1::ScaleGroup Group(const ScaleCall& call, Mode mode) {
    v1::ScaleGroup group;
    group.set_count(std::ssize(call.shapes));
    group.set_rows(call.Total().rows);
    group.set_cols(call.Total().cols);
    if (call.tight) group.set_packing(v1::GROUP_PACKING_TIGHT);
    const auto sizes = [&](int64_t Shape::* extent) {
      return Put(server(),
                 Exact(kI64, {1, group.count()}, [&](At at) { return call.shapes[at.j].*extent; }),
                 {mode == Mode::kResidentSizes ? Place::kBuffer : Place::kNumbers});
    };
    if (call.rows_vary) *group.mutable_member_rows() = sizes(&Shape::rows);
    if (call.cols_vary) *group.mutable_member_cols() = sizes(&Shape::cols);
    if (mode != Mode::kInline) {
      group.mutable_scales()->set_rows(1);
      group.mutable_scales()->set_cols(std::ssize(call.input) / Bytes(ScaleType(call.recipe), 1));
    }
    return group;
  }
};
GEMMD_SERVER_SUITE(ScaleFunctionTest);

TEST_P(ScaleFunctionTest, MatchesTransformerEngine) {
  const char* path = std::getenv("GEMMD_GOLDEN_FILE");
  std::ifstream file(path != nullptr ? path : "../shared/spec/swizzle-golden.jsonl");
  if (!file && path == nullptr) GTEST_SKIP() << "set GEMMD_GOLDEN_FILE to a file of vectors";
  int count = 0;
  for (std::string line; std::getline(file, line); ++count) {
    const auto vector = nlohmann::json::parse(line);
    const std::string name = vector["name"];
    const ScaleCall call = FromVector(vector);
    if (vector.contains("result")) {
      EXPECT_EQ(server().Call(SizeQuery(call)).bytes(), vector["result"].get<int64_t>()) << name;
      continue;
    }
    std::string want;
    ASSERT_TRUE(absl::Base64Unescape(vector.value("output", ""), &want));
    if (call.declared.empty()) {
      // The formulas that the other tests rest on agree with the vector too.
      std::string formula = Reference(call).output;
      const size_t written = formula.size();
      formula.resize(want.size(), kUnwritten);
      EXPECT_TRUE(Right(ByteMismatch(formula, want))) << " in the reference, for " << name;
      want.resize(written);
    }
    CheckEveryMode(name, call, want);
  }
  EXPECT_GT(count, 0);
}

TEST_P(ScaleFunctionTest, RearrangesSingleTensors) {
  for (ScaleCall call : EveryKind()) {
    for (const Shape shape :
         {Shape{1, 1}, {128, 128}, {129, 33}, {127, 2049}, {1030, 1100}, {256, 4096}}) {
      call.shapes = {shape};
      CheckRandom(call);
    }
  }
}

TEST_P(ScaleFunctionTest, RearrangesListsWithEmptyTensors) {
  for (ScaleCall call : EveryKind()) {
    for (const size_t count : {3, 150}) {
      while (call.shapes.size() < count) call.shapes.push_back({AnyExtent(), AnyExtent()});
      CheckRandom(call);
    }
    call.shapes = {{0, 5}, {5, 0}};
    CheckRandom(call);
  }
}

TEST_P(ScaleFunctionTest, RearrangesGroups) {
  for (ScaleCall call : EveryKind()) {
    call.group = true;
    for (int varying = 0; varying < (call.function == Function::kToMxfp8 ? 3 : 4); ++varying) {
      call.rows_vary = (varying & 1) != 0;
      call.cols_vary = (varying & 2) != 0;
      // The longest is more than a block of GPU threads can scan in one step.
      for (const size_t count : {1, 7, varying == 1 && call.recipe <= kMxfp8 ? 1100 : 40}) {
        const Shape fixed{Between(1, 200, rng_), Between(1, 200, rng_)};
        call.shapes.resize(count);
        for (Shape& shape : call.shapes) {
          shape = {call.rows_vary ? AnyExtent() : fixed.rows,
                   call.cols_vary ? AnyExtent() : fixed.cols};
        }
        CheckRandom(call);
      }
      call.shapes = {{0, 0}, {0, 0}};
      CheckRandom(call);
    }
  }
}

// 2 x (96 x 128) takes as many bytes tight as padded, so the size cannot tell which it is.
TEST_P(ScaleFunctionTest, SwizzlesTightGroups) {
  for (const bool columnwise : {false, true}) {
    for (const auto& shapes : {std::vector(2, Shape{96, 128}), std::vector(5, Shape{131, 70})}) {
      CheckRandom({.function = Function::kSwizzle,
                   .recipe = kMxfp8,
                   .columnwise = columnwise,
                   .shapes = shapes,
                   .group = true,
                   .tight = true});
    }
  }
}

TEST_P(ScaleFunctionTest, UncheckedZeroesAllOfTheExcess) {
  // The data has 3 lines of 2 blocks, in scales that are declared far larger.
  ScaleGrid grid(kMxfp8, false, {384, 12 * 32});
  std::string want(grid.padded_size(), 0);
  ForEach({3, 2}, [&](At at) { want[grid.SwizzledIndex(at.i, at.j)] = 'x'; });
  CheckEveryMode("unchecked",
                 {.function = Function::kSwizzle,
                  .recipe = kMxfp8,
                  .shapes = {{3, 40}},
                  .declared = {{384, 12}},
                  .input = std::string(want.size(), 'x')},
                 want);
}

TEST_P(ScaleFunctionTest, RoundTripsBatchesOfScalesInAnyForm) {
  for (const Recipe recipe : {kMxfp8, kNvfp4}) {
    for (const bool columnwise : {false, true}) {
      for (int form = 0; form < 4; ++form) {
        Case(absl::StrCat(v1::Recipe_Name(recipe), " ", columnwise, " form ", form), [&] {
          Quantized matrix = RandomQuantized(recipe, columnwise, DefaultElementType(recipe),
                                             {130, 166, 1 + form % 2}, Values::kFull, rng_);
          matrix.multiplier.reset();
          auto swizzle = Parse<v1::SwizzleScalesRequest>("tensors {rows: 130 cols: 166}");
          swizzle.set_recipe(recipe);
          swizzle.set_orientation(OrientationOf(columnwise));
          *swizzle.mutable_tensors(0)->mutable_scales() =
              Put(server(), matrix, {}, static_cast<ScaleForm>(form)).scales().matrix();
          const v1::Scales swizzled = server().Call(swizzle).scales().at(0);
          EXPECT_TRUE(Right(ScalesMismatch(server(), swizzled, matrix, /*swizzled=*/true)));

          v1::UnswizzleScalesRequest unswizzle;
          unswizzle.set_recipe(recipe);
          unswizzle.set_orientation(swizzle.orientation());
          *unswizzle.mutable_tensors() = swizzle.tensors();
          *unswizzle.mutable_tensors(0)->mutable_scales() = swizzled.matrix();
          EXPECT_TRUE(
              Right(ScalesMismatch(server(), server().Call(unswizzle).scales().at(0), matrix,
                                   /*swizzled=*/false)));
        });
      }
    }
  }
}

TEST_P(ScaleFunctionTest, ConvertedScalesServeAProductAsTheyStand) {
  for (const Recipe recipe : {kBlock1d, kBlock2d}) {
    const Quantized a =
        RandomQuantized(recipe, false, kE4m3, {131, 200}, Values::kSmallIntegers, rng_);
    Operand operand{Put(server(), a, {}, ScaleForm::kUnpadded), Dequantize(a, kE4m3)};
    auto request = Parse<v1::BlockScalesToMxfp8Request>(
        "tensors {rows: 131 cols: 200 output {new_buffer {}}}");
    request.set_recipe(recipe);
    *request.mutable_tensors(0)->mutable_scales() = operand.matrix.scales().matrix();
    const v1::BlockScalesToMxfp8Response response = server().Call(request);
    EXPECT_EQ(response.inexact_scales(), 0);
    *operand.matrix.mutable_scales() = response.scales().at(0);
    EXPECT_TRUE(
        Right(Product(server(), Plain({131, 8, 200}, {kE4m3, kBf16, kF32}), rng_, operand).Run()));
  }
}

TEST_P(ScaleFunctionTest, RefusesResidentSizesThatDoNotFitBeforeStoring) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  // The rows are bounded by 300, and the scales hold three members of up to 128 rows.
  const std::vector<Real> bad_sizes[] = {{128, -1, 0, 0},
                                         {128, 128, 45, 0},
                                         {1, 1, 1, 1},
                                         {kHuge, kHuge, kHuge, kHuge},
                                         {1, kHuge, -kHuge, 0}};
  const std::string untouched(8192, kUnwritten);
  const std::string from = server().Upload(untouched);
  const std::string to = server().Upload(untouched);
  for (const std::string op : {"swizzle_scales", "unswizzle_scales", "block_scales_to_mxfp8"}) {
    for (const std::vector<Real>& sizes : bad_sizes) {
      const bool blocks = op.starts_with("block");
      const Dense rows = Exact(kI64, {1, 4}, [&](At at) { return sizes[at.j]; });
      const auto request = Parse<v1::ExecuteRequest>(absl::Substitute(
          R"(ops {$0 {recipe: $1 group {count: 4 rows: 300 cols: 128
               member_rows {type: DATA_TYPE_I64 rows: 1 cols: 4 buffer {id: '$2'}}
               scales {rows: 3 cols: $3 buffer {id: '$4'}} output {buffer {id: '$5'}}}}})",
          op, blocks ? "RECIPE_BLOCK_2D" : "RECIPE_MXFP8", server().Upload(Pack(rows)),
          blocks ? 4 : 512, from, to));
      SCOPED_TRACE(absl::StrCat(op, ", sizes ", &sizes - bad_sizes));
      EXPECT_TRUE(Refused(server().Try(request), v1::ERROR_REASON_DEVICE_CHECK));
      EXPECT_TRUE(Right(ByteMismatch(server().Download(to), untouched)));
    }
  }
}

TEST_P(ScaleFunctionTest, AnswersTheSizeQuery) {
  const std::pair<const char*, int64_t> cases[] = {
      {"count: 2 rows: 129 cols: 300", 4 * 2 * 256 * 3},
      {"count: 5 rows: 1000 cols: 129 varying: VARYING_ROWS", 4 * (1000 + 127 * 5) * 2},
      {"count: 5 rows: 1 cols: 1000 varying: VARYING_COLS", 4 * 128 * (8 + 5)},
      {"count: 5 rows: 7 cols: 0 varying: VARYING_COLS", 0}};
  for (const auto& [text, bytes] : cases) {
    EXPECT_EQ(server().Call(Parse<v1::GetMxfp8ScalesSizeRequest>(text)).bytes(), bytes) << text;
  }
  for (const char* text : {"count: 0 rows: 1 cols: 1", "count: 1 rows: -1 cols: 1",
                           "count: 9 rows: 4611686018427387904 cols: 4611686018427387904"}) {
    EXPECT_TRUE(Refused(server().Try(Parse<v1::GetMxfp8ScalesSizeRequest>(text)),
                        v1::ERROR_REASON_INVALID_FIELD))
        << text;
  }
}

}  // namespace
}  // namespace gemmd::test
