#include "client/formats/layout.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "client/formats/json.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr int kLayoutVersion = 1;

}  // namespace

std::string EncodeLayout(const std::vector<LaidOutFile>& files) {
  Json list = Json::array();
  for (const LaidOutFile& file : files) {
    list.push_back({{"path", file.path},
                    {"header", file.content.header},
                    {"prefix", file.prefix},
                    {"unlisted", file.unlisted}});
  }
  return Json({{"version", kLayoutVersion}, {"files", std::move(list)}}).dump();
}

absl::StatusOr<std::vector<LaidOutFile>> DecodeLayout(absl::string_view blob) {
  ASSIGN_OR_RETURN(const Json layout, ParseJsonObject(blob));
  if (Member(layout, "version") != kLayoutVersion) {
    return absl::InvalidArgumentError("it is of another version; use a newer ckpt");
  }
  std::vector<LaidOutFile> files;
  try {
    for (const Json& file : layout.at("files")) {
      ASSIGN_OR_RETURN(Safetensors content,
                       Safetensors::FromHeader(file.at("header").get<std::string>()));
      files.push_back({.path = file.at("path").get<std::string>(),
                       .content = std::move(content),
                       .prefix = file.at("prefix").get<std::string>(),
                       .unlisted = file.at("unlisted").get<std::set<std::string>>()});
    }
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(error.what());
  }
  return files;
}

Item ItemOf(const LaidOutFile& file, const TensorInFile& tensor) {
  return {.name = file.StoredName(tensor.name),
          .blob = file.unlisted.contains(tensor.name),
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .bytes = tensor.end - tensor.begin};
}

}  // namespace ckptd::client
