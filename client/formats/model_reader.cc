#include "client/formats/model_reader.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/formats/file_bytes.h"
#include "client/formats/json.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;

using Files = std::map<std::string, std::shared_ptr<FileBytes>>;  // By path within the folder.
// The tensors that count in each file of one model. None given: all of them.
using Selection = std::map<std::string, std::optional<std::set<std::string>>>;

std::string LowerName(const std::string& path) {
  return absl::AsciiStrToLower(fs::path(path).filename().string());
}

// macOS leaves a "._" twin beside each file on foreign file systems.
bool IsSafetensors(const std::string& path) {
  return LowerName(path).ends_with(".safetensors") && !LowerName(path).starts_with("._");
}

// Also with a variant in it, as in model.safetensors.index.fp16.json.
bool IsIndex(const std::string& path) {
  const std::string name = LowerName(path);
  return absl::StrContains(name, ".safetensors.index.") && name.ends_with(".json") &&
         !name.starts_with("._");
}

// Empty, or with its final slash.
std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

// A repository in the Hugging Face cache stands for the snapshot that its main branch is at, or
// else for its only one.
absl::StatusOr<fs::path> CurrentSnapshot(const fs::path& folder) {
  const fs::path snapshots = folder / "snapshots";
  if (!fs::is_directory(snapshots)) return folder;
  if (fs::is_regular_file(folder / "refs/main")) {
    ASSIGN_OR_RETURN(const std::shared_ptr<FileBytes> ref, FileBytes::Open(folder / "refs/main"));
    return snapshots / std::string(absl::StripAsciiWhitespace(ref->text()));
  }
  if (!fs::is_directory(folder / "blobs")) return folder;
  const std::vector<fs::path> all(fs::directory_iterator(snapshots), {});
  if (all.size() == 1) return all[0];
  return Error(Code::kInvalidArgument, Quote(snapshots.string()), " has ", all.size(),
               " snapshots and no main branch; push the one that you mean");
}

// A file such as model-00001-of-00003.safetensors needs all its siblings.
absl::Status CheckSiblings(const std::string& path, const Files& files) {
  const size_t of = path.rfind("-of-");
  constexpr size_t kDigits = 5;
  int own = 0;
  int count = 0;
  if (of == std::string::npos || of < kDigits ||
      !absl::SimpleAtoi(path.substr(of - kDigits, kDigits), &own) || own < 0 ||
      !absl::SimpleAtoi(path.substr(of + 4, kDigits), &count)) {
    return absl::OkStatus();
  }
  const auto numbered = [&](int number) {
    return std::string(path).replace(of - kDigits, kDigits, absl::StrFormat("%05d", number));
  };
  // Some count from 0.
  for (int number = 1; number <= count - (files.contains(numbered(0)) ? 1 : 0); ++number) {
    if (files.contains(numbered(number))) continue;
    return Error(Code::kInvalidArgument, Quote(numbered(number)), " is missing from the folder");
  }
  return absl::OkStatus();
}

class FolderReader {
 public:
  absl::StatusOr<Model> Read(const fs::path& path) {
    if (fs::is_directory(path)) {
      ASSIGN_OR_RETURN(root_, CurrentSnapshot(path));
      RETURN_IF_ERROR(Walk("", {}));
      RETURN_IF_ERROR(AddModels());
    } else {
      root_ = path.parent_path();
      const std::string name = path.filename().string();
      RETURN_IF_ERROR(Open(name));
      RETURN_IF_ERROR(AddModel(name, {{name, std::nullopt}}));
    }
    if (layout_.empty()) {
      return Error(Code::kInvalidArgument, Quote(path.string()), " holds no safetensors file");
    }
    AddOtherFiles();
    const auto layout = std::make_shared<std::string>(EncodeLayout(layout_));
    AddBlob(kLayoutBlob, std::as_writable_bytes(std::span(*layout)));
    model_.owners.push_back(layout);
    return std::move(model_);
  }

