// Tokens, and what keeps tenants apart.
#include "tests/serving/tenants.h"

#include <gmock/gmock.h>

#include "tests/serving/counter.h"
#include "tests/serving/requests.h"

namespace gemmd::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr v1::ErrorReason kBadCredentials = v1::ERROR_REASON_BAD_CREDENTIALS;
constexpr v1::ErrorReason kOutOfMemory = v1::ERROR_REASON_OUT_OF_MEMORY;

GEMMD_SERVER_SUITE(TenantsTest);

TEST_P(TenantsTest, EveryRpcNeedsAKnownToken) {
  StartForTenants();
  EXPECT_EQ(ann_->Call(v1::GetServerInfoRequest()).tenant(), "ann");
  EXPECT_EQ(Connect({.authorization = "bearer  " + TokenOf("bob")})
                ->Call(v1::GetServerInfoRequest())
                .tenant(),
            "bob");
  EXPECT_TRUE(Works(*bob_->OpenStream()));

  const std::string token = TokenOf("ann");
  const auto& service = *v1::GetServerInfoRequest::descriptor()->file()->service(0);
  for (const std::string& wrong :
       std::vector<std::string>{"", "Bearer", token, "Basic " + token, "Bearer " + token + "x",
                                "Bearer " + token.substr(0, token.size() - 1), "Bearer ann"}) {
    const auto stranger = Connect({.authorization = wrong});
    for (int i = 0; i < service.method_count(); ++i) {
      const std::string method = absl::StrCat("/gemmd.v1.GemmService/", service.method(i)->name());
      const Outcome outcome = stranger->TryBytes(method, "");
      EXPECT_TRUE(Refused(outcome, kBadCredentials)) << " | " << method << " | " << wrong;
      EXPECT_THAT(outcome.message, Not(HasSubstr("secret")));
    }
    EXPECT_EQ(HealthOf(*stranger), 1);
  }
  EXPECT_EQ(ann_->Metric("gemmd_requests_total", {R"(code="UNAUTHENTICATED")"}),
            7 * service.method_count());
  EXPECT_THAT(ann_->process().Log(), HasSubstr("refused a call"));
  EXPECT_THAT(ann_->process().Log(), Not(HasSubstr("secret")));
}

TEST_P(TenantsTest, FollowsItsTokenFile) {
  StartForTenants();
  const auto anns_stream = ann_->OpenStream();
  const auto bobs_stream = bob_->OpenStream();
  ASSERT_TRUE(Works(*anns_stream) && Works(*bobs_stream));
  const auto failing = [&] { return ann_->Metric("gemmd_reload_failing", {R"(source="tokens")"}); };

  files_.Write("tokens", TokenOf("bob") + "\n");
  ASSERT_TRUE(Eventually([&] { return failing() == 1; }));
  EXPECT_TRUE(bob_->Try(OneByOne()).ok());
  EXPECT_THAT(ann_->process().Log(), HasSubstr("line 1 has 1 word"));
  EXPECT_THAT(ann_->process().Log(), Not(HasSubstr("secret")));

  files_.Write("tokens", TokenLines({"ann", "cyd"}));
  EXPECT_TRUE(Refused(EndOf(*bobs_stream), kBadCredentials));
  EXPECT_TRUE(Refused(bob_->Try(OneByOne()), kBadCredentials));
  EXPECT_EQ(Connect(As("cyd"))->Call(v1::GetServerInfoRequest()).tenant(), "cyd");
  EXPECT_TRUE(Works(*anns_stream));
  EXPECT_EQ(failing(), 0);

  files_.Write("tokens", "# Nobody.\n");
  EXPECT_TRUE(Refused(EndOf(*anns_stream), kBadCredentials));
}

