#include "server/cluster/repair/auditor.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/id.h"
#include "common/log.h"
#include "server/cluster/metadata/returns.h"

namespace ckptd::server {

bool Auditor::Pass() {
  const ClusterView view = context_.metadata.CachedAll();
  const uint64_t troubles = context_.local_stripes.troubles();
  const bool troubled = std::exchange(troubles_, troubles) != troubles;
  bool changed =
      std::erase_if(runs_, [&](const auto& at) { return !view.runs.contains(at.first); }) > 0 ||
      view.runs.empty();
  bool complete = true;
  for (const auto& [key, run] : view.runs) {
    if (context_.stop.HasBeenNotified()) return false;
    RunNotes& notes = runs_[key];
    if (troubled) notes = {.needs = std::move(notes.needs)};
    const RunView seen{view.members, run};
    if (notes.done == seen) continue;
    changed = true;
    const bool deleted = DeleteLeaving(run->run);
    const bool audited = Audit(seen, notes);
    if (audited && deleted) notes.done = seen;
    complete = complete && audited;
  }
  if (changed) CountStrays(context_.metadata.CachedAll());
  return complete;
}

bool Auditor::DeleteLeaving(const std::string& run) {
  const auto leaves = [&](const RunState& state, const std::string& stripe) {
    const Copy* copy = state.CopyOn(stripe, context_.id());
    return copy != nullptr && copy->state() == kLeaving;
  };
  const RunView cached = context_.metadata.Cached(run);
  std::map<std::string, LocalStripes::StripeLock> stripe_locks;
  for (const auto& [stripe, record] : cached.run->stripes) {
    if (leaves(*cached.run, stripe)) stripe_locks[stripe] = context_.local_stripes.TryLock(stripe);
  }
  if (stripe_locks.empty()) return true;
  const absl::StatusOr<RunView> fresh = context_.metadata.Read(run);
  if (!fresh.ok() || !fresh->members->CheckEnough().ok()) return false;
  const size_t left = std::erase_if(stripe_locks, [&](const auto& at) {
    return at.second == nullptr || !leaves(*fresh->run, at.first) ||
           !context_.local_stripes.Delete(at.first).ok();
  });
  const auto acknowledge = [&](RunState& state, const Members& /*members*/) {
    for (const auto& [stripe, stripe_lock] : stripe_locks) {
      if (!leaves(state, stripe)) continue;
      auto& copies = *state.stripes[stripe].mutable_copies();
      copies.erase(std::ranges::find(copies, context_.id(), &Copy::node));
      if (copies.empty()) state.stripes.erase(stripe);
    }
    return absl::OkStatus();
  };
  return !stripe_locks.empty() && context_.metadata.Update(run, acknowledge).ok() && left == 0;
}

bool Auditor::Audit(const RunView& view, RunNotes& notes) {
  const RunState& run = *view.run;
  const bool narrow = view.members->CheckEnough().ok();
  const bool repairs = context_.options.repair_bytes_per_second > 0;
  std::erase_if(notes.needs, [&](const auto& at) { return !run.checkpoints.contains(at.first); });
  std::map<std::string, std::string> audited = std::exchange(notes.audited, {});
  std::map<std::string, std::pair<Verdict, LocalStripes::StripeLock>> news;
  bool complete = true;
  for (const auto& [stripe, users] : run.UsersOfStripes()) {
    const Copy* copy = run.CopyOn(stripe, context_.id());
    if (copy == nullptr ? !context_.local_stripes.Has(stripe) : copy->state() == kLeaving) continue;
    // Only repair can tell whether it has holes where a checkpoint that is coming back has bytes.
    const int64_t checked_for = copy == nullptr ? 0 : copy->checked_for();
    if (copy != nullptr && checked_for < LatestReturn(users)) continue;
    std::string basis =
        absl::StrCat(copy == nullptr ? -1 : copy->state(), narrow, users[0]->pinned(), checked_for);
    for (const cluster::CheckpointRecord* user : users) basis += user->summary().id();
    if (audited[stripe] != basis) {
      LocalStripes::StripeLock stripe_lock = context_.local_stripes.TryLock(stripe);
      absl::StatusOr<Verdict> verdict;
      // If repair has just brought bytes back, this view would free them.
      const RunView now = context_.metadata.Cached(run.run);
      const Copy* current = now.run->CopyOn(stripe, context_.id());
      if (stripe_lock != nullptr && (current == nullptr || current->checked_for() == checked_for)) {
        verdict = stripe == StripeOf(users[0]->summary().id())
                      ? AuditManifest(*users[0])
                      : AuditPacks(stripe, users, narrow, notes);
      }
      if (verdict.value_or(Verdict::kWhole) == Verdict::kAbsent && MayComeBack(view, stripe))
        verdict = Verdict::kAway;
      const bool away = verdict.value_or(Verdict::kWhole) == Verdict::kAway;
      complete = complete && verdict.ok() && !away;  // It is looked at until that changes.
      if (!verdict.ok() || (away && copy->away())) continue;
      const bool whole = *verdict == Verdict::kWhole;
      if (copy == nullptr || away || copy->away() || whole != (copy->state() == kGood) ||
          copy->present() != (*verdict == Verdict::kFailedACheck) ||
          (!whole && !repairs && !copy->stalled())) {
        news[stripe] = {*verdict, std::move(stripe_lock)};
        continue;
      }
    }
    notes.audited[stripe] = std::move(basis);
  }
  if (news.empty()) return complete;
  const auto record = [&](RunState& state, const Members& /*members*/) {
    for (const auto& [stripe, found] : news) {
      Copy& copy = state.ClaimCopy(stripe, context_.id());
      copy.set_away(found.first == Verdict::kAway);
      if (copy.state() == kLeaving || copy.away()) continue;
      const bool whole = found.first == Verdict::kWhole;
      copy.set_state(whole ? kGood : kLacking);
      copy.set_stalled(!whole && !repairs);
      copy.set_present(found.first == Verdict::kFailedACheck);
    }
    MarkUnchecked(state);
    return absl::OkStatus();
  };
  return context_.metadata.Update(run.run, record).ok() && complete;
}

// As for a node that is down, repair waits a while. The last copy is never given up.
bool Auditor::MayComeBack(const RunView& view, const std::string& stripe) const {
  const Copy* own = view.run->CopyOn(stripe, context_.id());
  if (own == nullptr || own->state() != kGood || context_.packs.volumes().CheckAllSound().ok())
    return false;
  return context_.packs.volumes().TroubledFor() < context_.options.repair_delay ||
         view.run->GoodCopies(stripe, view.members.get()) < (own->away() ? 1U : 2U);
}

absl::StatusOr<Auditor::Verdict> Auditor::AuditManifest(const cluster::CheckpointRecord& record) {
  const std::string stripe = StripeOf(record.summary().id());
  const absl::StatusOr<std::shared_ptr<File>> file = context_.local_stripes.OpenManifest(stripe);
  const absl::StatusOr<Manifest> manifest = file.ok() ? Manifest::Open(*file) : file.status();
  if (absl::IsUnavailable(manifest.status())) return manifest.status();
  if (!manifest.ok() || manifest->root().summary().id() != record.summary().id() ||
      context_.local_stripes.IsSuspect(stripe)) {
    const bool is_anothers =
        manifest.ok() && manifest->root().summary().id() != record.summary().id();
    if (is_anothers || !context_.local_stripes.MendManifest(stripe))
      return file.ok() ? Verdict::kFailedACheck : Verdict::kAbsent;
  }
  RETURN_IF_ERROR(context_.local_stripes.SetPinned(record.summary(), record.pinned()));
  return Verdict::kWhole;
}

// A later checkpoint uses no byte of the stripe that one of these does not, since it could only
// inherit it. So it does not matter if the view is old, unless a checkpoint has returned since.
absl::StatusOr<Auditor::Verdict> Auditor::AuditPacks(const std::string& stripe, const Users& users,
                                                     bool narrow, RunNotes& notes) {
  Needs needs;
  for (const cluster::CheckpointRecord* user : users) {
    const std::string id = HexId(user->summary());
    if (!notes.needs.contains(id)) {
      ASSIGN_OR_RETURN(const Manifest manifest, manifests_.Open(user->summary()));
      for (const v1::PackRef& pack : manifest.root().packs()) {
        notes.needs[id][StripeOf(pack.id())][*Id::FromBytes(pack.id())] = {pack.length(),
                                                                           UnusedOf(pack)};
      }
    }
    for (const auto& [pack, needed] : notes.needs[id][stripe]) {
      Ranges& unused = needs.try_emplace(pack, needed).first->second.unused;
      unused = InBoth(unused, needed.unused);
    }
  }
  Verdict verdict = Verdict::kWhole;
  std::vector<PackHold> holds;
  for (const auto& [id, needed] : needs) {
    const Pack& pack = *holds.emplace_back(context_.packs.Hold(id, needed.unused));
    ASSIGN_OR_RETURN(const bool there, context_.packs.IsThere(id, needed.length));
    if (pack.suspect) verdict = std::min(verdict, Verdict::kFailedACheck);
    if (!there) verdict = Verdict::kAbsent;
  }
  if (narrow) context_.local_stripes.Narrow(stripe, std::move(holds));
  return verdict;
}

void Auditor::CountStrays(const ClusterView& view) {
  const std::vector<std::string> here = context_.local_stripes.IdleStripes();
  std::set<std::string> strays(here.begin(), here.end());
  for (const auto& [key, run] : view.runs) {
    for (const auto& [stripe, record] : run->stripes) strays.erase(stripe);
  }
  if (!view.members->CheckReady().ok() || strays_.exchange(strays.size()) >= strays.size()) return;
  Log(Level::kWarning, "no record names the packs and manifests whose ids start with ",
      absl::StrJoin(strays, ", "));
}

}  // namespace ckptd::server
