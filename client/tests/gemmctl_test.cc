// gemmctl as a user runs it, and the load engine behind it.
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "client/load/workload.h"
#include "client/tests/fixture.h"
#include "common/files/tensor_file.h"

namespace gemmd::test {
namespace {

using Json = nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

class GemmctlTest : public WithServer {
 protected:
  Finished Gemmctl(const std::string& arguments) {
    return scratch.Run("GEMMD_SERVER=" + server().address() + " \"$BIN/gemmctl\" " + arguments);
  }
  Json Succeed(const std::string& arguments) {
    const Finished run = Gemmctl(arguments + " --json");
    EXPECT_EQ(run.status, 0) << run.err;
    return Json::parse(run.out, nullptr, false);
  }
  void ExpectFailure(const std::string& arguments, int status, const std::string& cause) {
    const Finished run = Gemmctl(arguments);
    EXPECT_EQ(run.status, status) << arguments;
    EXPECT_THAT(run.err, HasSubstr(cause));
  }

  template <typename T = float>
  void Save(const std::string& name, const std::vector<int64_t>& shape,
            const std::vector<T>& values, bool column_major = false) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()),
                                 values.size() * sizeof(T));
    files::WriteNpy(scratch / name, {*kDataTypeOf<T>, shape, column_major, bytes});
  }
  template <typename T = float>
  std::vector<T> Load(const std::string& name) {
    const files::Array array = files::ReadArray(scratch / name);
    const auto values = Bytes::Borrow(array.bytes.data(), std::ssize(array.bytes)).As<T>();
    return {values.begin(), values.end()};
  }

  Scratch scratch;
};
GEMMD_ON_BOTH_BACKENDS(GemmctlTest);

TEST_P(GemmctlTest, DescribesTheServer) {
  EXPECT_EQ(Succeed("info")["backend"], GetParam());
  EXPECT_THAT(Gemmctl("info").out, testing::ContainsRegex("max_message_bytes +256.0 MiB"));
}

TEST_P(GemmctlTest, MultipliesWithNumpysShapes) {
  Save("a.npy", {2, 2}, {1, 3, 2, 4}, /*column_major=*/true);
  Save("v.npy", {2}, {5, 6});
  Save("batch.npy", {2, 1, 1, 2}, {1, 0, 0, 1});
  EXPECT_EQ(Gemmctl("matmul a.npy a.npy").out, "f32, 2 x 2\n   7  10\n  15  22\n");
  EXPECT_EQ(Succeed("matmul a.npy v.npy")["values"], Json({17, 39}));
  EXPECT_EQ(Succeed("matmul a.npy v.npy --transpose-a")["values"], Json({23, 34}));
  EXPECT_EQ(Succeed("matmul v.npy v.npy")["values"], 61);
  EXPECT_EQ(Succeed("matmul batch.npy a.npy")["values"], Json::parse("[[[[1,2]]],[[[3,4]]]]"));
}

TEST_P(GemmctlTest, WritesALargeProductToAFile) {
  const Matrix a = SmallIntegers(1000, 600);
  const Matrix b = SmallIntegers(600, 3);
  Save("a.npy", {1000, 600}, Values(a));
  Save("b.npy", {600, 3}, Values(b));
  EXPECT_EQ(Succeed("matmul a.npy b.npy -o d.npy")["shape"], Json({1000, 3}));
  EXPECT_EQ(Load("d.npy"), Product(a, b));
  EXPECT_THAT(Gemmctl("matmul a.npy a.npy --transpose-b").out, HasSubstr("too large to print"));
}

TEST_P(GemmctlTest, PutsListsUsesGetsAndRemovesBf16Weights) {
  const std::string header = R"({"w":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]}})";
  scratch.Write("m.safetensors", static_cast<char>(header.size()) + std::string(7, '\0') + header +
                                     "\xc0\x3f\x40\xc0");
  Save("x.npy", {2}, {2, 1});
  Succeed("put ctl/w m.safetensors:w");
  EXPECT_THAT(Gemmctl("ls ctl/").out, testing::ContainsRegex("ctl/w +bf16 +2 x 1 +4 B"));
  EXPECT_EQ(Succeed("matmul x.npy @ctl/w")["values"], Json::array({0}));
  Succeed("get ctl/w -o w.npy");
  EXPECT_THAT(Load("w.npy"), ElementsAre(1.5, -3));
  ExpectFailure("rm ctl/w ctl/typo", 1, "NOT_FOUND");
  EXPECT_EQ(Succeed("ls ctl/").size(), 1);
  Succeed("rm ctl/w");
  EXPECT_EQ(Succeed("ls ctl/"), Json::array());
}

