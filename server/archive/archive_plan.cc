#include "server/archive/archive_plan.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "server/catalog/ranking.h"
#include "server/catalog/retention.h"
#include "server/catalog/steps.h"

namespace ckptd::server {
namespace {

std::pair<int64_t, int64_t> OrderOf(const v1::Root* entry) {
  return {entry->summary().step(), entry->summary().created_unix_ms()};
}

class RunPlanner {
 public:
  // `entries` has the highest step first.
  RunPlanner(const ArchiveRecords::Snapshot& snapshot, const ArchiveIndex& index,
             const Steps& steps, const ArchivePlan::Entries& entries, ArchivePlan& plan)
      : snapshot_(snapshot), index_(index), steps_(steps), entries_(entries), plan_(plan) {}

  // Whether the two sides have different runs of one name. Joined, the retention of one would
  // remove the checkpoints of the other.
  bool IsConflict(bool began_empty) const {
    const v1::Root* foreign = HighestForeign();
    if (steps_.empty() || foreign == nullptr) return false;
    const auto is_ours = [this](const v1::Root* entry) { return IsOurs(*entry); };
    // A job may have gone on saving to a store that was wiped, with higher steps.
    if (!began_empty && std::ranges::none_of(entries_, is_ours)) return true;
    // Below the last step in common, the other store's retention may have removed some.
    for (const auto& [step, record] : std::views::reverse(steps_)) {
      if (index_.entries.contains(record.summary.id())) break;
      if (step <= foreign->summary().step() && !record.only_archived) return true;
    }
    return false;
  }

  // For the marks that the archive does not bear out.
  void PlanMarks() {
    for (const auto& [step, record] : steps_) {
      const std::string& id = record.summary.id();
      if (!record.only_archived && record.archived && !IsInArchive(record))
        plan_.to_unmark.push_back(record.summary);
      if (record.only_archived && !record.damaged &&
          (!index_.entries.contains(id) || index_.incomplete.contains(id))) {
        plan_.incomplete.push_back(record.summary);
      }
    }
  }

  void PlanEntries() {
    ArchivePlan::Entries unwanted;
    // The store's run was removed to make way for another's, which may have steps in common with
    // it.
    const bool made_way = steps_.empty() && HighestForeign() != nullptr;
    const v1::Root* above = nullptr;
    for (const v1::Root* entry : entries_) {
      const v1::Summary& summary = entry->summary();
      const bool overwritten = above != nullptr && above->summary().step() == summary.step();
      if (const Record* record = RecordOf(*entry)) {
        PlanListed(*entry, *record);
      } else if (snapshot_.others.contains(summary.id())) {
        continue;
      } else if (snapshot_.removed.contains(summary.id())) {
        made_way ? plan_.to_forget.push_back(summary) : unwanted.push_back(entry);
        continue;
      } else if (overwritten) {
        unwanted.push_back(entry);
      } else if (!steps_.contains(summary.step()) && !HidesAWholeOne(*entry)) {
        plan_.to_adopt.push_back(entry);
      }
      if (!index_.incomplete.contains(summary.id())) above = entry;
    }
    const auto spared = std::ranges::find_if(
        unwanted, [&](const v1::Root* entry) { return AwaitsSuccessor(entry->summary().step()); });
    if (spared != unwanted.end()) unwanted.erase(spared);
    plan_.to_withdraw.insert(plan_.to_withdraw.end(), unwanted.begin(), unwanted.end());
  }

  void PlanSending() {
    const Record* latest = LatestUndamaged(steps_);
    if (latest == nullptr) return;
    std::set<int64_t> expired;
    for (const Removal& removal : Expired(steps_)) expired.insert(removal.summary.step());
    const v1::KeepRules& rules = latest->summary.keep();
    std::vector<const Record*> best = BestFirst(steps_, rules);
    best.resize(std::min<size_t>(best.size(), rules.best()));
    for (const auto& [step, record] : std::views::reverse(steps_)) {
      if (record.only_archived || IsInArchive(record)) continue;
      if (record.damaged || expired.contains(step)) continue;
      const bool kept = record.pinned || latest->keep_last == 0 ||
                        (rules.every() > 0 && step % rules.every() == 0) ||
                        std::ranges::count(best, &record) > 0;
      (&record == latest ? plan_.latest
       : kept            ? plan_.kept
                         : plan_.others)
          .push_back(record.summary);
    }
  }

 private:
  const Record* RecordOf(const v1::Root& entry) const {
    const auto at = steps_.find(entry.summary().step());
    return at != steps_.end() && at->second.summary.id() == entry.summary().id() ? &at->second
                                                                                 : nullptr;
  }

  bool IsOurs(const v1::Root& entry) const {
    const std::string& id = entry.summary().id();
    return snapshot_.stores.contains(entry.archived_by()) || RecordOf(entry) != nullptr ||
           snapshot_.removed.contains(id) || snapshot_.others.contains(id);
  }

  const v1::Root* HighestForeign() const {
    const auto at = std::ranges::find_if_not(entries_, [this](auto* one) { return IsOurs(*one); });
    return at == entries_.end() ? nullptr : *at;
  }

  bool HidesAWholeOne(const v1::Root& entry) const {
    return index_.incomplete.contains(entry.summary().id()) &&
           std::ranges::any_of(entries_, [&](const v1::Root* other) {
             return other->summary().step() == entry.summary().step() &&
                    !index_.incomplete.contains(other->summary().id());
           });
  }

