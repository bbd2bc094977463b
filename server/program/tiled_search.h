// Rewrites searches so that the matrix of all scores never exists.
#pragma once

#include <absl/functional/function_ref.h>

#include "server/program/dataflow.h"

namespace gemmd::server {

// About how much one tile of a search may take.
struct SearchTile {
  int64_t scores;
  int64_t table_elements;  // A backend may have to decode or repack them.
};

// Wherever a large product's temporary result feeds one TopK and nothing else, perhaps through a
// few elementwise steps right after it, computes the product in tiles of columns and folds each
// tile into the best k so far. The scratch memory then depends on the number of queries but not on
// the size of the table. A last multiplication and a last mask become part of any TopK after them.
// Where that would leave just a product and a TopK, they become one Search if `fuses` agrees.
void TileSearches(
    Dataflow& flow, SearchTile tile,
    absl::FunctionRef<bool(const ops::Search<View>&)> fuses = [](const auto&) { return false; });

}  // namespace gemmd::server
