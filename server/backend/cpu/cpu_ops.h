// Every op as plain loops over host memory. They may throw std::bad_alloc.
#pragma once

#include <span>

#include "gemmd/group_ops.h"
#include "gemmd/layout_ops.h"
#include "gemmd/ops.h"
#include "gemmd/routing_ops.h"
#include "gemmd/scale_ops.h"

namespace gemmd::server::cpu {

// products.cc
void Multiply(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product);
void Multiply(const ops::GroupedRows<Tensor>& rows, std::span<const ops::Experts<Tensor>> experts);
void Run(const ops::Epilogue<Tensor>& op);

// matrix_ops.cc
void Run(ops::Convert<Tensor> op);
void Run(const ops::Elementwise<Tensor>& op);
void Run(const ops::AddRmsNorm<Tensor>& op);
void Run(const ops::TopK<Tensor>& op);
void Run(const ops::Search<Tensor>& op);
void Run(const ops::Rearrange<Tensor>& op);

// row_ops.cc
void Run(const ops::Reduce<Tensor>& op);
void Run(const ops::RunningSum<Tensor>& op);
void Run(const ops::Normalize<Tensor>& op);

// indexing_ops.cc
void Run(const ops::CheckIndices<Tensor>& op);
void Run(const ops::Gather<Tensor>& op);
void Run(const ops::Scatter<Tensor>& op);

// routing_ops.cc
void Run(const ops::GroupOffsets<Tensor>& op);
void Run(const ops::Route<Tensor>& op);
void Run(ops::GatherRows<Tensor> op);
void Run(const ops::Combine<Tensor>& op);

// scale_ops.cc
void Run(const ops::Amax<Tensor>& op);
void Run(ops::Quantize<Tensor> op);
void Move(ops::ScaleMove move, const ops::ScaleArray<Tensor>& array);
void Run(const ops::ScaleGroup<Tensor>& group);

}  // namespace gemmd::server::cpu
