// Decides where a product runs.
#pragma once

#include "client/blas/product.h"

namespace gemmd::blas {

// Returns true if the server has computed the product. Otherwise C is as it was, and the call is
// the program's own BLAS's to compute, or to refuse. Thread-safe.
bool TryOffload(const Product& product);

// The function called `name` that the code at `caller` would have reached without this library.
// Ends the process if there is none.
void* FindOwnBlas(const char* name, const void* caller);

}  // namespace gemmd::blas
