#include "common/wire/error_details.h"

#include <string_view>

#include "gemmd/wire/v1/status.pb.h"

namespace gemmd::wire {
namespace {

constexpr std::string_view kDomain = "gemmd";
constexpr std::string_view kPrefix = "ERROR_REASON_";
constexpr std::string_view kErrorInfoUrl = "type.googleapis.com/google.rpc.ErrorInfo";

}  // namespace

grpc::Status StatusWithReason(grpc::StatusCode code, const std::string& message,
                              gemmd::v1::ErrorReason reason) {
  if (reason == gemmd::v1::ERROR_REASON_UNSPECIFIED) return {code, message};
  v1::ErrorInfo info;
  info.set_reason(std::string_view(ErrorReason_Name(reason)).substr(kPrefix.size()));
  info.set_domain(kDomain);
  v1::Status details;
  details.set_code(code);
  details.set_message(message);
  google::protobuf::Any& any = *details.add_details();
  any.set_type_url(kErrorInfoUrl);
  any.set_value(info.SerializeAsString());
  return {code, message, details.SerializeAsString()};
}

gemmd::v1::ErrorReason ReasonOf(const grpc::Status& status) {
  v1::Status details;
  if (!details.ParseFromString(status.error_details())) return gemmd::v1::ERROR_REASON_UNSPECIFIED;
  for (const google::protobuf::Any& any : details.details()) {
    v1::ErrorInfo info;
    gemmd::v1::ErrorReason reason{};
    if (any.type_url() == kErrorInfoUrl && info.ParseFromString(any.value()) &&
        info.domain() == kDomain &&
        ErrorReason_Parse(std::string(kPrefix) + info.reason(), &reason)) {
      return reason;
    }
  }
  return gemmd::v1::ERROR_REASON_UNSPECIFIED;
}

}  // namespace gemmd::wire
