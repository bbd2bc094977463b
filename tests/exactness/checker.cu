#include <algorithm>

#include "common/tensor/elements.h"
#include "tests/exactness/checker.h"

namespace gemmd::test {
namespace {

using Number = ComplexOf<double>;

// Terms are packed 16 to a vector, and a thread adds up so many vectors.
constexpr int kTermsPerVector = 16;
constexpr int kVectorsPerThread = 64;

template <typename F>
__global__ void ForEachKernel(int64_t count, F f) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    f(i);
}

template <typename F>
void ForEach(int64_t count, cudaStream_t stream, F f) {
  ForEachKernel<<<std::clamp<int64_t>(CeilDiv(count, 256), 1, 4096), 256, 0, stream>>>(count, f);
}

__device__ uint32_t RandomBits(uint64_t x) {
  x = (x ^ x >> 30) * 0xA24BAED4963EE407;
  x = (x ^ x >> 29) * 0x9FB21C651E98DF25;
  return (x ^ x >> 31) * 0xA24BAED4963EE407 >> 60;
}

__device__ __noinline__ Number Get(const Tensor& tensor, int64_t b, int64_t i, int64_t j) {
  return Load<Number>(tensor, b, i, j);
}

// Rounds or wraps, as a result does.
__device__ __noinline__ void Put(const Tensor& tensor, int64_t j, Number value) {
  if (IsComplex(tensor.type)) return Store(tensor, 0, 0, j, value);
  if (!IsInteger(tensor.type)) return Store(tensor, 0, 0, j, value.re);
  Store(tensor, 0, 0, j, static_cast<uint64_t>(static_cast<int64_t>(value.re)));
}

// An operand's values as bytes: for each member and each vector of terms, that vector of all lines.
struct Planes {
  int4* re;
  int4* im;  // Null if it is real.
  int64_t lines;
};

Planes Decode(const ScaledTensor& m, bool conjugate, int4* memory, cudaStream_t stream) {
  const Tensor elements = m.elements;
  const int64_t vectors = CeilDiv(elements.cols, kTermsPerVector);
  const int64_t count = elements.batch * vectors * elements.rows;
  const Planes planes = {memory, IsComplex(elements.type) ? memory + count : nullptr,
                         elements.rows};
  ForEach(count * kTermsPerVector, stream, [=] __device__(int64_t index) {
    const auto vector = static_cast<uint32_t>(index / kTermsPerVector);
    const uint32_t line = vector % static_cast<uint32_t>(elements.rows);
    const uint32_t slab = vector / static_cast<uint32_t>(elements.rows);
    const int64_t p =
        slab % static_cast<uint32_t>(vectors) * kTermsPerVector + index % kTermsPerVector;
    const uint32_t b = slab / static_cast<uint32_t>(vectors);
    ComplexOf<float> value = {};
    if (p < elements.cols) {
      value = Load<ComplexOf<float>>(elements, b, line, p);
      if (m.quantized()) value.re *= ScaleOf(m, b, line, p) * MultiplierOf(m, b);
    }
    reinterpret_cast<int8_t*>(planes.re)[index] = static_cast<int8_t>(value.re);
    if (planes.im != nullptr)
      reinterpret_cast<int8_t*>(planes.im)[index] =
          static_cast<int8_t>(conjugate ? -value.im : value.im);
  });
  return planes;
}

__device__ int Dot(const int4* a, int64_t a_first, int64_t a_step, const int4* b, int64_t b_first,
                   int64_t b_step, int vectors) {
  int sum = 0;
  for (int v = 0; a != nullptr && b != nullptr && v < vectors; ++v) {
    const int4 x = a[a_first + v * a_step];
    const int4 y = b[b_first + v * b_step];
    sum = __dp4a(x.x, y.x, __dp4a(x.y, y.y, __dp4a(x.z, y.z, __dp4a(x.w, y.w, sum))));
  }
  return sum;
}

__device__ double Activated(Activation activation, double x) {
  switch (activation) {
    case Activation::kNone:
      break;
    case Activation::kRelu:
      return fmax(x, 0.0);
    case Activation::kGeluTanh:
      return x / 2 * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + erf(x / sqrt(2.0)));
    case Activation::kSilu:
      return x / (1 + exp(-x));
  }
  return x;
}

// Whether the element is `exact` rounded once, or else within `tolerance` of that.
__device__ bool TakeAndCompare(const Tensor& result, int64_t b, int64_t i, int64_t j, Number exact,
                               double tolerance) {
  Number cell;
  const Tensor rounding = {Layout::RowMajor(result.type, 1, 1), &cell};
  Put(rounding, 0, exact);
  const Number want = Get(rounding, 0, 0, 0);
  const Number got = Get(result, b, i, j);
  const int64_t size = BytesOf(result.type, 1);
  for (int at = 0; at < size; ++at)
    static_cast<uint8_t*>(result.data)[size * result.Index(b, i, j) + at] = 0xFF;
  return got == want || (tolerance > 0 && fabs(got.re - want.re) <= tolerance);
}

}  // namespace

