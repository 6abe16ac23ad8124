// Which rank sends the bytes that several hold.
#ifndef CKPTD_SERVER_CATALOG_SENDERS_H_
#define CKPTD_SERVER_CATALOG_SENDERS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

namespace ckptd::server {

// Contents are numbered from 0. Not thread-safe.
class Senders {
 public:
  struct Duty {
    uint32_t index;  // Among the shards that the rank has declared.
    size_t content;
  };

  // The rank has this content, as its shard `index`. Does nothing if that has a sender.
  void Offer(size_t content, uint64_t bytes, int32_t rank, uint32_t index);
  // Gives every offered content that is wanted to one of its holders, so that the ranks' loads come
  // out even. Forgets the other offers. Returns the bytes given out.
  uint64_t Assign(const std::function<bool(size_t content)>& wanted);
  // What the rank has been given since it last asked, by index.
  std::vector<Duty> TakeDuties(int32_t rank);
  std::optional<int32_t> SenderOf(size_t content) const;

 private:
  struct Holder {
    int32_t rank;
    uint32_t index;
  };
  struct Content {
    uint64_t bytes = 0;
    std::vector<Holder> holders;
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
