// Matrix.view and Output.view.
#include <algorithm>
#include <numeric>

#include "tests/reference/arrays.h"
#include "tests/reference/functions.h"
#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

v1::Matrix Viewed(v1::Matrix matrix, const v1::View& view) {
  *matrix.mutable_view() = view;
  return matrix;
}
v1::Matrix Viewed(v1::Matrix matrix, std::string_view view) {
  return Viewed(std::move(matrix), Parse<v1::View>(view));
}

// `matrix` with `elements` where `view` looks.
Dense Overwritten(Dense matrix, const v1::View& view, const Dense& elements) {
  const Dense numbers = NumbersOf(view, matrix.shape.size());
  ForEach(numbers.shape, [&](At at) { matrix.elements.at(BitsOf(numbers[at])) = elements[at]; });
  return matrix;
}

// A view that has no element twice, and the shape of a matrix that it fits in.
struct Cut {
  v1::View view;
  Shape whole;
};

class ViewTest : public OpTest {
 protected:
  // With these lengths, and the axes in any order and with any steps.
  Cut AnyCut(const std::vector<int64_t>& lengths) {
    std::vector<int> order(lengths.size());
    std::iota(order.rbegin(), order.rend(), 0);
    for (int swaps = Between(0, 3, rng_); swaps > 0; --swaps)
      std::swap(order[rng_() % order.size()], order[rng_() % order.size()]);
    Cut cut;
    cut.view.mutable_shape()->Add(lengths.begin(), lengths.end());
    *cut.view.mutable_strides() = cut.view.shape();
    int64_t size = 1;
    for (const int axis : order) {
      const int64_t step = rng_() % 5 == 0 ? 2 : 1;
      const int64_t before = rng_() % 4 == 0 ? 1 : 0;
      cut.view.set_strides(axis, size * step);
      cut.view.set_offset(cut.view.offset() + before * size);
      size *= before + (lengths[axis] - 1) * step + 1;
    }
    // Rows that have nothing to do with the view's.
    const int64_t cols = Between(1, 9, rng_);
    const int64_t batch = Between(1, 2, rng_);
    cut.whole = {CeilDiv(size, cols * batch), cols, batch};
    return cut;
  }

  // The batch is split into two axes if it can be.
  Cut AnyCut(Shape shape) {
    if (shape.batch % 2 == 0)
      return AnyCut(std::vector<int64_t>{2, shape.batch / 2, shape.rows, shape.cols});
    return AnyCut(std::vector<int64_t>{shape.batch, shape.rows, shape.cols});
  }

  // A matrix in a new described buffer, by its id alone.
  v1::Matrix Described(const Dense& matrix) { return Send(matrix, {Place::kDescribed}); }
  Dense Contents(const v1::Matrix& matrix) {
    return Result(MakeOp("convert {}", {{"input", matrix}}));
  }

  static void WriteTo(const v1::Matrix& viewed, v1::Op& op) {
    *OutputOf(op).mutable_buffer() = viewed.buffer();
    *OutputOf(op).mutable_view() = viewed.view();
  }

  Outcome Try(const v1::Op& op) {
    v1::ExecuteRequest request;
    *request.add_ops() = op;
    return server().Try(request);
  }

