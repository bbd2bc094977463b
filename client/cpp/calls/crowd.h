// Tells when a client's blocking calls should share its stream.
//
// A unary call is quickest alone, but costs both ends several times what a part of a message does.
#pragma once

#include <atomic>

namespace gemmd::client {

// Thread-safe.
class Crowd {
 public:
  // Counts a blocking call for as long as it lives.
  class Member {
   public:
    explicit Member(Crowd& crowd) : crowd_(crowd), others_(crowd.members_++) {}
    Member(const Member&) = delete;
    Member& operator=(const Member&) = delete;
    ~Member() { --crowd_.members_; }

    bool should_share() const { return others_ >= kLeastOthers && !crowd_.submits_; }

   private:
    Crowd& crowd_;
    const int others_;
  };

  // From now on the stream is the caller's own. A blocking call on it could be ordered behind a
  // submitted one, or wait for the callback that it is made from.
  void NoteSubmit() {
    if (!submits_) submits_ = true;
  }

 private:
  static constexpr int kLeastOthers = 2;

  std::atomic<int> members_ = 0;
  std::atomic<bool> submits_ = false;
};

}  // namespace gemmd::client
