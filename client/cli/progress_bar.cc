#include "client/cli/progress_bar.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/clock.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

constexpr char kEraseLine[] = "\r\033[K";

std::atomic<bool> interrupted = false;

void Interrupt(int /*signal*/) { interrupted = true; }

size_t Columns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, bool stubborn)
    : label_(std::move(label)), visible_(isatty(STDERR_FILENO) != 0) {
  struct sigaction action{};
  action.sa_handler = Interrupt;
  action.sa_flags = static_cast<int>(SA_RESTART | (stubborn ? 0 : SA_RESETHAND));
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

ProgressBar::~ProgressBar() {
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_DFL);
  if (visible_) std::fputs(kEraseLine, stderr);
}

std::function<bool(uint64_t, uint64_t)> ProgressBar::callback() const {
  return [this, start = SteadyNow()](uint64_t done, uint64_t total) {
    if (visible_ && total > 0) Draw(done, total, SteadyNow() - start);
    return !interrupted;
  };
}

void ProgressBar::Draw(uint64_t done, uint64_t total, absl::Duration elapsed) const {
  constexpr size_t kWidth = 24;
  const double share = static_cast<double>(done) / static_cast<double>(total);
  const auto filled = std::min(kWidth, static_cast<size_t>(share * kWidth));
  const std::string line = absl::StrFormat(
      "%s [%s%s] %3.0f%%  %s of %s  %.2f GB/s", label_, std::string(filled, '#'),
      std::string(kWidth - filled, '.'), 100 * share, FormatBytes(done), FormatBytes(total),
      static_cast<double>(done) / absl::ToDoubleNanoseconds(elapsed));
  absl::FPrintF(stderr, "%s%s", kEraseLine, line.substr(0, Columns() - 1));
}

}  // namespace ckptd::cli
