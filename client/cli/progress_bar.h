// A transfer's progress on a terminal, and cancelling it with Ctrl-C.
#ifndef CKPTD_CLIENT_CLI_PROGRESS_BAR_H_
#define CKPTD_CLIENT_CLI_PROGRESS_BAR_H_

#include <cstdint>
#include <functional>
#include <string>

#include "absl/time/time.h"

namespace ckptd::cli {

// While it lives, the first SIGINT or SIGTERM cancels the transfer, so that it can clean up. It
// draws on standard error only if that is a terminal, and erases itself at the end.
class ProgressBar {
 public:
  // If `stubborn`, later signals do not end the process either.
  explicit ProgressBar(std::string label, bool stubborn = false);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // For one transfer, which the bar must outlive.
  std::function<bool(uint64_t, uint64_t)> callback() const;

 private:
  void Draw(uint64_t done, uint64_t total, absl::Duration elapsed) const;

  const std::string label_;
  const bool visible_;
};

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_PROGRESS_BAR_H_
