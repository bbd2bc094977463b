// The ops on plain and quantized matrices. ops/op.h says how an op is described.
#pragma once

#include "gemmd/ops/add_rms_norm.h"
#include "gemmd/ops/convert.h"
#include "gemmd/ops/elementwise.h"
#include "gemmd/ops/indexing.h"
#include "gemmd/ops/normalize.h"
#include "gemmd/ops/product.h"
#include "gemmd/ops/quantize.h"
#include "gemmd/ops/reduce.h"
#include "gemmd/ops/search.h"
#include "gemmd/ops/top_k.h"
