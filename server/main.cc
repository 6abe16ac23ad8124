// The ckptd program: starting, signals and the exit status.
#include <grpc/support/log.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/locks.h"
#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "server/control/token_file.h"
#include "server/flags.h"
#include "server/folder_server.h"
#include "server/server.h"
#include "server/store/disk/posix_disk.h"
#include "server/store/disk/uring_queue.h"

namespace ckptd::server {
namespace {

// Whether it takes a person to change something before another try can succeed.
bool WillRecur(Code code) {
  return code == Code::kInvalidArgument || code == Code::kFailedPrecondition ||
         code == Code::kAlreadyExists || code == Code::kPermissionDenied ||
         code == Code::kUnimplemented || code == Code::kDataLoss;
}

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  if (LogsAsJson()) {
    Log(Level::kError, status.message());
  } else {
    absl::FPrintF(stderr, "ckptd: %s\n", Printable(status.message()));
  }
  return WillRecur(status.code()) ? 2 : 1;
}

IoEngine ChooseEngine() {
  const absl::Status uring = NewUringQueue().status();
  if (uring.ok()) return IoEngine::kUring;
  Log(Level::kWarning, uring.message(), "; using threads for disk I/O");
  return IoEngine::kThreads;
}

// Every link and pack is a descriptor, and rdma slots are locked memory.
void RaiseLimits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
}

void Drain(Server& server, absl::Duration limit, const sigset_t& stop_signals) {
  const absl::Time deadline = SteadyNow() + limit;
  const timespec pause = absl::ToTimespec(absl::Milliseconds(50));
  if (server.Drain()) return;
  Log(Level::kInfo, "draining, for at most ", absl::FormatDuration(limit),
      " or until a second signal");
  while (!server.Drain() && SteadyNow() < deadline) {
    if (sigtimedwait(&stop_signals, nullptr, &pause) > 0) return;
  }
}

void LogForGrpc(gpr_log_func_args* line) {
  // It would say so for each client, since the server's own certificate is for no host name.
  if (absl::StartsWith(line->message, "No match found for server name")) return;
  Log(Level::kWarning, "gRPC: ", line->message);
}

absl::Status Serve(const Flags& flags) {
  if (!flags.folder.empty()) RETURN_IF_ERROR(DetachFromClient());
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  RaiseLimits();
  StopCheckingLockOrder();
  gpr_set_log_function(LogForGrpc);

  const std::unique_ptr<Disk> disk = NewPosixDisk(ChooseEngine());
  if (!flags.folder.empty()) {
    ServeFolder(*disk, flags);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(*disk, flags.server));
  absl::PrintF("listening on %s\n", server->address().ToString());
  std::fflush(stdout);
  int received = 0;
  sigwait(&stop_signals, &received);
  Drain(*server, flags.drain_timeout, stop_signals);
  Log(Level::kInfo, "stopping");
  return absl::OkStatus();
}

absl::Status Main(int argc, char** argv) {
  ASSIGN_OR_RETURN(const std::optional<Flags> flags, ParseFlags(argc, argv));
  if (!flags) return absl::OkStatus();
  if (flags->json_logs) LogAsJson();
  if (!flags->new_token) return Serve(*flags);
  ASSIGN_OR_RETURN(const std::string token, AddToken(flags->server.token_file, *flags->new_token));
  if (absl::PrintF("%s\n", token) >= 0 && std::fflush(stdout) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot print the token, so delete its line from the file");
}

}  // namespace
}  // namespace ckptd::server

int main(int argc, char** argv) {
  // Or glibc raises this by itself, and each thread's heap then keeps the tables of a past save.
  mallopt(M_MMAP_THRESHOLD, 512 * 1024);  // NOLINT(concurrency-mt-unsafe): no thread has started.
  try {
    return ckptd::server::ExitStatus(ckptd::server::Main(argc, argv));
  } catch (const std::exception& error) {
    return ckptd::server::ExitStatus(absl::InternalError(error.what()));
  }
}
