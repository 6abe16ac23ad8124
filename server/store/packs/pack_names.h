// The names of a volume's files.
#ifndef CKPTD_SERVER_STORE_PACKS_PACK_NAMES_H_
#define CKPTD_SERVER_STORE_PACKS_PACK_NAMES_H_

#include <string>

#include "absl/strings/str_cat.h"
#include "common/id.h"
#include "server/store/volumes/volume_set.h"

namespace ckptd::server {

inline constexpr char kPackSuffix[] = ".pack";
inline constexpr char kSuspectSuffix[] = ".suspect";
inline constexpr char kAsideSuffix[] = ".aside";

inline std::string PathOn(const Volume& volume, const Id& id, const char* suffix = kPackSuffix) {
  return absl::StrCat(volume.directory, "/", id.Hex(), suffix);
}

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_PACK_NAMES_H_
