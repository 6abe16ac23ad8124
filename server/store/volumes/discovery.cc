// A store is made in three rounds, so that a crash in between can be told from a missing disk:
//
//  1. Every directory gets ckptd.json.new.
//  2. The first directory gets manifests/, and every directory packs/. All still count as empty.
//  3. Each ckptd.json.new is renamed to ckptd.json. Once one is, start-up finishes the others.
#include "server/store/volumes/discovery.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/id.h"
#include "common/log.h"
#include "common/names.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {
namespace {

using Candidates = std::deque<Candidate>;

// Rounds 1 and 2.
absl::Status Initialise(Disk& disk, Candidates& given, OtherFiles others) {
  Roster roster;
  roster.set_format_version(kFormatVersion);
  roster.set_store(Id::Random().Hex());
  for (const Candidate& one : given) {
    RETURN_IF_ERROR(one.CheckEmpty(disk, others));
    roster.add_members()->set_path(RosterPath(one.path));
  }
  roster.mutable_members(0)->set_manifests(true);
  for (Candidate& one : given) {
    RETURN_IF_ERROR(WriteJson(disk, one.Join(kNewIdentityFile), roster));
    one.roster = roster;
    roster.set_index(roster.index() + 1);
  }
  RETURN_IF_ERROR(disk.MakeDirectory(given[0].Join(kManifestsDirectory)));
  for (const Candidate& one : given) {
    RETURN_IF_ERROR(disk.MakeDirectory(one.Join(kPacksDirectory)));
    RETURN_IF_ERROR(disk.SyncDirectory(one.path));
  }
  return absl::OkStatus();
}

class Search {
 public:
  Search(Disk& disk, Candidates given) : disk_(disk), seen_(std::move(given)) {}

  absl::StatusOr<Discovered> Run() {
    for (const Candidate& one : seen_) RETURN_IF_ERROR(Consider(one));
    if (newest_ == nullptr) {
      return std::ranges::find_if(seen_,
                                  [](const Candidate& one) { return one.Has(kIdentityFile); })
          ->roster.status();
    }
    const size_t given = seen_.size();
    // Each that is found may know of more.
    for (size_t before = 0; std::exchange(before, seen_.size()) != seen_.size();)
      RETURN_IF_ERROR(LookForTheRest());

    Discovered found{*newest_->roster};
    const std::string newest_path = newest_->path;
    found.members.resize(found.roster.members_size());
    for (size_t at = 0; at < seen_.size(); ++at) {
      if (seen_[at].roster.ok()) RETURN_IF_ERROR(Place(seen_[at], at < given, newest_path, found));
    }
    for (size_t at = 0; at < seen_.size(); ++at) {
      if (!seen_[at].roster.ok() && !seen_[at].path.empty())
        RETURN_IF_ERROR(PlaceUnknown(seen_[at], at < given, found));
    }
    return found;
  }

 private:
  absl::Status Consider(const Candidate& one) {
    if (!one.roster.ok()) return absl::OkStatus();
    if (newest_ != nullptr && one.roster->store() != newest_->roster->store()) {
      return Error(Code::kInvalidArgument, one.path, " and ", newest_->path,
                   " belong to different stores");
    }
    if (newest_ == nullptr || IsNewer(*one.roster, *newest_->roster)) newest_ = &one;
    return absl::OkStatus();
  }

  // A copy of a directory must not be joined with the others of the original.
  bool SomeHaveMoved() const {
    const Roster& roster = *newest_->roster;
    return std::ranges::any_of(seen_, [&](const Candidate& one) {
      const int index = one.roster.ok() ? static_cast<int>(one.roster->index()) : INT32_MAX;
      return index < roster.members_size() && roster.members(index).path() != RosterPath(one.path);
    });
  }

  absl::Status LookForTheRest() {
    const Roster roster = *newest_->roster;
    for (int index = 0; index < roster.members_size(); ++index) {
      const std::string& path = roster.members(index).path();
      const auto is_it = [&](const Candidate& one) {
        return one.roster.ok() ? std::cmp_equal(one.roster->index(), index)
                               : RosterPath(one.path) == path;
      };
      if (roster.members(index).state() == Roster::LEFT || std::ranges::any_of(seen_, is_it))
        continue;
      if (SomeHaveMoved()) return NotGiven(path);
      ASSIGN_OR_RETURN(Candidate one, Candidate::At(disk_, path));
      if (one.roster.ok() && !HaveDiverged(*one.roster, roster)) {
        if (absl::Status other = one.CheckIs(roster, index); !other.ok()) one.roster = other;
      }
      RETURN_IF_ERROR(Consider(seen_.emplace_back(std::move(one))));
    }
    return absl::OkStatus();
  }

