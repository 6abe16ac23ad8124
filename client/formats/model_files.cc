#include "client/formats/model_files.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/formats/file_names.h"
#include "client/formats/layout.h"
#include "client/formats/safetensors.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;

// Links between a few folders can make more paths than memory holds.
constexpr int kMaxPathsToFolder = 100;

// A repository in the Hugging Face cache stands for the snapshot that its main branch is at, or
// else for its only one.
absl::StatusOr<fs::path> CurrentSnapshot(const fs::path& folder) {
  const fs::path snapshots = folder / "snapshots";
  if (!fs::is_directory(snapshots)) return folder;
  if (const fs::path main = folder / "refs/main"; fs::is_regular_file(main)) {
    ASSIGN_OR_RETURN(const std::shared_ptr<FileBytes> ref, FileBytes::Open(main));
    const std::string name(absl::StripAsciiWhitespace(DecodeText(ref->text().substr(0, 1024))));
    for (const fs::directory_entry& snapshot : fs::directory_iterator(snapshots)) {
      if (snapshot.path().filename().string() == name) return snapshot.path();
    }
    return Error(Code::kInvalidArgument, Quote(main.string()), " names none of the snapshots in ",
                 Quote(snapshots.string()), "; push the one that you mean");
  }
  if (!fs::is_directory(folder / "blobs")) return folder;
  const std::vector<fs::path> all(fs::directory_iterator(snapshots), {});
  if (all.size() == 1) return all[0];
  return Error(Code::kInvalidArgument, Quote(snapshots.string()), " has ", all.size(),
               " snapshots and no main branch; push the one that you mean");
}

// A repository's blob is in its own folder, or is a link from there to blobs/XX/HASH, where the
// cache keeps what its repositories share. Neither path has links in it.
bool IsBlobOf(const fs::path& repository, const fs::path& file) {
  const fs::path shared = repository.parent_path() / "blobs";
  return file.parent_path() == repository / "blobs" ||
         (file.parent_path().parent_path() == shared &&
          fs::exists(shared / ".huggingface-shared-blobs"));
}

// torch.save writes a zip archive whose first member is NAME/data.pkl.
bool IsTorchArchive(absl::string_view bytes) {
  constexpr size_t kNameLengthAt = 26;
  constexpr size_t kNameAt = 30;
  if (bytes.size() < kNameAt || !absl::StartsWith(bytes, "PK\x03\x04")) return false;
  uint16_t length = 0;
  std::memcpy(&length, &bytes[kNameLengthAt], sizeof(length));
  return absl::EndsWith(bytes.substr(kNameAt, length), "/data.pkl");
}

// After the magic comes a small version number, in four bytes.
bool IsGguf(absl::string_view bytes) {
  return bytes.size() >= 24 && absl::StartsWith(bytes, "GGUF") &&
         bytes.substr(5, 3) == absl::string_view("\0\0\0", 3);
}

// By its name and its content.
absl::StatusOr<bool> HoldsWeights(const fs::path& path) {
  const bool safetensors = IsSafetensors(path);
  if (!(safetensors || HasWeightsEnding(path)) || !fs::is_regular_file(path)) return false;
  ASSIGN_OR_RETURN(const std::shared_ptr<FileBytes> file, FileBytes::Open(path));
  if (!safetensors) return IsTorchArchive(file->text()) || IsGguf(file->text());
  const absl::StatusOr<Safetensors> content = Safetensors::FromFile(file->text());
  return content.ok() && !content->tensors.empty();
}

class FolderWalk {
 public:
  explicit FolderWalk(OutsideFiles outside) : outside_(outside) {}

  absl::StatusOr<ModelFiles> Run(const fs::path& path) {
    found_.is_folder = fs::is_directory(path);
    if (!found_.is_folder) {
      found_.root = path.parent_path();
      RETURN_IF_ERROR(CheckNotBroken(path.filename()));
      RETURN_IF_ERROR(Open(path.filename()));
      return std::move(found_);
    }
    ASSIGN_OR_RETURN(found_.root, CurrentSnapshot(path));
    given_ = fs::canonical(path);
    if (found_.root != path) repositories_.push_back(given_);
    for (fs::path at = given_; at.has_relative_path(); at = at.parent_path()) {
      const fs::path above = at.parent_path();
      if (above.filename() == "snapshots") repositories_.push_back(above.parent_path());
    }
    const fs::path real = fs::canonical(found_.root);
    const absl::Status walked = Walk("", real, MayStore(real) ? "" : Link("", real), {});
    if (refused_.empty()) {
      RETURN_IF_ERROR(walked);
      return std::move(found_);
    }
    return Error(Code::kInvalidArgument, "nothing was stored, since links lead out of ",
                 Quote(path.string()), " to files that are not valid weights: ",
                 ListSome(std::vector(refused_.begin(), refused_.end()), refused_.size()),
                 "; remove the links, or give --follow-links to store those files too");
  }

