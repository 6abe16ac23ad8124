#include "server/store/volumes/roster.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "common/text.h"
#include "server/store/disk/json_file.h"

namespace ckptd::server {

std::string RosterPath(const std::string& path) {
  std::error_code ignored;
  return Printable(
      (std::filesystem::absolute(path, ignored) / "").lexically_normal().parent_path().string());
}

absl::StatusOr<Roster> ReadRoster(Disk& disk, const std::string& file) {
  Roster roster;
  ASSIGN_OR_RETURN(const bool parsed, ReadJson(disk, file, roster));
  if (parsed && roster.format_version() > kFormatVersion) {
    return Error(Code::kUnimplemented, file, " has format version ", roster.format_version(),
                 " and this ckptd reads up to ", kFormatVersion, "; use a newer ckptd");
  }
  for (const std::string& path : roster.siblings()) {
    Roster::Member& member = *roster.add_members();
    member.set_path(RosterPath(path));
    member.set_manifests(roster.members_size() == 1);
  }
  roster.clear_siblings();
  if (!parsed || roster.format_version() == 0 ||
      std::cmp_greater_equal(roster.index(), roster.members_size()) ||
      std::ranges::none_of(roster.members(), &Roster::Member::manifests)) {
    return Error(Code::kDataLoss, file, " is damaged");
  }
  return roster;
}

void DropManifestsFrom(Roster& roster, int index) {
  constexpr int kMostRemembered = 32;
  roster.mutable_members(index)->set_manifests(false);
  roster.set_drops(roster.drops() + 1);
  roster.add_last_dropped(index);
  if (roster.last_dropped_size() > kMostRemembered)
    roster.mutable_last_dropped()->erase(roster.last_dropped().begin());
}

// A change that was cut short may have reached only a directory that was then dropped.
bool IsNewer(const Roster& a, const Roster& b) {
  return std::pair(a.drops(), a.generation()) > std::pair(b.drops(), b.generation());
}

bool HaveDiverged(const Roster& a, const Roster& b) {
  const auto first_of = [](const Roster& one) { return one.drops() - one.last_dropped_size(); };
  for (uint64_t drop = std::max(first_of(a), first_of(b)); drop < std::min(a.drops(), b.drops());
       ++drop) {
    if (a.last_dropped(static_cast<int>(drop - first_of(a))) !=
        b.last_dropped(static_cast<int>(drop - first_of(b)))) {
      return true;
    }
  }
  return false;
}

}  // namespace ckptd::server
