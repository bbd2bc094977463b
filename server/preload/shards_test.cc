#include "server/preload/shards.h"

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>

namespace gemmd::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

bool Whole(std::initializer_list<int> numbers, const char* ending = "00002.safetensors") {
  std::set<std::string> paths;
  for (const int number : numbers)
    paths.insert(absl::StrCat("m/model-0000", number, "-of-", ending));
  return CheckShardNumbers(paths).ok();
}

TEST(ShardsTest, NumbersMayStartAtZeroOrOneButHaveNoGap) {
  EXPECT_TRUE(Whole({1, 2}));
  EXPECT_TRUE(Whole({0, 1}));
  EXPECT_TRUE(Whole({0, 1, 2}));
  EXPECT_FALSE(Whole({0, 2}));
  EXPECT_FALSE(Whole({2}));
  EXPECT_FALSE(Whole({1}, "00002.fp16.safetensors"));
  EXPECT_TRUE(Whole({1}, "3/model.safetensors"));  // A folder's name.
}

TEST(ShardsTest, ReadsAnIndexAsPythonAndWindowsWriteIt) {
  const auto index = ParseShardIndex(
      "\xEF\xBB\xBF{\r\n\"metadata\": {\"loss\": NaN},\r\n\"weight_map\": {\"a\": \"x\", \"b\": "
      "\"x\"}}");
  ASSERT_TRUE(index.ok()) << index.status();
  EXPECT_THAT(index->shards, ElementsAre("x"));
  EXPECT_THAT(index->tensors, ElementsAre("a", "b"));
}

TEST(ShardsTest, SaysWhatIsWrongWithAnIndex) {
  for (const auto& [text, cause] :
       {std::pair("{\n\"weight_map\": {", "line 2"), std::pair("[]", "not a JSON object"),
        std::pair("{}", "no weight_map"), std::pair(R"({"weight_map": {"a": 1}})", "no file")}) {
    EXPECT_THAT(ParseShardIndex(text).status().message(), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace gemmd::server