  // One of each op that takes plain matrices.
  std::vector<v1::Op> EveryOp() {
    const auto small = [&](Type type, Shape shape) {
      return Send(Draw(type, shape, Values::kSmallIntegers));
    };
    const auto f32 = [&](Shape shape) { return small(kF32, shape); };
    const auto indices = [&](Shape shape) {
      return Send(Exact(kI32, shape, [&](At) -> Real { return Between(0, 4, rng_); }));
    };
    std::vector<v1::Op> ops = {
        MakeOp("convert {transpose: TRANSPOSE_TRANSPOSE}", {{"input", small(kI16, {5, 6, 4})}}),
        MakeOp("gemm {beta {real: 2}}",
               {{"a", f32({5, 7})}, {"b", f32({7, 6})}, {"c", f32({5, 6})}, {"bias", f32({1, 6})}}),
        MakeOp("gemm {transpose_a: TRANSPOSE_TRANSPOSE}",
               {{"a", small(kBf16, {64, 160})}, {"b", small(kBf16, {64, 208})}}),
        MakeOp("gemm_strided_batched {transpose_b: TRANSPOSE_TRANSPOSE}",
               {{"a", small(kF16, {8, 16, 6})}, {"b", small(kF16, {5, 16, 6})}}),
        MakeOp("gemm_strided_batched {batch_count: 4}",
               {{"a", small(kI8, {3, 8, 4})}, {"b", small(kI8, {8, 5, 4})}}),
        MakeOp("gemm_array {problems {}}", {{"a", f32({5, 7})}, {"b", f32({7, 6})}}),
        MakeOp("gemm_grouped {}", {{"a", f32({6, 8})},
                                   {"b", f32({8, 5, 4})},
                                   {"group_sizes", Send({kI64, {1, 4}, {1, 0, 3, 2}})}}),
        MakeOp("quantize {quantization {recipe: RECIPE_PER_LINE}}", {{"input", f32({5, 6, 4})}}),
        MakeOp("elementwise {function: FUNCTION_SUBTRACT}",
               {{"x", f32({5, 6, 4})}, {"y", f32({1, 6, 4})}}),
        MakeOp("elementwise {function: FUNCTION_WHERE}",
               {{"condition", small(kBool, {5, 6, 4})}, {"x", f32({5, 1})}, {"y", f32({5, 6, 4})}}),
        MakeOp("add_rms_norm {}",
               {{"x", f32({5, 6})}, {"residual", f32({5, 6})}, {"weight", f32({1, 6})}}),
        MakeOp("top_k {k: 3}", {{"input", f32({5, 9})}}),
        MakeOp("attention {causal_offset: 2}", {{"query", f32({5, 8, 8})},
                                                {"key", f32({7, 8, 4})},
                                                {"value", f32({7, 3, 4})},
                                                {"mask", small(kBool, {5, 7, 2})}}),
    };
    for (const std::string axis : {"axis: AXIS_ROWS}", "axis: AXIS_COLUMNS}"}) {
      ops.push_back(
          MakeOp("reduce {reduction: REDUCTION_ARGMAX " + axis, {{"input", f32({5, 6, 4})}}));
      ops.push_back(
          MakeOp("reduce {reduction: REDUCTION_RUNNING_SUM " + axis, {{"input", f32({5, 6, 4})}}));
      ops.push_back(
          MakeOp("normalize {normalization: NORMALIZATION_LAYER " + axis,
                 {{"input", f32({5, 6, 4})}, {"weight", f32({1, 6})}, {"bias", f32({5, 1, 4})}}));
      ops.push_back(
          MakeOp("gather {" + axis, {{"input", f32({5, 6, 4})}, {"indices", indices({5, 6, 4})}}));
      ops.push_back(MakeOp("scatter {" + axis, {{"input", f32({5, 6, 4})},
                                                {"indices", indices({5, 6, 4})},
                                                {"updates", f32({5, 6, 4})}}));
      ops.push_back(
          MakeOp("concatenate {" + axis, {{"inputs", f32({5, 6, 4})}, {"inputs", f32({5, 6, 4})}}));
    }
    return ops;
  }

  // Only norms and attention round, and may do so in another order.
  static std::string Difference(const Dense& got, const Dense& want) {
    return Mismatch(got, want,
                    std::vector<Real>(want.elements.size(), want.type == kF32 ? 1e-4 : 0));
  }
};
GEMMD_SERVER_SUITE(ViewTest);

