// Memory that outlives a program, and budgets for it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace gemmd::server {

// Whose jobs and buffers these are.
using Tenant = std::string;

// Bytes that a backend's lanes can reach, at an address aligned to 256. A subclass frees them.
class Memory {
 public:
  Memory(void* data, int64_t bytes, bool on_host) : data_(data), bytes_(bytes), on_host_(on_host) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  std::byte* data() const { return static_cast<std::byte*>(data_); }
  int64_t bytes() const { return bytes_; }
  // Shared with a client: far from a GPU, and liable to change at any moment.
  bool on_host() const { return on_host_; }

 private:
  void* data_;
  int64_t bytes_;
  bool on_host_;
};

// A limit on something that many threads take and give back. It may be a part of a larger budget,
// which every reservation then counts against too. It outlives its reservations and its parts.
class Budget {
 public:
  // A share of a budget, given back when destroyed.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept { *this = std::move(other); }
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(budget_, other.budget_);
      std::swap(amount_, other.amount_);
      return *this;
    }
    ~Reservation() {
      for (Budget* budget = budget_; budget != nullptr; budget = budget->whole_) {
        budget->used_ -= amount_;
      }
    }

    int64_t amount() const { return amount_; }

   private:
    friend class Budget;
    Reservation(Budget* budget, int64_t amount) : budget_(budget), amount_(amount) {}

    Budget* budget_ = nullptr;
    int64_t amount_ = 0;
  };

  explicit Budget(int64_t limit, Budget* whole = nullptr) : limit_(limit), whole_(whole) {}

  std::optional<Reservation> TryReserve(int64_t amount) {
    if (!Take(amount)) return std::nullopt;
    return Reservation(this, amount);
  }

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_; }

 private:
  bool Take(int64_t amount) {
    int64_t used = used_;
    do {
      if (amount > limit_ - used) return false;
    } while (!used_.compare_exchange_weak(used, used + amount));
    if (whole_ == nullptr || whole_->Take(amount)) return true;
    used_ -= amount;
    return false;
  }

  const int64_t limit_;
  Budget* const whole_;
  std::atomic<int64_t> used_ = 0;
};

}  // namespace gemmd::server
