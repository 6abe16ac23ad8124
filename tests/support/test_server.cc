#include "tests/support/test_server.h"

#include <sys/stat.h>
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "common/clock.h"
#include "common/names.h"
#include "server/store/disk/posix_disk.h"
#include "server/store/disk/uring_queue.h"

namespace ckptd::test {

std::string RdmaAddress() {
  const char* address = std::getenv("CKPT_TEST_RDMA_ADDRESS");
  if (address == nullptr) throw std::runtime_error("CKPT_TEST_RDMA_ADDRESS is not set");
  return address;
}

TestServer::TestServer(const std::string& transport, server::ServerOptions options)
    : real_disk_(server::NewPosixDisk(server::NewUringQueue().ok() ? server::IoEngine::kUring
                                                                   : server::IoEngine::kThreads)),
      disk_(real_disk_.get()),
      options_(std::move(options)) {
  options_.data_directories = {directory_ / "a", directory_ / "b"};
  for (const std::string& path : options_.data_directories) std::filesystem::create_directory(path);
  options_.local_links = transport == "shm" || transport == "gds";
  if (transport == "rdma") {
    options_.listen.host = RdmaAddress();
    options_.insecure = true;
    // On the fake fabric the server listens on loopback, and so offers only devices that are named.
    if (const char* devices = std::getenv("CKPT_TEST_RDMA_DEVICES");
        devices && options_.rdma.devices.all())
      options_.rdma.devices = Must(DeviceChoice::Parse(devices));
  }
  Start();
}

TestServer::TestServer(FakeDisk& disk, server::ServerOptions options)
    : disk_(&disk), options_(std::move(options)) {
  if (options_.data_directories.empty()) options_.data_directories = kFakeDirectories;
  options_.local_links = false;
  Start();
}

void TestServer::Start() {
  options_.listen.port = port_.number();
  if (options_.lanes == server::ServerOptions().lanes) options_.lanes = 4;
  options_.clock = [this] { return SteadyNow() + absl::Milliseconds(skew_ms_.load()); };
  Restart();
}

void TestServer::Restart() {
  if (const absl::Status started = TryRestart(); !started.ok())
    throw std::runtime_error(std::string(started.message()));
}

absl::Status TestServer::TryRestart() {
  Stop();
  ASSIGN_OR_RETURN(server_, server::Server::Start(*disk_, options_));
  options_.listen = server_->address();
  return absl::OkStatus();
}

void TestServer::Wipe() {
  Stop();
  for (const std::string& path : options_.data_directories) {
    std::filesystem::remove_all(path);
    std::filesystem::create_directory(path);
  }
}

std::vector<std::filesystem::path> TestServer::Files(const std::string& extension) const {
  std::vector<std::filesystem::path> files;
  for (const auto& file : std::filesystem::recursive_directory_iterator(directory_.path())) {
    if (file.path().extension() == extension) files.push_back(file.path());
  }
  return files;
}

uint64_t TestServer::PackBytes() const {
  uint64_t bytes = 0;
  for (const std::filesystem::path& path : Packs()) {
    struct stat info{};
    if (stat(path.c_str(), &info) == 0)
      bytes += std::min<uint64_t>(info.st_blocks * 512, info.st_size);
  }
  return bytes;
}

std::string TestServer::Url(const std::string& run) const {
  return "ckpt://" + address().ToString() + "/" + run;
}

ckpt::Run TestServer::Open(const ckpt::RunOptions& options, const std::string& run) const {
  return Must(ckpt::Run::Open(Url(run), options));
}

ckpt::State StateOf(std::string& bytes) {
  ckpt::State state;
  state.Add("w", {.data = bytes.data(), .dtype = ckpt::DType::kU8, .shape = {std::ssize(bytes)}});
  return state;
}

ckpt::Result<ckpt::Report> SaveState(ckpt::Run& run, int64_t step, const ckpt::State& state,
                                     const ckpt::SaveOptions& options) {
  ckpt::Result<ckpt::Save> save = run.StartSave(step, state, options);
  return save.ok() ? save->WaitDurable() : save.status();
}

ckpt::Result<ckpt::Report> SaveBytes(ckpt::Run& run, int64_t step, std::string bytes,
                                     const ckpt::SaveOptions& options) {
  return SaveState(run, step, StateOf(bytes), options);
}

ckpt::Result<std::string> RestoreBytes(const ckpt::Result<ckpt::Checkpoint>& checkpoint) {
  if (!checkpoint.ok()) return checkpoint.status();
  std::string bytes(checkpoint->info().bytes, '\0');
  const ckpt::Result<ckpt::Report> report = checkpoint->Restore(StateOf(bytes));
  if (!report.ok()) return report.status();
  return bytes;
}

std::vector<int64_t> Steps(ckpt::Run& run) {
  std::vector<int64_t> steps;
  for (const ckpt::CheckpointInfo& info : Must(run.List())) steps.push_back(info.step);
  return steps;
}

}  // namespace ckptd::test
