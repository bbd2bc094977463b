#include "server/backend/cuda/plan/library_defects.h"

#include <algorithm>
#include <limits>

namespace gemmd::server {
namespace {

// The family of kernels that the library prefers on Hopper and Blackwell.
constexpr int kAlgorithm66 = 66;
constexpr int kEveryGpu = 999;
constexpr int kNotFixed = 0;

using Algorithm = LtAlgorithmTraits;

int64_t LeastAlignment(const LtShape& s) {
  return std::min({s.a.alignment, s.b.alignment, s.d.alignment, s.c ? s.c.alignment : 256});
}

bool MembersOverlap(const LtShape::Matrix& matrix, int64_t rows, int64_t cols) {
  return matrix.batch_stride < (cols - 1) * matrix.ld + rows;
}

// The numbers in brackets are those of NVIDIA's release notes. The exactness sweep looks for more.
constexpr LibraryDefect kDefects[] = {
    // When the splits do not divide k and each gets a whole number of pipeline stages, the terms
    // that are left over are dropped. Every stage depth is a multiple of 16. [6580689]
    {"uneven_split", 90, 119, 130800,
     [](const LtShape& s, const Algorithm& algorithm) {
       return algorithm.id == kAlgorithm66 && algorithm.splits > 1 && s.k % algorithm.splits != 0 &&
              s.k / algorithm.splits % 16 == 0;
     }},

    // Wrong results or stray accesses once a column is 2^31 bytes from the next. [CUB-9572]
    {"long_columns", 90, 109, kNotFixed,
     [](const LtShape& s, const Algorithm&) {
       return std::ranges::any_of(
           std::array{s.a, s.b, s.c, s.d, s.pre_activation}, [](const auto& m) {
             return m && BytesOf(m.data_type(), m.ld) > std::numeric_limits<int32_t>::max();
           });
     }},

    // Some checks of alignment are missing, so 8-bit kernels can be given addresses that they
    // cannot use. [CUB-9577, CUB-9585, CUB-9599]
    {"unchecked_alignment", 0, kEveryGpu, kNotFixed,
     [](const LtShape& s, const Algorithm&) {
       return BitsOf(s.a.data_type()) == 8 && LeastAlignment(s) < 16;
     }},

    // The kernels for misaligned operands, for vectors and for very long sums store the product,
    // and apply the bias and the activation in a second pass. That rounds a 16-bit result twice.
    // Seen on an H200, with sums from 247,104 terms, where our own epilogue costs next to nothing.
    {"second_pass", 0, kEveryGpu, kNotFixed,
     [](const LtShape& s, const Algorithm&) {
       return (s.bias || s.activation != Activation::kNone) && BitsOf(s.d.data_type()) == 16 &&
              (LeastAlignment(s) < 16 || s.m == 1 || s.n == 1 || s.k > 1 << 16);
     }},

    // The product is rounded to 16 bits, and the store then adds it to C. Seen on an H200.
    {"adding_store", 0, kEveryGpu, kNotFixed,
     [](const LtShape& s, const Algorithm&) { return s.adds_in_place; }},

    // Wrong results beside another kernel that uses tensor memory, as those of other lanes do.
    // [5807900]
    {"shared_tensor_memory", 100, 109, kNotFixed,
     [](const LtShape&, const Algorithm& algorithm) { return algorithm.id == kAlgorithm66; }},

    // Small operands that the members of a batch share are read out of bounds. [6040940]
    {"shared_members", 120, 129, kNotFixed,
     [](const LtShape& s, const Algorithm&) {
       const bool turned_a = s.turn_a != LtShape::Turn::kNone;
       const bool turned_b = s.turn_b != LtShape::Turn::kNone;
       return s.batch > 1 && !s.by_address &&
              (MembersOverlap(s.a, turned_a ? s.k : s.m, turned_a ? s.m : s.k) ||
               MembersOverlap(s.b, turned_b ? s.n : s.k, turned_b ? s.k : s.n));
     }},
};

}  // namespace

LibraryDefects DefectsOf(int capability, int cublas_version) {
  LibraryDefects defects;
  for (const LibraryDefect& defect : kDefects) {
    if (capability >= defect.first_capability && capability <= defect.last_capability &&
        (defect.fixed_in == kNotFixed || cublas_version < defect.fixed_in)) {
      defects.push_back(&defect);
    }
  }
  return defects;
}

bool AnyStrikes(const LibraryDefects& defects, const LtShape& shape, const Algorithm& algorithm) {
  return std::ranges::any_of(
      defects, [&](const LibraryDefect* defect) { return defect->strikes(shape, algorithm); });
}

}  // namespace gemmd::server
