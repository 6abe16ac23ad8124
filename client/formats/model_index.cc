#include "client/formats/model_index.h"

#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/formats/file_names.h"
#include "client/formats/json.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"

namespace ckptd::client {
namespace {

constexpr size_t kMaxIndexedTensors = 4'000'000;

}  // namespace

absl::StatusOr<ModelIndex> ReadModelIndex(const std::string& path, absl::string_view bytes,
                                          const std::function<bool(const std::string&)>& is_there) {
  RETURN_IF_ERROR(CheckJsonFileSize(bytes.size()));
  ModelIndex index;
  // The list that each tensor belongs in. Of two equal keys the later counts, as in Python.
  std::map<std::string, std::set<std::string>*> places;
  const auto visit = [&](const JsonToken& part) {
    if (part.path[0] != "weight_map" || part.kind == JsonToken::kEnd) return absl::OkStatus();
    if (part.path.size() == 1) {
      index = {};
      places.clear();
      return part.kind == JsonToken::kObject
                 ? absl::OkStatus()
                 : absl::InvalidArgumentError("its weight_map is not a JSON object");
    }
    if (part.kind != JsonToken::kString || part.text.size() > kMaxNameBytes) {
      return Error(Code::kInvalidArgument, "its weight_map gives no file name for ",
                   Quote(part.path[1]));
    }
    const std::string file =
        (std::filesystem::path(FolderOf(path)) / std::string(part.text)).lexically_normal();
    if (is_there(file)) {
      places[part.path[1]] = &index.tensors[file];
    } else if (!index.missing) {
      index.missing = file;
    }
    if (places.size() <= kMaxIndexedTensors) return absl::OkStatus();
    return Error(Code::kInvalidArgument, "it lists more than ", kMaxIndexedTensors, " tensors");
  };
  RETURN_IF_ERROR(WalkJsonObject(DecodeText(bytes), JsonDialect::kPython, visit));
  if (places.empty() && !index.missing) {
    return absl::InvalidArgumentError("it has no weight_map, or an empty one");
  }
  while (!places.empty()) {
    auto place = places.extract(places.begin());
    place.mapped()->insert(std::move(place.key()));
  }
  std::erase_if(index.tensors, [](const auto& file) { return file.second.empty(); });
  return index;
}

absl::StatusOr<std::string> WithTotalSize(absl::string_view bytes, uint64_t total_size) {
  std::string text = DecodeText(bytes);
  size_t begin = 0;
  size_t end = 0;
  RETURN_IF_ERROR(WalkJsonObject(text, JsonDialect::kPython, [&](const JsonToken& part) {
    if (part.path.size() == 2 && part.path[0] == "metadata" && part.path[1] == "total_size") {
      begin = part.begin;
      end = part.end;
    }
    return absl::OkStatus();
  }));
  if (end > 0) text.replace(begin, end - begin, absl::StrCat(total_size));
  return text;
}

}  // namespace ckptd::client