void FillPool(void* pool, DataType type, bool with_signs, cudaStream_t stream) {
  const int64_t seed = (2 * static_cast<int64_t>(type) + with_signs) << 40;
  if (type == DataType::kF4E2M1) {
    ForEach(kPoolBytes, stream, [=] __device__(int64_t i) {
      const uint32_t bits = RandomBits(seed + i);
      static_cast<uint8_t*>(pool)[i] = 0x22 | (bits & 8) | (bits & 4) << 5;
    });
    return;
  }
  const Tensor row = {Layout::RowMajor(type, 1, kPoolBytes / BytesOf(type, 1)), pool};
  ForEach(row.cols, stream, [=] __device__(int64_t i) {
    const uint32_t bits = RandomBits(seed + i);
    const double other = with_signs ? -1 : 2;
    Put(row, i, {bits & 8 ? 1 : other, bits & 4 ? 1 : other});
  });
}

void SumExactly(const ops::Product<Tensor>& product, const Groups& groups, void* planes, int2* sums,
                cudaStream_t stream) {
  auto* const memory = static_cast<int4*>(planes);
  const Planes a = Decode(product.a, product.conjugate_a, memory, stream);
  const Planes b = Decode(Transposed(product.b), product.conjugate_b,
                          memory + kPlaneBytes / 2 / sizeof(int4), stream);
  const int64_t elements = product.results.d.elements();
  const int64_t vectors = CeilDiv(product.k(), kTermsPerVector);
  (void)cudaMemsetAsync(sums, 0, elements * sizeof(int2), stream);
  ForEach(elements * CeilDiv(vectors, kVectorsPerThread), stream, [=] __device__(int64_t index) {
    const int64_t element = index % elements;
    const int64_t first = index / elements * kVectorsPerThread;
    const int64_t j = element % b.lines;
    const int64_t i = element / b.lines % a.lines;
    const int64_t member = element / b.lines / a.lines;
    int64_t b_member = member;
    while (b_member < groups.count && i >= groups.offsets[b_member + 1]) ++b_member;
    if (groups.count > 0 && b_member == groups.count) return;
    auto dot = [&](const int4* x, const int4* y) {
      return Dot(x, (member * vectors + first) * a.lines + i, a.lines, y,
                 (b_member * vectors + first) * b.lines + j, b.lines,
                 static_cast<int>(std::min<int64_t>(vectors - first, +kVectorsPerThread)));
    };
    atomicAdd(&sums[element].x, dot(a.re, b.re) - dot(a.im, b.im));
    if (a.im != nullptr || b.im != nullptr)
      atomicAdd(&sums[element].y, dot(a.re, b.im) + dot(a.im, b.re));
  });
}

void CheckAndPoison(const ops::Arithmetic<Tensor>& arithmetic, const ops::Results<Tensor>& results,
                    const int2* sums, unsigned* wrong, cudaStream_t stream) {
  ForEach(results.d.elements(), stream, [=] __device__(int64_t element) {
    const auto [c, bias, d, pre_activation] = results;
    const int64_t j = element % d.cols;
    const int64_t i = element / d.cols % d.rows;
    const int64_t b = element / d.cols / d.rows;
    auto value_of = [&](const ops::Coefficient<Tensor>& coefficient) {
      return coefficient.matrix ? Get(coefficient.matrix, b, 0, 0) : Number{coefficient.real, 0};
    };
    Number x = value_of(arithmetic.alpha) * Number{1.0 * sums[element].x, 1.0 * sums[element].y};
    if (c) x = x + value_of(arithmetic.beta) * Get(c, b, i, j);
    if (bias) x = x + Get(bias, b, i, j);
    bool right = !pre_activation || TakeAndCompare(pre_activation, b, i, j, x, 0);
    // A lost term changes the argument by 1 or more.
    const bool exact = DomainOf(arithmetic.activation).integers;
    const double tolerance = exact ? 0 : fabs(x.re) * (BitsOf(d.type) == 16 ? 0x1p-7 : 0x1p-20);
    right &= TakeAndCompare(d, b, i, j, {Activated(arithmetic.activation, x.re), x.im}, tolerance);
    if (!right) atomicAdd(wrong, 1);
  });
}

void CheckPoison(void* memory, int64_t bytes, unsigned* wrong, cudaStream_t stream) {
  ForEach(bytes / 8, stream, [=] __device__(int64_t i) {
    int64_t& word = static_cast<int64_t*>(memory)[i];
    if (word == -1) return;
    word = -1;
    atomicAdd(wrong, 1);
  });
}

}  // namespace gemmd::test
