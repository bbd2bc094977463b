// What programs that were built against release 0.1.0 need of this library.
#include <array>
#include <cstring>
#include <string>
#include <vector>

#include "gemmd/client.h"

namespace gemmd::release_0_1 {

// These cross between a program and the library, so their layout is fixed. One that must grow gets
// an ABI tag, and the functions that pass it keep their old symbols here, as ServerInfo has.
#if defined(__GLIBCXX__) && defined(__x86_64__) && !defined(_GLIBCXX_DEBUG)
static_assert(sizeof(Matrix) == 264);
static_assert(sizeof(Output) == 248);
static_assert(sizeof(AnyOp) == 2688);
static_assert(sizeof(AnyResult) == 800);
static_assert(sizeof(Program) == 24);
static_assert(sizeof(ProgramResult) == 96);
static_assert(sizeof(Buffer) == 408);
static_assert(sizeof(BufferSpec) == 288);
static_assert(sizeof(ClientOptions) == 256);
static_assert(sizeof(CallOptions) == 88);
static_assert(sizeof(Error) == 40);
static_assert(sizeof(Tenants) == 40);
static_assert(sizeof(TenantUsage) == 72);
#endif

struct ServerInfo {
  std::string version;
  std::string instance_id;
  std::string direct_address;
  std::string backend;
  std::string device;
  std::string compute_capability;
  int64_t memory_bytes;
  int64_t resident_bytes;
  int32_t lanes;
  std::array<int64_t, 18> limits;  // The first fields of ServerLimits.
  std::string tenant;
};

// Client::GetServerInfo without the tag. A method is called as a function of its object is.
ServerInfo GetServerInfo(Client& client, const CallOptions& options) __asm__(
    "_ZN5gemmd6Client13GetServerInfoERKNS_11CallOptionsE");

ServerInfo GetServerInfo(Client& client, const CallOptions& options) {
  const gemmd::ServerInfo info = client.GetServerInfo(options);
  ServerInfo old = {info.version,      info.instance_id,    info.direct_address,
                    info.backend,      info.device,         info.compute_capability,
                    info.memory_bytes, info.resident_bytes, info.lanes};
  std::memcpy(old.limits.data(), &info.limits, sizeof(old.limits));
  old.tenant = info.tenant;
  return old;
}

struct Publication {
  BufferRef buffer;
  std::string name;
};

std::vector<Buffer>
Publish(Client& client, const std::vector<Publication>& buffers, const CallOptions& options) __asm__(
    "_ZN5gemmd6Client7PublishERKSt6vectorINS_11PublicationESaIS2_EERKNS_11CallOptionsE");

std::vector<Buffer> Publish(Client& client, const std::vector<Publication>& buffers,
                            const CallOptions& options) {
  std::vector<gemmd::Publication> sealed;
  sealed.reserve(buffers.size());
  for (const auto& [buffer, name] : buffers) sealed.push_back({buffer, name});
  return client.Publish(sealed, options);
}

}  // namespace gemmd::release_0_1
