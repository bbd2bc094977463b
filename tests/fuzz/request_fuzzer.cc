// The bytes of an ExecuteRequest are refused with a reason, or become a program whose views all lie
// within their slots, before and after it is planned for a GPU. One that is small is also run,
// twice, and must give the same bytes whatever its private memory held before.
#include <cstring>
#include <random>

#include <absl/log/check.h>
#include <absl/log/globals.h>
#include <absl/strings/str_replace.h>
#include <google/protobuf/text_format.h>

#include "server/backend/cpu/cpu_backend.h"
#include "server/decode/decode_ops.h"
#include "server/transport/grpc_wire.h"
#include "tests/fuzz/seeded.h"
#include "tests/planned/leftovers.h"
#include "tests/planned/picky_oracle.h"
#include "tests/support/mutation.h"

namespace gemmd::server {
namespace {

// Estimates, for a CPU without sanitizers.
constexpr double kMostSecondsToPlan = 1;
constexpr double kMostSecondsToRun = 30e-6;
constexpr int64_t kMostBytesToRun = 1 << 20;

constexpr std::string_view kOnDescribedBuffers = R"(
    ops {gemm {a {buffer {id: 'plain'} window {}} b {buffer {id: 'packed'}}
               transpose_b: TRANSPOSE_TRANSPOSE output {buffer {id: 'square'} window {}}}}
    ops {quantize {input {buffer {id: 'plain'}} quantization {recipe: RECIPE_NVFP4}
                   output {buffer {id: 'packed'}}}})";

v1::ExecuteRequest FromText(std::string_view text) {
  v1::ExecuteRequest request;
  CHECK(google::protobuf::TextFormat::ParseFromString(
      absl::StrReplaceAll(text, {{"$IN", "buffer {id: 'in'}"},
                                 {"$DST", "buffer {id: 'dst'}"},
                                 {"$SIZES", "buffer {id: 'sizes'}"}}),
      &request));
  return request;
}

void CheckViews(const Program& program) {
  for (const Step& step : program.steps) {
    ForEachView(step.op, [&](const View& view, Access) {
      if (view.empty()) return;
      CHECK(view.batch > 0 && view.rows > 0 && view.cols > 0);
      CHECK(view.batch_stride >= 0 && view.row_stride >= 0 && view.col_stride >= 0);
      CHECK(view.offset >= 0 && view.offset % BytesOf(view.type, 1) == 0);
      CHECK_LE(view.offset + view.SpanBytes(), program.slots.at(view.slot).bytes);
    });
  }
}

using google::protobuf::Message;

void FindMessages(Message& message, std::vector<Message*>& found) {
  found.push_back(&message);
  const auto& r = *message.GetReflection();
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  r.ListFields(message, &fields);
  for (const auto* field : fields) {
    if (field->message_type() == nullptr) continue;
    if (!field->is_repeated()) FindMessages(*r.MutableMessage(&message, field), found);
    for (int i = 0; field->is_repeated() && i < r.FieldSize(message, field); ++i)
      FindMessages(*r.MutableRepeatedMessage(&message, field, i), found);
  }
}

// Changes which fields are there: clears one, sets a flag, or adds a message. That is a copy of one
// in `request` or in `donor`, if either has its type.
void Graft(Message& request, Message& donor, std::mt19937_64& rng) {
  std::vector<Message*> parts;
  FindMessages(request, parts);
  Message& host = *parts[rng() % parts.size()];
  const auto& type = *host.GetDescriptor();
  if (type.field_count() == 0) return;
  const auto* field = type.field(static_cast<int>(rng() % type.field_count()));
  const auto& r = *host.GetReflection();
  if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_BOOL && !field->is_repeated())
    return r.SetBool(&host, field, !r.GetBool(host, field));
  if (field->message_type() == nullptr || rng() % 4 == 0) return r.ClearField(&host, field);

  if (rng() % 2 == 0) FindMessages(donor, parts);
  std::erase_if(parts,
                [&](Message* part) { return part->GetDescriptor() != field->message_type(); });
  const std::string scion = parts.empty() ? "" : parts[rng() % parts.size()]->SerializeAsString();
  CHECK((field->is_repeated() ? r.AddMessage(&host, field) : r.MutableMessage(&host, field))
            ->ParseFromString(scion));
}

class Target {
 public:
  Target() {
    // Protobuf logs each string that is not UTF-8.
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    // Finite and not zero in every type, so that they hide no leftover.
    for (size_t i = 0; i < numbers_.size(); ++i) numbers_[i] = static_cast<char>(0x38 + i % 7);
    Add({.id = "in", .tenant = tenant_, .bytes = 1 << 16});
    Add({.id = "dst", .tenant = tenant_, .bytes = 1 << 16});
    sizes_ = Add({.id = "sizes", .tenant = tenant_, .bytes = 16 * sizeof(int64_t)});

    v1::ExecuteResponse response;
    absl::StatusOr<Decoded> described = DecodeAll(FromText(R"(
        ops {convert {input {type: DATA_TYPE_F32 rows: 4 cols: 32 $IN} output {name: 'x' new_buffer {}}}}
        ops {convert {input {value: 'x' window {cols: 4}} output {new_buffer {}}}}
        ops {quantize {input {value: 'x'} quantization {recipe: RECIPE_NVFP4}
                       output {order: ORDER_COLUMN_MAJOR_INTERLEAVED interleave: 8 new_buffer {}}}})"),
                                                  response);
    CHECK_OK(described);
    auto buffer = described->new_buffers.begin();
    for (const char* id : {"plain", "square", "packed"}) {
      buffer->spec.id = id;
      Add(std::move(buffer++->spec));
    }
  }