TEST_P(TenantsTest, AnothersBufferIsLikeOneThatDoesNotExist) {
  StartForTenants({"--shared_memory"});
  const std::string named = ann_->Upload("ann's own");
  ann_->Call(Publication(named, "w"));
  for (const std::string& id :
       {named, ann_->Upload("12345678"), ann_->Call(NewBuffer(8, /*shared=*/true)).buffer().id()}) {
    const std::string ref = absl::Substitute("buffer {id: '$0'}", id);
    EXPECT_TRUE(Refused(bob_->Try(Parse<v1::GetBufferRequest>(ref)), kNotFound));
    EXPECT_TRUE(Refused(bob_->Try(Parse<v1::ReadBufferRequest>(ref)), kNotFound));
    EXPECT_TRUE(Refused(bob_->Try(Parse<v1::WriteBufferRequest>(ref + "data: 'x'")), kNotFound));
    EXPECT_TRUE(Refused(bob_->Try(Parse<v1::DeleteBufferRequest>(ref)), kNotFound));
    EXPECT_TRUE(Refused(bob_->Try(Publication(id, "mine")), kNotFound));
    EXPECT_EQ(bob_->Call(Parse<v1::RenewBuffersRequest>(absl::Substitute("ids: '$0'", id)))
                  .missing_ids_size(),
              1);
    v1::GemmRequest gemm = OneByOne();
    gemm.mutable_output()->mutable_buffer()->set_id(id);
    EXPECT_TRUE(Refused(bob_->Try(gemm), kNotFound));
    const auto stream = bob_->OpenStream();
    stream->Write(OnStream(gemm));
    EXPECT_EQ(stream->Read().value().results(0).error().reason(), kNotFound);
  }
  EXPECT_TRUE(Refused(bob_->Try(Naming<v1::ReadBufferRequest>("w")), kNotFound));
  EXPECT_EQ(bob_->Call(v1::ListBuffersRequest()).buffers_size(), 0);
  EXPECT_EQ(Connect(As("root"))->Call(v1::ListBuffersRequest()).buffers_size(), 0);

  bob_->Call(Publication(bob_->Upload("bob's own"), "w"));
  EXPECT_EQ(ann_->Call(Naming<v1::ReadBufferRequest>("w")).data(), "ann's own");
  EXPECT_EQ(bob_->Call(Naming<v1::ReadBufferRequest>("w")).data(), "bob's own");
  EXPECT_EQ(ann_->Call(v1::ListBuffersRequest()).buffers_size(), 3);
}

TEST_P(TenantsTest, EachHasItsOwnRequestIds) {
  StartForTenants({"--request_id_window=2"});
  const Counter anns(*ann_);
  const Counter bobs(*bob_);
  const auto add = [](const Client& client, const Counter& counter, const char* id) {
    v1::GemmRequest request = counter.Add(1);
    request.mutable_options()->set_request_id(id);
    EXPECT_EQ(client.Call(request).d().buffer().id(), counter.id());
  };
  add(*ann_, anns, "a");
  for (const char* id : {"a", "b", "c", "d"}) add(*bob_, bobs, id);
  add(*ann_, anns, "a");
  EXPECT_EQ(anns.Value(), 1);
  EXPECT_EQ(bobs.Value(), 4);
}

TEST_P(TenantsTest, NothingThatOneLeftBehindReachesAnother) {
  StartForTenants({"--lanes=1"});
  // Small enough for a lane's scratch memory, and large enough for the pool.
  for (const int64_t rows : {64, 9000}) {
    // Leaves 0x55 in a buffer, a temporary and a reply.
    const std::string secret = ann_->Upload(std::string(rows * 4096, '\x55'));
    const auto spread = Parse<v1::ExecuteRequest>(absl::Substitute(
        R"(ops {convert {input {type: DATA_TYPE_U8 rows: $1 cols: 4096 buffer {id: '$0'}} output {name: 't'}}}
           ops {convert {input {value: 't'}}})",
        secret, rows));
    const std::string zeros =
        absl::Substitute("{type: DATA_TYPE_F32 rows: $0 cols: 1 buffer {id: '$1'}}", rows,
                         bob_->Call(NewBuffer(rows * 4)).buffer().id());
    // Each result has nothing but zeros, and far more padding than elements.
    for (const char* op : {"convert {input $0 output {leading_dimension: 2000 $1}}",
                           "gemm {a $0 b {type: DATA_TYPE_F32 rows: 1 cols: 1 values: 0} "
                           "output {leading_dimension: 2000 $1}}"}) {
      for (const char* place : {"reply: ENCODING_DATA", "new_buffer {}"}) {
        ann_->Call(spread);
        const v1::OpResult result = bob_->Run(Parse<v1::Op>(absl::Substitute(op, zeros, place)));
        const v1::Matrix& matrix =
            result.has_gemm() ? result.gemm().d() : result.convert().output();
        const std::string bytes =
            matrix.has_buffer() ? bob_->Download(matrix.buffer().id()) : std::string(matrix.data());
        EXPECT_EQ(std::ssize(bytes), rows * 8000) << op << place;
        EXPECT_EQ(bytes.find_first_not_of('\0'), std::string::npos) << op << place;
      }
    }
    ann_->Delete(secret);
    const std::string fresh = bob_->Download(bob_->Call(NewBuffer(rows * 4096)).buffer().id());
    EXPECT_EQ(fresh.find_first_not_of('\0'), std::string::npos);
  }
}

