// The backend for hosts without a GPU. It runs every op, and is written to be right, not fast.
#pragma once

#include <memory>

#include "server/backend/backend.h"

namespace gemmd::server {

std::unique_ptr<Backend> NewCpuBackend();

}  // namespace gemmd::server
