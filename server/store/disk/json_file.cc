#include "server/store/disk/json_file.h"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "common/limits.h"
#include "google/protobuf/util/json_util.h"
#include "server/store/disk/atomic_file.h"

namespace ckptd::server {
namespace {

absl::StatusOr<std::string> Encode(const google::protobuf::Message& message,
                                   const std::string& path) {
  std::string json = ToJson(message);
  if (json.empty()) return Error(Code::kInternal, "cannot encode ", path);
  return json;
}

}  // namespace

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  return google::protobuf::util::MessageToJsonString(message, &json, options).ok() ? json : "";
}

bool FromJson(const std::string& json, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  return google::protobuf::util::JsonStringToMessage(json, &message, options).ok();
}

absl::Status WriteJson(Disk& disk, const std::string& path,
                       const google::protobuf::Message& message) {
  RETURN_IF_ERROR(disk.Remove(path));
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk.Create(path, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const std::string json, Encode(message, path));
  RETURN_IF_ERROR(WriteString(*file, 0, json));
  return file->Sync();
}

absl::Status ReplaceJson(Disk& disk, const std::string& path,
                         const google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const std::string json, Encode(message, path));
  return ReplaceFile(disk, path, json);
}

absl::StatusOr<bool> ReadJson(Files& disk, const std::string& path,
                              google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk.Open(path, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  ASSIGN_OR_RETURN(const std::string json, ReadString(*file, 0, std::min(size, kMiB)));
  return FromJson(json, message);
}

}  // namespace ckptd::server
