// Running another program, with its standard input and output as one stream.
#ifndef CKPTD_SERVER_ARCHIVE_REMOTE_SUBPROCESS_H_
#define CKPTD_SERVER_ARCHIVE_REMOTE_SUBPROCESS_H_

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/fd.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::server {

// The program is killed when this is destroyed, or when the thread that started it ends. Not
// thread-safe.
class Subprocess {
 public:
  struct Limits {
    absl::Duration silence;
    CancelCheck cancel_check;
  };
  struct Ended {
    int exit_status;  // -1 for a signal.
    std::string output;
    std::string errors;  // The last few KB.

    std::string LastErrorLine() const;
  };

  // `words[0]` is the program's path.
  static absl::StatusOr<std::unique_ptr<Subprocess>> Start(std::vector<std::string> words,
                                                           Limits limits);
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  // Each returns how many bytes have moved, which is too few only if the program has ended.
  absl::StatusOr<size_t> Write(std::span<const std::byte> bytes);
  absl::StatusOr<size_t> Read(std::span<std::byte> bytes);
  // Ends its input, takes the rest of its output, and waits for it.
  absl::StatusOr<Ended> Finish();

 private:
  Subprocess(pid_t pid, Fd stream, Fd errors, Limits limits)
      : pid_(pid),
        stream_(std::move(stream)),
        errors_(std::move(errors)),
        limits_(std::move(limits)) {}

  absl::StatusOr<size_t> Move(size_t bytes, int16_t events,
                              const std::function<ssize_t(size_t done)>& some);
  int Reap();

  pid_t pid_;
  const Fd stream_;
  const Fd errors_;
  const Limits limits_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_ARCHIVE_REMOTE_SUBPROCESS_H_