  bool IsInArchive(const Record& record) const {
    const auto entry = index_.entries.find(record.summary.id());
    return entry != index_.entries.end() && index_.IsWhole(entry->second);
  }

  void PlanListed(const v1::Root& entry, const Record& record) {
    const v1::Summary& summary = entry.summary();
    if (record.pinned != index_.files.contains(ArchivedPinPath(summary)))
      (record.pinned ? plan_.to_pin : plan_.to_unpin).push_back(summary);
    if (record.archived && (!record.damaged || record.only_archived)) return;
    if (!index_.IsWhole(entry)) return;
    if (!record.archived) plan_.to_mark.push_back(&entry);
    if (record.damaged && !record.only_archived) plan_.to_evict.push_back(summary);
  }

  // Retention runs ahead of a slow archive, which must not be left with nothing as recent.
  bool AwaitsSuccessor(int64_t step) const {
    bool any = false;
    for (auto at = steps_.lower_bound(step); at != steps_.end(); ++at) {
      if (IsInArchive(at->second)) return false;
      any = any || (!at->second.damaged && !at->second.only_archived);
    }
    return any;
  }

  const ArchiveRecords::Snapshot& snapshot_;
  const ArchiveIndex& index_;
  const Steps& steps_;
  const ArchivePlan::Entries& entries_;
  ArchivePlan& plan_;
};

}  // namespace

ArchivePlan PlanArchive(const ArchiveRecords::Snapshot& snapshot, const ArchiveIndex& index,
                        bool began_empty) {
  std::map<std::string, ArchivePlan::Entries> by_run;
  for (const auto& [key, steps] : snapshot.runs) by_run[key];
  for (const auto& [id, entry] : index.entries)
    by_run[RunKey(entry.summary().run())].push_back(&entry);

  ArchivePlan plan;
  const Steps none;
  std::map<std::string, int64_t> newest_archived;
  for (auto& [key, entries] : by_run) {
    std::ranges::sort(entries, std::greater(), OrderOf);
    const auto steps = snapshot.runs.find(key);
    RunPlanner planner(snapshot, index, steps == snapshot.runs.end() ? none : steps->second,
                       entries, plan);
    planner.PlanMarks();
    if (planner.IsConflict(began_empty)) {
      plan.conflicts.push_back(entries[0]->summary().run());
      continue;
    }
    planner.PlanEntries();
    planner.PlanSending();
    if (!entries.empty()) newest_archived[entries[0]->summary().run()] = OrderOf(entries[0]).second;
  }
  // Runs take turns, so that one which saves often keeps no other out.
  std::ranges::stable_sort(plan.latest, {},
                           [&](const v1::Summary& one) { return newest_archived[one.run()]; });
  for (ArchivePlan::Summaries* some : {&plan.kept, &plan.others})
    std::ranges::stable_sort(*some, std::greater(), &v1::Summary::created_unix_ms);

  std::set<std::string> to_send;
  for (const ArchivePlan::Summaries* some : {&plan.latest, &plan.kept, &plan.others}) {
    for (const v1::Summary& one : *some) to_send.insert(one.id());
  }
  for (const auto& [id, entry] : index.pending) {
    // An entry that cannot be read may use any pack of its run.
    const std::string prefix = kArchivedManifests + RunKey(entry.summary().run());
    const auto unreadable = index.unreadable.lower_bound(prefix);
    if (!to_send.contains(id) &&
        (unreadable == index.unreadable.end() || !unreadable->starts_with(prefix))) {
      plan.to_clean.push_back(&entry);
    }
  }
  for (const auto& [id, summary] : snapshot.removed) {
    if (!index.entries.contains(id)) plan.to_forget.push_back(summary);
  }
  return plan;
}

// Of two checkpoints that share a pack, the later uses no byte of it that the earlier does not.
PacksToSend PacksFor(const v1::Root& root, const ArchiveIndex& index) {
  std::map<std::string, uint64_t> checked;
  for (const auto& [id, entry] : index.entries) {
    if (entry.summary().run() != root.summary().run()) continue;
    for (const v1::PackRef& pack : entry.packs())
      checked[pack.id()] = std::max(checked[pack.id()], pack.used_bytes());
  }
  PacksToSend which;
  for (int at = 0; at < root.packs_size(); ++at) {
    const v1::PackRef& pack = root.packs(at);
    const bool there = index.Has(pack);
    if (there && checked.contains(pack.id()) && checked[pack.id()] >= pack.used_bytes()) continue;
    which.packs.push_back(at);
    if (there) which.if_wrong.insert(at);
  }
  return which;
}

std::vector<std::string> GarbageOf(const ArchivePlan::Entries& cleaned, const ArchiveIndex& index) {
  std::set<std::string> packs;
  std::vector<std::string> paths;
  for (const v1::Root* entry : cleaned) {
    if (index.entries.contains(entry->summary().id())) continue;
    for (const v1::PackRef& pack : entry->packs()) packs.insert(pack.id());
    paths.push_back(ArchivedManifestPath(entry->summary()));
    paths.push_back(ArchivedPinPath(entry->summary()));
  }
  const std::set<const v1::Root*> going(cleaned.begin(), cleaned.end());
  for (const ArchiveIndex::Entries* some : {&index.entries, &index.pending}) {
    for (const auto& [id, entry] : *some) {
      if (packs.empty() || going.contains(&entry)) continue;
      for (const v1::PackRef& pack : entry.packs()) packs.erase(pack.id());
    }
  }
  for (const std::string& pack : packs) paths.push_back(ArchivedPackPath(pack));
  return paths;
}

}  // namespace ckptd::server