  absl::Status NotGiven(const std::string& path) const {
    for (const Candidate& one : seen_) RETURN_IF_ERROR(one.roster.status());
    return Error(Code::kInvalidArgument, "the store has moved, and its directory that was at ",
                 path, " is not among those given; if its disk is dead, give that path");
  }

  static void PassOver(const Candidate& one) {
    Log(Level::kWarning, one.path,
        " is not one of the store's directories any more; take it out of --data-dir, or add it "
        "again with \"ckpt disks URL --add\"");
  }

  static absl::Status Place(Candidate& one, bool given, const std::string& newest_path,
                            Discovered& found) {
    const auto index = static_cast<int>(one.roster->index());
    if (index >= found.roster.members_size() ||
        found.roster.members(index).state() == Roster::LEFT) {
      if (given) PassOver(one);
      return absl::OkStatus();
    }
    if (HaveDiverged(*one.roster, found.roster)) return Diverged(one.path, newest_path);
    Candidate& place = found.members[index];
    if (!place.path.empty())
      return Error(Code::kInvalidArgument, one.path, " is a copy of ", place.path);
    if (!given)
      Log(Level::kWarning, "the store also has ", one.path,
          ", which is used; add it to --data-dir");
    place = std::exchange(one, {});
    return absl::OkStatus();
  }

  static absl::Status PlaceUnknown(Candidate& one, bool given, Discovered& found) {
    bool has_left = false;
    for (int index = 0; index < found.roster.members_size(); ++index) {
      const Roster::Member& member = found.roster.members(index);
      if (member.path() != RosterPath(one.path)) continue;
      has_left = has_left || member.state() == Roster::LEFT;
      if (member.state() == Roster::LEFT || !found.members[index].path.empty()) continue;
      found.members[index] = {.path = one.path, .roster = one.roster};
      return absl::OkStatus();
    }
    if (given && has_left) PassOver(one);
    if (!given || has_left) return absl::OkStatus();
    RETURN_IF_ERROR(one.listed);
    if (one.Has(kIdentityFile)) return one.roster.status();
    // It may be the bare mount point of a new disk.
    return Error(Code::kInvalidArgument, one.path,
                 " is not part of the store yet; start without it, and then run \"ckpt disks URL "
                 "--add ",
                 RosterPath(one.path), "\"");
  }

  Disk& disk_;
  Candidates seen_;
  const Candidate* newest_ = nullptr;
};

absl::Status CheckManifestsAreThere(const Discovered& found, const std::vector<std::string>& paths,
                                    const DiscoveryOptions& options) {
  std::vector<absl::string_view> missing;
  std::vector<std::string> present;
  bool any = false;
  for (int index = 0; index < found.roster.members_size(); ++index) {
    const Candidate& member = found.members[index];
    if (member.roster.ok()) present.push_back(member.path);
    if (!found.roster.members(index).manifests()) continue;
    any = any || member.roster.ok();
    if (!member.roster.ok()) missing.push_back(member.roster.status().message());
  }
  if (!any) {
    return Error(Code::kUnavailable, "no directory that has the manifests is there: ",
                 absl::StrJoin(missing, "; and "));
  }
  if (!options.known || options.new_store) return absl::OkStatus();
  RETURN_IF_ERROR(options.known->Check(present, found.roster.store()));
  return missing.empty() ? absl::OkStatus() : options.known->CheckNotBehind(paths, found.roster);
}

}  // namespace

absl::StatusOr<Discovered> Discover(Disk& disk, const std::vector<std::string>& paths,
                                    const DiscoveryOptions& options) {
  if (paths.empty()) return absl::InvalidArgumentError("no data directory was given");
  Candidates given;
  for (const std::string& path : paths) {
    ASSIGN_OR_RETURN(given.emplace_back(), Candidate::At(disk, path));
  }
  if (std::ranges::none_of(given, [](const Candidate& one) { return one.Has(kIdentityFile); })) {
    if (options.known && !options.new_store) RETURN_IF_ERROR(options.known->Check(paths, ""));
    RETURN_IF_ERROR(Initialise(disk, given, options.others));
  }
  ASSIGN_OR_RETURN(Discovered found, Search(disk, std::move(given)).Run());
  RETURN_IF_ERROR(CheckManifestsAreThere(found, paths, options));
  return found;
}

}  // namespace ckptd::server
