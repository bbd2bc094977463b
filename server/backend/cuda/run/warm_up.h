// Pays first-use costs before the server is ready.
#pragma once

#include <absl/status/status.h>

#include "server/backend/backend.h"

namespace gemmd::server {

// Runs a product of each type through `lane`. cuBLAS takes up to 150 ms over its first query for a
// type, and CUDA loads each kernel when it is first launched.
absl::Status WarmUp(Compiler& compiler, Lane& lane);

}  // namespace gemmd::server
