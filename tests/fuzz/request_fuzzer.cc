// The bytes of an ExecuteRequest are refused with a reason, or become a program whose views all lie
// within their slots, before and after it is planned for a GPU. One that is small is also run
// twice: once from a cache that all earlier inputs have filled, and once decoded anew. It must give
// the same bytes, whatever its private memory held before. A request that starts by converting
// something to a name also runs as a prepared program, with that for an input.
#include <cstring>
#include <random>

#include <absl/log/check.h>
#include <absl/log/globals.h>
#include <absl/strings/str_replace.h>
#include <google/protobuf/text_format.h>

#include "server/transport/grpc_wire.h"
#include "tests/fuzz/seeded.h"
#include "tests/planned/leftovers.h"
#include "tests/planned/picky_oracle.h"
#include "tests/support/in_process.h"
#include "tests/support/mutation.h"

namespace gemmd::server {
namespace {

// Estimates, for a CPU without sanitizers.
constexpr double kMostSecondsToPlan = 1;
constexpr double kMostSecondsToRun = 60e-6;
constexpr int64_t kMostBytesToRun = 1 << 20;

constexpr std::string_view kOnDescribedBuffers = R"(
    ops {convert {input {type: DATA_TYPE_F32 rows: 4 cols: 32 buffer {id: 'plain'} window {}} output {name: 'x'}}}
    ops {gemm {a {value: 'x'} b {buffer {id: 'packed'}}
               transpose_b: TRANSPOSE_TRANSPOSE output {buffer {id: 'square'} window {}}}}
    ops {quantize {input {buffer {id: 'plain'}} quantization {recipe: RECIPE_NVFP4}
                   output {buffer {id: 'packed'}}}})";

constexpr std::string_view kThroughViews = R"(
    ops {convert {input {buffer {id: 'plain'} view {shape: [2, 2, 2, 2] strides: [4, 32, 1, 64]}} output {name: 'x'}}}
    ops {elementwise {function: FUNCTION_EXP x {value: 'x'}
                      output {name: 'y' buffer {id: 'square'} view {shape: [2, 2, 2, 2] strides: [1, 4, 8, 2]}}}}
    ops {scatter {axis: AXIS_ROWS input {buffer {id: 'lines'}} indices {rows: 2 cols: 1 integers: [3, 0]}
                  updates {buffer {id: 'plain'} view {shape: [2, 32] offset: 3}} output {buffer {id: 'lines'}}}})";

v1::ExecuteRequest Sample(std::string_view text) {
  v1::ExecuteRequest request;
  CHECK(google::protobuf::TextFormat::ParseFromString(
      absl::StrReplaceAll(text, {{"$IN", "buffer {id: 'in'}"},
                                 {"$DST", "buffer {id: 'dst'}"},
                                 {"$SIZES", "buffer {id: 'sizes'}"}}),
      &request));
  return request;
}