TEST_P(ViewTest, ReshapesPermutesSlicesAndBroadcastsWhereverTheMatrixIs) {
  const Dense matrix = Draw(kF32, {6, 8, 2});
  server().Call(Parse<v1::PublishBuffersRequest>(
      absl::Substitute("buffers {id: '$0' name: 'viewed'}", Described(matrix).buffer().id())));
  const v1::Matrix interleaved = ResultOf(
      server().Run(MakeOp("convert {output {order: ORDER_ROW_MAJOR_INTERLEAVED interleave: 4}}",
                          {{"input", Send(matrix)}})));
  const v1::Matrix sources[] = {Send(matrix),
                                Send(matrix, {Place::kNumbers}),
                                Send(matrix, {.place = Place::kBuffer, .offset = 3}),
                                Send(matrix, kOddlyStored),
                                Send(matrix, {.pad = 2, .gap = 1}),
                                Send(matrix, {.interleaved = true}),
                                Send(matrix, {.place = Place::kDescribed, .margin = 2}),
                                Parse<v1::Matrix>("buffer {name: 'viewed'}"),
                                interleaved};
  for (const char* text : {"shape: 96",
                           "shape: [4, 24]",
                           "shape: [2, 2, 2, 2, 2, 3]",
                           "shape: [5, 3] offset: 81",
                           "offset: 95",
                           "shape: [8, 12] strides: [1, 8]",
                           "shape: [2, 4, 6, 2] strides: [48, 2, 8, 1]",
                           "shape: [3, 4] strides: [32, 2] offset: 9",
                           "shape: [3, 5, 8] strides: [0, 0, 1]",
                           "shape: [4, 7] strides: [1, 0]",
                           "shape: [2, 3, 4, 8] strides: [48, 0, 8, 1]",
                           "shape: [90, 7] strides: [1, 1]",
                           "shape: 6 strides: 9",
                           "shape: [1, 1, 3] strides: [1000, 1000, 2]",
                           "shape: [-1, 32]",
                           "shape: [-1, 7] offset: 10",
                           "shape: [3, -1]",
                           "shape: [2, -1, 4] strides: [4, 8, 1]",
                           "shape: -1 strides: 5 offset: 1",
                           "shape: [-1, 100]",
                           "shape: [0, 5]",
                           "shape: [3, 0, 2, 2]"}) {
    const auto view = Parse<v1::View>(text);
    for (const v1::Matrix& source : sources) {
      ExpectByDefault(MakeOp("convert {}", {{"input", Viewed(source, view)}}),
                      {Through(view, matrix)});
    }
  }
}

TEST_P(ViewTest, FollowsUpToEightAxesOfEveryType) {
  constexpr Type kTypes[] = {kF64, kF32, kBf16, kE5m2, kI8, kI64, kBool, kC64, kC128};
  for (int round = 0; round < 144; ++round) {
    std::vector<int64_t> lengths(1 + round % 8);
    for (int64_t& length : lengths) length = Between(1, lengths.size() > 4 ? 3 : 6, rng_);
    Cut cut = AnyCut(lengths);
    if (rng_() % 3 == 0) cut.view.set_strides(Between(0, std::ssize(lengths) - 1, rng_), 0);
    const Dense matrix = Draw(kTypes[round % 9], cut.whole);
    Dense want = Through(cut.view, matrix);
    if (matrix.type == kF32) want.type = kF16;
    Expect(MakeOp("convert {}",
                  {{"input",
                    Viewed(Send(matrix, round % 5 == 0 ? AnyStorage() : Storage()), cut.view)}}),
           {want}, AnyStorage());
  }
}

TEST_P(ViewTest, PermutesALargeArray) {
  const Dense matrix = Draw(kI16, {3 * 70, 6 * 64});
  const v1::Matrix sent = Send(matrix, kResident);
  for (const char* text : {"shape: [3, 6, 70, 64] strides: [26880, 64, 384, 1]",
                           "shape: [3, 6, 64, 70] strides: [26880, 64, 1, 384]",
                           "shape: [2, 40320, 1, 1] strides: [1, 2, 1, 1]"}) {
    ExpectByDefault(MakeOp("convert {}", {{"input", Viewed(sent, text)}}),
                    {Through(Parse<v1::View>(text), matrix)});
  }
}

