#include "client/formats/new_folder.h"

#include <fcntl.h>
#include <unistd.h>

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

absl::Status Failed(const std::error_code& error, absl::string_view verb, const fs::path& path) {
  return ErrnoError(error.value(), absl::StrCat("cannot ", verb, " ", Quote(path.string())));
}

}  // namespace

absl::StatusOr<std::unique_ptr<NewFolder>> NewFolder::Create(const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error) && !(fs::is_directory(path, error) && fs::is_empty(path, error))) {
    return Error(Code::kInvalidArgument, Quote(path.string()),
                 " exists and is not an empty folder");
  }
  std::unique_ptr<NewFolder> folder(new NewFolder());
  folder->path_ = path;
  for (fs::path at = path; at.has_relative_path() && !fs::exists(fs::symlink_status(at, error));
       at = at.parent_path()) {
    folder->made_.push_back(at);
  }
  fs::create_directories(path, error);
  const fs::path partial = path / (".partial-" + Id::Random().Hex());
  if (!error) fs::create_directory(partial, error);
  if (error) return Failed(error, "write to", path);
  folder->partial_ = partial;
  return folder;
}

NewFolder::~NewFolder() {
  files_.clear();
  std::error_code ignored;
  if (!partial_.empty()) fs::remove_all(partial_, ignored);
  for (const fs::path& made : made_) fs::remove(made, ignored);
}

absl::StatusOr<std::span<std::byte>> NewFolder::Add(const std::string& name, uint64_t size) {
  const fs::path path = partial_ / name;
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return Failed(error, "create", path.parent_path());
  for (fs::path up = fs::path(name).parent_path(); !up.empty(); up = up.parent_path()) {
    folders_.insert(path_ / up);
  }
  top_names_.insert(*fs::path(name).begin());
  ASSIGN_OR_RETURN(files_.emplace_back(), FileBytes::Create(path, size));
  return files_.back()->bytes();
}

absl::Status NewFolder::Publish() {
  for (const std::shared_ptr<FileBytes>& file : files_) RETURN_IF_ERROR(file->Flush());
  for (const fs::path& name : top_names_) {
    std::error_code error;
    fs::rename(partial_ / name, path_ / name, error);
    if (error) return Failed(error, "create", path_ / name);
  }
  folders_.insert(path_);
  for (const fs::path& made : made_) folders_.insert(fs::absolute(made).parent_path());
  for (const fs::path& folder : folders_) {
    // One that may not be read cannot be synced either.
    const Fd fd(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (fd.valid() && fsync(fd.get()) != 0 && errno != EINVAL) {
      return Failed({errno, std::system_category()}, "sync", folder);
    }
  }
  made_.clear();
  return absl::OkStatus();
}

}  // namespace ckptd::client