  void Check(std::string_view bytes) {
    const grpc::Slice slice(bytes.data(), bytes.size());
    v1::ExecuteRequest request;
    if (!Parse(grpc::ByteBuffer(&slice, 1), limits_, request).ok()) return;
    v1::ExecuteResponse response;
    absl::StatusOr<Decoded> decoded = DecodeAll(request, response);
    if (!decoded.ok()) {
      CHECK(ReasonOf(decoded.status()) != Reason::kNone) << decoded.status();
      return;
    }
    Program& program = decoded->program;
    CheckViews(program);
    const double seconds = CostOf(program, backend_->info().speeds).seconds;
    if (seconds > kMostSecondsToPlan) return;
    Plan(program, kHopper, oracle_);
    CheckViews(program);

    double room = 0;
    for (const Slot& slot : program.slots) room += static_cast<double>(slot.bytes);
    if (seconds <= kMostSecondsToRun && room <= kMostBytesToRun) Run(*decoded);
  }

 private:
  std::shared_ptr<Memory> Add(BufferSpec spec) {
    const auto buffer = store_.Reserve(std::move(spec), /*shared=*/false,
                                       [&](int64_t bytes) { return backend_->Allocate(bytes); });
    CHECK_OK(buffer);
    store_.Add(*buffer);
    return buffer->memory;
  }

  absl::StatusOr<Decoded> DecodeAll(const v1::ExecuteRequest& request,
                                    v1::ExecuteResponse& response) {
    Decoder decoder(store_, limits_, tenant_);
    ABSL_RETURN_IF_ERROR(Decode(decoder, request, {}, response));
    return std::move(decoder.decoded());
  }

  void Run(Decoded& decoded) {
    Program& program = decoded.program;
    for (const Decoded::NewBuffer& buffer : decoded.new_buffers)
      program.slots[buffer.slot].memory = *backend_->Allocate(buffer.spec.bytes);
    Program twin = program;
    CHECK(VisibleBytes(program, '\xFF') == VisibleBytes(twin, '\x41'))
        << "a result depends on what an earlier program left behind";
    for (auto& [slot, deliver] : decoded.deliveries)
      deliver(std::move(program.slots[slot].contents));
  }

  // Resets the program's buffers, runs it, and returns all that its sender could then read.
  std::string VisibleBytes(Program& program, char leftover) {
    for (const Slot& slot : program.slots) {
      if (slot.memory) std::memcpy(slot.memory->data(), numbers_.data(), slot.memory->bytes());
    }
    std::fill_n(reinterpret_cast<int64_t*>(sizes_->data()), 16, 8);
    CHECK_OK(RunOnLeftovers(leftover, *lane_, program, [](double) { return absl::OkStatus(); }));
    std::string bytes;
    for (const Slot& slot : program.slots) {
      if (slot.memory) bytes.append(reinterpret_cast<char*>(slot.memory->data()), slot.bytes);
      if (slot.reply) bytes += std::string(slot.contents);
    }
    return bytes;
  }

  static constexpr BufferStore::Amounts kQuota = {1 << 20, 0, 16};

  const Tenant tenant_ = "fuzzer";
  const Limits limits_ = {.max_message_bytes = 1 << 20, .max_list_entries = 256, .max_ops = 16};
  std::unique_ptr<Backend> backend_ = NewCpuBackend();
  std::unique_ptr<Lane> lane_ = *backend_->NewLane(/*urgent=*/false);
  BufferStore store_{"instance", kQuota, kQuota, absl::Clock::GetRealClock()};
  std::shared_ptr<Memory> sizes_;
  std::string numbers_ = std::string(kMostBytesToRun, 0);
  PickyOracle oracle_;
};

}  // namespace

// Most changes to the bytes of a message leave it malformed, so most of these are to its fields.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static const std::vector<std::string> kSamples = [] {
    std::vector<std::string> samples = {FromText(kOnDescribedBuffers).SerializeAsString()};
    for (const std::string_view text : test::SamplePrograms())
      samples.push_back(FromText(text).SerializeAsString());
    return samples;
  }();
  std::mt19937_64 rng(seed);
  v1::ExecuteRequest request;
  if (rng() % 4 == 0 || !request.ParseFromString(test::AsText(data, size)))
    return test::MutateOrRestart(data, size, max_size, seed, kSamples);
  v1::ExecuteRequest donor;
  CHECK(donor.ParseFromString(kSamples[rng() % kSamples.size()]));
  do {
    rng() % 3 == 0 ? Graft(request, donor, rng) : test::Mutate(request, rng);
  } while (rng() % 2 == 0);
  return test::Replace(data, max_size, request.SerializeAsString());
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static Target& target = *new Target;
  target.Check(test::AsText(data, size));
  return 0;
}

}  // namespace gemmd::server
