#include "server/calls/programs.h"

#include <openssl/sha.h>

#include <array>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/escaping.h>

#include "gemmd/v1/buffer.pb.h"
#include "server/decode/decode_program.h"

namespace gemmd::server {
namespace {

// A handle is a digest, so an equal program gets it again, and no other program ever does. Decoded
// programs that were cached under it therefore stay right, even when it is dropped and comes back.
std::string HandleOf(std::string_view instance_id, const Tenant& tenant, std::string_view program) {
  const std::string text = absl::StrCat(tenant.size(), ":", tenant, program);
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return absl::StrCat(instance_id, "-",
                      absl::BytesToHexString({reinterpret_cast<char*>(digest.data()), 16}));
}

absl::Status UnknownHandle(std::string_view handle, std::string_view instance_id) {
  if (handle.empty()) return Invalid(Field() / "handle", "is unset; it is required");
  const bool foreign = handle.find('-') == instance_id.size() && !handle.starts_with(instance_id);
  return Error(Reason::kProgramNotFound, "handle is ", Quoted(handle),
               foreign ? ", from another replica or from before a restart"
                       : ", which this tenant has not prepared or which has left the cache",
               "; prepare the program again");
}

std::vector<Mention> Distinct(std::span<const Mention> mentions) {
  std::vector<Mention> distinct;
  absl::flat_hash_map<std::pair<std::string_view, bool>, size_t> index_of;
  for (const Mention& mention : mentions) {
    const auto [text, is_name] = KeyOf(*mention.ref);
    const auto [entry, is_new] = index_of.try_emplace(std::pair(text, is_name), distinct.size());
    if (is_new) distinct.push_back(mention);
    // A call that is refused fails to write from the first place that the program writes.
    Mention& kept = distinct[entry->second];
    if (mention.writes && (!kept.writes || mention.ref->offset() < kept.ref->offset()))
      kept = mention;
  }
  return distinct;
}

int64_t HostBytesOf(const Decoded& decoded) {
  size_t bytes = decoded.program->most_host_bytes() + 2 * decoded.reply.response().SpaceUsedLong() +
                 std::span(decoded.new_buffers).size_bytes();
  for (const absl::Cord& constant : decoded.constants) bytes += constant.EstimatedMemoryUsage();
  return static_cast<int64_t>(bytes);
}

}  // namespace

Bindings Programs::Bound::bindings() const {
  Bindings bindings;
  for (const v1::Matrix* matrix : arguments.payloads()) bindings.inputs.push_back(matrix->data());
  for (const absl::Cord& constant : decoded->constants) bindings.inputs.push_back(constant);
  for (const BufferStore::Use& buffer : arguments.buffers())
    bindings.buffers.push_back(buffer.memory());
  return bindings;
}

absl::Status Programs::Prepare(const Context& context, const v1::PrepareProgramRequest& request,
                               v1::PrepareProgramResponse& response) {
  // A copy of its own, since the request's payloads lie in the transport's buffers.
  const std::string bytes = request.SerializeAsString();
  auto definition = std::make_shared<Definition>();
  if (!definition->request.ParseFromString(bytes))
    return Invalid(Field() / "ops", "cannot be kept; split the program");
  definition->buffers = Distinct(Arguments(definition->request).mentions());

  Arguments arguments;
  arguments.Resolve(context.store, tenant_, definition->buffers);
  Decoder decoder(arguments, context.store, tenant_, context.limits, context.interrupt);
  v1::ExecuteResponse example;
  ABSL_ASSIGN_OR_RETURN(const std::vector<int> returning,
                        DecodePrepared(decoder, definition->request, nullptr, example));
  response.set_handle(HandleOf(context.instance_id, tenant_, bytes));
  response.mutable_returning_ops()->Assign(returning.begin(), returning.end());
  *response.mutable_results() = example.results();

  const auto held = static_cast<int64_t>(definition->request.SpaceUsedLong() +
                                         std::span(definition->buffers).size_bytes());
  if (prepared_.Insert(response.handle(), std::move(definition), held)) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, "the program takes ", held, " bytes, but a tenant may have ",
               context.limits.max_tenant_programs, " programs (max_tenant_programs) of ",
               context.limits.max_tenant_program_bytes,
               " bytes in all (max_tenant_program_bytes); put its constants in buffers");
}

absl::Status Programs::Bind(const Context& context, Message& request, const Message& response,
                            Bound& bound) {
  const auto* call = As<v1::RunProgramRequest>(request);
  std::shared_ptr<const Definition> definition;
  if (call != nullptr) {
    bound.definition = definition = prepared_.Find(call->handle());
    if (!definition) return UnknownHandle(call->handle(), context.instance_id);
  }
  Arguments& arguments = bound.arguments = Arguments(request);
  arguments.Resolve(context.store, tenant_,
                    definition ? definition->buffers : std::span<const Mention>());

  // Chunks of buffers differ in their offsets, and have next to nothing to decode.
  const bool is_chunk = As<v1::WriteBufferRequest>(request) || As<v1::ReadBufferRequest>(request);
  thread_local std::string key;
  key.clear();
  const bool keyed = !is_chunk && arguments.AppendKey(request, key);
  bound.decoded = keyed ? decoded_.Find(key) : nullptr;
  if (bound.decoded) return absl::OkStatus();

  ABSL_RETURN_IF_ERROR(context.interrupt());
  Decoder decoder(arguments, context.store, tenant_, context.limits, context.interrupt);
  std::unique_ptr<Message> reply(response.New());
  ABSL_RETURN_IF_ERROR(
      definition ? DecodePrepared(decoder, definition->request, call,
                                  google::protobuf::DownCastMessage<v1::ExecuteResponse>(*reply))
                       .status()
                 : DecodeRequest(decoder, request, *reply));
  decoder.flow().reproducible = arguments.options().reproducible();
  bound.decoded =
      std::make_shared<Decoded>(std::move(decoder).Finish(std::move(reply), context.speeds));
  if (keyed && bound.decoded->reusable)
    decoded_.Insert(key, bound.decoded, HostBytesOf(*bound.decoded));
  return absl::OkStatus();
}

}  // namespace gemmd::server