 private:
  std::string Named(const std::string& path) const { return Quote((root_ / path).string()); }

  absl::Status Open(const std::string& path) {
    const fs::path full = root_ / path;
    if (!IsUtf8(path) || path.starts_with(kReservedFolder)) {
      return Error(Code::kInvalidArgument, Named(path), " cannot be stored: its name is ",
                   IsUtf8(path) ? "reserved" : "not UTF-8");
    }
    if (fs::is_symlink(full) && !fs::exists(full)) {
      return Error(Code::kInvalidArgument, Named(path), " is a broken symbolic link to ",
                   Quote(fs::read_symlink(full).string()));
    }
    ASSIGN_OR_RETURN(files_[path], FileBytes::Open(full));
    model_.owners.push_back(files_[path]);
    return absl::OkStatus();
  }

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than the longest path.
  absl::Status Walk(const std::string& folder, std::set<fs::path> above) {
    if (!above.insert(fs::canonical(root_ / folder)).second) {
      return Error(Code::kInvalidArgument, Named(folder), " links to a folder that contains it");
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(root_ / folder)) {
      const std::string path = folder + entry.path().filename().string();
      if (entry.path().filename() == ".git" || path == ".cache/huggingface") {
        model_.notes.push_back(Quote(path) + " was left out: it is a tool's own record");
      } else {
        RETURN_IF_ERROR(entry.is_directory() ? Walk(path + "/", above) : Open(path));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Selection> ReadIndex(const std::string& path) {
    ASSIGN_OR_RETURN(const Json index, ParseJsonObject(files_[path]->text()));
    const Json& weights = Member(index, "weight_map");
    if (!weights.is_object() || weights.empty()) {
      return absl::InvalidArgumentError("it has no weight_map, or an empty one");
    }
    Selection selection;
    for (const auto& [tensor, file] : weights.items()) {
      const std::string named = file.is_string() ? file.get<std::string>() : "";
      const std::string shard = (fs::path(FolderOf(path)) / named).lexically_normal().string();
      auto& names = selection[shard];
      (names ? *names : names.emplace()).insert(tensor);
    }
    return selection;
  }

  // A folder with an index has the models that its indexes list. In any other, each file is one.
  absl::Status AddModels() {
    std::vector<std::pair<std::string, Selection>> models;
    std::set<std::string> indexed;               // Folders and files.
    std::map<std::string, absl::Status> absent;  // Indexes that have none of their files.
    for (const auto& [path, file] : files_) {
      if (!IsIndex(path)) continue;
      absl::StatusOr<Selection> selection = ReadIndex(path);
      if (!selection.ok()) return Annotate(selection.status(), Named(path));
      const auto here = [&](const auto& shard) { return files_.contains(shard.first); };
      if (const auto gone = std::ranges::find_if_not(*selection, here); gone != selection->end()) {
        absent[path] = Error(Code::kInvalidArgument, Named(path), " lists ", Quote(gone->first),
                             ", which is missing from the folder");
        if (std::ranges::any_of(*selection, here)) return absent[path];
        continue;
      }
      indexed.insert(FolderOf(path));
      for (const auto& [shard, names] : *selection) indexed.insert(shard);
      models.emplace_back(path, *std::move(selection));
    }
    // A download of one variant often has the indexes of the others.
    for (const auto& [path, why] : absent) {
      if (!indexed.contains(FolderOf(path))) return why;
      model_.notes.push_back(Quote(path) + " has none of its files, and is stored as a plain file");
    }
    // A file that several indexes share is laid out once, with what any of them lists.
    for (auto& [path, selection] : models) {
      for (auto& [shard, names] : selection) {
        for (const auto& [other_path, other] : models) {
          if (other_path == path || !other.contains(shard)) continue;
          names->insert(other.at(shard)->begin(), other.at(shard)->end());
        }
      }
    }
    for (const auto& [path, file] : files_) {
      if (!IsSafetensors(path) || indexed.contains(path)) continue;
      if (indexed.contains(FolderOf(path))) {
        model_.notes.push_back(Quote(path) + " is not in the index, and is stored as a plain file");
      } else {
        RETURN_IF_ERROR(CheckSiblings(path, files_));
        models.emplace_back(path, Selection{{path, std::nullopt}});
      }
    }
    // The one that transformers would load has the first claim to the plain names.
    std::ranges::stable_partition(models, [](const auto& model) {
      const std::string name = LowerName(model.first);
      return name == "model.safetensors" || name == "model.safetensors.index.json";
    });
    for (const auto& [path, selection] : models) RETURN_IF_ERROR(AddModel(path, selection));
    return absl::OkStatus();
  }

  absl::StatusOr<LaidOutFile> ReadFile(const std::string& path,
                                       std::optional<std::set<std::string>> listed) {
    LaidOutFile file{.path = path};
    ASSIGN_OR_RETURN(file.content, Safetensors::FromFile(files_[path]->text()));
    if (!listed) return file;
    for (const TensorInFile& tensor : file.content.tensors) {
      if (listed->erase(tensor.name) == 0) file.unlisted.insert(tensor.name);
    }
    if (listed->empty()) return file;
    return Error(Code::kInvalidArgument, "it lacks ", Quote(*listed->begin()),
                 ", which the index puts there");
  }

  // Tensors are named after their folder, or after `path` where that would clash.
  absl::Status AddModel(const std::string& path, const Selection& selection) {
    std::vector<LaidOutFile> files;
    std::string prefix = FolderOf(path);
    for (const auto& [shard, listed] : selection) {
      if (!laid_out_.insert(shard).second) continue;  // Another index has it too.
      absl::StatusOr<LaidOutFile> file = ReadFile(shard, listed);
      if (!file.ok()) return Annotate(file.status(), Named(shard));
      files.push_back(*std::move(file));
    }
    const auto clashes = [&](const LaidOutFile& file) {
      return std::ranges::any_of(file.content.tensors, [&](const TensorInFile& tensor) {
        return names_.contains(prefix + tensor.name) ||
               (prefix + tensor.name).starts_with(kReservedFolder);
      });
    };
    while (std::ranges::any_of(files, clashes)) {
      prefix = prefix == FolderOf(path) ? absl::StrCat(path, "/") : absl::StrCat("_", prefix);
    }
    for (LaidOutFile& file : files) {
      file.prefix = prefix;
      std::byte* data = files_[file.path]->bytes().data() + file.content.data_start();
      for (const TensorInFile& tensor : file.content.tensors) {
        model_.parts.push_back({ItemOf(file, tensor), data + tensor.begin});
        names_.insert(model_.parts.back().item.name);
      }
      layout_.push_back(std::move(file));
    }
    return absl::OkStatus();
  }

  void AddOtherFiles() {
    for (const auto& [path, file] : files_) {
      if (laid_out_.contains(path)) continue;
      AddBlob(names_.contains(path) ? kDisplacedFiles + path : path, file->bytes());
    }
  }

  void AddBlob(std::string name, std::span<std::byte> bytes) {
    model_.parts.push_back(
        {{.name = std::move(name), .blob = true, .bytes = bytes.size()}, bytes.data()});
  }

  fs::path root_;
  Files files_;
  std::set<std::string> laid_out_;
  std::set<std::string> names_;
  std::vector<LaidOutFile> layout_;
  Model model_;
};

}  // namespace

absl::StatusOr<Model> ReadModel(const fs::path& path) {
  try {
    return FolderReader().Read(path);
  } catch (const fs::filesystem_error& error) {
    return ErrnoError(error.code().value(), "cannot read " + Quote(error.path1().string()));
  }
}

}  // namespace ckptd::client