// Other suites check these ops on plain matrices against the reference.
TEST_P(ViewTest, EveryOpReadsViewsOfMatricesAndOfNamedResults) {
  for (const v1::Op& plain : EveryOp()) {
    const Dense want = Result(plain);
    for (int round = 0; round < (want.shape.size() > 1000 ? 3 : 9); ++round) {
      v1::ExecuteRequest request;
      v1::Op op = plain;
      for (v1::Matrix* operand : OperandsOf(op)) {
        if (op.has_gemm_grouped() && operand->type() == kI64) continue;
        const Dense elements = Read(server(), *operand);
        const Cut cut = AnyCut(elements.shape);
        const Dense matrix =
            Overwritten(Filled(elements.type, cut.whole, kNan), cut.view, elements);
        *operand = Send(matrix, round % 3 == 1 ? AnyStorage() : Storage());
        operand->set_batch_count(matrix.shape.batch);  // Or it would be the request's.
        if (round % 3 == 2) {
          const std::string name = absl::StrCat("operand ", request.ops_size());
          *request.add_ops() =
              MakeOp("convert {output {name: '" + name + "'}}", {{"input", *operand}});
          *operand = Parse<v1::Matrix>("value: '" + name + "'");
        }
        *operand->mutable_view() = cut.view;
      }
      *request.add_ops() = op;
      Case(Brief(op), [&] {
        EXPECT_TRUE(Right(Difference(
            Read(server(), ResultOf(*server().Call(request).results().rbegin())), want)));
      });
    }
  }
}

TEST_P(ViewTest, EveryOpWritesAViewAndNothingElse) {
  for (const v1::Op& plain : EveryOp()) {
    if (plain.has_quantize()) continue;
    const Dense want = Result(plain);
    for (int round = 0; round < (want.shape.size() > 1000 ? 1 : 5); ++round) {
      const Cut cut = AnyCut(want.shape);
      const Dense before = Draw(want.type, cut.whole);
      const v1::Matrix whole = Described(before);
      v1::Op op = plain;
      WriteTo(Viewed(whole, cut.view), op);
      Case(Brief(op), [&] {
        const v1::Matrix reply = ResultOf(server().Run(op));
        EXPECT_TRUE(Right(Difference(Contents(whole), Overwritten(before, cut.view, want))));
        EXPECT_TRUE(Right(Difference(Contents(reply), want))) << "as the reply describes it";
      });
    }
  }
}

TEST_P(ViewTest, LaterOpsSeeWhatWasWrittenThroughAView) {
  const Dense before = Draw(kF32, {8, 12}, Values::kSmallIntegers);
  const Dense fresh = Draw(kF32, {2, 2, 6}, Values::kSmallIntegers);
  const auto view = Parse<v1::View>("shape: [2, 3, 2, 2] strides: [48, 4, 12, 1] offset: 13");
  const v1::Matrix whole = Described(before);
  v1::ExecuteRequest request;
  *request.add_ops() = MakeOp("convert {output {name: 'old'}}", {{"input", Viewed(whole, view)}});
  *request.add_ops() = MakeOp("convert {output {name: 'new'}}", {{"input", Send(fresh)}});
  WriteTo(Viewed(whole, view), *request.mutable_ops(1));
  *request.add_ops() = MakeOp("convert {}", {{"input", whole}});
  *request.add_ops() = MakeOp("convert {}", {{"input", Viewed(whole, view)}});
  *request.add_ops() =
      Parse<v1::Op>("elementwise {function: FUNCTION_SUBTRACT x {value: 'new'} y {value: 'old'}}");
  *request.add_ops() = Parse<v1::Op>("convert {input {value: 'new' view {shape: [4, 6]}}}");
  const auto results = server().Call(request).results();
  const auto result = [&](int op) { return Read(server(), ResultOf(results[op])); };
  EXPECT_TRUE(Right(Mismatch(result(2), Overwritten(before, view, fresh))));
  EXPECT_TRUE(Right(Mismatch(result(3), fresh)));
  EXPECT_TRUE(Right(
      Mismatch(result(4), Elementwise(v1::FUNCTION_SUBTRACT, fresh, Through(view, before), kF32))));
  EXPECT_TRUE(Right(Mismatch(result(5), Dense{kF32, {4, 6}, fresh.elements})));
}

