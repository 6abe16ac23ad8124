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
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "client/formats/file_bytes.h"
#include "client/formats/file_names.h"
#include "client/formats/model_index.h"
#include "client/formats/pulled_folder.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;

using Files = std::map<std::string, std::shared_ptr<FileBytes>>;  // By path within the folder.
// The tensors that count in each file of one model. None given: all of them.
using Selection = std::map<std::string, std::optional<std::set<std::string>>>;

constexpr char kImportAdvice[] =
    "; to store PyTorch's own files or a DCP folder, run python -m ckptd import PATH URL";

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
  explicit FolderReader(ModelFiles found)
      : root_(std::move(found.root)),
        files_(std::move(found.files)),
        is_folder_(found.is_folder),
        model_{.notes = std::move(found.notes)} {}

  absl::StatusOr<Model> Read(const fs::path& path) {
    for (const auto& [name, file] : files_) model_.owners.push_back(file);
    const std::string name = path.filename().string();
    if (!is_folder_ && HasWeightsEnding(name) &&
        !Safetensors::FromFile(files_[name]->text()).ok()) {
      return Error(Code::kInvalidArgument, Named(name), " is no safetensors file", kImportAdvice);
    }
    RETURN_IF_ERROR(is_folder_ ? AddModels() : AddModel(name, {{name, std::nullopt}}));
    if (layout_.empty()) {
      return Error(Code::kInvalidArgument, Quote(path.string()), " holds no safetensors file",
                   kImportAdvice);
    }
    AddOtherFiles();
    const auto layout = std::make_shared<std::string>(EncodeLayout(layout_));
    RETURN_IF_ERROR(CheckLayoutSize(layout->size()));
    AddBlob(kLayoutBlob, std::as_writable_bytes(std::span(*layout)));
    model_.owners.push_back(layout);
    return std::move(model_);
  }

 private:
  std::string Named(const std::string& path) const { return Quote((root_ / path).string()); }

  // A folder with an index has the models that its indexes list. In any other, each file is one.
  absl::Status AddModels() {
    std::vector<std::pair<std::string, Selection>> models;
    std::set<std::string> indexed;               // Folders and files.
    std::map<std::string, absl::Status> absent;  // Indexes that have none of their files.
    std::set<std::string> stale;                 // Indexes, and what is left of their files.
    for (const auto& [path, file] : files_) {
      if (!IsIndex(path)) continue;
      const auto is_there = [&](const std::string& shard) { return files_.contains(shard); };
      absl::StatusOr<ModelIndex> index = ReadModelIndex(path, file->text(), is_there);
      if (!index.ok()) return Annotate(index.status(), Named(path));
      // transformers loads that file first. Writing it removes older shards, but not their index.
      if (const std::string whole = UnshardedFile(path);
          index->missing && is_there(whole) && !index->tensors.contains(whole)) {
        stale.insert(path);
        for (const auto& [shard, names] : index->tensors) stale.insert(shard);
        continue;
      }
      if (index->missing) {
        absent[path] = Error(Code::kInvalidArgument, Named(path), " lists ", Quote(*index->missing),
                             ", which is missing from the folder");
        if (!index->tensors.empty()) return absent[path];
        continue;
      }
      indexed.insert(FolderOf(path));
      Selection& selection = models.emplace_back(path, Selection()).second;
      for (auto& [shard, names] : index->tensors) {
        indexed.insert(shard);
        selection[shard] = std::move(names);
      }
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
      if (indexed.contains(path) || !(IsSafetensors(path) || stale.contains(path))) continue;
      if (stale.contains(path)) {
        model_.notes.push_back(Quote(path) + " is of an older save, and is stored as a plain file");
      } else if (indexed.contains(FolderOf(path))) {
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
        model_.entries.push_back({ItemOf(file, tensor), data + tensor.begin});
        const std::string& name = model_.entries.back().item.name;
        if (const absl::Status valid = CheckEntryName(name); !valid.ok()) {
          return Annotate(valid, absl::StrCat(Named(file.path), ": the tensor ", Quote(name)));
        }
        names_.insert(name);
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
    model_.entries.push_back(
        {{.name = std::move(name), .blob = true, .bytes = bytes.size()}, bytes.data()});
  }

  fs::path root_;
  Files files_;
  const bool is_folder_;
  std::set<std::string> laid_out_;
  std::set<std::string> names_;
  std::vector<LaidOutFile> layout_;
  Model model_;
};

}  // namespace

absl::StatusOr<Model> ReadModel(const fs::path& path, OutsideFiles outside) {
  ASSIGN_OR_RETURN(ModelFiles found, OpenModelFiles(path, outside));
  if (found.files.contains(kPulledRecord)) return ReadPulledFolder(std::move(found));
  return FolderReader(std::move(found)).Read(path);
}

}  // namespace ckptd::client
