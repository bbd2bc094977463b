// gemmctl: the command line, and exit statuses.
#include <filesystem>
#include <iostream>
#include <map>

#include <CLI/CLI.hpp>

#include "client/cli/commands.h"
#include "client/cli/text.h"
#include "common/files/array.h"

namespace gemmd::cli {
namespace {

enum ExitStatus : uint8_t { kSuccess, kFailed, kBadInput, kUnreachable };

constexpr const char* kOperandHelp = "FILE.npy, FILE.safetensors[:TENSOR], or @NAME on the server";

// Parses a name from `choices` into `value`.
template <typename Value, typename Choice>
void AddChoice(CLI::App& command, const std::string& flag, Value& value,
               const std::map<std::string, Choice>& choices, const std::string& help) {
  const auto choose = [&value, choices](const std::string& name) { value = choices.at(name); };
  command.add_option_function<std::string>(flag, choose, help)->check(CLI::IsMember(choices));
}

// Empty unless the name promises another format than .npy. Devices have no extension, and the
// random ending that mktemp gives is longer than any format's but one.
std::string CheckOutputName(const std::string& path) {
  constexpr size_t kLongestExtension = 9;
  const std::string extension = CLI::detail::to_lower(std::filesystem::path(path).extension());
  const bool names_a_format = extension == ".safetensors" ||
                              (extension.size() > 1 && extension.size() <= kLongestExtension);
  if (!names_a_format || extension == ".npy") return "";
  return "gemmctl writes only .npy files, not " + extension + "; for text, leave out -o";
}

// Seconds, or a number with a unit.
CLI::Validator AsSeconds() {
  const std::map<std::string, double> units = {
      {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
  return CLI::AsNumberWithUnit(units).description("");
}

// Adds the help of the option that an error is about, which shows the form that it takes.
std::string Explain(const CLI::App* app, const CLI::Error& error) {
  const std::string message = error.what();
  std::vector<const CLI::App*> commands = {app};
  for (const CLI::App* command : app->get_subcommands()) commands.push_back(command);
  std::string help = "Run with --help for more information.";
  for (const CLI::App* command : commands) {
    for (const CLI::Option* option : command->get_options()) {
      const std::string name = option->get_name();
      if (message.starts_with(name + ":") || message.find(name + " = ") != std::string::npos) {
        help = "  " + name + "  " + option->get_description();
      }
    }
  }
  return "gemmctl: " + Printable(message) + "\n" + help + "\n";
}

void AddOutput(CLI::App& command, std::string& path) {
  command.add_option("-o,--output", path, "Write a .npy file instead of printing")
      ->type_name("FILE")
      ->check(CheckOutputName);
}

// Adds a command that calls run(arguments), and returns it with those arguments.
template <typename Arguments, typename Run>
std::pair<CLI::App&, Arguments&> AddCommand(CLI::App& app, const std::string& name,
                                            const std::string& help, const std::string& examples,
                                            const Run& run) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App& command = *app.add_subcommand(name, help);
  command.footer("Examples:\n" + examples)->callback([arguments, run] { run(*arguments); });
  return {command, *arguments};
}

void AddMatmul(CLI::App& app, Session& session) {
  auto [command, arguments] = AddCommand<MatmulArguments>(
      app, "matmul", "Multiply two matrices, vectors or batches",
      "  gemmctl matmul a.npy b.npy\n"
      "  gemmctl matmul x.npy model.safetensors:fc.weight --transpose-b -o y.npy\n"
      "  gemmctl matmul x.npy @weights",
      std::bind_front(Matmul, std::ref(session)));
  command.add_option("A", arguments.a, kOperandHelp)->required();
  command.add_option("B", arguments.b, kOperandHelp)->required();
  AddOutput(command, arguments.output);
  command.add_flag("--transpose-a", arguments.transpose_a, "Use the transpose of A");
  command.add_flag("--transpose-b", arguments.transpose_b, "Use the transpose of B");
  const std::map<std::string, Precision> precisions = {
      {"full", Precision::kFull}, {"tf32", Precision::kTf32}, {"split", Precision::kSplit}};
  AddChoice(
      command, "--precision", arguments.precision, precisions,
      "How FP32 may use tensor cores: rounded (tf32), or split with no loss; full by default");
  std::map<std::string, DataType> types;
  using enum DataType;
  for (const DataType type : {kF64, kF32, kF16, kBF16, kI32, kI64, kC64, kC128}) {
    types.emplace(NameOf(type), type);
  }
  AddChoice(command, "--type", arguments.type, types, "The result's type");
}

void AddSwizzle(CLI::App& app, Session& session) {
  auto [command, arguments] = AddCommand<SwizzleArguments>(
      app, "swizzle", "Rearrange one-byte scales into the tensor cores' layout, or back",
      "  gemmctl swizzle scales.npy --shape 200,160 -o swizzled.npy\n"
      "  gemmctl swizzle swizzled.npy --shape 200,160 --undo",
      std::bind_front(Swizzle, std::ref(session)));
  command.add_option("SCALES", arguments.scales, kOperandHelp)->required();
  command
      .add_option("--shape", arguments.shape,
                  "ROWS,COLS of the data that the scales belong to, such as 200,160")
      ->required()
      ->delimiter(',')
      ->expected(2)
      ->allow_extra_args(false);
  const std::map<std::string, Recipe> recipes = {
      {"mxfp8", Recipe::kMxfp8}, {"mxfp4", Recipe::kMxfp4}, {"nvfp4", Recipe::kNvfp4}};
  AddChoice(command, "--recipe", arguments.recipe, recipes, "The format; mxfp8 by default");
  command.add_flag("--columnwise", arguments.columnwise, "The blocks run down the columns");
  command.add_flag("--undo", arguments.undo, "From swizzled scales to compact ones");
  AddOutput(command, arguments.output);
}

void AddBufferCommands(CLI::App& app, Session& session) {
  struct NameAndFile {
    std::string name;
    std::string file;
    bool writable = false;
  };
  auto [put, source] = AddCommand<NameAndFile>(
      app, "put", "Upload a matrix under a name, replacing any that had it",
      "  gemmctl put weights model.safetensors:fc.weight",
      [&](const NameAndFile& given) { Put(session, given.name, given.file, given.writable); });
  put.add_option("NAME", source.name, "The name to publish")->required();
  put.add_option("FILE", source.file, "FILE.npy or FILE.safetensors[:TENSOR]")->required();
  put.add_flag("--writable", source.writable, "Let the tenant's clients write it");

  auto [get, target] = AddCommand<NameAndFile>(
      app, "get", "Print or download a named matrix", "  gemmctl get weights -o weights.npy",
      [&](const NameAndFile& given) { Get(session, given.name, given.file); });
  get.add_option("NAME", target.name, "The published name")->required();
  AddOutput(get, target.file);

  auto [list, prefix] = AddCommand<std::string>(app, "ls", "List buffers", "  gemmctl ls layer0.",
                                                std::bind_front(List, std::ref(session)));
  list.add_option("PREFIX", prefix, "Only the names that start with it");

  struct Names {
    std::vector<std::string> names;
    bool by_id = false;
  };
  auto [remove, doomed] =
      AddCommand<Names>(app, "rm", "Delete buffers", "  gemmctl rm weights bias",
                        [&](const Names& given) { Remove(session, given.names, given.by_id); });
  remove.add_option("NAME", doomed.names, "Published names")->required();
  remove.add_flag("--id", doomed.by_id, "The arguments are ids, as `ls` shows them");
}

void AddLoad(CLI::App& app, Session& session) {
  auto [command, arguments] = AddCommand<LoadArguments>(
      app, "load", "Send checked BF16 products, and report throughput and latency",
      "  gemmctl load --workload rows --clients 8 --concurrency 128\n"
      "  gemmctl load --rate 20000 --timeout 0.1 --seconds 10",
      std::bind_front(Load, std::ref(session)));
  command.add_option("--workload", arguments.workload,
                     "tiny (64^3, the default), rows (1 row against resident 8192 x 8192 weights), "
                     "large (4096^3 from this host) or resident (8192^3 on the server)");
  command
      .add_option("--shape", arguments.shape,
                  "M,N,K in place of the workload's, such as 16,512,512")
      ->delimiter(',')
      ->expected(3)
      ->check(CLI::Range(1, 1 << 16));
  command.add_option("--clients", arguments.clients, "Clients, each with its own connections")
      ->check(CLI::Range(1, 64))
      ->capture_default_str();
  command.add_option("--concurrency", arguments.concurrency, "Calls in flight for each client")
      ->check(CLI::Range(1, 4096));
  auto* rate = command.add_option("--rate", arguments.rate, "Start this many calls a second")
                   ->check(CLI::Range(0.01, 1e7));
  command.add_flag("--unary", arguments.unary, "Use blocking calls, not the stream")
      ->excludes(rate);
  command
      .add_option("--seconds", arguments.seconds,
                  "How long to keep starting calls, in seconds or as in 500ms or 2m")
      ->transform(AsSeconds())
      ->check(CLI::Range(0.001, 3600.0))
      ->capture_default_str();
}

// The library reads the environment. A token is no option, because any user can see those.
void AddConnectionOptions(CLI::App& app, ClientOptions& options) {
  app.add_option("--server", options.address,
                 "HOST:PORT or unix:PATH, or several with commas; by default $GEMMD_SERVER, then "
                 "127.0.0.1:50051");
  const auto add_file = [&](const std::string& flag, std::string& path, const std::string& help) {
    app.add_option(flag, path, help)->type_name("FILE");
  };
  add_file("--token-file", options.token_file,
           "Holds the token; or $GEMMD_TOKEN_FILE, $GEMMD_TOKEN");
  app.add_flag("--tls,!--no-tls", options.tls, "Use TLS, as the next four imply; or $GEMMD_TLS");
  add_file("--tls-ca", options.tls_ca, "The certificates to trust; or $GEMMD_TLS_CA");
  add_file("--tls-cert", options.tls_cert, "The client's certificate; or $GEMMD_TLS_CERT");
  add_file("--tls-key", options.tls_key, "Its key; or $GEMMD_TLS_KEY");
  app.add_option("--tls-server-name", options.tls_server_name,
                 "What the server's certificate must name; or $GEMMD_TLS_SERVER_NAME");
}

ExitStatus Complain(ExitStatus status, const std::string& message) {
  std::cerr << "gemmctl: " << Printable(message) << '\n';
  return status;
}

ExitStatus Main(int argc, char** argv) {
  Session session;
  CLI::App app("The command-line client of gemmd.", "gemmctl");
  app.require_subcommand(1)->fallthrough()->failure_message(Explain);
  app.get_formatter()->enable_footer_formatting(false);
  app.set_version_flag("--version", GEMMD_VERSION);
  app.footer(
      "Exit status: 0 done, 1 the server refused or failed, 2 bad arguments or files,\n"
      "3 no server answered.");
  AddConnectionOptions(app, session.client_options);
  app.add_option("--timeout", session.timeout_seconds,
                 "How long each call may take, in seconds or as in 500ms or 2m")
      ->transform(AsSeconds())
      ->check(CLI::Range(1e-6, 1e8));
  app.add_flag("--json", session.json, "Print JSON");
  app.add_subcommand("info", "Describe the server")
      ->footer("Examples:\n  gemmctl info --server gpu-host:50051 --json")
      ->callback([&] { Info(session); });
  app.add_subcommand("tenants", "Show who holds memory; for operators")
      ->footer("Examples:\n  gemmctl tenants --token-file operator.token")
      ->callback([&] { ListTenants(session); });
  AddMatmul(app, session);
  AddSwizzle(app, session);
  AddBufferCommands(app, session);
  AddLoad(app, session);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  } catch (const UsageError& error) {
    return Complain(kBadInput, error.what());
  } catch (const files::FileError& error) {
    return Complain(kBadInput, error.what());
  } catch (const Error& error) {
    return Complain(error.code() == ErrorCode::kUnavailable ? kUnreachable : kFailed,
                    std::string(NameOf(error.code())) + ": " + error.what());
  } catch (const std::exception& error) {
    return Complain(kFailed, error.what());
  }
  return std::cout.flush() ? kSuccess : Complain(kFailed, "standard output cannot be written");
}

}  // namespace
}  // namespace gemmd::cli

int main(int argc, char** argv) { return gemmd::cli::Main(argc, argv); }
