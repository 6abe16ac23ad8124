// A folder that is filled with files, none of which has its name until all are whole.
#ifndef CKPTD_CLIENT_FORMATS_NEW_FOLDER_H_
#define CKPTD_CLIENT_FORMATS_NEW_FOLDER_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/formats/file_bytes.h"

namespace ckptd::client {

// The files grow in a hidden subfolder. Without Publish, the destructor takes away all it made.
class NewFolder {
 public:
  // The folder must be new or empty.
  static absl::StatusOr<std::unique_ptr<NewFolder>> Create(const std::filesystem::path& path);
  NewFolder(const NewFolder&) = delete;
  NewFolder& operator=(const NewFolder&) = delete;
  ~NewFolder();

  // `name` is a path from a FolderPlan.
  absl::StatusOr<std::span<std::byte>> Add(const std::string& name, uint64_t size);
  // It replaces nothing that has appeared in the folder meanwhile.
  absl::Status Publish();

  // For a process that must end at once: does the destructor's work for the newest folder, if that
  // still lives. It may be called from a signal handler.
  static void DiscardUnfinished();

 private:
  NewFolder() = default;

  // Needs no memory and no descriptor, since a lack of those may be why it is called.
  void Discard() const;

  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::vector<std::filesystem::path> made_;  // The folder and those above it, innermost first.
  std::vector<std::shared_ptr<FileBytes>> files_;
  std::set<std::filesystem::path> contents_;  // The files and folders that it made within path_.
  std::set<std::filesystem::path> top_names_;
  std::set<std::filesystem::path> folders_;  // That get new names, and must be synced.
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_NEW_FOLDER_H_
