// Keeps the store's preloaded buffers equal to a folder of .safetensors files.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "server/backend/backend.h"
#include "server/buffers/buffer_store.h"
#include "server/preload/folder.h"
#include "server/preload/weights.h"

namespace gemmd::server {

// A folder is published whole, in one step, or not at all. So the old weights and those that have
// changed must fit in memory together.
class Preloader {
 public:
  // Uploads through `lane`, so that no call waits behind them. A load ends with CANCELLED soon
  // after `stopping` turns true.
  Preloader(std::string folder, Backend& backend, std::unique_ptr<Lane> lane, BufferStore& store,
            std::function<bool()> stopping)
      : folder_(std::move(folder)),
        backend_(backend),
        lane_(std::move(lane)),
        store_(store),
        stopping_(std::move(stopping)) {}

  // Loads the folder for the first time.
  absl::Status Load();

  // Loads a folder that has changed, once two polls in a row agree on it. A failure is logged,
  // leaves the old weights in place, and is tried again now and then.
  void Poll();

  // Whether the latest folder was refused. The only method that is thread-safe.
  bool failing() const { return failing_; }

 private:
  using Listing = absl::StatusOr<std::vector<FolderFile>>;

  absl::Status Publish(const Listing& files);
  absl::Status CheckZeros(const Weight& weight, std::span<const FolderFile> files) const;
  absl::StatusOr<BufferInfo> Upload(const Weight& weight, std::span<const FolderFile> files);
  absl::Status Write(const BufferInfo& buffer, int64_t offset, std::string bytes);
  absl::Status About(const absl::Status& status) const;

  const std::string folder_;
  Backend& backend_;
  const std::unique_ptr<Lane> lane_;
  BufferStore& store_;
  const std::function<bool()> stopping_;
  absl::flat_hash_map<std::string, BufferInfo> published_;  // By name and source.
  Listing polled_;
  Listing tried_;
  absl::Time retry_at_ = absl::InfiniteFuture();
  std::atomic<bool> failing_ = false;
};

}  // namespace gemmd::server
