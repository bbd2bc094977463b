// Tensor files on disk. Both functions throw FileError with a message that starts with the path.
#pragma once

#include <string>

#include "common/files/array.h"

namespace gemmd::files {

// Reads "FILE", or "FILE:TENSOR" from a .safetensors file. The contents decide the format. A
// regular file is mapped, not copied.
Array ReadArray(const std::string& path);

// Writes a .npy file. An existing file is replaced only once the new one is complete.
void WriteNpy(const std::string& path, const Array& array);

}  // namespace gemmd::files