 private:
  std::string Named(const std::string& path) const { return Quote((found_.root / path).string()); }

  static std::string Link(const std::string& path, const fs::path& real) {
    return absl::StrCat(Quote(path.empty() ? "." : path), " -> ", Quote(real.string()));
  }

  // Whatever it holds. `real` has no links in it.
  bool MayStore(const fs::path& real) const {
    const auto has_it = [&](const fs::path& repository) { return IsBlobOf(repository, real); };
    if (outside_ == OutsideFiles::kAll || std::ranges::any_of(repositories_, has_it)) return true;
    const std::string within = "/" + real.lexically_relative(given_).string() + "/";
    // What a push leaves out may hold credentials, but git-annex keeps the files themselves there.
    const bool left_out =
        within.starts_with("/.cache/huggingface/") ||
        (absl::StrContains(within, "/.git/") && !absl::StrContains(within, "/.git/annex/objects/"));
    return !within.starts_with("/../") && !left_out;
  }

  absl::Status CheckNotBroken(const std::string& path) const {
    const fs::path full = found_.root / path;
    if (!fs::is_symlink(full) || fs::exists(full)) return absl::OkStatus();
    return Error(Code::kInvalidArgument, Named(path), " is a broken symbolic link to ",
                 Quote(fs::read_symlink(full).string()));
  }

  absl::Status Open(const std::string& path) {
    if (!IsUtf8(path) ||
        (path.starts_with(kReservedFolder) && !fs::is_regular_file(found_.root / kPulledRecord))) {
      return Error(Code::kInvalidArgument, Named(path), " cannot be stored: its name is ",
                   IsUtf8(path) ? "reserved" : "not UTF-8");
    }
    ASSIGN_OR_RETURN(found_.files[path], FileBytes::Open(found_.root / path));
    return absl::OkStatus();
  }

  // `link` is the one that led out to this file, or is empty.
  absl::Status OpenOrRefuse(const std::string& path, const std::string& link) {
    if (link.empty()) return Open(path);
    ASSIGN_OR_RETURN(const bool weights, HoldsWeights(found_.root / path));
    if (weights) return Open(path);
    refused_.insert(link);
    return absl::OkStatus();
  }

  // `link` is the one that led out to this folder, or is empty.
  // NOLINTNEXTLINE(misc-no-recursion): no deeper than the longest path.
  absl::Status Walk(const std::string& folder, const fs::path& real_folder, const std::string& link,
                    const std::vector<const fs::path*>& outer) {
    const auto is_this = [&](const fs::path* other) { return *other == real_folder; };
    if (std::ranges::any_of(outer, is_this)) {
      return Error(Code::kInvalidArgument, Named(folder), " links to a folder that contains it");
    }
    if (++paths_to_[real_folder] > kMaxPathsToFolder) {
      return Error(Code::kInvalidArgument, "links lead to ", Quote(real_folder.string()),
                   " in more than ", kMaxPathsToFolder, " ways");
    }
    std::vector<const fs::path*> above = outer;
    above.push_back(&real_folder);
    const std::set<fs::directory_entry> entries(fs::directory_iterator(found_.root / folder), {});
    for (const fs::directory_entry& entry : entries) {
      if (refused_.contains(link)) break;
      const fs::path name = entry.path().filename();
      const std::string path = folder + name.string();
      if (name == ".git" || path == ".cache/huggingface") {
        found_.notes.push_back(Quote(path) + " was left out: it is a tool's own record");
        continue;
      }
      RETURN_IF_ERROR(CheckNotBroken(path));
      const fs::path real = entry.is_symlink() ? fs::canonical(entry) : real_folder / name;
      std::string out;
      if (!MayStore(real)) out = link.empty() ? Link(path, real) : link;
      RETURN_IF_ERROR(entry.is_directory() ? Walk(path + "/", real, out, above)
                                           : OpenOrRefuse(path, out));
    }
    return absl::OkStatus();
  }

  const OutsideFiles outside_;
  fs::path given_;  // The folder that the user named, with no links in its path.
  std::vector<fs::path> repositories_;  // Those in whose snapshots the root lies.
  std::map<fs::path, int> paths_to_;
  std::set<std::string> refused_;  // Links, each with its target.
  ModelFiles found_;
};

}  // namespace

absl::StatusOr<ModelFiles> OpenModelFiles(const fs::path& path, OutsideFiles outside) {
  try {
    return FolderWalk(outside).Run(path);
  } catch (const fs::filesystem_error& error) {
    return ErrnoError(error.code().value(), "cannot read " + Quote(error.path1().string()));
  }
}

}  // namespace ckptd::client
