// The calls that are answered at once, without the scheduler.
#pragma once

#include <absl/status/status.h>

#include "gemmd/v1/service.pb.h"
#include "server/calls/services.h"

namespace gemmd::server {

absl::Status Serve(Services&, const Account&, const v1::CreateBufferRequest&,
                   v1::CreateBufferResponse&);
absl::Status Serve(Services&, const Account&, const v1::PublishBuffersRequest&,
                   v1::PublishBuffersResponse&);
absl::Status Serve(Services&, const Account&, const v1::RenewBuffersRequest&,
                   v1::RenewBuffersResponse&);
absl::Status Serve(Services&, const Account&, const v1::GetBufferRequest&, v1::GetBufferResponse&);
absl::Status Serve(Services&, const Account&, const v1::ListBuffersRequest&,
                   v1::ListBuffersResponse&);
absl::Status Serve(Services&, const Account&, const v1::DeleteBufferRequest&,
                   v1::DeleteBufferResponse&);
absl::Status Serve(Services&, const Account&, const v1::DeleteBuffersRequest&,
                   v1::DeleteBuffersResponse&);
absl::Status Serve(Services&, const Account&, const v1::GetMxfp8ScalesSizeRequest&,
                   v1::GetMxfp8ScalesSizeResponse&);
absl::Status Serve(Services&, const Account&, const v1::GetServerInfoRequest&,
                   v1::GetServerInfoResponse&);
absl::Status Serve(Services&, const Account&, const v1::ListTenantsRequest&,
                   v1::ListTenantsResponse&);

}  // namespace gemmd::server
