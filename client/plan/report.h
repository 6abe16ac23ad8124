// What an operation tells its caller. ckpt.h describes each field.
#ifndef CKPTD_CLIENT_PLAN_REPORT_H_
#define CKPTD_CLIENT_PLAN_REPORT_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace ckptd::client {

struct Report {
  int64_t step = 0;
  std::string id;
  uint64_t bytes = 0;
  uint64_t bytes_sent = 0;
  uint64_t bytes_on_link = 0;
  uint64_t bytes_staged = 0;
  uint64_t bytes_copied_on_gpu = 0;
  uint64_t bytes_copied_to_host = 0;
  uint64_t bytes_discarded = 0;
  uint64_t bytes_outside = 0;
  absl::Duration duration;
  absl::Duration duration_to_capture;
  std::string transport;
  std::set<std::string> registrations;
  std::set<std::string> nics;
  std::vector<std::string> fallbacks;
  std::vector<std::string> missing;
  std::vector<std::string> unread;
  std::vector<std::string> differing;
};

// Appends those that the list does not have.
void AddNew(std::vector<std::string>& list, const auto& items) {
  for (const std::string& item : items) {
    if (std::ranges::count(list, item) == 0) list.push_back(item);
  }
}

// Returns whether to go on.
using Progress = std::function<bool(uint64_t bytes_done, uint64_t bytes_total)>;

// Cancelled if it says to stop. It may be null.
inline absl::Status Consult(const Progress& progress, uint64_t done = 0, uint64_t total = 0) {
  return !progress || progress(done, total) ? absl::OkStatus() : absl::CancelledError("cancelled");
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_REPORT_H_
