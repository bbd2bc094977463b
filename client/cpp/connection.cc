#include "client/cpp/connection.h"

#include <tuple>
#include <utility>

#include "client/cpp/channel.h"
#include "common/wire/error_details.h"
#include "gemmd/v1/service.grpc.pb.h"

namespace gemmd::client {
namespace {

using Service = v1::GemmService::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Service::*)(grpc::ClientContext*, const Request&, Response*);

constexpr std::tuple kMethods = {
    &Service::Execute,       &Service::CreateBuffer,      &Service::WriteBuffer,
    &Service::ReadBuffer,    &Service::PublishBuffers,    &Service::RenewBuffers,
    &Service::GetBuffer,     &Service::ListBuffers,       &Service::DeleteBuffer,
    &Service::GetServerInfo, &Service::GetMxfp8ScalesSize};

}  // namespace

struct Connection::Stub {
  Service service;
};

Connection::Connection(std::string address)
    : address_(std::move(address)), channel_(Dial(address_)), stub_(new Stub{Service(channel_)}) {}

Connection::~Connection() = default;

template <typename Response, typename Request>
Response Connection::Attempt(const Request& request, Deadline deadline) {
  grpc::ClientContext context;
  if (deadline) context.set_deadline(OnWallClock(*deadline));
  Response response;
  const auto method = std::get<Method<Request, Response>>(kMethods);
  const grpc::Status status = (stub_->service.*method)(&context, request, &response);
  if (!status.ok()) throw ErrorOf(status);
  return response;
}

Error Connection::ErrorOf(const grpc::Status& status) const {
  const auto code = static_cast<ErrorCode>(status.error_code());
  const auto reason = static_cast<ErrorReason>(wire::ReasonOf(status));
  if (code != ErrorCode::kUnavailable) return {code, status.error_message(), reason};
  return {code, "gemmd at " + address_ + " is unavailable: " + status.error_message(), reason};
}

template v1::ExecuteResponse Connection::Attempt(const v1::ExecuteRequest&, Deadline);
template v1::CreateBufferResponse Connection::Attempt(const v1::CreateBufferRequest&, Deadline);
template v1::WriteBufferResponse Connection::Attempt(const v1::WriteBufferRequest&, Deadline);
template v1::ReadBufferResponse Connection::Attempt(const v1::ReadBufferRequest&, Deadline);
template v1::PublishBuffersResponse Connection::Attempt(const v1::PublishBuffersRequest&, Deadline);
template v1::RenewBuffersResponse Connection::Attempt(const v1::RenewBuffersRequest&, Deadline);
template v1::GetBufferResponse Connection::Attempt(const v1::GetBufferRequest&, Deadline);
template v1::ListBuffersResponse Connection::Attempt(const v1::ListBuffersRequest&, Deadline);
template v1::DeleteBufferResponse Connection::Attempt(const v1::DeleteBufferRequest&, Deadline);
template v1::GetServerInfoResponse Connection::Attempt(const v1::GetServerInfoRequest&, Deadline);
template v1::GetMxfp8ScalesSizeResponse Connection::Attempt(const v1::GetMxfp8ScalesSizeRequest&,
                                                            Deadline);

}  // namespace gemmd::client
