#include "client/blas/agent.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include <climits>

namespace gemmd::blas {
namespace {

using files::Descriptor;

std::string FindProgram() {
  Dl_info self = {};
  char path[PATH_MAX] = {};
  if (dladdr(reinterpret_cast<void*>(&FindProgram), &self) == 0 ||
      realpath(self.dli_fname, path) == nullptr) {
    return "";
  }
  return std::string(path, std::strrchr(path, '/')) + "/../bin/gemmd-blas-agent";
}

// Found at load, before the program can change its folder, and kept through its exit.
const std::string& program = *new std::string(FindProgram());

// A program that has closed a standard stream must not find our file in its place.
Descriptor AboveStandardStreams(int file) {
  const Descriptor original(file);
  return Descriptor(fcntl(file, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
}

// The agent finds its libraries by itself, and the program's would only be in the way.
std::vector<char*> EnvironmentWithoutLoaderSettings() {
  std::vector<char*> kept;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_")) kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

Task TaskOf(const Product& p) {
  Task task = {p.type, p.transa, p.transb, ScalarAt(p.type, p.alpha), ScalarAt(p.type, p.beta)};
  const auto stored = [](int64_t offset, char trans, int64_t rows, int64_t cols) {
    return trans == 'N' ? Place{offset, rows, cols} : Place{offset, cols, rows};
  };
  task.a = stored(0, p.transa, p.m, p.k);
  task.b = stored(task.EndOf(task.a), p.transb, p.k, p.n);
  task.c = stored(task.EndOf(task.b), 'N', p.m, p.n);
  return task;
}

// What lies between the program's columns is neither read nor written.
void CopyColumns(DataType type, const Place& shape, const void* from, int64_t from_ld, void* to,
                 int64_t to_ld) {
  for (int64_t col = 0; col < shape.cols; ++col) {
    std::memcpy(static_cast<std::byte*>(to) + BytesOf(type, col * to_ld),
                static_cast<const std::byte*>(from) + BytesOf(type, col * from_ld),
                BytesOf(type, shape.rows));
  }
}

Answer Failure(Fate fate, const char* doing) {
  Answer answer = {fate};
  std::snprintf(answer.message, sizeof(answer.message), "%s %s: %m", doing, program.c_str());
  return answer;
}

}  // namespace

Agent::Agent() : memfd_(AboveStandardStreams(memfd_create("gemmd-blas", MFD_CLOEXEC))) {}

Answer Agent::Run(const Product& product) {
  const Task task = TaskOf(product);
  if (!link_ && !Start()) return Failure(Fate::kUnreachable, "starting");
  if (!Reserve(task.EndOf(task.c))) return Failure(Fate::kFailed, "sharing memory with");
  const auto pack = [&](const Place& place, const void* matrix, int64_t ld) {
    CopyColumns(task.type, place, matrix, ld, &memory_[place.offset], place.rows);
  };
  pack(task.a, product.a, product.lda);
  pack(task.b, product.b, product.ldb);
  if (task.beta != 0.0) pack(task.c, product.c, product.ldc);
  Answer answer;
  if (!Exchange(task, answer)) return Failure(Fate::kUnreachable, "talking to");
  if (answer.fate == Fate::kDone) {
    CopyColumns(task.type, task.c, &memory_[task.c.offset], task.c.rows, product.c, product.ldc);
  }
  return answer;
}

bool Agent::Start() {
  int ends[2] = {};
  if (!memfd_ || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) return false;
  link_.emplace(AboveStandardStreams(ends[0]));
  const Descriptor theirs = AboveStandardStreams(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, memfd_.get(), STDOUT_FILENO);
  std::string name = "gemmd-blas-agent";
  char* const arguments[] = {name.data(), nullptr};
  pid_t child = 0;
  const int error = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments,
                                EnvironmentWithoutLoaderSettings().data());
  posix_spawn_file_actions_destroy(&actions);
  if (error == 0) TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0));  // It detaches at once.
  errno = error;
  return error == 0;
}

bool Agent::Reserve(int64_t bytes) {
  if (bytes <= kept_bytes()) return true;
  Unmap();
  // Allocating now turns a shortage into an error instead of a signal.
  if (TEMP_FAILURE_RETRY(fallocate(memfd_.get(), 0, 0, bytes)) != 0) return false;
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_.get(), 0);
  if (base == MAP_FAILED) return false;
  memory_ = {static_cast<std::byte*>(base), static_cast<size_t>(bytes)};
  return true;
}

bool Agent::Exchange(const Task& task, Answer& answer) const {
  if (TEMP_FAILURE_RETRY(send(link_->get(), &task, sizeof(task), MSG_NOSIGNAL)) < 0) return false;
  const ssize_t received = TEMP_FAILURE_RETRY(recv(link_->get(), &answer, sizeof(answer), 0));
  if (received == 0) errno = ECONNRESET;
  return received == sizeof(answer);
}

void Agent::Unmap() {
  if (!memory_.empty()) munmap(memory_.data(), memory_.size());
  memory_ = {};
}

}  // namespace gemmd::blas
