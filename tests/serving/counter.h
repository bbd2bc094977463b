// A resident matrix that requests add to, which shows how often each of them ran.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/strings/substitute.h"
#include "tests/support/storage.h"

namespace gemmd::test {

class Counter {
 public:
  static constexpr int64_t kSide = 16;

  // Starts at zero.
  explicit Counter(const Client& client)
      : client_(client),
        matrix_(client
                    .Call(Parse<v1::CreateBufferRequest>(absl::Substitute(
                        "description {type: DATA_TYPE_F32 rows: $0 cols: $0}", kSide)))
                    .buffer()
                    .matrix()) {}

  const v1::Matrix& matrix() const { return matrix_; }
  const std::string& id() const { return matrix_.buffer().id(); }

  // Makes every element `factor` * itself + `amount`.
  v1::GemmRequest Add(int amount, int factor = 1) const {
    v1::GemmRequest request;
    *request.mutable_a() = Put(client_, Filled(kF32, {kSide, 1}, amount));
    *request.mutable_b() = Put(client_, Filled(kF32, {1, kSide}, 1));
    *request.mutable_c() = matrix_;
    request.mutable_beta()->set_real(factor);
    *request.mutable_output()->mutable_buffer() = matrix_.buffer();
    return request;
  }

  // Throws if the elements differ, which a torn update would cause.
  int64_t Value() const {
    const Dense all = Read(client_, matrix_);
    const std::string wrong = Mismatch(all, Filled(kF32, all.shape, all.elements[0]));
    if (!wrong.empty()) throw std::runtime_error(wrong);
    return static_cast<int64_t>(all.elements[0].real());
  }

 private:
  const Client& client_;
  v1::Matrix matrix_;
};

}  // namespace gemmd::test