TEST_P(TenantsTest, EachHasAQuota) {
  StartForTenants({"--max_tenant_resident_bytes=1000", "--max_resident_bytes=1500",
                   "--shared_memory", "--max_tenant_shared_bytes=5000", "--max_tenant_buffers=3"});
  EXPECT_TRUE(Refused(ann_->Try(NewBuffer(1001)), v1::ERROR_REASON_LIMIT_EXCEEDED));
  const std::string id = ann_->Call(NewBuffer(1000)).buffer().id();
  EXPECT_TRUE(Refused(ann_->Try(NewBuffer(1)), kOutOfMemory, "", {"(max_tenant_resident_bytes)"}));
  v1::GemmRequest kept = OneByOne();
  kept.mutable_output()->mutable_new_buffer();
  EXPECT_TRUE(Refused(ann_->Try(kept), kOutOfMemory, "", {"(max_tenant_resident_bytes)"}));
  EXPECT_TRUE(Refused(bob_->Try(NewBuffer(501)), kOutOfMemory, "", {"(max_resident_bytes)"}));
  EXPECT_TRUE(bob_->Try(NewBuffer(500)).ok());

  EXPECT_TRUE(ann_->Try(NewBuffer(5000, /*shared=*/true)).ok());
  EXPECT_TRUE(Refused(ann_->Try(NewBuffer(1, /*shared=*/true)), kOutOfMemory, "",
                      {"(max_tenant_shared_bytes)"}));
  EXPECT_TRUE(bob_->Try(NewBuffer(5000, /*shared=*/true)).ok());

  EXPECT_TRUE(ann_->Try(NewBuffer(0)).ok());
  EXPECT_TRUE(Refused(ann_->Try(NewBuffer(0)), kOutOfMemory, "", {"(max_tenant_buffers)"}));
  EXPECT_TRUE(bob_->Try(NewBuffer(0)).ok());
  ann_->Delete(id);
  EXPECT_TRUE(ann_->Try(NewBuffer(1000)).ok());
}

TEST_P(TenantsTest, OneCannotTakeEverySharedMemoryRegion) {
  StartForTenants({"--shared_memory"});
  for (int i = 0; i < 128; ++i) ann_->Call(NewBuffer(1, /*shared=*/true));
  EXPECT_TRUE(Refused(ann_->Try(NewBuffer(1, /*shared=*/true)), kOutOfMemory));
  EXPECT_TRUE(bob_->Try(NewBuffer(1, /*shared=*/true)).ok());
}

TEST_P(TenantsTest, AFloodLeavesRoomInTheQueue) {
  StartForTenants(
      {"--max_queued_requests=8", "--max_queued_bytes=4300000", "--max_batch_delay=1h"});
  const Product megabyte(*ann_, Plain({512, 512, 1}, {kF32, kF32, kF32}), rng_);
  for (const auto& [request, share] :
       {std::pair(OneByOne(), 4), std::pair(megabyte.request(), 2)}) {
    std::vector<Pending<v1::GemmResponse>> calls(share);
    for (auto& call : calls) call = ann_->Start(request);
    ASSERT_TRUE(ann_->AwaitQueued(share));
    const Outcome refusal = ann_->Try(request);
    EXPECT_TRUE(Refused(refusal, v1::ERROR_REASON_OVERLOADED));
    EXPECT_GT(refusal.retry_delay, absl::ZeroDuration());
    const auto stream = ann_->OpenStream();
    stream->Write(OnStream(request));
    EXPECT_GT(stream->Read().value().results(0).error().retry_delay().nanos(), 0);

    calls.push_back(bob_->Start(request));
    EXPECT_TRUE(ann_->AwaitQueued(share + 1));
    for (auto& call : calls) call.cancel();
    ASSERT_TRUE(Eventually([&] { return ann_->InUse().empty(); }));
  }
}

TEST_P(TenantsTest, AnOperatorSeesWhoHoldsMemory) {
  StartForTenants({"--shared_memory", "--max_batch_delay=1h"});
  ann_->Call(NewBuffer(100));
  ann_->Call(NewBuffer(20, /*shared=*/true));
  const auto waiting = bob_->Start(OneByOne());
  ASSERT_TRUE(ann_->AwaitQueued(1));
  EXPECT_TRUE(Refused(ann_->Try(v1::ListTenantsRequest()), v1::ERROR_REASON_NOT_AN_OPERATOR));
  const auto want = Parse<v1::ListTenantsResponse>(absl::Substitute(
      R"(tenants {name: 'ann' buffers: 2 resident_bytes: 100 shared_bytes: 20}
         tenants {name: 'bob' queued_requests: 1 queued_bytes: $0})",
      ann_->Metric("gemmd_queued_bytes")));
  const v1::ListTenantsResponse got = Connect(As("root"))->Call(v1::ListTenantsRequest());
  EXPECT_EQ(got.SerializeAsString(), want.SerializeAsString()) << Brief(got);
  waiting.cancel();

  server().Call(NewBuffer(7));
  EXPECT_EQ(server().Call(v1::ListTenantsRequest()).tenants().at(0).name(), "default");
}

}  // namespace
}  // namespace gemmd::test
