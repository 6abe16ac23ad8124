// Which rank sends the bytes that several hold.
#ifndef CKPTD_SERVER_CATALOG_SENDERS_H_
#define CKPTD_SERVER_CATALOG_SENDERS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace ckptd::server {

// Contents are numbered from 0. Not thread-safe.
class Senders {
 public:
  struct Duty {
    uint32_t index;  // Among the shards that the rank has declared.
    int layer;
    size_t content;
  };
  struct Holder {
    int32_t rank;
    uint32_t index;  // Likewise.
    int layer = 0;
  };

  // Does nothing if the content has a sender. `unchanged` says that the last save had it too.
  void Offer(size_t content, uint64_t bytes, Holder holder, bool unchanged);
  // Gives every offered content that is wanted to one of its holders, so that the ranks' loads come
  // out even. Forgets the other offers. Returns the bytes given out.
  uint64_t Assign(const std::function<bool(size_t content)>& wanted);
  // What the rank has been given since it last asked, by index. What is unchanged comes first, so
  // that it fills packs of its own, which later saves will find fully in use.
  std::vector<Duty> TakeDuties(int32_t rank);
  std::optional<int32_t> SenderOf(size_t content) const;

 private:
  struct Content {
    uint64_t bytes = 0;
    bool unchanged = false;
    absl::InlinedVector<Holder, 1> holders;
    std::optional<int32_t> sender;
  };
  struct Rank {
    uint64_t load = 0;
    std::vector<Duty> duties;
  };

  std::vector<Content> contents_;
  std::vector<size_t> offered_;
  std::map<int32_t, Rank> ranks_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_SENDERS_H_
