#include "server/base/lru_cache.h"

#include <gtest/gtest.h>

namespace gemmd::server {
namespace {

std::string KeysIn(LruCache<int>& cache) {
  std::string keys;
  for (const char* key : {"a", "b", "c", "d"}) keys += cache.Find(key) ? key : "";
  return keys;
}

TEST(LruCacheTest, DropsTheLeastRecentlyUsedToKeepBothLimits) {
  LruCache<int> cache(/*most_entries=*/3, /*most_bytes=*/100);
  const auto value = std::make_shared<int>();
  for (const char* key : {"a", "b", "c", "c"}) ASSERT_TRUE(cache.Insert(key, value, 9));
  cache.Find("a");
  cache.Insert("d", value, 9);
  EXPECT_EQ(KeysIn(cache), "acd");
  cache.Insert("b", value, 89);
  EXPECT_EQ(KeysIn(cache), "bd");
  EXPECT_EQ(cache.usage().bytes, 100);
  EXPECT_EQ(cache.usage().evictions, 3);

  EXPECT_FALSE(cache.Insert("a", value, 100));
  EXPECT_EQ(KeysIn(cache), "bd");
}

}  // namespace
}  // namespace gemmd::server
