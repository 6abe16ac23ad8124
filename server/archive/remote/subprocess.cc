#include "server/archive/remote/subprocess.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "absl/strings/ascii.h"
#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

// posix_spawn cannot ask for the signal at the parent's death, without which a killed server's
// program could delete what its successor has written. fork would copy the lanes' page tables.
// NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork,bugprone-unsafe-functions)
[[gnu::noinline]] pid_t StartChild(char* const* words, int stream, int errors) {
  const pid_t parent = getpid();
  sigset_t none;
  sigemptyset(&none);
  const pid_t pid = vfork();
  if (pid != 0) return pid;
  // Its own group keeps a terminal's Ctrl-C from it, while the server drains.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && setpgid(0, 0) == 0 &&
      sigprocmask(SIG_SETMASK, &none, nullptr) == 0 && dup2(stream, STDIN_FILENO) >= 0 &&
      dup2(stream, STDOUT_FILENO) >= 0 && dup2(errors, STDERR_FILENO) >= 0) {
    execv(words[0], words);
  }
  _exit(127);
}
// NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork,bugprone-unsafe-functions)

std::string EndOf(const Fd& file) {
  std::string text(2 * kKiB, '\0');
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const off_t start = std::max<off_t>(size - std::ssize(text), 0);
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), start), 0));
  return text;
}

}  // namespace

std::string Subprocess::Ended::LastErrorLine() const {
  std::string text = errors;
  absl::StripTrailingAsciiWhitespace(&text);
  // A line that is indented goes on from the one before.
  size_t line = text.rfind('\n');
  while (line != std::string::npos && line > 0 && !absl::ascii_isdigit(text[line + 1]))
    line = text.rfind('\n', line - 1);
  text.erase(0, line + 1);
  std::ranges::replace_if(text, absl::ascii_isspace, ' ');
  absl::RemoveExtraAsciiWhitespace(&text);
  return text;
}

absl::StatusOr<std::unique_ptr<Subprocess>> Subprocess::Start(std::vector<std::string> words,
                                                              Limits limits) {
  RETURN_IF_ERROR(limits.cancel_check());
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return ErrnoError(errno, "cannot start " + words[0]);
  Fd ours(ends[0]);
  const Fd theirs(ends[1]);
  constexpr int kBufferBytes = kMiB;
  for (const int end : ends)
    setsockopt(end, SOL_SOCKET, SO_SNDBUF, &kBufferBytes, sizeof(kBufferBytes));
  Fd errors(memfd_create("errors", MFD_CLOEXEC));
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  const pid_t pid = errors.valid() ? StartChild(pointers.data(), theirs.get(), errors.get()) : -1;
  if (pid < 0) return ErrnoError(errno, "cannot start " + words[0]);
  return std::unique_ptr<Subprocess>(
      new Subprocess(pid, std::move(ours), std::move(errors), std::move(limits)));
}

Subprocess::~Subprocess() {
  if (pid_ == 0) return;
  // rclone then aborts its upload, whose parts would otherwise stay in the bucket.
  kill(pid_, SIGTERM);
  pollfd ending{stream_.get(), POLLRDHUP};
  Poll({&ending, 1}, {absl::Milliseconds(300)}).IgnoreError();
  kill(pid_, SIGKILL);
  Reap();
}

int Subprocess::Reap() {
  int status = -1;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

absl::StatusOr<size_t> Subprocess::Move(size_t bytes, int16_t events,
                                        const std::function<ssize_t(size_t done)>& some) {
  size_t done = 0;
  absl::Time checked = absl::InfinitePast();
  for (absl::Time heard = SteadyNow(); done < bytes;) {
    const absl::Time now = SteadyNow();
    if (now - checked >= kCheckInterval) {
      checked = now;
      RETURN_IF_ERROR(limits_.cancel_check());
    }
    const ssize_t moved = some(done);
    if (moved > 0) {
      done += moved;
      heard = now;
    } else if (moved == 0 || errno == EPIPE || errno == ECONNRESET) {
      break;
    } else if (errno != EAGAIN && errno != EINTR) {
      return ErrnoError(errno, "cannot talk to a program");
    } else if (now - heard > limits_.silence) {
      return Error(Code::kUnavailable, "no answer in ", absl::FormatDuration(limits_.silence));
    } else {
      pollfd waiting{stream_.get(), events};
      RETURN_IF_ERROR(Poll({&waiting, 1}, {kCheckInterval}).status());
    }
  }
  return done;
}

absl::StatusOr<size_t> Subprocess::Write(std::span<const std::byte> bytes) {
  return Move(bytes.size(), POLLOUT, [&](size_t done) {
    return send(stream_.get(), &bytes[done], bytes.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

absl::StatusOr<size_t> Subprocess::Read(std::span<std::byte> bytes) {
  return Move(bytes.size(), POLLIN, [&](size_t done) {
    return recv(stream_.get(), &bytes[done], bytes.size() - done, MSG_DONTWAIT);
  });
}

absl::StatusOr<Subprocess::Ended> Subprocess::Finish() {
  shutdown(stream_.get(), SHUT_WR);
  std::string output;
  std::string some(64 * kKiB, '\0');
  for (size_t got = some.size(); got == some.size(); output.append(some, 0, got)) {
    ASSIGN_OR_RETURN(got, Read(std::as_writable_bytes(std::span(some))));
  }
  const int exit_status = Reap();
  return Ended{exit_status, std::move(output), EndOf(errors_)};
}

}  // namespace ckptd::server
