// ckptd from its sessions down, with no sockets, no chores and a clock that stands still. A test
// takes each step of each client itself, so it can stop anywhere, and start thousands of servers.
#ifndef CKPTD_TESTS_SUPPORT_RIG_H_
#define CKPTD_TESTS_SUPPORT_RIG_H_

#include <compare>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/limits.h"
#include "common/pages.h"
#include "server/catalog/local/file_catalog.h"
#include "server/control/sessions.h"
#include "server/store/storage/storage.h"
#include "tests/support/fake_disk.h"

namespace ckptd::test {

using Blobs = std::map<std::string, std::string>;

class Rig {
 public:
  static constexpr absl::Duration kLease = absl::Seconds(20);

  static absl::StatusOr<std::unique_ptr<Rig>> Start(
      FakeDisk& disk, const std::vector<std::string>& directories = kFakeDirectories,
      server::Archive* archive = nullptr);
  ~Rig();

  server::Sessions& sessions() { return *sessions_; }
  server::Storage& storage() { return *storage_; }
  server::Catalog& catalog() { return *catalog_; }
  server::ArchiveRecords& records() { return *catalog_; }
  const server::Budget& memory() const { return memory_; }
  const server::Caller& caller() const { return caller_; }
  // Moves the clock, and does the chores.
  void Pass(absl::Duration time);

  // For a single rank, of an attempt of its own.
  static v1::BeginSaveRequest SaveRequest(const std::string& run, int64_t step);
  absl::StatusOr<v1::BeginSaveReply> Begin(const v1::BeginSaveRequest& request);
  // It is the rank's last declaration.
  absl::StatusOr<v1::DeclareReply> Declare(const v1::Lease& lease, const Blobs& blobs);
  absl::Status Put(const v1::Lease& lease, const Blobs& blobs, const v1::DeclareReply::Need& need);
  std::shared_future<absl::Status> Seal(const std::string& run, const v1::BeginSaveReply& begun);
  absl::StatusOr<v1::FindReply> Find(const std::string& run, std::optional<int64_t> step);
  absl::StatusOr<Blobs> Read(const v1::Lease& lease);
  absl::Status Renew(const v1::Lease& lease);
  void End(const v1::Lease& lease, bool again = false);
  absl::StatusOr<std::shared_ptr<const server::Grant>> Admit(const v1::Lease& lease);

  // All the steps of a save, or of a restore.
  absl::Status Save(const v1::BeginSaveRequest& request, const Blobs& blobs);
  absl::StatusOr<Blobs> Load(const std::string& run, int64_t step);
  absl::StatusOr<std::vector<v1::Checkpoint>> List();
  // With no step, all.
  absl::Status Remove(const std::string& run, std::optional<int64_t> step);
  // Fails if the disk has a file, or a large part of a pack, that no checkpoint needs.
  absl::Status CheckNoLeak();

 private:
  Rig(FakeDisk& disk, Pages slot) : disk_(disk), slot_(std::move(slot)) {}

  FakeDisk& disk_;
  const Pages slot_;
  const server::Caller caller_ = server::Caller::Anyone();
  absl::Time now_;
  server::Budget memory_{"the rig's memory", kGiB, "save less"};
  std::unique_ptr<server::Storage> storage_;
  std::unique_ptr<server::FileCatalog> catalog_;
  std::unique_ptr<server::Sessions> sessions_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_RIG_H_
