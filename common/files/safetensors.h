// The .safetensors format.
#pragma once

#include <string>
#include <string_view>

#include "common/files/array.h"

namespace gemmd::files {

// Reads the tensor called `name`; an empty name will do if the file holds only one. Other tensors
// may have types that gemmd lacks. Throws FileError.
Array ParseSafetensors(std::string_view file, const std::string& name);

}  // namespace gemmd::files
