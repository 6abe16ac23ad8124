#include "server/catalog/local/file_transaction.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "server/store/packs/pack_ids.h"

namespace ckptd::server {

FileTransaction::FileTransaction(FileCatalog& catalog, PackStore& packs,
                                 const v1::BeginSaveRequest& request, const Id& id,
                                 std::string replaces, Charge memory)
    : catalog_(catalog),
      packs_(packs),
      id_(id),
      replaces_(std::move(replaces)),
      pending_([&catalog, run = request.run(),
                full = request.full()] { return full ? nullptr : catalog.PreviousOf(run); },
               std::move(memory)),
      to_reserve_(BytesToReserve(request)),
      space_(packs.SpaceFor(request.run())),
      writer_(std::in_place, packs, [id] { return NewPackIdFor(id); }) {}

FileTransaction::~FileTransaction() {
  writer_.reset();
  if (manifest_) catalog_.Discard(id_);
}

absl::StatusOr<std::shared_ptr<AtomicFile>> FileTransaction::ManifestFile(bool before_packs) {
  if (!manifest_ || absl::IsUnavailable(manifest_->status()))
    manifest_ = catalog_.CreateManifest(id_, before_packs);
  return *manifest_;
}

absl::Status FileTransaction::Open() {
  const absl::MutexLock lock(&mutex_);
  const uint64_t bytes = std::exchange(to_reserve_, 0);
  if (bytes == 0) return absl::OkStatus();
  RETURN_IF_ERROR(NeedSpace(bytes));
  RETURN_IF_ERROR(ManifestFile(true).status());
  RETURN_IF_ERROR(writer_->Reserve(bytes));
  return NeedSpace(writer_->allocated());
}

absl::Status FileTransaction::NeedSpace(uint64_t total) {
  const uint64_t more = total - std::min(total, space_.bytes());
  return packs_.WithRoom([&] {
    mutex_.AssertHeld();
    return space_.Add(more);
  });
}

absl::StatusOr<PackLocation> FileTransaction::FindRoom(int32_t rank, const v1::Request& put,
                                                       uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (!writer_) return PendingCheckpoint::Closed();
  RETURN_IF_ERROR(pending_.Expect(rank, put));
  const uint64_t unplaced = pending_.owed();
  // For all that is still to come too, so that a save that cannot fit fails at its first put.
  absl::Status room = NeedSpace(placed_ + bytes + unplaced);
  if (room.ok()) room = ManifestFile(true).status();
  // More may yet be declared, so packs at least double, as far as the quotas allow.
  const uint64_t expected = std::max(unplaced, std::min(placed_, space_.room()));
  absl::StatusOr<PackLocation> location = room.ok() ? writer_->Allocate(bytes, expected) : room;
  if (absl::IsResourceExhausted(location.status())) pending_.Refuse(location.status());
  if (location.ok()) placed_ += bytes;
  space_.Set(std::max(space_.bytes(), writer_->allocated()));
  return location;
}

void FileTransaction::Landed(int32_t /*rank*/, const v1::Request& put, const PackLocation& location,
                             v1::Reply& /*reply*/) {
  const absl::MutexLock lock(&mutex_);
  if (writer_) pending_.Landed(put, location.pack, location.offset);
}

absl::Status FileTransaction::Commit(const v1::Root& header,
                                     const std::optional<v1::Parents>& parents) {
  absl::Status status = Store(header, parents);
  const absl::MutexLock lock(&mutex_);
  manifest_.reset();
  if (!status.ok() && !absl::IsUnknown(status)) catalog_.Discard(id_);
  return status;
}

absl::Status FileTransaction::Store(const v1::Root& header,
                                    const std::optional<v1::Parents>& parents) {
  absl::ReleasableMutexLock lock(&mutex_);
  std::optional<PackWriter> writer = std::exchange(writer_, std::nullopt);
  FileCatalog::Finished save{.space = std::move(space_), .replaces = replaces_, .parents = parents};
  ASSIGN_OR_RETURN(const std::shared_ptr<AtomicFile> file, ManifestFile(false));
  lock.Release();

  v1::Root root = header;
  RETURN_IF_ERROR(pending_.Close(*root.mutable_summary()));
  ASSIGN_OR_RETURN(std::vector<v1::PackRef> own, writer->Finish());
  const size_t own_count = own.size();
  // Its previous checkpoint stays to the end, and with that the tombstones of the packs that it
  // inherits.
  ASSIGN_OR_RETURN(PendingCheckpoint::Finished finished,
                   pending_.Finish(std::move(root), std::move(own)));
  bool unused = writer->has_spares();
  for (const v1::PackRef& ref : finished.manifest.root.packs()) {
    unused = unused || (save.packs.size() < own_count && !ref.unused().empty());
    save.packs.push_back(HoldFor(ref, packs_));
  }
  const std::vector<Id> made = writer->ids();
  writer.reset();
  // After the commit, nothing would prove that these bytes are garbage.
  if (unused && packs_.Collect(made)) RETURN_IF_ERROR(packs_.volumes().SyncAll());
  save.manifest = std::move(finished.manifest);
  return catalog_.Commit(*file, std::move(save));
}

}  // namespace ckptd::server
