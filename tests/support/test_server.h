// A ckptd inside the test's process, and the first steps of most tests against it.
#ifndef CKPTD_TESTS_SUPPORT_TEST_SERVER_H_
#define CKPTD_TESTS_SUPPORT_TEST_SERVER_H_

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "ckpt/ckpt.hpp"
#include "common/names.h"
#include "server/server.h"
#include "tests/support/checks.h"
#include "tests/support/fake_disk.h"
#include "tests/support/reserved_port.h"

namespace ckptd::test {

// The address of this machine's RDMA device, which the Soft-RoCE guest gives its tests.
std::string RdmaAddress();

class TestServer {
 public:
  // On a real disk. With "rdma" it listens on RdmaAddress(), else on loopback. It offers local
  // links only for "shm" and "gds".
  explicit TestServer(const std::string& transport = "tcp", server::ServerOptions options = {});
  // On the fake, in kFakeDirectories unless the options have others.
  explicit TestServer(FakeDisk& disk, server::ServerOptions options = {});

  void Stop() { server_.reset(); }
  bool Drain() { return server_->Drain(); }
  // On the same port.
  void Restart();
  absl::Status TryRestart();
  // Stops it, and empties its directories.
  void Wipe();
  // For the next start.
  server::ServerOptions& options() { return options_; }
  // Moves the clock of leases and deadlines.
  void Advance(absl::Duration time) { skew_ms_ += absl::ToInt64Milliseconds(time); }

  // On the real disk.
  const std::string& folder() const { return directory_.path(); }
  std::vector<std::filesystem::path> Files(const std::string& extension) const;
  std::vector<std::filesystem::path> Packs() const { return Files(".pack"); }
  // Less their holes.
  uint64_t PackBytes() const;
  HostPort address() const { return options_.listen; }
  std::string Url(const std::string& run = "run") const;
  ckpt::Run Open(const ckpt::RunOptions& options = {}, const std::string& run = "run") const;

 private:
  void Start();

  TempDir directory_;
  ReservedPort port_;
  std::unique_ptr<server::Disk> real_disk_;
  server::Disk* disk_;
  server::ServerOptions options_;
  std::atomic<int64_t> skew_ms_ = 0;
  std::unique_ptr<server::Server> server_;
};

// One U8 tensor, "w".
ckpt::State StateOf(std::string& bytes);
ckpt::Result<ckpt::Report> SaveState(ckpt::Run& run, int64_t step, const ckpt::State& state,
                                     const ckpt::SaveOptions& options = {});
ckpt::Result<ckpt::Report> SaveBytes(ckpt::Run& run, int64_t step, std::string bytes,
                                     const ckpt::SaveOptions& options = {});
ckpt::Result<std::string> RestoreBytes(const ckpt::Result<ckpt::Checkpoint>& checkpoint);
std::vector<int64_t> Steps(ckpt::Run& run);

// Holds a save back before it has declared anything, until it is opened.
class Gate {
 public:
  ckpt::Progress progress() {
    return [this](uint64_t /*done*/, uint64_t /*total*/) {
      return opened_.WaitForNotificationWithTimeout(absl::Minutes(1));
    };
  }
  void Open() { opened_.Notify(); }

 private:
  absl::Notification opened_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_TEST_SERVER_H_
