#include "server/store/packs/pack_ids.h"

#include <algorithm>

#include "common/digest.h"

namespace ckptd::server {

// Shorter than a stripe's id, so that the packs spread over the nodes if the store becomes a
// cluster.
std::string PackPrefixOf(const Id& save) { return AsBytes(Hash(save.Bytes())).substr(0, 8); }

Id NewPackIdFor(const Id& save) {
  Id pack = Id::Random();
  std::ranges::copy(PackPrefixOf(save), pack.bytes.begin());
  return pack;
}

}  // namespace ckptd::server
