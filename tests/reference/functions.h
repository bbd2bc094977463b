// The functions of ElementwiseOp.
#pragma once

#include "gemmd/v1/program.pb.h"
#include "tests/reference/product.h"

namespace gemmd::test {

bool IsBinary(v1::Function function);
// Whether its result is BOOL, whatever it takes.
bool IsPredicate(v1::Function function);
// Whether it can make a result of `type` from arguments of that type.
bool Keeps(v1::Function function, Type type);

// What both broadcast to.
Shape Broadcast(Shape x, Shape y);

// Any function but WHERE, as a matrix of `type`. A function of one argument ignores `y`.
Expected Elementwise(v1::Function function, const Dense& x, const Dense& y, Type type);

}  // namespace gemmd::test
