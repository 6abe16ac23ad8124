#include "client/plan/manifest_index.h"

#include <algorithm>
#include <string>

#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {

absl::Status ManifestIndex::Read(v1::ReadManifestRequest& request, const FetchPage& fetch) {
  using google::protobuf::Arena;
  const auto malformed = [] { return absl::InternalError("the server sent a malformed manifest"); };
  const auto add = [&](const v1::Shard& shard, uint64_t number) {
    ++by_name_.try_emplace(shard.name(), shards_.size(), 0).first->second.second;
    shards_.push_back({shard, number});
    if (request.entries_only()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckShard(shard));
    return CheckExtents(shard);
  };

  while (true) {
    v1::ReadManifestReply& reply = *Arena::CreateMessage<v1::ReadManifestReply>(&arena_);
    RETURN_IF_ERROR(fetch(request, reply));
    if (reply.numbers_size() != reply.shards_size()) return malformed();
    for (int i = 0; i < reply.shards_size(); ++i)
      RETURN_IF_ERROR(add(reply.shards(i), reply.numbers(i)));
    uint64_t number = request.cursor();
    for (const std::string& bytes : reply.parts()) {
      v1::Part& part = *Arena::CreateMessage<v1::Part>(&arena_);
      if (!part.ParseFromString(bytes)) return malformed();
      for (const v1::Shard& shard : part.shards()) RETURN_IF_ERROR(add(shard, number++));
    }
    if (!reply.has_next()) return absl::OkStatus();
    request.set_cursor(reply.next());
  }
}

std::span<const ManifestIndex::Stored> ManifestIndex::Named(absl::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? all().first(0)
                                 : all().subspan(found->second.first, found->second.second);
}

std::span<const ManifestIndex::Stored> OfRank(std::span<const ManifestIndex::Stored> named,
                                              int32_t rank) {
  return std::ranges::equal_range(
      named, rank, {}, [](const ManifestIndex::Stored& one) { return RankOf(one.shard); });
}

}  // namespace ckptd::client
