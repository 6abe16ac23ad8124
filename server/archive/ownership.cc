#include "server/archive/ownership.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

#include "common/clock.h"
#include "common/log.h"
#include "common/text.h"
#include "server/catalog/steps.h"
#include "server/store/disk/json_file.h"
#include "server/store/volumes/directories.h"

namespace ckptd::server {
namespace {

// How long a claim must stand.
absl::Duration PatienceWith(absl::Duration poll) {
  return 3 * poll + std::min(absl::Seconds(5), 10 * poll);
}

std::string ThisHost() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return Printable(name.data());
}

std::string NameOfOwner(const v1::ArchiveOwner& owner) {
  return absl::StrCat("the store ", Printable(owner.store().substr(0, 8)), " on ",
                      Printable(owner.host()));
}

}  // namespace

absl::Status Ownership::Bind() {
  const v1::ArchiveState before = records_.archive_state();
  if (before.path() == archive_.name() && before.node() == node_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const ArchiveRecords::Snapshot snapshot, records_.TakeSnapshot());
  RETURN_IF_ERROR(records_.ChangeArchiveState([&](v1::ArchiveState& state) {
    if (state.node() != before.node()) return;  // Another node was first.
    if (state.path() != archive_.name()) {
      const v1::ArchiveState old = std::exchange(state, {});
      state.set_path(archive_.name());
      state.set_former_archive(old.archive().empty() ? old.former_archive() : old.archive());
      state.set_token(old.token());
      state.set_began_empty(snapshot.runs.empty());
    }
    state.set_node(node_);
  }));
  return records_.IsInChargeOfArchive() ? absl::OkStatus() : absl::CancelledError();
}

bool Ownership::IsHeld() {
  const absl::MutexLock lock(&mutex_);
  return !failed_ && SteadyNow() < held_until_;
}

void Ownership::Check() {
  const v1::ArchiveState state = records_.archive_state();
  archive_.Expect(state.archive());
  if (!records_.IsInChargeOfArchive()) {
    failed_ = true;
    has_lost_ = false;
    token_.clear();
    claim_.clear();
    return;
  }
  const absl::Time began = SteadyNow();
  if (began < next_look_) return;
  const absl::Status outcome = Look();
  if (absl::IsCancelled(outcome)) return;
  next_look_ = began + (outcome.ok() || has_lost_ ? poll_ : std::min(poll_, absl::Seconds(1)));
  Record(outcome);
  const absl::MutexLock lock(&mutex_);
  held_until_ = began + PatienceWith(poll_) * 2 / 3;
  failed_ = !outcome.ok();
}

void Ownership::Record(const absl::Status& outcome) {
  const v1::ArchiveState state = records_.archive_state();
  const bool refused = absl::IsFailedPrecondition(outcome);
  // rclone's words may differ each time.
  if (state.trouble() == outcome.message() ||
      (!state.trouble().empty() && !outcome.ok() && !refused &&
       SteadyNow() - recorded_at_ < absl::Minutes(1))) {
    return;
  }
  recorded_at_ = SteadyNow();
  Log(outcome.ok() ? Level::kInfo : Level::kWarning,
      outcome.ok() ? absl::StrCat("the archive ", archive_.name(), " is in use") : "",
      outcome.message());
  const auto change = [&](v1::ArchiveState& now) {
    now.set_trouble(Printable(outcome.message()));
    now.set_refused(refused || (now.refused() && !outcome.ok()));
  };
  records_.ChangeArchiveState(change).IgnoreError();
}

absl::Status Ownership::CheckIdentity(const v1::ArchiveOwner& owner,
                                      const v1::ArchiveState& state) {
  if (owner.format_version() > kFormatVersion) {
    return Error(Code::kFailedPrecondition, "the archive ", archive_.name(), " has format version ",
                 owner.format_version(), "; use a newer ckptd");
  }
  if (!state.archive().empty()) {
    if (owner.archive() == state.archive()) return absl::OkStatus();
    return Error(Code::kFailedPrecondition, archive_.name(),
                 " no longer holds this store's archive; put that back, or give --archive another "
                 "path to start a new one");
  }
  if (state.former_archive().empty() || state.former_archive() == owner.archive())
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const ArchiveRecords::Snapshot snapshot, records_.TakeSnapshot());
  if (!HasOnlyArchived(snapshot.runs)) return absl::OkStatus();
  return Error(Code::kFailedPrecondition, "some checkpoints are only in an archive, and ",
               archive_.name(), " is not that one; copy it there, or remove those checkpoints");
}

