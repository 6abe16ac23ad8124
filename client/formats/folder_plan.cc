#include "client/formats/folder_plan.h"

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr size_t kLongestFileName = 255;
constexpr size_t kLongestPath = 2048;

bool IsPlainPath(const std::string& path) {
  for (const absl::string_view part : absl::StrSplit(path, '/')) {
    if (part.empty() || part == "." || part == ".." || part.size() > kLongestFileName) return false;
    // These tools run the commands that such a folder names, even to draw a shell's prompt.
    if (absl::EqualsIgnoreCase(part, ".git") || absl::EqualsIgnoreCase(part, ".hg")) return false;
  }
  const bool has_controls = Printable(path) != HideTokens(path);
  return path.size() <= kLongestPath && !has_controls;
}

std::string Escape(const std::string& name) {
  std::string escaped = "_";
  for (const char c : name) {
    if (escaped.size() > kLongestFileName - 32) break;
    const bool plain = absl::ascii_isalnum(c) || absl::StrContains("._-", c);
    escaped += plain ? std::string(1, c) : absl::StrFormat("%%%02X", c);
  }
  return escaped;
}

std::string FolderOfRank(std::optional<int> rank) {
  return rank ? absl::StrCat("rank-", *rank, "/") : "";
}

class Planner {
 public:
  FolderPlan Finish() { return std::move(plan_); }

  // Returns the file's path.
  std::string AddSafetensors(const LaidOutFile& laid_out, std::optional<int> rank) {
    const Safetensors& content = laid_out.content;
    FolderPlan::File& file = Add(FolderOfRank(rank), laid_out.path, content.file_size());
    file.preamble = content.Preamble();
    for (const TensorInFile& tensor : content.tensors) {
      Item item = ItemOf(laid_out, tensor);
      item.rank = rank;
      file.items.emplace_back(std::move(item), content.data_start() + tensor.begin);
    }
    return file.path;
  }

  void AddBlob(const Item& blob) {
    const std::string name(absl::StripPrefix(blob.name, kDisplacedFiles));
    Add(FolderOfRank(blob.rank), name, blob.bytes).items.emplace_back(blob, 0);
  }

  void AddTensors(const std::vector<const Item*>& tensors, std::optional<int> rank,
                  uint64_t largest_file) {
    const std::vector<std::vector<TensorInFile>> shards = Split(tensors, largest_file);
    nlohmann::json weights;
    uint64_t total = 0;
    for (size_t i = 0; i < shards.size(); ++i) {
      const std::string path = AddSafetensors(
          {.path = shards.size() == 1
                       ? "model.safetensors"
                       : absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, shards.size()),
           .content = Safetensors::Arrange(shards[i])},
          rank);
      for (const TensorInFile& tensor : shards[i]) {
        weights[tensor.name] = path.substr(path.rfind('/') + 1);
        total += tensor.end;
      }
    }
    if (shards.size() == 1) return;
    std::string index =
        nlohmann::json({{"metadata", {{"total_size", total}}}, {"weight_map", weights}}).dump(2) +
        "\n";
    FolderPlan::File& file = Add(FolderOfRank(rank), "model.safetensors.index.json", index.size());
    file.preamble = std::move(index);
  }

 private:
  static std::vector<std::vector<TensorInFile>> Split(const std::vector<const Item*>& tensors,
                                                      uint64_t largest_file) {
    std::vector<std::vector<TensorInFile>> shards;
    uint64_t bytes = 0;
    uint64_t header = 0;
    for (const Item* tensor : tensors) {
      // JSON spends at most 6 bytes on a byte of a name, and 21 on a number.
      const uint64_t entry = 6 * tensor->name.size() + 21 * tensor->shape.size() + 128;
      if (shards.empty() || bytes + tensor->bytes > largest_file ||
          header + entry > Safetensors::kMaxHeaderBytes) {
        shards.emplace_back();
        bytes = header = 0;
      }
      shards.back().push_back({tensor->name, tensor->dtype, tensor->shape, 0, tensor->bytes});
      bytes += tensor->bytes;
      header += entry;
    }
    return shards;
  }

  // Free if it is neither a file nor a folder yet, and no folder on the way to it is a file.
  bool IsFree(const std::string& path) const {
    for (size_t slash = path.find('/'); slash != std::string::npos;
         slash = path.find('/', slash + 1)) {
      if (paths_.contains(path.substr(0, slash))) return false;
    }
    const auto inside = paths_.lower_bound(path + "/");
    return !paths_.contains(path) && (inside == paths_.end() || !inside->starts_with(path + "/"));
  }

  FolderPlan::File& Add(const std::string& folder, const std::string& name, uint64_t size) {
    std::string path = folder + name;
    const bool reserved = (path + "/").starts_with(kReservedFolder);
    if (!IsPlainPath(path) || reserved || !IsFree(path)) {
      const std::string escaped = Escape(path);
      path = escaped;
      while (!IsFree(path)) path = absl::StrCat("_", ++clashes_, escaped);
      plan_.notes.push_back(absl::StrCat(Quote(folder + name), " was written as ", Quote(path)));
    }
    paths_.insert(path);
    return plan_.files.emplace_back(FolderPlan::File{.path = std::move(path), .size = size});
  }

  FolderPlan plan_;
  std::set<std::string> paths_;
  uint64_t clashes_ = 0;
};

}  // namespace

FolderPlan PlanFolder(const std::vector<Item>& items, const std::vector<LaidOutFile>& layout,
                      uint64_t largest_file) {
  Planner planner;
  for (const LaidOutFile& file : layout) planner.AddSafetensors(file, std::nullopt);

  std::map<std::optional<int>, std::vector<const Item*>> tensors;
  std::vector<const Item*> files;
  for (const Item& item : items) {
    if (item.blob && item.name.starts_with(kTreeBlobs)) continue;
    // No safetensors file can hold a tensor of that name, so it gets a raw file of its own.
    const bool raw = item.blob || item.name == Safetensors::kMetadataKey;
    (raw ? files : tensors[item.rank]).push_back(&item);
  }
  for (const auto& [rank, list] : tensors) planner.AddTensors(list, rank, largest_file);
  for (const Item* item : files) planner.AddBlob(*item);
  return planner.Finish();
}

}  // namespace ckptd::client
