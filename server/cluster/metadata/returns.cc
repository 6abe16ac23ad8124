#include "server/cluster/metadata/returns.h"

#include <algorithm>
#include <vector>

namespace ckptd::server {
namespace {

bool IsBack(const RunState& run, const std::string& stripe, int64_t number) {
  return std::ranges::any_of(run.CopiesOf(stripe), [&](const Copy& copy) {
    return copy.state() == kGood && copy.checked_for() >= number;
  });
}

bool IsFetching(const Copy& copy, const Members& members) {
  return copy.state() == kLacking && members.Keeps(copy.node()) && !copy.stalled() &&
         copy.failure().empty();
}

}  // namespace

void LeaveToArchive(cluster::CheckpointRecord& record) {
  if (!record.only_archived()) record.set_manifest_damaged(false);
  record.set_only_archived(true);
  record.clear_uses();
  record.clear_returned();
  record.clear_damaged();
  record.clear_unproven();
}

int64_t LatestReturn(const std::vector<const cluster::CheckpointRecord*>& users) {
  int64_t latest = 0;
  for (const cluster::CheckpointRecord* user : users) latest = std::max(latest, user->returned());
  return latest;
}

void MarkUnchecked(RunState& run) {
  for (const auto& [id, record] : run.checkpoints) {
    if (record.returned() == 0) continue;
    for (const cluster::CheckpointRecord::Use& use : record.uses()) {
      if (!run.stripes.contains(use.stripe())) continue;
      for (Copy& copy : *run.stripes[use.stripe()].mutable_copies()) {
        if (copy.state() == kGood && copy.checked_for() < record.returned())
          copy.set_state(kLacking);
      }
    }
  }
}

absl::StatusOr<uint64_t> AdvanceReturn(RunState& run, const Members& members,
                                       cluster::CheckpointRecord& record,
                                       const cluster::CheckpointRecord& whole) {
  if (!record.only_archived()) return 0;
  if (record.uses().empty()) record.set_returned(run.revision);
  // The nodes need the manifest to check the packs.
  const std::string manifest = StripeOf(record.summary().id());
  const bool has_manifest = record.uses_size() > 1 || IsBack(run, manifest, record.returned());
  record.clear_uses();
  uint64_t left = 0;
  absl::Status failure;
  bool under_way = false;
  for (const cluster::CheckpointRecord::Use& use : whole.uses()) {
    if (has_manifest || use.stripe() == manifest) *record.add_uses() = use;
    if (IsBack(run, use.stripe(), record.returned())) continue;
    left += std::max<uint64_t>(use.bytes(), 1);
    const std::vector<Copy> copies = run.CopiesOf(use.stripe());
    const bool fetching =
        std::ranges::any_of(copies, [&](const Copy& copy) { return IsFetching(copy, members); });
    under_way = under_way || fetching;
    for (const Copy& copy : copies) {
      if (!fetching && copy.state() == kLacking && !copy.failure().empty())
        failure.Update(absl::Status(static_cast<Code>(copy.failure_code()), copy.failure()));
    }
  }
  MarkUnchecked(run);
  RETURN_IF_ERROR(failure);
  if (left > 0 && !under_way)
    return absl::UnavailableError("no node has begun to bring it back; they may have no room");
  record.set_only_archived(left > 0);
  if (left == 0) record.clear_manifest_damaged();
  return left;
}

bool ComesFromArchive(const RunState& run, const std::string& stripe, const Members& members) {
  return run.GoodCopies(stripe, &members) == 0 &&
         std::ranges::any_of(run.checkpoints, [&](const auto& at) {
           return at.second.archived() &&
                  std::ranges::count(at.second.uses(), stripe,
                                     &cluster::CheckpointRecord::Use::stripe) > 0;
         });
}

bool IsFetchedByAnother(const RunState& run, const std::string& stripe, const Members& members,
                        const std::string& node) {
  if (!ComesFromArchive(run, stripe, members)) return false;
  for (const Copy& copy : run.CopiesOf(stripe)) {
    if (IsFetching(copy, members)) return copy.node() != node;
  }
  return false;
}

}  // namespace ckptd::server
