// Writable names, and letting go of many buffers at once.
#include <latch>

#include <gmock/gmock.h>

#include "client/tests/fixture.h"
#include "client/tests/relay.h"

namespace gemmd::test {

// As the headers of 0.1.0 have them.
struct OldPublication {
  BufferRef buffer;
  std::string name;
};
std::vector<Buffer>
OldPublish(Client* client, const std::vector<OldPublication>& buffers, const CallOptions& options) __asm__(
    "_ZN5gemmd6Client7PublishERKSt6vectorINS_11PublicationESaIS2_EERKNS_11CallOptionsE");

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class NamesTest : public WithServer {
 protected:
  // Makes `count` buffers, and drops them while the server can answer nothing.
  void DropTogether(Client& gpu, int count) {
    std::vector<Buffer> buffers(count);
    for (Buffer& buffer : buffers) buffer = gpu.CreateBuffer({.bytes = 4});
    const Frozen frozen(server());
    buffers.clear();
  }
};
GEMMD_ON_BOTH_BACKENDS(NamesTest);

Elementwise AddTo(const Matrix& total, const Matrix& amount) {
  return {Function::kAdd, total, amount, Output::Over(total)};
}

// Its sum is `value`, and it must be uploaded in chunks.
Reduce SlowSum(float value) {
  std::vector<float> elements(1 << 20);
  elements.back() = value;
  return {.input = Matrix::Own(1, 1 << 20, std::move(elements))};
}

TEST_P(NamesTest, EveryClientWritesAWritableNameUntilItIsSealed) {
  const Buffer published = client().Publish(
      {{.buffer = client().Put(One(1)).ref, .name = "names/sum", .writable = true}})[0];
  EXPECT_TRUE(published.writable);
  const Matrix sum = Matrix::Published("names/sum");
  Client other({.address = server().address()});
  other.Run(AddTo(sum, One(2)));
  other.Submit(AddTo(sum, One(4))).get();
  EXPECT_THAT(Values(client().Fetch(sum)), ElementsAre(7));
  EXPECT_FALSE(client().Publish({{published.ref, "names/sum"}})[0].writable);
  EXPECT_EQ(ErrorOf([&] { other.Run(AddTo(sum, One(1))); }).reason(), ErrorReason::kBufferSealed);
}

TEST_P(NamesTest, SubmittedCallsKeepTheirOrderHoweverTheyReachTheBuffer) {
  const Buffer original = client().Put(One(0));
  const Buffer published = client().Publish({{original.ref, "names/order", true}})[0];
  const Matrix ways[] = {Matrix::Published("names/order"), published.matrix, original.matrix};
  float value = 0;
  for (const Matrix& slow_way : ways) {
    for (const Matrix& fast_way : ways) {
      for (const bool slow_one_writes : {true, false}) {
        Program slow;
        const Matrix amount = slow.Define(SlowSum(slow_one_writes ? 1 : 0));
        const Step step = slow.Add(slow_one_writes ? AddTo(slow_way, amount)
                                                   : Elementwise{Function::kAdd, slow_way, amount});
        std::latch resume(1);
        auto first = client().Submit(slow, {.progress = [&](int64_t, int64_t) { resume.wait(); }});
        auto second =
            client().Submit(slow_one_writes ? Elementwise{Function::kAdd, fast_way, One(0)}
                                            : AddTo(fast_way, One(1)));
        // Had the second been sent, it would have run by the time that this has.
        client().Submit(Convert{One(0)}).get();
        resume.count_down();
        const ProgramResult slow_result = first.get();
        const Matrix fast_result = second.get().output;
        EXPECT_THAT(Values(slow_one_writes ? fast_result : slow_result[step].output),
                    ElementsAre(slow_one_writes ? value + 1 : value));
        ++value;
      }
    }
  }
}

TEST_P(NamesTest, ABufferThatFindsItsNameTakenStaysTheClients) {
  Restart({});
  const Buffer winner = client().Publish({{client().Put(One(1)).ref, "first", true, true}})[0];
  Buffer loser = client().Put(One(2));
  EXPECT_EQ(client().Publish({{loser.ref, "first", true, true}})[0].ref.id, winner.ref.id);
  EXPECT_THAT(Values(client().Fetch(loser.matrix)), ElementsAre(2));
  loser = {};
  EXPECT_TRUE(Eventually([&] { return client().ListBuffers().size() == 1; }));
  EXPECT_THAT(Values(client().Fetch(Matrix::Published("first"))), ElementsAre(1));
}

TEST_P(NamesTest, WithSeveralReplicasAllWritesReachTheOneCopy) {
  Restart({});
  const auto second = ServerProcess::Start("cpu").value();
  const ClientOptions both = {.address = server().address() + "," + second->address()};
  Client owner(both);
  const Buffer buffer = owner.Put(One(0));
  EXPECT_EQ(ErrorOf([&] { owner.Publish({{buffer.ref, "sum", true, true}}); }).code(),
            ErrorCode::kFailedPrecondition);
  owner.Publish({{buffer.ref, "sum", true}});
  const Matrix sum = Matrix::Published("sum");
  for (int i = 0; i < 3; ++i) {
    Client other(both);
    other.Run(AddTo(sum, One(1)));
    other.Submit(AddTo(sum, One(10)));
    other.Submit(AddTo(sum, One(100))).get();
  }
  EXPECT_THAT(Values(owner.Fetch(sum)), ElementsAre(333));
}

TEST_P(NamesTest, AnOldServerIsNeverAskedForWhatItWouldIgnore) {
  Restart({});
  Relay relay(server().address());
  relay.old = true;
  {
    Client gpu({.address = relay.address()});
    const Buffer buffer = gpu.CreateBuffer({.bytes = 4});
    for (const bool writable : {true, false}) {
      EXPECT_THAT(ErrorOf([&] { gpu.Publish({{buffer.ref, "new", writable, !writable}}); }).what(),
                  HasSubstr("takes release 0.2.0"));
    }
    DropTogether(gpu, 20);
  }
  EXPECT_TRUE(Eventually([&] { return client().ListBuffers().empty(); }));
  EXPECT_EQ(Served("DeleteBuffer"), 21);
}

TEST_P(NamesTest, DeletesManyBuffersInFewCallsWithinTheServersLimit) {
  Restart({"--max_list_entries=16"});
  DropTogether(client(), 60);
  EXPECT_TRUE(Eventually([&] { return client().ListBuffers().empty(); }));
  EXPECT_LE(Served("DeleteBuffer") + Served("DeleteBuffers"), 5);
}

TEST_P(NamesTest, AnOldProgramsPublicationsAreSealed) {
  const std::vector<Buffer> published = OldPublish(
      &client(), {{client().Put(One(1)).ref, "names/a"}, {client().Put(One(2)).ref, "names/b"}},
      {});
  EXPECT_FALSE(published.at(0).writable);
  EXPECT_THAT(Values(client().Fetch(Matrix::Published("names/b"))), ElementsAre(2));
}

}  // namespace
}  // namespace gemmd::test
