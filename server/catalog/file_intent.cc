#include "server/catalog/file_intent.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace ckptd::server {

FileIntent::FileIntent(FileCatalog& catalog, Packs& packs, const v1::BeginSaveRequest& request,
                       std::string replaces, Charge memory)
    : catalog_(catalog),
      packs_(packs),
      replaces_(std::move(replaces)),
      draft_([&catalog, run = request.run(),
              full = request.full()] { return full ? nullptr : catalog.BaseFor(run); },
             std::move(memory)),
      to_reserve_(BytesToReserve(request)),
      space_(packs.SpaceFor(request.run())),
      writer_(packs) {}

absl::Status FileIntent::Open() {
  const absl::MutexLock lock(&mutex_);
  const uint64_t bytes = std::exchange(to_reserve_, 0);
  if (bytes == 0) return absl::OkStatus();
  RETURN_IF_ERROR(NeedSpace(bytes));
  RETURN_IF_ERROR(writer_->Reserve(bytes));
  return NeedSpace(writer_->allocated());
}

absl::Status FileIntent::NeedSpace(uint64_t total) {
  const uint64_t more = total - std::min(total, space_.bytes());
  return packs_.WithRoom([&] { return space_.Add(more); });
}

absl::StatusOr<PackWriter::Place> FileIntent::Place(int32_t rank, const v1::Request& put,
                                                    uint64_t bytes) {
  const absl::MutexLock lock(&mutex_);
  if (!writer_) return Draft::Closed();
  RETURN_IF_ERROR(draft_.Expect(rank, put));
  const uint64_t unplaced = draft_.owed();
  // For all that is still to come too, so that a save that cannot fit fails at its first put.
  const absl::Status room = NeedSpace(placed_ + bytes + unplaced);
  // More may yet be declared, so packs at least double, as far as the quotas allow.
  const uint64_t expected = std::max(unplaced, std::min(placed_, space_.room()));
  absl::StatusOr<PackWriter::Place> place = room.ok() ? writer_->Allocate(bytes, expected) : room;
  if (absl::IsResourceExhausted(place.status())) draft_.Refuse(place.status());
  placed_ += bytes;
  space_.Set(std::max(space_.bytes(), writer_->allocated()));
  return place;
}

void FileIntent::Landed(int32_t /*rank*/, const v1::Request& put, const PackWriter::Place& place,
                        v1::Reply& /*reply*/) {
  const absl::MutexLock lock(&mutex_);
  if (writer_) draft_.Landed(put, place.pack, place.offset);
}

absl::Status FileIntent::Commit(const v1::Root& header) {
  absl::ReleasableMutexLock lock(&mutex_);
  PackWriter writer = *std::exchange(writer_, std::nullopt);
  Charge space = std::move(space_);
  lock.Release();

  v1::Root root = header;
  RETURN_IF_ERROR(draft_.Close(*root.mutable_summary()));
  ASSIGN_OR_RETURN(std::vector<v1::PackRef> own, writer.Finish());
  ASSIGN_OR_RETURN(Draft::Finished finished, draft_.Finish(std::move(root), std::move(own)));
  PackHolds holds;
  for (const v1::PackRef& ref : finished.manifest.root.packs()) {
    holds.push_back(HoldFor(ref, packs_));
  }
  finished.base.reset();
  return catalog_.Commit(std::move(finished.manifest), std::move(holds), std::move(space),
                         replaces_);
}

}  // namespace ckptd::server
