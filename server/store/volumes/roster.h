// The list of a store's data directories. Each has a copy in its ckptd.json, and the newest counts.
#ifndef CKPTD_SERVER_STORE_VOLUMES_ROSTER_H_
#define CKPTD_SERVER_STORE_VOLUMES_ROSTER_H_

#include <cstdint>
#include <string>

#include "ckptd/manifest.pb.h"
#include "common/status.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

inline constexpr uint32_t kFormatVersion = 2;

inline constexpr char kManifestsDirectory[] = "manifests";
inline constexpr char kPacksDirectory[] = "packs";
inline constexpr char kStampFile[] = "cluster.json";

using Roster = v1::DirectoryIdentity;

// As a roster has it.
std::string RosterPath(const std::string& path);

// Unimplemented if it is of a newer format.
absl::StatusOr<Roster> ReadRoster(Disk& disk, const std::string& file);

// The directory's manifests will be out of date from now on.
void DropManifestsFrom(Roster& roster, int index);

bool IsNewer(const Roster& a, const Roster& b);
// Whether each has dropped manifests that the other went on with, so neither has all changes.
bool HaveDiverged(const Roster& a, const Roster& b);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_VOLUMES_ROSTER_H_
