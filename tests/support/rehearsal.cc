#include "tests/support/rehearsal.h"

#include <cstdlib>
#include <functional>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace gemmd::test {
namespace {

using google::protobuf::DynamicCastMessage;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

int Setting(const char* name) {
  const char* text = std::getenv(name);
  int value = 0;
  if (text != nullptr && !absl::SimpleAtoi(text, &value))
    throw std::invalid_argument(absl::StrCat(name, " must be a number"));
  return value;
}

// Calls `visit(part, field)` for each T in `message`, innermost first.
template <typename T>
void ForEach(Message& message, const std::function<void(T&, const FieldDescriptor&)>& visit) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    const int count = field->is_repeated() ? reflection.FieldSize(message, field) : 1;
    for (int i = 0; i < count; ++i) {
      Message& part = field->is_repeated() ? *reflection.MutableRepeatedMessage(&message, field, i)
                                           : *reflection.MutableMessage(&message, field);
      ForEach(part, visit);
      if (T* wanted = DynamicCastMessage<T>(&part)) visit(*wanted, *field);
    }
  }
}

// The field of `holder` that has the type of `message`, or null.
const FieldDescriptor* FieldFor(const google::protobuf::Descriptor& holder,
                                const Message& message) {
  for (int i = 0; i < holder.field_count(); ++i) {
    if (holder.field(i)->message_type() == message.GetDescriptor()) return holder.field(i);
  }
  return nullptr;
}

Message& PartFor(Message& holder, const Message& like) {
  return *holder.GetReflection()->MutableMessage(&holder, FieldFor(*holder.GetDescriptor(), like));
}

Outcome Send(const Client& client, const std::string& rpc, const Message& request,
             Message& response) {
  Reply<std::string> reply =
      client.TryBytes("/gemmd.v1.GemmService/" + rpc, request.SerializeAsString());
  if (!response.ParseFromString(reply.response)) throw std::runtime_error("a malformed response");
  return reply;
}

// The buffers that a request writes, as they were before it.
class Backup {
 public:
  Backup(const Client& client, Message& request) : client_(client) {
    ForEach<v1::Output>(request, [&](v1::Output& output, const FieldDescriptor&) {
      if (!output.buffer().has_id() || contents_.contains(output.buffer().id())) return;
      v1::ReadBufferRequest read;
      read.mutable_buffer()->set_id(output.buffer().id());
      const Reply<v1::ReadBufferResponse> reply = client.Try(read);
      complete_ &= reply.ok();
      contents_[output.buffer().id()] = std::string(reply.response.data());
    });
  }

  bool complete() const { return complete_; }

  void DeleteNewBuffers(Message& response) const {
    std::set<std::string> ids;
    ForEach<v1::BufferRef>(response, [&](v1::BufferRef& ref, const FieldDescriptor&) {
      if (!contents_.contains(ref.id())) ids.insert(ref.id());
    });
    for (const std::string& id : ids) client_.Delete(id);
  }

  void Restore() const {
    for (const auto& [id, bytes] : contents_) client_.Write(id, bytes);
  }

 private:
  const Client& client_;
  std::map<std::string, std::string> contents_;
  bool complete_ = true;
};

void ZeroInlineFloats(Message& request) {
  ForEach<v1::Matrix>(request, [](v1::Matrix& matrix, const FieldDescriptor&) {
    if (matrix.type() != 0 && matrix.type() <= v1::DATA_TYPE_F4_E2M1)
      matrix.set_data(std::string(matrix.data().size(), '\0'));
  });
}

struct PreparedCall {
  v1::PrepareProgramRequest definition;
  v1::RunProgramRequest run;
};