void CheckViews(const Dataflow& program) {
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

class Target : InProcess {
 public:
  Target() : InProcess(kSmall) {
    // Protobuf logs each string that is not UTF-8.
    absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
    // Finite and not zero in every type, so that they hide no leftover.
    for (size_t i = 0; i < numbers_.size(); ++i) numbers_[i] = static_cast<char>(0x38 + i % 7);
    Add({.id = "in", .bytes = 1 << 16});
    Add({.id = "dst", .bytes = 1 << 16});
    sizes_ = Add({.id = "sizes", .bytes = 16 * sizeof(int64_t)});

    v1::ExecuteRequest describing = Sample(R"(
        ops {convert {input {type: DATA_TYPE_F32 rows: 4 cols: 32 $IN} output {name: 'x' new_buffer {}}}}
        ops {convert {input {value: 'x' window {cols: 4}} output {new_buffer {}}}}
        ops {quantize {input {value: 'x'} quantization {recipe: RECIPE_NVFP4}
                       output {order: ORDER_COLUMN_MAJOR_INTERLEAVED interleave: 8 new_buffer {}}}}
        ops {quantize {input {value: 'x'} quantization {recipe: RECIPE_MXFP4} output {new_buffer {}}}})");
    const Programs::Bound described = Bind(describing).value();
    auto buffer = described.decoded->new_buffers.begin();
    for (const char* id : {"plain", "square", "packed", "lines"}) {
      BufferSpec spec = buffer++->spec;
      spec.id = id;
      Add(std::move(spec));
    }
  }

  void Check(std::string_view bytes) {
    const grpc::Slice slice(bytes.data(), bytes.size());
    v1::ExecuteRequest request;
    if (!Parse(grpc::ByteBuffer(&slice, 1), limits, request).ok()) return;
    Programs fresh(tenant, limits);
    Compare(request, fresh);
    if (request.ops().empty() || !request.ops(0).has_convert()) return;

    const v1::ConvertOp& first = request.ops(0).convert();
    v1::PrepareProgramRequest definition;
    definition.mutable_ops()->Assign(request.ops().begin() + 1, request.ops().end());
    v1::ProgramInput& input = *definition.add_inputs();
    input.set_name(first.output().name());
    input.set_type(first.input().type());
    input.set_rows(first.input().rows());
    input.set_cols(first.input().cols());
    input.set_open_rows(first.transpose() == 0);
    v1::PrepareProgramResponse prepared;
    for (Programs* cache : {&programs, &fresh}) {
      if (Refused(cache->Prepare(context(NeverInterrupt), definition, prepared))) return;
    }
    v1::RunProgramRequest call;
    call.set_handle(prepared.handle());
    *call.add_inputs() = first.input();
    Compare(call, fresh);
  }

 private:
  static bool Refused(const absl::Status& status) {
    CHECK(status.ok() || ReasonOf(status) != Reason::kNone) << status;
    return !status.ok();
  }

  void Compare(Message& request, Programs& fresh) {
    const absl::StatusOr<Programs::Bound> cached = Bind(request);
    Programs::Bound decoded;
    CHECK_EQ(fresh.Bind(context(NeverInterrupt), request, v1::ExecuteResponse(), decoded),
             cached.status());
    if (Refused(cached.status())) return;
    const Program& program = *decoded.decoded->program;
    CheckViews(program.flow());
    if (program.cost().seconds > kMostSecondsToPlan) return;
    const std::optional<std::string> first = VisibleBytes(*cached, '\xFF');
    CHECK(first == VisibleBytes(decoded, '\x41'))
        << "a result depends on the cache, or on what an earlier program left behind";
  }

  // Plans the program. If it is small, resets its buffers, runs it, and returns all that its sender
  // could then read.
  std::optional<std::string> VisibleBytes(const Programs::Bound& bound, char leftover) {
    const Decoded& decoded = *bound.decoded;
    Dataflow flow = decoded.program->flow();
    if (Refused(Plan(flow, kHopper, oracle_).status())) return std::nullopt;
    CheckViews(flow);
    double room = 0;
    for (const Slot& slot : flow.slots) room += static_cast<double>(slot.bytes);
    if (decoded.program->cost().seconds > kMostSecondsToRun || room > kMostBytesToRun)
      return std::nullopt;

    Bindings bindings = bound.bindings();
    for (const Decoded::NewBuffer& buffer : decoded.new_buffers)
      bindings.buffers.push_back(*backend->Allocate(buffer.spec.bytes));
    for (const auto& buffer : bindings.buffers)
      std::memcpy(buffer->data(), numbers_.data(), buffer->bytes());
    std::fill_n(reinterpret_cast<int64_t*>(sizes_->data()), 16, 8);
    AddLeftovers(leftover, flow);
    // An index may be out of range. Such a call returns nothing, but its buffers can be read.
    const absl::Status ran = RunOnce(*backend, *lane, std::move(flow), bindings);
    CHECK(ran.ok() || ReasonOf(ran) == Reason::kDeviceCheck) << ran;

    v1::ExecuteResponse response;
    decoded.reply.Fill(response, bindings, [](int) { return "id"; });
    std::string bytes = response.SerializeAsString();
    for (const auto& buffer : bindings.buffers)
      bytes.append(reinterpret_cast<char*>(buffer->data()), buffer->bytes());
    return bytes;
  }

  static constexpr Limits kSmall = {.max_message_bytes = 1 << 20,
                                    .max_list_entries = 256,
                                    .max_ops = 16,
                                    .max_tenant_programs = 256,
                                    .max_tenant_program_bytes = 1 << 26};
  std::shared_ptr<Memory> sizes_;
  std::string numbers_ = std::string(kMostBytesToRun, 0);
  PickyOracle oracle_;
};

}  // namespace

// Most changes to the bytes of a message leave it malformed, so most of these are to its fields.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  static const std::vector<std::string> kSamples = [] {
    std::vector<std::string> samples = {Sample(kOnDescribedBuffers).SerializeAsString(),
                                        Sample(kThroughViews).SerializeAsString()};
    for (const std::string_view text : test::SamplePrograms())
      samples.push_back(Sample(text).SerializeAsString());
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