TEST_P(ViewTest, WritesOverTheSameViewOrBesideIt) {
  const struct {
    const char* from;
    const char* to;
  } cases[] = {{"shape: [4, 3] strides: [2, 24]", "shape: [4, 3] strides: [2, 24]"},
               {"shape: [2, 3, 2, 2] strides: [48, 4, 12, 1]",
                "shape: [2, 3, 2, 2] strides: [48, 4, 12, 1]"},
               {"shape: [8, 6] strides: [12, 1]", "shape: [8, 6] strides: [12, 1] offset: 6"},
               {"shape: [6, 8] offset: 48", "shape: [6, 8] strides: [1, 6]"}};
  for (const auto& [from, to] : cases) {
    const Dense before = Draw(kF32, {8, 12});
    const v1::Matrix whole = Described(before);
    v1::Op op = MakeOp("elementwise {function: FUNCTION_NEGATE}", {{"x", Viewed(whole, from)}});
    WriteTo(Viewed(whole, to), op);
    const Dense x = Through(Parse<v1::View>(from), before);
    Case(Brief(op), [&] {
      server().Run(op);
      EXPECT_TRUE(Right(Mismatch(
          Contents(whole), Overwritten(before, Parse<v1::View>(to),
                                       Elementwise(v1::FUNCTION_NEGATE, x, x, kF32).values))));
    });
  }
}

TEST_P(ViewTest, ScattersInPlaceThroughAView) {
  for (const char* text :
       {"shape: [4, 6, 4] strides: [4, 16, 1]", "shape: [2, 2, 6, 4] strides: [48, 4, 8, 1]"}) {
    const auto view = Parse<v1::View>(text);
    const Dense before = Draw(kF16, {12, 8});
    const Dense indices = {kI64, {2, 1}, {5, 1}};
    const Dense updates = Draw(kF16, {2, 4, 4});
    const v1::Matrix whole = Described(before);
    v1::Op op = MakeOp(
        "scatter {axis: AXIS_ROWS}",
        {{"input", Viewed(whole, view)}, {"indices", Send(indices)}, {"updates", Send(updates)}});
    WriteTo(Viewed(whole, view), op);
    server().Run(op);
    const Dense after =
        Overwritten(before, view, Scatter(Through(view, before), indices, updates, kRows));
    EXPECT_TRUE(Right(Mismatch(Contents(whole), after))) << text;

    v1::Op bad = MakeOp("gather {axis: AXIS_ROWS}", {{"input", Send(Draw(kF16, {2, 4, 4}))},
                                                     {"indices", Send(Filled(kI8, {6, 1}, 2))}});
    WriteTo(Viewed(whole, view), bad);
    EXPECT_TRUE(Refused(Try(bad), v1::ERROR_REASON_DEVICE_CHECK));
    EXPECT_TRUE(Right(Mismatch(Contents(whole), after))) << "after a bad index, " << text;
  }
}

