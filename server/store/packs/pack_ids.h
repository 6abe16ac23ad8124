// A pack's id tells which save wrote it, so that the packs of a save that never finished can be
// told from those whose manifest is missing.
#ifndef CKPTD_SERVER_STORE_PACKS_PACK_IDS_H_
#define CKPTD_SERVER_STORE_PACKS_PACK_IDS_H_

#include <string>

#include "common/id.h"

namespace ckptd::server {

// Stands for the save of packs that no checkpoint will ever use.
inline constexpr Id kScratchSave;

// A save has the id of its checkpoint.
Id NewPackIdFor(const Id& save);
// The bytes that the ids of a save's packs start with.
std::string PackPrefixOf(const Id& save);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_STORE_PACKS_PACK_IDS_H_
