// A save whose packs all go to this server's disks.
#ifndef CKPTD_SERVER_CATALOG_LOCAL_FILE_TRANSACTION_H_
#define CKPTD_SERVER_CATALOG_LOCAL_FILE_TRANSACTION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "server/catalog/local/file_catalog.h"
#include "server/catalog/save_transaction.h"

namespace ckptd::server {

class FileTransaction final : public SaveTransaction {
 public:
  FileTransaction(FileCatalog& catalog, PackStore& packs, const v1::BeginSaveRequest& request,
                  const Id& id, std::string replaces, Charge memory);
  ~FileTransaction() override;

  absl::Status Open() override;
  PendingCheckpoint& pending() override { return pending_; }
  absl::StatusOr<PackLocation> FindRoom(int32_t rank, const v1::Request& put,
                                        uint64_t bytes) override;
  void Landed(int32_t rank, const v1::Request& put, const PackLocation& location,
              v1::Reply& reply) override;
  absl::Status WriteFailed(const PackLocation& location, const absl::Status& why) override {
    return packs_.Explain(location.id, why);
  }
  absl::Status Commit(const v1::Root& header, const std::optional<v1::Parents>& parents) override;

 private:
  absl::Status NeedSpace(uint64_t total) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes it at the first call, which must be `before_packs` if there are to be any.
  absl::StatusOr<std::shared_ptr<AtomicFile>> ManifestFile(bool before_packs)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Store(const v1::Root& header, const std::optional<v1::Parents>& parents);

  FileCatalog& catalog_;
  PackStore& packs_;
  const Id id_;
  const std::string replaces_;
  PendingCheckpoint pending_;
  absl::Mutex mutex_;
  uint64_t to_reserve_ ABSL_GUARDED_BY(mutex_);
  Charge space_ ABSL_GUARDED_BY(mutex_);                      // Against the run's quotas.
  std::optional<PackWriter> writer_ ABSL_GUARDED_BY(mutex_);  // Until the commit.
  std::optional<absl::StatusOr<std::shared_ptr<AtomicFile>>> manifest_ ABSL_GUARDED_BY(mutex_);
  uint64_t placed_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_LOCAL_FILE_TRANSACTION_H_
