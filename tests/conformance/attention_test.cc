// AttentionOp.
#include "tests/reference/arrays.h"
#include "tests/support/any_op.h"

namespace gemmd::test {
namespace {

struct Sizes {
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t depth = 8;
  int64_t width = 8;
  int64_t heads = 1;
  int64_t key_heads = 1;
};

class AttentionTest : public OpTest {
 protected:
  // The scores spread over several units, so that the weights are far from equal.
  AttentionTerms Terms(Type type, Sizes sizes) {
    Dense query = Draw(type, {sizes.queries, sizes.depth, sizes.heads});
    for (Number& x : query.elements) x *= 4;
    return {query, Draw(type, {sizes.keys, sizes.depth, sizes.key_heads}),
            Draw(type, {sizes.keys, sizes.width, sizes.key_heads})};
  }

  // About half of the keys are hidden.
  Dense Mask(Type type, Shape shape) {
    Dense mask = Draw(type, shape);
    for (Number& x : mask.elements) {
      if (type != kBool && rng_() % 2 == 0) x = -kInf;
    }
    return mask;
  }

  v1::Op Op(const AttentionTerms& terms, bool any_layout = false) {
    const auto send = [&](const Dense& matrix) {
      return Send(matrix, any_layout ? AnyStorage() : Storage());
    };
    v1::Op op = MakeOp(
        "attention {}",
        {{"query", send(terms.query)}, {"key", send(terms.key)}, {"value", send(terms.value)}});
    if (terms.mask) *op.mutable_attention()->mutable_mask() = send(*terms.mask);
    if (terms.causal_offset) op.mutable_attention()->set_causal_offset(*terms.causal_offset);
    if (terms.scale) op.mutable_attention()->set_scale(*terms.scale);
    return op;
  }

