// Every op as plain loops over host memory. They may throw std::bad_alloc.
#pragma once

#include "gemmd/ops.h"
#include "gemmd/scale_ops.h"

namespace gemmd::server::cpu {

// products.cc
void Multiply(const ops::Arithmetic<Tensor>& arithmetic, const ops::Product<Tensor>& product);
void Run(const ops::Epilogue<Tensor>& op);

// matrix_ops.cc
void Run(ops::Convert<Tensor> op);
void Run(const ops::Elementwise<Tensor>& op);
void Run(const ops::AddRmsNorm<Tensor>& op);
void Run(const ops::TopK<Tensor>& op);

// scale_ops.cc
void Run(const ops::Amax<Tensor>& op);
void Run(ops::Quantize<Tensor> op);
void Move(ops::ScaleMove move, const ops::ScaleArray<Tensor>& array);
void Run(const ops::ScaleGroup<Tensor>& group);

}  // namespace gemmd::server::cpu