TEST_P(ViewTest, RefusesAnyOtherOverlap) {
  const Dense before = Draw(kF32, {8, 12});
  const v1::Matrix whole = Described(before);
  for (const auto& [from, to] : {std::pair("shape: [4, 12]", "shape: [4, 12] offset: 1"),
                                 {"shape: [8, 8]", "shape: [8, 8] strides: [1, 8]"},
                                 {"shape: [4, 12] strides: [0, 1]", "shape: [4, 12]"}}) {
    v1::Op op = MakeOp("elementwise {function: FUNCTION_NEGATE}", {{"x", Viewed(whole, from)}});
    WriteTo(Viewed(whole, to), op);
    EXPECT_TRUE(Refused(Try(op), v1::ERROR_REASON_INVALID_FIELD, "ops[0].elementwise", {"overlap"}))
        << from << " to " << to;
  }
  for (const char* twice :
       {"shape: [4, 2, 2] strides: [0, 2, 1]", "shape: [4, 2, 2] strides: [4, 1, 1]",
        "shape: [2, 2, 2, 2] strides: [6, 4, 2, 1]", "shape: [2, 2, 2, 2] strides: [0, 4, 2, 1]"}) {
    v1::Op op = MakeOp("convert {}", {{"input", Send(Draw(kF32, {2, 2, 4}))}});
    WriteTo(Viewed(whole, twice), op);
    EXPECT_TRUE(Refused(Try(op), v1::ERROR_REASON_INVALID_FIELD, "ops[0].convert.output")) << twice;
  }
  EXPECT_TRUE(Right(Mismatch(Contents(whole), before)));
}

TEST_P(ViewTest, AnOpenAxisFollowsTheRowsOfEachCall) {
  const auto heads = Parse<v1::View>("shape: [3, -1, 4] strides: [4, 12, 1]");
  const auto pairs = Parse<v1::View>("shape: [-1, 2] offset: 2");
  auto program = Parse<v1::PrepareProgramRequest>(
      "inputs {name: 'x' type: DATA_TYPE_F32 cols: 12 open_rows: true}");
  const auto x = Parse<v1::Matrix>("value: 'x'");
  *program.add_ops() =
      MakeOp("attention {}",
             {{"query", Viewed(x, heads)}, {"key", Viewed(x, heads)}, {"value", Viewed(x, heads)}});
  *program.add_ops() =
      MakeOp("reduce {reduction: REDUCTION_SUM axis: AXIS_COLUMNS}", {{"input", Viewed(x, pairs)}});
  const std::string handle = server().Call(program).handle();
  for (const int64_t rows : {1, 5, 0, 64, 5, 5, 2}) {
    const Dense input = Draw(kF32, {rows, 12});
    v1::RunProgramRequest call;
    call.set_handle(handle);
    *call.add_inputs() = Send(input, rows == 0 ? Storage() : AnyStorage());
    const Dense split = Through(heads, input);
    Case(Brief(call), [&] {
      const auto results = server().Call(call).results();
      EXPECT_TRUE(Right(
          Mismatch(Read(server(), ResultOf(results[0])), Attend({split, split, split}, kF32))));
      EXPECT_TRUE(
          Right(Mismatch(Read(server(), ResultOf(results[1])),
                         Reduce(v1::REDUCTION_SUM, Through(pairs, input), kColumns, kF32))));
    });
  }
}

TEST_P(ViewTest, AViewOnAPreparedInputIsFollowedOrRefused) {
  const Dense matrix = Draw(kF32, {4, 4});
  const auto view = Parse<v1::View>("shape: [4, 4] strides: [1, 4]");
  v1::RunProgramRequest call;
  call.set_handle(
      server()
          .Call(Parse<v1::PrepareProgramRequest>("inputs {name: 'x' type: DATA_TYPE_F32 rows: 4 "
                                                 "cols: 4} ops {convert {input {value: 'x'}}}"))
          .handle());
  *call.add_inputs() = Send(matrix);
  server().Call(call);
  *call.mutable_inputs(0)->mutable_view() = view;
  const Reply<v1::RunProgramResponse> reply = server().Try(call);
  EXPECT_TRUE(reply.ok() ? Right(Mismatch(Read(server(), ResultOf(reply.response.results(0))),
                                          Transposed(matrix)))
                         : Refused(reply, v1::ERROR_REASON_INVALID_FIELD, "inputs[0]"));
}

}  // namespace
}  // namespace gemmd::test
