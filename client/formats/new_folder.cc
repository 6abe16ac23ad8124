#include "client/formats/new_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "common/fd.h"
#include "common/id.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;

std::atomic<const NewFolder*> newest_folder = nullptr;

absl::Status Failed(const std::error_code& error, absl::string_view verb, const fs::path& path) {
  return ErrnoError(error.value(), absl::StrCat("cannot ", verb, " ", Quote(path.string())));
}

}  // namespace

absl::StatusOr<std::unique_ptr<NewFolder>> NewFolder::Create(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error) && !(fs::is_directory(path, error) && fs::is_empty(path, error))) {
    if (error) return Failed(error, "read", path);
    return Error(Code::kInvalidArgument, Quote(path.string()),
                 " exists and is not an empty folder");
  }
  std::unique_ptr<NewFolder> folder(new NewFolder());
  folder->path_ = path;
  folder->partial_ = path / (".partial-" + Id::Random().Hex());
  for (fs::path at = path; at.has_relative_path() && !fs::exists(fs::symlink_status(at, error));
       at = at.parent_path()) {
    folder->made_.push_back(at);
  }
  fs::create_directories(path, error);
  if (!error) fs::create_directory(folder->partial_, error);
  if (error) return Failed(error, "write to", path);
  newest_folder = folder.get();
  return folder;
}

NewFolder::~NewFolder() {
  const NewFolder* self = this;
  newest_folder.compare_exchange_strong(self, nullptr);
  files_.clear();
  Discard();
}

void NewFolder::DiscardUnfinished() {
  if (const NewFolder* folder = newest_folder.exchange(nullptr)) folder->Discard();
}

void NewFolder::Discard() const {
  // What is in a folder sorts after it.
  for (auto at = contents_.rbegin(); at != contents_.rend(); ++at) {
    if (unlink(at->c_str()) != 0) rmdir(at->c_str());
  }
  rmdir(partial_.c_str());
  for (const fs::path& made : made_) rmdir(made.c_str());
}

absl::StatusOr<std::span<std::byte>> NewFolder::Add(const std::string& name, uint64_t size) {
  const fs::path path = partial_ / name;
  contents_.insert(path);
  for (fs::path up = fs::path(name).parent_path(); !up.empty(); up = up.parent_path()) {
    contents_.insert(partial_ / up);
    folders_.insert(path_ / up);
  }
  top_names_.insert(*fs::path(name).begin());
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return Failed(error, "create", path.parent_path());
  ASSIGN_OR_RETURN(files_.emplace_back(), FileBytes::Create(path, size));
  return files_.back()->bytes();
}

absl::Status NewFolder::Publish() {
  for (const std::shared_ptr<FileBytes>& file : files_) RETURN_IF_ERROR(file->Flush());
  for (const fs::path& name : top_names_) {
    const fs::path from = partial_ / name;
    const fs::path to = path_ / name;
    std::error_code error;
    if (fs::exists(fs::symlink_status(to, error))) {
      return Error(Code::kInvalidArgument, Quote(to.string()),
                   " was made by something else meanwhile; use a folder that nothing writes to");
    }
    fs::rename(from, to, error);
    if (error) return Failed(error, "create", to);
    // A later failure removes these under their new names.
    const std::string inside = from.string() + "/";
    contents_.insert(to);
    for (auto at = contents_.upper_bound(from);
         at != contents_.end() && at->native().starts_with(inside); ++at) {
      contents_.insert(to / at->native().substr(inside.size()));
    }
  }
  folders_.insert(path_);
  for (const fs::path& made : made_) folders_.insert(fs::absolute(made).parent_path());
  for (const fs::path& folder : folders_) {
    // One that may not be read cannot be synced either.
    const Fd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd.valid() ? fsync(fd.get()) != 0 && errno != EINVAL : errno != EACCES) {
      return Failed({errno, std::system_category()}, "sync", folder);
    }
  }
  contents_.clear();
  made_.clear();
  return absl::OkStatus();
}

}  // namespace ckptd::client