TEST_P(GemmctlTest, PutsListsAndGetsWritableBooleans) {
  files::WriteNpy(scratch / "m.npy",
                  {DataType::kBool, {2, 2}, /*column_major=*/true, {"\1\1\0\1", 4}});
  EXPECT_EQ(Succeed("put flags/sealed m.npy")["writable"], false);
  EXPECT_EQ(Succeed("put flags/open m.npy --writable")["writable"], true);
  EXPECT_THAT(Gemmctl("ls flags/o").out,
              testing::ContainsRegex("flags/open +bool +2 x 2 +4 B .*\\(writable\\)"));
  EXPECT_THAT(Gemmctl("ls flags/s").out, testing::Not(HasSubstr("writable")));
  EXPECT_EQ(Gemmctl("get flags/sealed").out, "bool, 2 x 2\n  true  false\n  true   true\n");
  EXPECT_EQ(Succeed("get flags/open")["values"].dump(), "[[true,false],[true,true]]");
  Succeed("get flags/open -o back.npy");
  EXPECT_THAT(scratch.Read("back.npy"), HasSubstr("'|b1'"));
  EXPECT_THAT(Load<uint8_t>("back.npy"), ElementsAre(1, 0, 1, 1));
}

TEST_P(GemmctlTest, SwizzlesAndBack) {
  std::vector<uint8_t> compact(128 * 4);
  for (size_t i = 0; i < compact.size(); ++i) compact[i] = i % 251;
  Save("s.npy", {128, 4}, compact);
  Succeed("swizzle --shape 128,64 s.npy --recipe nvfp4 -o t.npy");
  EXPECT_EQ(Load<uint8_t>("t.npy").at(4), compact[32 * 4]);
  Succeed("swizzle t.npy --shape 128,64 --recipe nvfp4 --undo -o u.npy");
  EXPECT_EQ(Load<uint8_t>("u.npy"), compact);
}

TEST_P(GemmctlTest, FailsWithTheCauseAndLeavesTheOutputAlone) {
  Save("a.npy", {2, 3}, {1, 2, 3, 4, 5, 6});
  scratch.Write("cut.npy", scratch.Read("a.npy").substr(0, scratch.Read("a.npy").size() - 1));
  scratch.Write("d.npy", "precious");
  ExpectFailure("matmul a.npy a.npy -o d.npy", 1, "INVALID_ARGUMENT");
  for (const std::string name : {"d.csv", "d.TXT", "d.npy.gz", "d.safetensors"}) {
    ExpectFailure("matmul a.npy a.npy -o " + name, 2, "writes only .npy files");
  }
  ExpectFailure("get w -o w.json", 2, "writes only .npy files");
  ExpectFailure("load --shape 64x64x64", 2, "such as 16,512,512");
  ExpectFailure("info --timeout soon", 2, "as in 500ms");
  Succeed("info --timeout 30000ms");
  ExpectFailure("matmul a.npy cut.npy -o d.npy", 2, "cut.npy: it is truncated");
  ExpectFailure("matmul a.npy 'no\033ne.npy'", 2, "no\\x1bne.npy: No such file");
  ExpectFailure("matmul a.npy", 2, "B is required");
  Restart({});
  server().Stop();
  ExpectFailure("matmul a.npy a.npy -o d.npy", 3, server().address());
  EXPECT_EQ(scratch.Read("d.npy"), "precious");
}

TEST_P(GemmctlTest, GeneratesCheckedLoad) {
  for (const std::string how : {"--clients 2", "--unary --concurrency 2 --workload rows",
                                "--workload resident", "--rate 100"}) {
    const Json report = Succeed("load --shape 8,32,16 --seconds 0.2 " + how);
    EXPECT_GT(report["right"], 0) << how;
    EXPECT_GT(report["latency_seconds"]["p50"], 0) << how;
    if (how == "--rate 100") {
      EXPECT_EQ(report["right"], 20);
    }
  }
  ExpectFailure("load --seconds 0.05 --timeout 0.000001 --rate 100", 1, "calls failed");
}

TEST_P(GemmctlTest, TheLoadCheckNoticesAnotherCallsAnswer) {
  const load::Workload workload({4, 8, 16});
  const Matrix d = client().Run(Gemm{.a = workload.a(1), .b = workload.b()}).d;
  EXPECT_TRUE(workload.IsProduct(1, d.bytes().As<std::byte>()));
  EXPECT_FALSE(workload.IsProduct(2, d.bytes().As<std::byte>()));
}

}  // namespace
}  // namespace gemmd::test
