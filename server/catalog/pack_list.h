// A new manifest's list of packs: the save's own, then those of its previous checkpoint that it
// refers to.
#ifndef CKPTD_SERVER_CATALOG_PACK_LIST_H_
#define CKPTD_SERVER_CATALOG_PACK_LIST_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "ckptd/manifest.pb.h"
#include "common/layout/ranges.h"
#include "server/catalog/previous_checkpoint.h"

namespace ckptd::server {

class PackList {
 public:
  // `previous` may be null.
  PackList(std::vector<v1::PackRef> own, const PreviousCheckpoint* previous);

  // Notes that the checkpoint has these bytes of the pack, and returns the pack's place in the
  // list.
  uint32_t Use(uint32_t pack, Range stored, bool inherited);
  // Fails if an inherited pack has failed a check since the save was told that it need not send.
  absl::Status Finish(v1::Root& root);

 private:
  struct Listed {
    v1::PackRef ref;
    std::vector<Range> used;
  };

  const PreviousCheckpoint* const previous_;
  std::vector<Listed> listed_;
  std::map<uint32_t, uint32_t>
      inherited_;  // From a place in the previous checkpoint's list to one in this.
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_PACK_LIST_H_
