// What a BufferRef keeps alive.
#pragma once

namespace gemmd::client {

class Hold {
 public:
  virtual ~Hold() = default;

  // Whether this process gives the memory out again, and so must know when the server has let go.
  virtual bool shared() const { return false; }
  // Says that the server may touch the memory at any later time.
  virtual void Retire() {}
};

}  // namespace gemmd::client
