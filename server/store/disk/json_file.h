// Small files that people may read: a message as JSON.
#ifndef CKPTD_SERVER_STORE_DISK_JSON_FILE_H_
#define CKPTD_SERVER_STORE_DISK_JSON_FILE_H_

#include <string>

#include "common/status.h"
#include "google/protobuf/message.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Its strings must be UTF-8.
std::string ToJson(const google::protobuf::Message& message);
// Returns whether it could be parsed. Unknown fields are passed over.
bool FromJson(const std::string& json, google::protobuf::Message& message);

// Replaces the file, not atomically. Syncs it, and not its name.
absl::Status WriteJson(Disk& disk, const std::string& path,
                       const google::protobuf::Message& message);
// Atomically and durably, by way of PATH.new.
absl::Status ReplaceJson(Disk& disk, const std::string& path,
                         const google::protobuf::Message& message);
// As FromJson.
absl::StatusOr<bool> ReadJson(Files& disk, const std::string& path,
                              google::protobuf::Message& message);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_DISK_JSON_FILE_H_
