#include <unistd.h>

#include <filesystem>
#include <fstream>

#include <gmock/gmock.h>

#include "common/files/npy.h"
#include "common/files/safetensors.h"
#include "common/files/tensor_file.h"

namespace gemmd::files {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string Npy(const std::string& header, const std::string& data, char version = 1) {
  return std::string(kNpyMagic) + version + '\0' + static_cast<char>(header.size()) +
         std::string(version == 1 ? 1 : 3, '\0') + header + data;
}

std::string Npy(const std::string& descr, const std::string& order, const std::string& shape,
                const std::string& data) {
  return Npy("{'descr': '" + descr + "', 'fortran_order': " + order + ", 'shape': " + shape + ", }",
             data);
}

std::string Safetensors(const std::string& header, const std::string& data) {
  return static_cast<char>(header.size()) + std::string(7, '\0') + header + data;
}

auto IsRefusedWith(const std::string& cause) {
  return testing::ThrowsMessage<FileError>(HasSubstr(cause));
}

TEST(NpyTest, ReadsEveryVersionAndSpellingOfTheHeader) {
  for (const char version : {1, 2, 3}) {
    const std::string file =
        Npy("{\"shape\":(1L,2L),\"fortran_order\":True,\"descr\":\"=i2\"}\n", "abcd", version);
    const Array array = ParseNpy(file);
    EXPECT_EQ(array.type, DataType::kI16);
    EXPECT_THAT(array.shape, ElementsAre(1, 2));
    EXPECT_TRUE(array.column_major);
    EXPECT_EQ(array.bytes, "abcd");
  }
}

TEST(NpyTest, SwapsEachPartOfABigEndianNumber) {
  EXPECT_EQ(ParseNpy(Npy(">f8", "False", "()", "abcdefgh")).bytes, "hgfedcba");
  EXPECT_EQ(ParseNpy(Npy(">c8", "False", "(1,)", "abcdefgh")).bytes, "dcbahgfe");
}

TEST(NpyTest, ReordersAFortranArrayOfThreeAxes) {
  const Array array = ParseNpy(Npy("|u1", "True", "(2, 3, 2)", "agciekbhdjfl"));
  EXPECT_FALSE(array.column_major);
  EXPECT_EQ(array.bytes, "abcdefghijkl");
}

TEST(NpyTest, NamesWhatIsWrong) {
  const std::pair<std::string, std::string> cases[] = {
      {Npy("<f4", "False", "(2,)", "1234567"), "needs 8 bytes but only 7"},
      {Npy("<f4", "False", "(1,)", "12345"), "1 bytes after"},
      {Npy("<U3", "False", "(1,)", ""), "'<U3' is not supported"},
      {Npy("<f4", "False", "(4294967296, 4294967296)", ""), "impossible extent"},
      {Npy("<f4", "False", "(-1,)", ""), "impossible extent"},
      {Npy("<f4", "False", "(1 1)", "1234"), "malformed"},
      {Npy("{'descr': [('x', '<f4')]}", ""), "records"},
      {Npy("{'descr': '<f4'}", ""), "malformed"},
      {Npy("{}", "", 4), "version 4"}};
  for (const auto& [file, cause] : cases)
    EXPECT_THAT([&] { ParseNpy(file); }, IsRefusedWith(cause));
}

TEST(SafetensorsTest, ChoosesATensorAmongOthersThatItCannotRead) {
  const std::string file =
      Safetensors(R"({"__metadata__":{},"mask":{"dtype":"F6","shape":[1],"data_offsets":[0,1]},)"
                  R"("w":{"dtype":"BF16","shape":[1,2],"data_offsets":[1,5]}})",
                  "xabcd");
  const Array array = ParseSafetensors(file, "w");
  EXPECT_EQ(array.type, DataType::kBF16);
  EXPECT_THAT(array.shape, ElementsAre(1, 2));
  EXPECT_EQ(array.bytes, "abcd");
  EXPECT_THAT([&] { ParseSafetensors(file, ""); }, IsRefusedWith("mask, w"));
  EXPECT_THAT([&] { ParseSafetensors(file, "mask"); }, IsRefusedWith("'F6'"));
}

TEST(SafetensorsTest, RefusesTensorsThatDoNotMatchTheirBytes) {
  for (const std::string tensor :
       {R"({"dtype":"U8","shape":[2],"data_offsets":[0,3]})",
        R"({"dtype":"U8","shape":[2],"data_offsets":[-1,1]})",
        R"({"dtype":"U8","shape":[2],"data_offsets":[18446744073709551615,1]})",
        R"({"dtype":"U8","shape":"2","data_offsets":[0,2]})", R"({"dtype":8})", "[]"}) {
    EXPECT_THAT([&] { ParseSafetensors(Safetensors("{\"t\":" + tensor + "}", "abc"), ""); },
                IsRefusedWith("malformed"));
  }
}

TEST(TensorFileTest, BooleansAreZeroOrOne) {
  const std::string header = R"({"t":{"dtype":"BOOL","shape":[2],"data_offsets":[0,2]}})";
  const std::string bytes = {1, 0};
  EXPECT_EQ(ParseNpy(Npy("|b1", "False", "(2,)", bytes)).type, DataType::kBool);
  EXPECT_EQ(ParseSafetensors(Safetensors(header, bytes), "").type, DataType::kBool);
  EXPECT_THAT(NpyHeader({DataType::kBool, {2}}), HasSubstr("'|b1'"));
  EXPECT_THAT([] { ParseNpy(Npy("|b1", "False", "(2,)", "\1\2")); }, IsRefusedWith("one is 2"));
  EXPECT_THAT([&] { ParseSafetensors(Safetensors(header, "\1\xFF"), ""); },
              IsRefusedWith("one is 255"));
}

TEST(TensorFileTest, EveryTruncationIsRefusedAsOne) {
  const std::string npy = Npy("<i2", "False", "(2,)", "abcd");
  const std::string safetensors =
      Safetensors(R"({"t":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", "ab");
  for (size_t size = 0; size < npy.size(); ++size) {
    EXPECT_THAT([&] { ParseNpy(npy.substr(0, size)); }, IsRefusedWith("truncated"));
  }
  for (size_t size = 0; size < safetensors.size(); ++size) {
    EXPECT_THAT([&] { ParseSafetensors(safetensors.substr(0, size), ""); },
                IsRefusedWith("truncated"));
  }
}

TEST(TensorFileTest, ReplacesAFileThroughALinkAndKeepsItsMode) {
  namespace fs = std::filesystem;
  const fs::path folder = testing::TempDir() + "gemmd-files-" + std::to_string(getpid());
  fs::create_directory(folder);
  std::ofstream(folder / "a:b.npy") << "PK\x03\x04";
  fs::permissions(folder / "a:b.npy", fs::perms::owner_all);
  fs::create_symlink("a:b.npy", folder / "link");
  EXPECT_THAT([&] { ReadArray(folder / "link"); }, IsRefusedWith("link: it is a zip archive"));

  WriteNpy(folder / "link", {DataType::kI16, {2}, false, "abcd"});
  EXPECT_EQ(ReadArray(folder / "a:b.npy").bytes, "abcd");
  EXPECT_EQ(fs::status(folder / "a:b.npy").permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::remove_all(folder), 3);
}

}  // namespace
}  // namespace gemmd::files
