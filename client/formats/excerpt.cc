#include "client/formats/excerpt.h"

#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/formats/floats.h"
#include "common/layout/dtype.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

// What a name becomes. `folder` is empty, or ends with a slash.
std::optional<std::string> Within(absl::string_view name, const std::string& folder) {
  if (folder.empty()) return std::string(name);
  const absl::string_view displaced =
      absl::ConsumePrefix(&name, kDisplacedFiles) ? kDisplacedFiles : "";
  if (absl::StrCat(name, "/") == folder) {
    return absl::StrCat(displaced, name.substr(name.rfind('/') + 1));
  }
  if (!absl::ConsumePrefix(&name, folder)) return std::nullopt;
  return absl::StrCat(displaced, name);
}

Item Converted(Item item, const std::string& dtype) {
  if (item.blob || dtype.empty() || !IsConvertible(item.dtype)) return item;
  item.bytes = item.bytes * DTypeBits(dtype) / DTypeBits(item.dtype);
  item.dtype = dtype;
  return item;
}

// Nothing if it is not a file of that folder's.
std::optional<LaidOutFile> Moved(LaidOutFile file, const std::string& folder,
                                 const std::string& dtype) {
  if (!file.path.starts_with(folder) || !file.prefix.starts_with(folder)) return std::nullopt;
  file.path.erase(0, folder.size());
  file.prefix.erase(0, folder.size());
  std::vector<TensorInFile> tensors = file.content.tensors;
  bool changed = false;
  for (TensorInFile& tensor : tensors) {
    const Item item = Converted(ItemOf(file, tensor), dtype);
    changed = std::exchange(tensor.dtype, item.dtype) != item.dtype || changed;
    tensor.end = tensor.begin + item.bytes;
  }
  if (changed) file.content = file.content.With(std::move(tensors));
  return file;
}

absl::Status NothingAt(const std::string& select, const std::vector<Item>& items) {
  std::set<std::string> tops;
  for (const Item& item : items) {
    if (!item.name.starts_with(kReservedFolder))
      tops.insert(Quote(item.name.substr(0, item.name.find('/'))));
  }
  return Error(
      Code::kFailedPrecondition, "the checkpoint has no ", Quote(select), "; it has ",
      tops.empty() ? "nothing" : ListSome(std::vector(tops.begin(), tops.end()), tops.size()));
}

}  // namespace

absl::StatusOr<Excerpt> TakeExcerpt(const std::vector<Item>& items,
                                    const std::vector<LaidOutFile>& layout, const Wanted& wanted) {
  std::string folder = absl::StrJoin(absl::StrSplit(wanted.select, '/', absl::SkipEmpty()), "/");
  if (!folder.empty()) folder += '/';
  std::map<Excerpt::Key, const Item*> loose;
  for (const Item& item : items) loose[{item.name, item.rank}] = &item;
  if (!layout.empty()) loose.erase({kLayoutBlob, std::nullopt});

  Excerpt excerpt;
  bool matched = folder.empty();
  for (const LaidOutFile& file : layout) {
    std::optional<LaidOutFile> moved = Moved(file, folder, wanted.dtype);
    if (!moved) continue;
    if (moved->content.header.size() > Safetensors::kMaxHeaderBytes) {
      return Error(Code::kFailedPrecondition, "in ", wanted.dtype, ", the header of ",
                   Quote(file.path), " would be too large for safetensors; pull without --dtype");
    }
    matched = true;
    for (const TensorInFile& tensor : file.content.tensors) {
      const Item stored = ItemOf(file, tensor);
      if (loose.erase({stored.name, std::nullopt}) == 0) {
        return Error(Code::kFailedPrecondition, kLayoutBlob, " lists ", Quote(stored.name),
                     ", which the checkpoint lacks");
      }
      excerpt.stored[{moved->StoredName(tensor.name), std::nullopt}] = stored;
    }
    if (!wanted.no_tensors) excerpt.layout.push_back(*std::move(moved));
  }
  for (const Item& item : items) {
    std::optional<std::string> name = Within(item.name, folder);
    if (!name || !loose.contains({item.name, item.rank})) continue;
    matched = true;
    if (wanted.no_tensors && !item.blob) continue;
    if (wanted.no_tensors && IsWeightsFile(item)) {
      excerpt.notes.push_back(Quote(*name) + " was left out, as weights");
      continue;
    }
    // Such as "a" beside "a/a".
    const size_t length = name->size();
    while (!excerpt.stored.try_emplace({*name, item.rank}, item).second) name->insert(0, "_");
    if (name->size() > length) {
      excerpt.notes.push_back(absl::StrCat(Quote(item.name), " was written as ", Quote(*name)));
    }
    excerpt.items.push_back(Converted(item, wanted.dtype));
    excerpt.items.back().name = *std::move(name);
  }
  if (!matched) return NothingAt(wanted.select, items);
  return excerpt;
}

}  // namespace ckptd::client