// Sizes and ids stay with the ops, where they are checked before the program runs.
PreparedCall AsPrepared(const Message& request) {
  PreparedCall call;
  if (const auto* program = DynamicCastMessage<v1::ExecuteRequest>(&request)) {
    *call.definition.mutable_ops() = program->ops();
    *call.run.mutable_options() = program->options();
  } else {
    Message& op = PartFor(*call.definition.add_ops(), request);
    op.CopyFrom(request);
    call.run.mutable_options()->CopyFrom(PartFor(op, call.run.options()));
    op.GetReflection()->ClearField(&op, FieldFor(*op.GetDescriptor(), call.run.options()));
  }
  static const std::set<std::string, std::less<>> kOperands = {
      "a",      "b",         "b_list",  "c",       "bias",   "x",     "y",   "input", "residual",
      "weight", "condition", "indices", "updates", "inputs", "query", "key", "value", "mask"};
  ForEach<v1::Matrix>(call.definition, [&](v1::Matrix& matrix, const FieldDescriptor& field) {
    const bool batch_is_implied =
        !matrix.has_batch_count() &&
        field.containing_type() == v1::GemmStridedBatchedRequest::descriptor();
    if (matrix.data().empty() || matrix.rows() == 0 || !kOperands.contains(field.name()) ||
        batch_is_implied) {
      return;
    }
    v1::ProgramInput& input = *call.definition.add_inputs();
    input.set_name(absl::StrCat("input ", call.run.inputs_size()));
    input.set_type(matrix.type());
    input.set_rows(matrix.rows());
    input.set_cols(matrix.cols());
    input.set_open_rows(true);
    if (matrix.has_batch_count()) input.set_batch_count(matrix.batch_count());

    v1::Matrix& argument = *call.run.add_inputs();
    argument.Swap(&matrix);
    matrix.set_value(input.name());
    matrix.set_allocated_scales(argument.release_scales());
    matrix.set_allocated_window(argument.release_window());
    matrix.set_allocated_view(argument.release_view());
  });
  return call;
}

// `response` has what an ordinary call gave, which describes the results that are not returned.
Outcome RunPrepared(const Client& client, const Message& request, int rehearsals,
                    const Backup& backup, Message& response) {
  PreparedCall call = AsPrepared(request);
  Reply<v1::PrepareProgramResponse> prepared = client.Try(call.definition);
  if (!prepared.ok()) return prepared;
  call.run.set_handle(prepared.response.handle());
  v1::RunProgramRequest zeros = call.run;
  ZeroInlineFloats(zeros);
  for (int i = 0; i < rehearsals; ++i) {
    Reply<v1::RunProgramResponse> rehearsed = client.Try(zeros);
    backup.DeleteNewBuffers(rehearsed.response);
  }
  backup.Restore();

  Reply<v1::RunProgramResponse> reply = client.Try(call.run);
  auto* const program = DynamicCastMessage<v1::ExecuteResponse>(&response);
  for (int i = 0; i < reply.response.results_size(); ++i) {
    v1::OpResult& result = *reply.response.mutable_results(i);
    if (program != nullptr) {
      *program->mutable_results(prepared.response.returning_ops(i)) = result;
    } else {
      response.CopyFrom(PartFor(result, response));
    }
  }
  PartFor(response, reply.response.stats()).CopyFrom(reply.response.stats());
  return reply;
}

}  // namespace

std::optional<Outcome> CallAfterRehearsing(const Client& client, const std::string& rpc,
                                           const Message& request, Message& response) {
  static const int kRehearsals = Setting("GEMMD_TEST_REHEARSALS");
  static const bool kPrepared = Setting("GEMMD_TEST_PREPARED") != 0;
  if (kRehearsals == 0 && !kPrepared) return std::nullopt;
  if (rpc != "Execute" && FieldFor(*v1::Op::descriptor(), request) == nullptr) return std::nullopt;

  const std::unique_ptr<Message> zeros(request.New());
  zeros->CopyFrom(request);
  ZeroInlineFloats(*zeros);
  const Backup backup(client, *zeros);
  if (!backup.complete()) return std::nullopt;
  for (int i = 0; i < (kPrepared ? 1 : kRehearsals); ++i) {
    // A refusal changes nothing, and the test wants to see it as it is.
    const Outcome outcome = Send(client, rpc, *zeros, response);
    if (!outcome.ok() && outcome.reason != v1::ERROR_REASON_DEVICE_CHECK) return std::nullopt;
    backup.DeleteNewBuffers(response);
    if (outcome.ok()) continue;
    backup.Restore();
    return std::nullopt;
  }
  if (kPrepared) return RunPrepared(client, request, kRehearsals, backup, response);
  backup.Restore();
  return Send(client, rpc, request, response);
}

}  // namespace gemmd::test
