// Which bytes of a restore go into which slot. Nothing here moves a byte.
#ifndef CKPTD_CLIENT_PLAN_GET_PLANNER_H_
#define CKPTD_CLIENT_PLAN_GET_PLANNER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "client/plan/batch.h"
#include "common/layout/extents.h"
#include "common/layout/slot_layout.h"
#include "common/status.h"

namespace ckptd::client {

// Asks for just the bytes that are wanted, in pieces whose blocks fit a slot on the server. Whole
// encoded blocks come as they are stored, if they land in dense memory. The server decodes the
// rest.
class GetPlanner {
 public:
  // `kind` is GET or CHECK. In a cluster, each pack has a stripe, and a batch stays within one.
  GetPlanner(v1::Request::Kind kind, Emit emit, std::vector<uint32_t> pack_stripes = {})
      : kind_(kind), emit_(std::move(emit)), pack_stripes_(std::move(pack_stripes)) {}

  // The bytes at `from` in a stored shard belong in a region that has as many. This asks for those
  // of the span `to`. A CHECK does not touch the region.
  absl::Status Add(const v1::Shard& stored, uint64_t number, const Pattern& from, Memory* memory,
                   const Span& to);
  absl::Status Flush();

 private:
  struct Open {
    Batch batch;
    ReadLayout layout;
    // Equal shards share their place in the layout, but each is landed and hashed on its own.
    uint64_t end_to_end = 0;
    uint64_t blocks = 0;
  };

  // A batch's stripe, and whether its pieces come encoded.
  using Key = std::pair<uint32_t, bool>;

  absl::Status Flush(Key key, Open& open);
  // The largest piece from `position` on, of up to `most` bytes, that the slot has room for, which
  // is then taken. It lies within `extent`. Without one, the layout is of no more use.
  std::optional<v1::Piece> Take(ReadLayout& layout, const Pattern& from, uint64_t position,
                                uint64_t most, const PackRead& extent, bool encoded) const;

  const v1::Request::Kind kind_;
  const Emit emit_;
  const std::vector<uint32_t> pack_stripes_;
  std::map<Key, Open> open_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_GET_PLANNER_H_
