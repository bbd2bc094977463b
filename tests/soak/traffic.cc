#include "tests/soak/traffic.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <vector>

#include "absl/time/clock.h"
#include "tests/support/random_cases.h"

namespace gemmd::test {
namespace {

std::string Multiply(const TestServer& server, Rng& rng) {
  return Product(server, RandomGemmCase(rng), rng).Run();
}

std::string MultiplyGroups(const TestServer& server, Rng& rng) {
  return GroupedProduct(server, RandomGroupedCase(rng), rng).Run();
}

std::string QuantizeAndSwizzle(const TestServer& server, Rng& rng) {
  const Recipe recipe = kRecipes[rng() % std::size(kRecipes)];
  const Dense x =
      Random(kBf16, {Between(1, 140, rng), 2 * Between(1, 70, rng)}, Values::kFull, rng);
  v1::Op op;
  *op.mutable_quantize()->mutable_input() = Put(server, x, kResident);
  op.mutable_quantize()->mutable_output()->mutable_new_buffer();
  v1::Quantization& how = *op.mutable_quantize()->mutable_quantization();
  how.set_recipe(recipe);
  if (CanSwizzle(recipe)) how.set_layout(v1::SCALE_LAYOUT_SWIZZLED);
  const v1::Matrix got = server.Run(op).quantize().output();
  const Quantized want = Quantize(x, how, DefaultElementType(recipe));
  return Mismatch(Read(server, got), want.elements) +
         ScalesMismatch(server, got.scales(), want, CanSwizzle(recipe));
}

// Products of a few rows each with the same weights, which the server merges.
std::vector<Product> Burst(const TestServer& server, Rng& rng) {
  constexpr int kProducts = 16;
  const Size size = {1, 16 * Between(1, 4, rng), 16 * Between(1, 4, rng)};
  const Operand weights =
      RandomOperand(server, {kBf16, kResident}, {size.k, size.n}, Values::kSmallIntegers, rng);
  std::vector<Product> products;
  products.reserve(kProducts);
  for (int i = 0; i < kProducts; ++i) {
    products.emplace_back(server, Plain({Between(1, 4, rng), size.n, size.k}, {kBf16, kBf16, kF32}),
                          rng, std::nullopt, weights);
  }
  return products;
}

std::string StreamProducts(const TestServer& server, Rng& rng) {
  const std::vector<Product> products = Burst(server, rng);
  v1::ExecuteStreamRequest request;
  for (size_t i = 0; i < products.size(); ++i) {
    v1::TaggedProgram& tagged = *request.add_programs();
    tagged.set_tag(i);
    *tagged.mutable_program()->add_ops()->mutable_gemm() = products[i].request();
  }
  const std::unique_ptr<Stream> stream = server.OpenStream();
  stream->Write(request);
  stream->WritesDone();
  std::string wrong;
  size_t answers = 0;
  while (const auto message = stream->Read()) {
    for (const v1::TaggedResult& result : message->results()) {
      ++answers;
      wrong += result.has_error()
                   ? result.error().message()
                   : products.at(result.tag()).Mismatch(result.response().results().at(0).gemm());
    }
  }
  if (const Outcome end = stream->Finish(); !end.ok()) return end.ToString();
  return answers == products.size() ? wrong : absl::StrCat(answers, " answers came");
}

// Calls one program until it is hot, with new rows each time, and then replaces its weights.
std::string CallPrepared(const TestServer& server, Rng& rng) {
  const Size size = {1, 16 * Between(1, 4, rng), 16 * Between(1, 4, rng)};
  const std::string name = "weights";
  v1::PrepareProgramRequest program;
  MergeText(absl::Substitute("name: 'x' type: DATA_TYPE_BF16 cols: $0 open_rows: true", size.k),
            *program.add_inputs());
  v1::RunProgramRequest run;
  std::string wrong;
  for (int version = 0; version < 2; ++version) {
    const Operand weights = RandomOperand(server, {kBf16, {Place::kDescribed}}, {size.k, size.n},
                                          Values::kSmallIntegers, rng);
    server.Call(Parse<v1::PublishBuffersRequest>(
        absl::Substitute("buffers {id: '$0' name: '$1'}", weights.matrix.buffer().id(), name)));
    for (int call = 0; call < 24; ++call) {
      const Product product(server,
                            Plain({Between(1, 2, rng), size.n, size.k}, {kBf16, kBf16, kF32}), rng,
                            std::nullopt, weights);
      if (program.ops().empty()) {
        v1::GemmRequest& gemm = *program.add_ops()->mutable_gemm() = product.request();
        *gemm.mutable_a() = Parse<v1::Matrix>("value: 'x'");
        gemm.mutable_b()->mutable_buffer()->set_name(name);
        run.set_handle(server.Call(program).handle());
      }
      run.clear_inputs();
      run.add_inputs()->set_data(product.request().a().data());
      run.set_repeat(Between(1, 2, rng));
      wrong += product.Mismatch(server.Call(run).results(0).gemm());
    }
  }
  const auto expect = [&](v1::ErrorReason reason) {
    if (const auto refused = Refused(server.Try(run), reason); !refused) wrong += refused.message();
  };
  run.mutable_inputs(0)->set_data("odd");
  expect(v1::ERROR_REASON_INVALID_FIELD);
  run.clear_inputs();
  run.add_inputs();
  server.Call(Parse<v1::DeleteBufferRequest>("buffer {name: '" + name + "'}"));
  expect(v1::ERROR_REASON_BUFFER_NOT_FOUND);
  run.mutable_handle()->back() = 'x';
  expect(v1::ERROR_REASON_PROGRAM_NOT_FOUND);
  return wrong;
}

// A third are cancelled and a third have next to no time. Whatever is answered must be right.
std::string GiveUp(const TestServer& server, Rng& rng) {
  const std::vector<Product> products = Burst(server, rng);
  std::vector<Pending<v1::GemmResponse>> calls;
  calls.reserve(products.size());
  for (size_t i = 0; i < products.size(); ++i) {
    calls.push_back(
        server.Start(products[i].request(),
                     i % 3 == 1 ? absl::Microseconds(Between(0, 3000, rng)) : Client::kTimeout));
  }
  absl::SleepFor(absl::Microseconds(Between(0, 300, rng)));
  for (size_t i = 2; i < calls.size(); i += 3) calls[i].cancel();
  std::string wrong;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Reply<v1::GemmResponse> reply = calls[i].Wait();
    const bool gave_up = i % 3 != 0 && (reply.code == absl::StatusCode::kCancelled ||
                                        reply.code == absl::StatusCode::kDeadlineExceeded);
    if (!gave_up) wrong += reply.ok() ? products[i].Mismatch(reply.response) : reply.ToString();
  }
  return wrong;
}

std::string AskWrongly(const TestServer& server, Rng& rng) {
  GemmCase gemm = Plain(kTiny, {kF32, kF32, kF32});
  gemm.a.storage = gemm.d.storage = kResident;
  const Product product(server, gemm, rng);
  std::string wrong;
  const auto expect = [&](const Outcome& outcome, v1::ErrorReason reason) {
    if (const auto refused = Refused(outcome, reason); !refused) wrong += refused.message();
  };
  v1::GemmRequest request = product.request();
  request.mutable_a()->set_rows(Between(kTiny.m + 1, int64_t{1} << 40, rng));
  expect(server.Try(request), v1::ERROR_REASON_OUT_OF_BOUNDS);
  request = product.request();
  request.mutable_b()->set_data(std::string(Between(1, 80, rng), 'x'));
  expect(server.Try(request), v1::ERROR_REASON_INVALID_FIELD);
  const std::string bytes = product.request().SerializeAsString();
  expect(server.TryBytes("/gemmd.v1.GemmService/Gemm", bytes.substr(0, bytes.size() - 1)),
         v1::ERROR_REASON_INVALID_FIELD);

  auto grouped = Parse<v1::GemmGroupedRequest>("b {rows: 3 cols: 1 values: [1, 2, 3]}");
  *grouped.mutable_a() = product.request().a();
  *grouped.mutable_group_sizes() = Put(server, Filled(kI64, {}, kTiny.m + 1), kResident);
  expect(server.Try(grouped), v1::ERROR_REASON_DEVICE_CHECK);

  wrong += product.Run();
  server.Delete(product.request().a().buffer().id());
  expect(server.Try(product.request()), v1::ERROR_REASON_BUFFER_NOT_FOUND);
  return wrong;
}

std::string KillAClient(const TestServer& server, Rng& rng) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return "no pipe";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  std::string words[] = {"/proc/self/exe", std::string(kVictimFlag), server.process().address()};
  char* const arguments[] = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  pid_t pid = 0;
  const int error = posix_spawn(&pid, arguments[0], &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  char sign = 0;
  const bool busy = read(ends[0], &sign, 1) == 1;
  close(ends[0]);
  if (error != 0) return "the client did not start";
  absl::SleepFor(absl::Microseconds(Between(0, 30'000, rng)));
  kill(pid, SIGKILL);
  int status = 0;
  waitpid(pid, &status, 0);
  return busy && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL ? "" : "the client ended early";
}

constexpr Traffic kTraffic[] = {{"products", Multiply},
                                {"grouped products", MultiplyGroups},
                                {"quantizations", QuantizeAndSwizzle},
                                {"streams", StreamProducts},
                                {"prepared programs", CallPrepared},
                                {"bursts with cancellations", GiveUp},
                                {"sets of bad requests", AskWrongly},
                                {"killed clients", KillAClient}};

}  // namespace

std::span<const Traffic> AllTraffic() { return kTraffic; }

void BeKilled(const std::string& address) {
  constexpr int kMostCalls = 16;
  alarm(30);
  const Client client(address);
  const auto program = Parse<v1::ExecuteRequest>(absl::Substitute(
      R"(ops {gemm {a {$0 rows: 128 cols: 64} b {$0 rows: 64 cols: 128}
                    pre_activation {new_buffer {}}}})",
      absl::Substitute("type: DATA_TYPE_F32 buffer {id: '$0'}",
                       client.Upload(std::string(32 << 10, 0)))));
  v1::ExecuteStreamRequest message;
  *message.add_programs()->mutable_program() = program;
  const std::unique_ptr<Stream> stream = client.OpenStream();
  std::vector<Pending<v1::ExecuteResponse>> calls;
  calls.reserve(kMostCalls);
  for (int i = 0; i < kMostCalls; ++i) {
    stream->Write(message);
    calls.push_back(client.Start(program));
    if (i == 0 && write(STDOUT_FILENO, "!", 1) != 1) return;
    absl::SleepFor(absl::Milliseconds(1));
  }
  pause();
}

}  // namespace gemmd::test
