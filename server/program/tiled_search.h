// Rewrites searches so that the matrix of all scores never exists.
#pragma once

#include "server/program/dataflow.h"

namespace gemmd::server {

// Wherever a large product's temporary result feeds one TopK and nothing else, perhaps through a
// few elementwise steps right after it, computes the product in tiles of columns and folds each
// tile into the best k so far. The scratch memory then depends on the number of queries but not on
// the size of the table.
void TileSearches(Dataflow& flow);

}  // namespace gemmd::server
