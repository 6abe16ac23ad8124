#include "server/store/disk/atomic_file.h"

#include <filesystem>

namespace ckptd::server {

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(Files& disk, std::string temporary,
                                                               Leftover leftover,
                                                               Files::Mode mode) {
  // It comes first, since a creation can fail and leave a file all the same.
  std::unique_ptr<AtomicFile> made(new AtomicFile(disk, std::move(temporary), leftover));
  ASSIGN_OR_RETURN(made->file_, disk.Create(made->temporary_, mode));
  return made;
}

AtomicFile::~AtomicFile() {
  if (!renamed_ && leftover_ == Leftover::kRemove) disk_.Remove(temporary_).IgnoreError();
}

absl::Status AtomicFile::Sync() {
  if (!synced_) synced_ = file_->Sync();
  return *synced_;
}

absl::Status AtomicFile::Rename(const std::string& path) {
  RETURN_IF_ERROR(Sync());
  RETURN_IF_ERROR(disk_.Rename(temporary_, path));
  renamed_ = true;
  return absl::OkStatus();
}

absl::Status AtomicFile::Publish(const std::string& path) {
  RETURN_IF_ERROR(Rename(path));
  return disk_.SyncDirectory(std::filesystem::path(path).parent_path());
}

absl::Status ReplaceFile(Files& disk, const std::string& path, absl::string_view text) {
  const std::string temporary = path + ".new";
  RETURN_IF_ERROR(disk.Remove(temporary));
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(disk, temporary));
  RETURN_IF_ERROR(WriteString(*file->file(), 0, text));
  return file->Publish(path);
}

}  // namespace ckptd::server
