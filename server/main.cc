// ckptd's command line.

#include <sys/resource.h>
#include <CLI/CLI.hpp>

#include <csignal>
#include <cstdio>
#include <exception>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "common/limits.h"
#include "common/locks.h"
#include "common/log.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "server/server.h"
#include "server/store/posix_disk.h"
#include "server/store/uring_queue.h"

namespace ckptd::server {
namespace {

constexpr int kExitFailed = 1;
constexpr int kExitUsage = 2;

constexpr char kExamples[] = R"(Examples:
  ckptd --data-dir /mnt/nvme0/ckptd
  ckptd --data-dir /mnt/nvme0/ckptd,/mnt/nvme1/ckptd --listen 0.0.0.0:7470 --insecure)";

int Fail(int exit_status, absl::string_view message) {
  absl::FPrintF(stderr, "ckptd: %s\n", Printable(message));
  return exit_status;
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

int Serve(const ServerOptions& options) {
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

  const std::unique_ptr<Disk> disk = NewPosixDisk(ChooseEngine());
  const absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(*disk, options);
  if (!server.ok()) {
    return Fail(absl::IsPermissionDenied(server.status()) ? kExitUsage : kExitFailed,
                server.status().message());
  }
  absl::PrintF("listening on %s\n", (*server)->address().ToString());
  std::fflush(stdout);

  int received = 0;
  sigwait(&stop_signals, &received);
  Log(Level::kInfo, "stopping");
  return 0;
}

int Main(int argc, char** argv) {
  ServerOptions options;
  std::string listen = options.listen.ToString();
  CLI::App app("The checkpoint server: stores what clients save over RDMA or TCP.", "ckptd");
  app.footer(kExamples);
  app.set_version_flag("--version", kVersion);
  app.add_option("--data-dir", options.data_directories,
                 "The store's directories, one for each disk. Each must exist")
      ->type_name("DIR[,DIR...]")
      ->delimiter(',')
      ->required();
  app.add_option("--listen", listen, "The control plane's address. Port 0 picks one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  app.add_option("--data-port", options.data_port,
                 "A fixed port for tcp links, for a firewall's sake")
      ->type_name("PORT");
  app.add_option("--cache-size", options.cache_bytes,
                 "The most page cache for readers of the same bytes (default: a quarter of memory)")
      ->transform(CLI::AsSizeValue(true).description(""))
      ->check(CLI::Range(uint64_t{0}, kMaxTensorBytes).description(""))
      ->type_name("SIZE");
  app.add_flag("--insecure", options.insecure, "Listen beyond loopback, with no authentication");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0
               ? app.exit(error)
               : Fail(kExitUsage, absl::StrCat(error.what(), "; see ckptd --help"));
  }
  const absl::StatusOr<HostPort> where = ParseHostPort(absl::StripAsciiWhitespace(listen));
  if (!where.ok()) return Fail(kExitUsage, Annotate(where.status(), "--listen").message());
  options.listen = *where;
  return Serve(options);
}

}  // namespace
}  // namespace ckptd::server

int main(int argc, char** argv) {
  try {
    return ckptd::server::Main(argc, argv);
  } catch (const std::exception& error) {
    return ckptd::server::Fail(ckptd::server::kExitFailed, error.what());
  }
}
