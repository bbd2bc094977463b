// Between the arrays that users name and the server's matrices.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "client/cli/session.h"

namespace gemmd::cli {

// A matrix, and the shape that it has for the user. The last two axes are its rows and columns,
// those before them are its batch, and a single axis is a row.
struct Shaped {
  Matrix matrix;
  std::vector<int64_t> shape;
  bool writable = false;  // Other clients can change it.
};

// The shape of a matrix that has none from a file.
std::vector<int64_t> ShapeOf(const Matrix& matrix);

Shaped ReadFile(const std::string& path);
// Throws UsageError if the buffer has no description.
Shaped LookUp(Session& session, const std::string& name);
// "@NAME" is a published buffer, and anything else a file.
Shaped OpenOperand(Session& session, const std::string& operand);

// Writes a matrix, on the host or in a buffer, to `path` as .npy, or prints it if `path` is empty.
// Types that NumPy lacks, and quantized values, become F32.
void Emit(Session& session, const Shaped& array, const std::string& path);

}  // namespace gemmd::cli
