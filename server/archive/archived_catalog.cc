#include "server/archive/archived_catalog.h"

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "server/archive/evictor.h"

namespace ckptd::server {

ArchivedCatalog::ArchivedCatalog(std::unique_ptr<Catalog> catalog, ArchiveRecords& records,
                                 Archive& archive, PackStore& packs, const std::string& node,
                                 absl::Duration poll)
    : catalog_(std::move(catalog)),
      records_(records),
      archive_(archive),
      packs_(packs),
      ownership_(archive, records, node, poll),
      archiver_(*catalog_, records, archive, ownership_, poll) {
  packs_.SetRoomMaker(std::bind_front(&ArchivedCatalog::MakeRoom, this));
}

ArchivedCatalog::~ArchivedCatalog() {
  archive_.rclone().Stop();
  stop_.Notify();
  packs_.SetRoomMaker({});
}

void ArchivedCatalog::Start() {
  if (records_.IsInChargeOfArchive()) ownership_.Bind().IgnoreError();  // Check tries again.
  const auto repeat = [this](absl::Duration interval, std::function<void()> work) {
    threads_.emplace_back([this, interval, work = std::move(work)] {
      do work();
      while (!stop_.WaitForNotificationWithTimeout(interval));
    });
  };
  repeat(kCheckInterval, [this] { ownership_.Check(); });
  repeat(kCheckInterval / 5, [this] { archiver_.Work(); });
  repeat(absl::Seconds(1), [this] {
    while (!stop_.HasBeenNotified() && EvictAhead(records_, packs_.volumes())) {
    }
  });
}

bool ArchivedCatalog::MakeRoom(size_t round) {
  // Twice as many every few rounds, since a cluster takes a moment to free them.
  if (EvictSome(records_, size_t{1} << std::min<size_t>(round / 2, 10))) return true;
  return archiver_.GiveUpExpired() && !stop_.WaitForNotificationWithTimeout(5 * kCheckInterval);
}

absl::Status ArchivedCatalog::CheckRead() {
  const v1::ArchiveState state = records_.archive_state();
  if (state.read() && state.path() == archive_.name()) return absl::OkStatus();
  const std::string& why = state.trouble().empty() ? state.stall() : state.trouble();
  if (state.refused()) return absl::UnavailableError(why);
  return Error(Code::kUnavailable, "ckptd has yet to learn what the archive ", archive_.name(),
               " holds", why.empty() ? "" : ": ", why);
}

absl::Status ArchivedCatalog::CheckRead(const std::string& run) {
  absl::Status read = CheckRead();
  if (read.ok()) return read;
  bool has_own = false;
  RETURN_IF_ERROR(catalog_->WithSteps(run, [&](const Steps& steps) {
    has_own = std::ranges::any_of(steps, [](const auto& at) { return !at.second.only_archived; });
  }));
  return has_own ? absl::OkStatus() : read;
}

absl::StatusOr<SaveTarget> ArchivedCatalog::Prepare(const v1::BeginSaveRequest& request) {
  const bool running = request.has_step() && !request.parents().ids().empty();
  if (!running) RETURN_IF_ERROR(CheckRead(request.run()));
  return catalog_->Prepare(request);
}

absl::StatusOr<Catalog::Found> ArchivedCatalog::Find(const v1::FindRequest& request) {
  const absl::Status read = CheckRead();
  RETURN_IF_ERROR(CheckRead(request.run()));
  // Another store has had the archive, and may have later steps.
  if (!request.has_step() && !request.has_id() && !records_.archive_state().archive().empty())
    RETURN_IF_ERROR(read);
  absl::StatusOr<Found> found = catalog_->Find(request);
  if (absl::IsNotFound(found.status())) RETURN_IF_ERROR(read);
  return found;
}

absl::Status ArchivedCatalog::List(const v1::ListRequest& request, const Visible& visible,
                                   v1::ListReply& reply) {
  RETURN_IF_ERROR(request.under() ? CheckRead() : CheckRead(request.run()));
  return catalog_->List(request, visible, reply);
}

absl::Status ArchivedCatalog::WithSteps(const std::string& run,
                                        const std::function<void(const Steps&)>& look) {
  RETURN_IF_ERROR(CheckRead(run));
  return catalog_->WithSteps(run, look);
}

absl::StatusOr<uint64_t> ArchivedCatalog::Remove(const v1::RemoveRequest& request,
                                                 const std::string& who) {
  const absl::Status read = CheckRead();
  if ((request.all() || request.has_after()) && !records_.archive_state().refused())
    RETURN_IF_ERROR(read);
  absl::StatusOr<uint64_t> removed = catalog_->Remove(request, who);
  if (absl::IsNotFound(removed.status())) RETURN_IF_ERROR(read);
  return removed;
}

absl::Status ArchivedCatalog::Pin(const std::string& run, int64_t step, bool pinned) {
  const absl::Status read = CheckRead();
  const absl::Status status = catalog_->Pin(run, step, pinned);
  return absl::IsNotFound(status) && !read.ok() ? read : status;
}

absl::Status ArchivedCatalog::Describe(const Visible& visible, v1::ArchiveStatus& status) {
  const v1::ArchiveState state = records_.archive_state();
  status.set_path(archive_.name());
  status.set_trouble(state.trouble().empty() ? std::string(CheckRead().message())
                                             : state.trouble());
  status.set_stall(state.stall());
  const absl::StatusOr<ArchiveRecords::Snapshot> snapshot = records_.TakeSnapshot();
  if (!snapshot.ok()) return absl::OkStatus();  // The rest of the reply says why.
  for (const auto& [key, steps] : snapshot->runs) {
    if (!visible(RunName(steps))) continue;
    for (const auto& [step, record] : steps) {
      status.set_archived(status.archived() + (record.archived ? 1 : 0));
      status.set_only_archived(status.only_archived() + (record.only_archived ? 1 : 0));
      if (record.archived || record.damaged) continue;
      const int64_t created = record.summary.created_unix_ms();
      if (status.waiting() == 0 || created < status.oldest_waiting_unix_ms())
        status.set_oldest_waiting_unix_ms(created);
      status.set_waiting(status.waiting() + 1);
    }
  }
  return absl::OkStatus();
}

absl::Status ArchivedCatalog::TryArchive() {
  // A server that has just started needs a moment.
  const absl::Time deadline = SteadyNow() + absl::Seconds(5);
  while (!CheckRead().ok() && records_.archive_state().trouble().empty() && SteadyNow() < deadline)
    stop_.WaitForNotificationWithTimeout(kCheckInterval);
  RETURN_IF_ERROR(CheckRead());  // Or it may be another store's.
  return archive_.Try();
}

absl::Status ArchivedCatalog::Survey(const Visible& visible, v1::SurveyReply& reply) {
  RETURN_IF_ERROR(catalog_->Survey(visible, reply));
  return Describe(visible, *reply.mutable_archive());
}

absl::Status ArchivedCatalog::Overview(const Visible& visible, v1::OverviewReply& reply) {
  RETURN_IF_ERROR(catalog_->Overview(visible, reply));
  return Describe(visible, *reply.mutable_archive());
}

}  // namespace ckptd::server
