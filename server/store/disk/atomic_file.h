// Writing a file so that a crash leaves it whole or not at all:
//
//  1. Write it under a temporary name in its directory.
//  2. Sync it.
//  3. Rename it, which replaces any file of that name.
//  4. Sync the directory.
#ifndef CKPTD_SERVER_STORE_DISK_ATOMIC_FILE_H_
#define CKPTD_SERVER_STORE_DISK_ATOMIC_FILE_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "common/status.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Not thread-safe.
class AtomicFile {
 public:
  // What the destructor does with a file that was never renamed.
  enum class Leftover { kRemove, kKeep };

  // Step 1. Fails if the name exists. That file is then a leftover too, so no other may use the
  // name.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(
      Files& disk, std::string temporary, Leftover leftover = Leftover::kRemove,
      Files::Mode mode = Files::Mode::kBuffered);

  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  const std::shared_ptr<File>& file() const { return file_; }
  const std::string& temporary() const { return temporary_; }

  // Step 2, for a caller that would rather not hold a lock through it. Write nothing afterwards.
  absl::Status Sync();
  // Steps 2 and 3, for a caller that syncs the directory once for many.
  absl::Status Rename(const std::string& path);
  // The steps that are left.
  absl::Status Publish(const std::string& path);
  // If so and Publish has failed, a restart may find the old file or the new one.
  bool renamed() const { return renamed_; }

 private:
  AtomicFile(Files& disk, std::string temporary, Leftover leftover)
      : disk_(disk), temporary_(std::move(temporary)), leftover_(leftover) {}

  Files& disk_;
  const std::string temporary_;
  const Leftover leftover_;
  std::shared_ptr<File> file_;
  std::optional<absl::Status> synced_;  // A failed sync must never be tried again.
  bool renamed_ = false;
};

// By way of PATH.new.
absl::Status ReplaceFile(Files& disk, const std::string& path, absl::string_view text);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_ATOMIC_FILE_H_