absl::Status Ownership::Look() {
  RETURN_IF_ERROR(Bind());
  const v1::ArchiveState state = records_.archive_state();
  const absl::Time torn_since = std::exchange(torn_since_, absl::InfiniteFuture());
  ASSIGN_OR_RETURN(const std::optional<v1::ArchiveOwner> found, archive_.ReadOwner());
  v1::ArchiveOwner owner = found.value_or(v1::ArchiveOwner());
  if (found && owner.archive().empty() && owner.format_version() <= kFormatVersion) {
    // Its writer may be at work, or may have been killed.
    torn_since_ = std::min(torn_since, SteadyNow());
    if (SteadyNow() - torn_since_ < PatienceWith(poll_))
      return Error(Code::kUnavailable, "cannot read ", kOwnerFile, " in ", archive_.name());
    owner.set_archive(state.archive());
  }
  RETURN_IF_ERROR(CheckIdentity(owner, state));
  if (!found) {
    RETURN_IF_ERROR(archive_.CheckNoneWasMeant());
    Log(Level::kWarning, archive_.name(), " holds no archive, so ckptd starts a new one there");
  }
  // Another store may have added checkpoints.
  if (state.read() && owner.store() != records_.store_id())
    RETURN_IF_ERROR(records_.ChangeArchiveState([](auto& now) { now.set_read(false); }));

  if (!token_.empty() && owner.token() == token_ && state.token() == token_) {
    if (owner.claim().empty()) return absl::OkStatus();
    Log(Level::kWarning, "another ckptd wants the archive ", archive_.name(),
        ", and is refused: ", Printable(owner.claim()));
    owner.clear_claim();
    return archive_.rclone().Write(kOwnerFile, ToJson(owner));
  }
  const bool restarted = owner.token() == state.token() && owner.node() == node_;
  if (!owner.token().empty() && owner.token() != token_ && !restarted)
    RETURN_IF_ERROR(Claim(owner));
  return Take(std::move(owner));
}

absl::Status Ownership::Claim(v1::ArchiveOwner owner) {
  const bool same_store = owner.store() == records_.store_id();
  const bool answered = !claim_.empty() && owner.claim() != claim_;
  has_lost_ = has_lost_ || answered || !token_.empty();
  token_.clear();
  if (answered) claim_.clear();
  if (has_lost_ && (answered || !same_store)) {
    return Error(Code::kFailedPrecondition, "the archive ", archive_.name(), " is in use by ",
                 NameOfOwner(owner),
                 "; give each store a path of its own, or stop that one and restart this one");
  }
  if (claim_.empty()) {
    owner.set_claim(absl::StrCat(ThisHost(), " ", Id::Random().Hex()));
    RETURN_IF_ERROR(archive_.rclone().Write(kOwnerFile, ToJson(owner)));
    claim_ = owner.claim();
    claimed_at_ = SteadyNow();
  }
  const absl::Duration patience = PatienceWith(absl::Milliseconds(owner.poll_ms()));
  if (SteadyNow() - claimed_at_ >= patience) return absl::OkStatus();
  return Error(same_store ? Code::kUnavailable : Code::kFailedPrecondition, "ckptd waits ",
               absl::FormatDuration(patience), " to see whether ", NameOfOwner(owner),
               " still uses the archive ", archive_.name());
}

absl::Status Ownership::Take(v1::ArchiveOwner owner) {
  token_ = Id::Random().Hex();
  claim_.clear();
  has_lost_ = false;
  if (owner.archive().empty()) owner.set_archive(Id::Random().Hex());
  owner.set_format_version(kFormatVersion);
  owner.set_store(records_.store_id());
  owner.set_node(node_);
  owner.set_host(ThisHost());
  owner.set_token(token_);
  owner.set_poll_ms(absl::ToInt64Milliseconds(poll_));
  owner.clear_claim();
  absl::Status status = archive_.rclone().Write(kOwnerFile, ToJson(owner));
  if (status.ok()) status = archive_.rclone().Sync();
  const auto written = status.ok() ? archive_.ReadOwner() : status;
  if (!written.ok() || !*written || (*written)->token() != token_) {
    token_.clear();
    RETURN_IF_ERROR(written.status());
    return Error(Code::kUnavailable, "the archive ", archive_.name(), " did not keep ", kOwnerFile);
  }
  ++term_;
  archive_.Expect(owner.archive());
  return records_.ChangeArchiveState([&](v1::ArchiveState& state) {
    state.set_archive(owner.archive());
    state.set_token(token_);
  });
}

}  // namespace ckptd::server
