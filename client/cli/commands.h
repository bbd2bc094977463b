// gemmctl's commands, apart from the parsing of their arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "client/cli/session.h"
#include "gemmd/matrix.h"

namespace gemmd::cli {

// Each throws Error, files::FileError, UsageError or, if it failed otherwise, std::runtime_error.

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct MatmulArguments {
  std::string a;
  std::string b;
  std::string output;
  bool transpose_a = false;
  bool transpose_b = false;
  Precision precision = Precision::kFull;
  std::optional<DataType> type;
};

struct SwizzleArguments {
  std::string scales;
  std::string output;
  std::vector<int64_t> shape;  // Rows and columns of the data.
  Recipe recipe = Recipe::kMxfp8;
  bool columnwise = false;
  bool undo = false;
};

struct LoadArguments {
  std::string workload = "tiny";
  std::vector<int64_t> shape;  // m, n and k, in place of the workload's.
  int clients = 1;
  std::optional<int> concurrency;
  std::optional<double> rate;
  bool unary = false;
  double seconds = 5;
};

void Info(Session& session);
void ListTenants(Session& session);
void Matmul(Session& session, const MatmulArguments& arguments);
void Swizzle(Session& session, const SwizzleArguments& arguments);
void Put(Session& session, const std::string& name, const std::string& file, bool writable);
void Get(Session& session, const std::string& name, const std::string& output);
void List(Session& session, const std::string& prefix);
void Remove(Session& session, const std::vector<std::string>& names, bool by_id);
void Load(Session& session, const LoadArguments& arguments);

}  // namespace gemmd::cli
