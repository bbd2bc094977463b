// NumPy's .npy format.
#pragma once

#include <string>
#include <string_view>

#include "common/files/array.h"

namespace gemmd::files {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Reads versions 1 to 3, in either order and byte order. Throws FileError.
Array ParseNpy(std::string_view file);

bool NpyCanHold(DataType type);

// What goes before `array.bytes` in a file. Requires NpyCanHold(array.type).
std::string NpyHeader(const Array& array);

}  // namespace gemmd::files
