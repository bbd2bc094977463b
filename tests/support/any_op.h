// Builds and reads ops of any kind by the names of their fields.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "tests/reference/product.h"
#include "tests/support/server_test.h"

namespace gemmd::test {

inline constexpr Storage kOddlyStored = {
    .place = Place::kBuffer, .column_major = true, .pad = 1, .offset = 1};

// The op that `text` describes, such as "reduce {axis: AXIS_ROWS}", with these matrices in the
// fields of these names.
v1::Op MakeOp(std::string_view text,
              const std::vector<std::pair<std::string_view, v1::Matrix>>& operands);

// Its matrices, without their scales.
std::vector<v1::Matrix*> OperandsOf(v1::Op& op);
// Its field `output` or `scores`, and the matrix that answers to that.
v1::Output& OutputOf(v1::Op& op);
v1::Matrix ResultOf(v1::OpResult result);

// For suites whose ops make one matrix.
class OpTest : public ServerTest {
 protected:
  v1::Matrix Send(const Dense& matrix, Storage storage = {}) {
    return Put(server(), matrix, storage);
  }
  Dense Draw(Type type, Shape shape, Values values = Values::kFull) {
    return Random(type, shape, values, rng_);
  }
  // Any order, padding and place. A batch may be interleaved.
  Storage AnyStorage();

  // The result of `op`, wherever it goes.
  Dense Result(const v1::Op& op);

  // Rows of a table. The first asks for the type that is wanted, and the second leaves that to the
  // op. The third has the result replace `before`, which becomes the op's `input`.
  void Expect(const v1::Op& op, const Expected& want, Storage storage = {});
  void ExpectByDefault(const v1::Op& op, const Expected& want, Storage storage = {});
  void ExpectInPlace(v1::Op op, const Dense& before, const Expected& want,
                     Storage storage = kResident);

 private:
  void ExpectAt(v1::Op op, const Destination& destination, bool typed, const Expected& want);
};

}  // namespace gemmd::test
