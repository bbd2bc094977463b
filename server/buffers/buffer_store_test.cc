#include "server/buffers/buffer_store.h"

#include <gtest/gtest.h>

#include "server/base/errors.h"
#include "tests/support/manual_clock.h"

namespace gemmd::server {
namespace {

class BufferStoreTest : public testing::Test {
 protected:
  // A buffer of ann's with a lease of a minute.
  absl::StatusOr<std::string> Create(int64_t bytes) {
    const auto buffer =
        store_.Reserve({store_.NewId(), "ann", bytes, {}, absl::Minutes(1)}, /*shared=*/false,
                       [](int64_t size) { return std::make_unique<Memory>(nullptr, size, false); });
    if (!buffer.ok()) return buffer.status();
    store_.Add(*buffer);
    return buffer->spec->id;
  }

  absl::StatusOr<BufferInfo> Find(BufferKey key, const Tenant& tenant = "ann") {
    return BufferStore::Snapshot(store_).Find(tenant, key);
  }

  absl::Status Publish(const std::string& id, const Tenant& tenant = "ann") {
    const BufferStore::Publication publication = {id, "name"};
    size_t culprit = 0;
    return store_.Publish(tenant, {&publication, 1}, &culprit).status();
  }

  test::ManualClock clock_;
  static constexpr BufferStore::Amounts kLimits = {
      .resident_bytes = 100, .shared_bytes = 0, .buffers = 10};
  BufferStore store_{"here", kLimits, kLimits, clock_};
};

TEST_F(BufferStoreTest, EachUseStartsTheLeaseAnew) {
  const std::string id = Create(1).value();
  for (int use = 0; use < 3; ++use) {
    clock_.AdvanceTime(absl::Seconds(59));
    EXPECT_TRUE(Find({id}).ok());
  }
  clock_.AdvanceTime(absl::Seconds(60));
  EXPECT_EQ(ReasonOf(Find({id}).status()), Reason::kLeaseExpired);
}

TEST_F(BufferStoreTest, AWriteInProgressHoldsOffExpiryAndPublishing) {
  const std::string id = Create(1).value();
  BufferStore::Use use = BufferStore::Snapshot(store_).Take("ann", {id}, /*to_write=*/true);
  ASSERT_TRUE(use && !use.sealed());
  clock_.AdvanceTime(absl::Hours(1));
  EXPECT_EQ(ReasonOf(Publish(id)), Reason::kBufferBusy);
  use = {};
  EXPECT_TRUE(Publish(id).ok());
  clock_.AdvanceTime(absl::Hours(1000));
  use = BufferStore::Snapshot(store_).Take("ann", {"name", /*is_name=*/true}, /*to_write=*/true);
  ASSERT_TRUE(use && use.sealed());
  EXPECT_EQ(ReasonOf(store_.WhySealed(use)), Reason::kBufferSealed);
}

TEST_F(BufferStoreTest, QuotaReturnsWithTheLastHolderOfTheMemory) {
  const std::string id = Create(100).value();
  std::shared_ptr<Memory> in_use = Find({id}).value().memory;
  ASSERT_TRUE(store_.Delete("ann", {id}).ok());
  EXPECT_EQ(ReasonOf(Create(1).status()), Reason::kOutOfMemory);
  in_use.reset();
  EXPECT_TRUE(Create(100).ok());
}

TEST_F(BufferStoreTest, ATenantSeesNothingOfAnothers) {
  const std::string id = Create(1).value();
  EXPECT_EQ(ReasonOf(Publish(id, "bob")), Reason::kBufferNotFound);
  ASSERT_TRUE(Publish(id).ok());
  for (const BufferKey key : {BufferKey{id}, BufferKey{"name", /*is_name=*/true}}) {
    EXPECT_EQ(ReasonOf(Find(key, "bob").status()), Reason::kBufferNotFound);
    EXPECT_EQ(ReasonOf(store_.Delete("bob", key)), Reason::kBufferNotFound);
  }
  EXPECT_TRUE(store_.List("bob", "", 0, 10).buffers.empty());
  EXPECT_EQ(store_.List("ann", "", 0, 10).buffers.size(), 1U);
}

}  // namespace
}  // namespace gemmd::server
