// Writable names, names that go to the first who asks, and deleting many buffers.
#include <gmock/gmock.h>

#include "tests/serving/counter.h"
#include "tests/serving/requests.h"
#include "tests/serving/tenants.h"

namespace gemmd::test {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

constexpr v1::ErrorReason kSealed = v1::ERROR_REASON_BUFFER_SEALED;

v1::PublishBuffersRequest Publishing(const std::string& id, const std::string& name,
                                     std::string_view settings) {
  v1::PublishBuffersRequest request = Publication(id, name);
  MergeText(settings, *request.mutable_buffers(0));
  return request;
}

v1::Buffer Publish(const Client& client, const std::string& id, const std::string& name,
                   std::string_view settings = "writable: true") {
  return client.Call(Publishing(id, name, settings)).buffers(0);
}

v1::GemmRequest AddByName(const Counter& counter, const std::string& name, int amount,
                          int factor = 1) {
  v1::GemmRequest request = counter.Add(amount, factor);
  *request.mutable_c() = Naming<v1::Matrix>(name);
  *request.mutable_output() = Naming<v1::Output>(name);
  return request;
}

v1::DeleteBuffersRequest Deleting(const std::vector<std::string>& ids) {
  v1::DeleteBuffersRequest request;
  request.mutable_ids()->Add(ids.begin(), ids.end());
  return request;
}

class NamesTest : public TenantsTest {};
GEMMD_SERVER_SUITE(NamesTest);

TEST_P(NamesTest, AWritableNameTakesWritesByNameAndByIdUntilItIsSealed) {
  const std::string id = server().Upload("abcd");
  const v1::Buffer published = Publish(server(), id, "open");
  EXPECT_TRUE(published.writable());
  EXPECT_EQ(published.name(), "open");
  EXPECT_TRUE(server().Call(v1::ListBuffersRequest()).buffers(0).writable());

  const Client other(server().process().address());
  auto write = Naming<v1::WriteBufferRequest>("open");
  write.set_data("X");
  other.Call(write);
  other.Write(id, "Y", 3);
  EXPECT_EQ(server().Download(id), "XbcY");

  EXPECT_FALSE(Publish(other, id, "open", "").writable());
  EXPECT_TRUE(Refused(server().Try(write), kSealed));
  // Sealing is for good, whether asking again is refused or only has no effect.
  server().Try(Publishing(id, "open", "writable: true"));
  EXPECT_FALSE(server().Call(Naming<v1::GetBufferRequest>("open")).buffer().writable());
  EXPECT_TRUE(Refused(server().Try(write), kSealed));
  EXPECT_EQ(server().Download(id), "XbcY");
}

TEST_P(NamesTest, AWritableNameHasNoLease) {
  const auto create = Parse<v1::CreateBufferRequest>("bytes: 4 lease {seconds: 1}");
  const std::string named = server().Call(create).buffer().id();
  const std::string winner = server().Upload("w");
  const std::string loser = server().Call(create).buffer().id();
  EXPECT_EQ(Publish(server(), named, "lasting").lease().seconds(), 0);
  Publish(server(), winner, "taken");
  Publish(server(), loser, "taken", "if_absent: true");
  ASSERT_TRUE(
      Eventually([&] { return server().Call(v1::ListBuffersRequest()).buffers_size() < 3; }));
  server().Write(named, "here");
  EXPECT_FALSE(server().Try(Parse<v1::GetBufferRequest>("buffer {id: '" + loser + "'}")).ok());
}

TEST_P(NamesTest, NoClientLosesOrTearsAnotherOnesUpdate) {
  constexpr int kEach = 100;
  const Counter counter(server());
  Publish(server(), counter.id(), "count");
  const Client other(server().process().address());
  std::vector<Pending<v1::GemmResponse>> calls;
  for (int i = 0; i < kEach; ++i) {
    calls.push_back(other.Start(AddByName(counter, "count", 1)));
    calls.push_back(server().Start(counter.Add(1000)));
    if (i % 10 == 0) counter.Value();
  }
  for (auto& call : calls) call.Get();
  EXPECT_EQ(counter.Value(), kEach * 1001);
}

TEST_P(NamesTest, AStreamsWritesAndReadsOfANameKeepTheirOrder) {
  const Counter counter(holding_server());
  Publish(holding_server(), counter.id(), "digits");
  v1::ExecuteStreamRequest request;
  for (int digit = 1; digit <= 6; ++digit) {
    request.MergeFrom(OnStream(digit % 2 == 0 ? AddByName(counter, "digits", digit, 10)
                                              : counter.Add(digit, 10)));
    // Reads of one sealed name would share a launch.
    v1::GemmRequest read;
    *read.mutable_a() =
        Put(holding_server(), Filled(kF32, {1, Counter::kSide}, 1.0 / Counter::kSide));
    *read.mutable_b() = Naming<v1::Matrix>("digits");
    request.MergeFrom(OnStream(read));
    request.mutable_programs()->rbegin()->set_tag(digit);
  }
  const std::unique_ptr<Stream> stream = holding_server().OpenStream();
  ASSERT_TRUE(stream->Write(request));
  stream->WritesDone();
  std::vector<Real> seen(6);
  while (const auto response = stream->Read()) {
    for (const v1::TaggedResult& result : response->results()) {
      ASSERT_TRUE(result.has_response()) << result.error().message();
      if (result.tag() == 0) continue;
      seen.at(result.tag() - 1) =
          Read(holding_server(), result.response().results(0).gemm().d()).elements[0].real();
    }
  }
  EXPECT_THAT(seen, ElementsAre(1, 12, 123, 1234, 12345, 123456));
}

TEST_P(NamesTest, CachedAndPreparedProgramsSeeWritesReplacementAndSealing) {
  const Counter first(server());
  const Counter second(server());
  Publish(server(), first.id(), "state");
  const v1::GemmRequest ordinary = AddByName(first, "state", 1);
  v1::PrepareProgramRequest definition;
  *definition.add_ops()->mutable_gemm() = ordinary;
  v1::RunProgramRequest prepared;
  prepared.set_handle(server().Call(definition).handle());
  const auto add_both_ways = [&] {
    for (int i = 0; i < 12; ++i) {
      server().Call(ordinary);
      server().Call(prepared);
    }
  };
  add_both_ways();
  EXPECT_EQ(first.Value(), 24);

  server().Call(second.Add(100));
  Publish(server(), second.id(), "state");
  add_both_ways();
  EXPECT_EQ(second.Value(), 124);

  Publish(server(), second.id(), "state", "");
  EXPECT_TRUE(Refused(server().Try(ordinary), kSealed));
  EXPECT_TRUE(Refused(server().Try(prepared), kSealed));
  EXPECT_EQ(second.Value(), 124);
}

TEST_P(NamesTest, SealingNeverLetsAWaitingWriteLandAfterIt) {
  const Counter counter(holding_server());
  Publish(holding_server(), counter.id(), "closing");
  auto write = holding_server().Start(AddByName(counter, "closing", 7));
  ASSERT_TRUE(holding_server().AwaitQueued(1));
  const Outcome sealing = holding_server().Try(Publication(counter.id(), "closing"));
  const int64_t sealed_as = counter.Value();
  write.Get();
  EXPECT_TRUE(sealing.ok() ? testing::AssertionResult(sealed_as == 7)
                           : Refused(sealing, v1::ERROR_REASON_BUFFER_BUSY));
  EXPECT_EQ(counter.Value(), 7);
}

TEST_P(NamesTest, OneOfThoseWhoRaceForANameWins) {
  std::vector<std::string> ids(8);
  for (std::string& id : ids) id = server().Upload("mine");
  std::vector<Pending<v1::PublishBuffersResponse>> calls;
  calls.reserve(ids.size());
  for (const std::string& id : ids)
    calls.push_back(server().Start(Publishing(id, "prize", "if_absent: true writable: true")));
  std::vector<std::string> winners;
  winners.reserve(calls.size());
  for (auto& call : calls) winners.push_back(call.Get().buffers(0).id());
  EXPECT_THAT(winners, testing::Each(winners[0]));
  EXPECT_THAT(ids, testing::Contains(winners[0]));
  const v1::ListBuffersResponse all = server().Call(v1::ListBuffersRequest());
  EXPECT_EQ(all.buffers_size(), ids.size());
  for (const v1::Buffer& buffer : all.buffers())
    EXPECT_EQ(buffer.name(), buffer.id() == winners[0] ? "prize" : "");
}

TEST_P(NamesTest, LosingANameChangesNeitherBuffer) {
  const std::string holder = server().Upload("old");
  const std::string loser = server().Upload("new");
  const std::string free = server().Upload("free");
  Publish(server(), holder, "taken");
  v1::PublishBuffersRequest both = Publishing(loser, "taken", "if_absent: true");
  both.MergeFrom(Publishing(free, "vacant", "if_absent: true"));
  const v1::PublishBuffersResponse response = server().Call(both);
  EXPECT_EQ(response.buffers(0).id(), holder);
  EXPECT_TRUE(response.buffers(0).writable());
  EXPECT_EQ(response.buffers(1).id(), free);
  EXPECT_FALSE(response.buffers(1).writable());
  server().Write(holder, "o");
  server().Write(loser, "n");
  EXPECT_EQ(Publish(server(), loser, "another", "").name(), "another");
}

TEST_P(NamesTest, AWritableNameIsItsTenantsAlone) {
  StartForTenants();
  const std::string anns = ann_->Upload("ann");
  Publish(*ann_, anns, "shared");
  auto write = Naming<v1::WriteBufferRequest>("shared");
  write.set_data("bob");
  EXPECT_TRUE(Refused(bob_->Try(write), kNotFound));
  write.mutable_buffer()->set_id(anns);
  EXPECT_TRUE(Refused(bob_->Try(write), kNotFound));
  EXPECT_TRUE(Refused(bob_->Try(Publication(anns, "shared")), kNotFound));

  const std::string bobs = bob_->Upload("bob");
  EXPECT_EQ(Publish(*bob_, bobs, "shared", "if_absent: true").id(), bobs);
  EXPECT_THAT(bob_->Call(Deleting({anns, bobs})).missing_ids(), ElementsAre(anns));
  EXPECT_EQ(Connect(As("ann"))->Download(anns), "ann");
}

TEST_P(NamesTest, DeletesManyBuffersAndListsTheMissing) {
  const std::string plain = server().Upload("a");
  const std::string named = server().Upload("b");
  const std::string gone = server().Upload("c");
  const std::string kept = server().Upload("d");
  Publish(server(), named, "doomed");
  server().Delete(gone);
  EXPECT_THAT(server().Call(Deleting({gone, plain, "nonsense", named})).missing_ids(),
              UnorderedElementsAre(gone, "nonsense"));
  EXPECT_TRUE(Refused(server().Try(Naming<v1::GetBufferRequest>("doomed")), kNotFound));
  EXPECT_EQ(server().Call(v1::ListBuffersRequest()).buffers_size(), 1);
  EXPECT_EQ(server().Call(Deleting({})).missing_ids_size(), 0);
  EXPECT_EQ(server().Download(kept), "d");
}

TEST_P(NamesTest, DeletesNothingOfAListOverTheLimitOrFromThePreloadedFolder) {
  const std::string header = R"({"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}})";
  const std::string file = files_.Write(
      "w.safetensors", static_cast<char>(header.size()) + std::string(7, '\0') + header + "w");
  const auto limited =
      StartServer({"--max_list_entries=2", "--preload=" + file.substr(0, file.rfind('/'))});
  const std::string own = limited->Upload("a");
  const std::string preloaded = limited->Call(Naming<v1::GetBufferRequest>("w")).buffer().id();
  EXPECT_TRUE(Refused(limited->Try(Deleting({own, own, own})), v1::ERROR_REASON_LIMIT_EXCEEDED));
  EXPECT_THAT(limited->Call(Deleting({preloaded, own})).missing_ids(), ElementsAre(preloaded));
  EXPECT_EQ(limited->Download(preloaded), "w");
}

}  // namespace
}  // namespace gemmd::test