  void CheckAttention(const AttentionTerms& terms, bool any_layout = false) {
    ExpectByDefault(Op(terms, any_layout), Attend(terms, terms.query.type),
                    any_layout ? AnyStorage() : Storage());
  }
};
GEMMD_SERVER_SUITE(AttentionTest);

TEST_P(AttentionTest, TakesEveryTypeWithGroupedHeadsInAnyLayout) {
  for (const Type type : {kF64, kF32, kF16, kBf16}) {
    for (const Sizes sizes : {Sizes{1, 1, 1, 1},
                              {5, 7, 3, 9, 2, 2},
                              {1, 300, 64, 64, 8, 2},
                              {33, 20, 16, 24, 6, 1},
                              {70, 130, 64, 64, 4, 2},
                              {9, 9, 128, 128, 6, 3}}) {
      AttentionTerms terms = Terms(type, sizes);
      CheckAttention(terms);
      terms.scale = -0.125;
      CheckAttention(terms, /*any_layout=*/true);
    }
  }
}

TEST_P(AttentionTest, GivesAnotherTypeIfAsked) {
  for (const auto& [from, to] :
       {std::pair(kBf16, kF32), {kF32, kF16}, {kF32, kF64}, {kF64, kF32}}) {
    const AttentionTerms terms = Terms(from, {5, 7, 8, 8, 2});
    Expect(Op(terms), Attend(terms, to));
  }
}

TEST_P(AttentionTest, BroadcastsBothKindsOfMask) {
  for (const Type mask_type : {kBool, kF64, kF32, kF16, kBf16}) {
    for (const int64_t batch : {1, 2, 3, 12}) {
      for (const Shape shape :
           {Shape{6, 11, batch}, {1, 11, batch}, {6, 1, batch}, {1, 1, batch}}) {
        AttentionTerms terms = Terms(rng_() % 2 == 0 ? kF32 : kF16, {6, 11, 8, 8, 12, 4});
        terms.mask = Mask(mask_type, shape);
        if (rng_() % 3 == 0) terms.causal_offset = 5;
        CheckAttention(terms, /*any_layout=*/true);
      }
    }
  }
}

TEST_P(AttentionTest, HidesTheKeysAfterTheCausalOffset) {
  for (const Sizes sizes : {Sizes{7, 7}, {3, 40, 8, 8, 4, 2}, {40, 3, 8, 8, 2}, {1, 9, 8, 8, 4}}) {
    AttentionTerms terms = Terms(kF32, sizes);
    for (const int64_t offset :
         {int64_t{0}, int64_t{1}, int64_t{-2}, sizes.keys - sizes.queries, sizes.keys - 2,
          -sizes.queries, int64_t{1} << 32, INT64_MAX, INT64_MIN}) {
      terms.causal_offset = offset;
      CheckAttention(terms);
    }
  }
}

TEST_P(AttentionTest, AQueryThatSeesNoKeyGivesZeros) {
  for (const Type type : {kBool, kF32}) {
    AttentionTerms terms = Terms(kF32, {4, 5, 8, 8, 2});
    // Query 0 sees none for both reasons together, and query 2 for the mask alone.
    terms.mask = Exact(type, {4, 5}, [&](At at) -> Real {
      const bool seen = at.i != 2 && at.j != 0;
      return type == kBool ? seen : seen ? 0 : -kInf;
    });
    terms.causal_offset = 0;
    CheckAttention(terms);
    const Dense result = Result(Op(terms));
    for (const int64_t query : {0, 2}) EXPECT_EQ((result[{1, query, 7}]), Number(0));
  }
}

TEST_P(AttentionTest, ANanReachesOnlyTheQueriesThatSeeIt) {
  AttentionTerms terms = Terms(kF32, {6, 6, 8, 8, 2, 2});
  terms.query[{0, 1, 0}] = kNan;
  terms.key[{1, 4, 0}] = kNan;
  terms.causal_offset = 0;
  CheckAttention(terms);
  terms.causal_offset.reset();
  terms.mask = Mask(kBool, {6, 6});
  CheckAttention(terms);
}

TEST_P(AttentionTest, KeepsScoresThatItsTypeCannotHold) {
  AttentionTerms terms = Terms(kF16, {4, 6});
  for (int64_t i = 0; i < 4; ++i) terms.query[{0, i, 0}] = 256;
  for (int64_t j = 0; j < 6; ++j) terms.key[{0, j, 0}] = 320;
  terms.scale = 1;
  CheckAttention(terms);
}

TEST_P(AttentionTest, TakesLongThinAndEmptyMatrices) {
  for (const Sizes sizes : {Sizes{2, 100'003, 2, 1},
                            {100'003, 2, 1, 1},
                            {1, 2, 1, 1, 70'000, 35'000},
                            {0, 3},
                            {3, 0, 8, 8, 2},
                            {3, 3, 0},
                            {3, 3, 8, 0},
                            {3, 3, 8, 8, 0}}) {
    AttentionTerms terms = Terms(kF32, sizes);
    terms.scale = 1;
    CheckAttention(terms);
  }
}

TEST_P(AttentionTest, TilesTheQueriesOfALongSequence) {
  constexpr Sizes kSizes = {4200, 4100, 2, 1};
  static_assert(kSizes.queries * kSizes.keys > 1 << 24);
  AttentionTerms terms = Terms(kF32, kSizes);
  terms.mask = Exact(kBool, {kSizes.queries, 1}, [](At at) { return at.i % 7 != 0; });
  terms.causal_offset = -150;
  CheckAttention(terms);
}

TEST_P(AttentionTest, TilesManyGroupedHeads) {
  constexpr Sizes kSizes = {100, 2400, 2, 1, 78, 26};
  static_assert(kSizes.queries * kSizes.keys * kSizes.heads > 1 << 24);
  AttentionTerms terms = Terms(kF32, kSizes);
  terms.mask = Mask(kF16, {1, kSizes.keys, 6});
  CheckAttention(terms);
}

}  // namespace
}  // namespace gemmd::test
