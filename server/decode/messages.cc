#include "server/decode/messages.h"

#include <google/protobuf/descriptor.h>

namespace gemmd::server {

void ForEachNested(const Message& message,
                   absl::FunctionRef<void(const Message&, const Message&)> visit) {
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  auto enter = [&](const Message& part) {
    visit(part, message);
    ForEachNested(part, visit);
  };
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = type.field(i);
    if (field->cpp_type() != google::protobuf::FieldDescriptor::CPPTYPE_MESSAGE) continue;
    if (!field->is_repeated()) {
      if (reflection.HasField(message, field)) enter(reflection.GetMessage(message, field));
      continue;
    }
    for (int j = 0, size = reflection.FieldSize(message, field); j < size; ++j) {
      enter(reflection.GetRepeatedMessage(message, field, j));
    }
  }
}

}  // namespace gemmd::server
