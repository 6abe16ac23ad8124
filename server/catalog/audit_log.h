// The log's lines on who removed and pinned which checkpoints.
#ifndef CKPTD_SERVER_CATALOG_AUDIT_LOG_H_
#define CKPTD_SERVER_CATALOG_AUDIT_LOG_H_

#include <cstdint>
#include <string>

#include "ckptd/manifest.pb.h"

namespace ckptd::server {

struct Removal {
  v1::Summary summary;
  std::string who;
  std::string why;
  bool keep_files = false;  // It is no longer served, and nothing of it is deleted.
};

// Such as "alice (gpu7, process 4211)".
std::string WriterOf(const v1::Summary& summary);

void LogRemoval(const Removal& removal);
void LogPin(const std::string& run, int64_t step, bool pinned, const std::string& who);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_AUDIT_LOG_H_
