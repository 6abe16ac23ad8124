#include "client/plan/manifest_index.h"

#include <algorithm>
#include <string>

#include "common/layout/chains.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ckptd::client {

namespace {

absl::Status MalformedManifest() {
  return absl::InternalError("the server sent a malformed manifest");
}

absl::Status CheckStored(const v1::Shard& shard) {
  RETURN_IF_ERROR(CheckShard(shard));
  return CheckExtents(shard);
}

// The shards of a name stand together, by rank, and those of an entry agree on what it is.
bool MayFollow(const v1::Shard& last, const v1::Shard& next) {
  if (last.name() != next.name() || last.has_rank() != next.has_rank()) return false;
  return RankOf(last) == RankOf(next) ? SameType(last, next) : RankOf(last) < RankOf(next);
}

}  // namespace

ManifestIndex::~ManifestIndex() {
  InParallel(part_arenas_.size(), 1, [this](size_t index, size_t /*end*/) {
    part_arenas_[index].reset();
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status ManifestIndex::Index(const v1::Shard& shard, uint64_t number) {
  const auto [named, first] = by_name_.try_emplace(shard.name(), shards_.size(), 0);
  if (!first && !MayFollow(shards_.back().shard, shard)) return MalformedManifest();
  ++named->second.second;
  const bool has_axis = !shard.offset().empty() && !shard.size().empty();
  int64_t reach = has_axis ? shard.offset(0) + shard.size(0) : INT64_MAX;
  if (!first && RankOf(shards_.back().shard) == RankOf(shard))
    reach = std::max(reach, shards_.back().reach);
  shards_.push_back({shard, number, reach});
  if (shard.differences().empty()) return absl::OkStatus();
  std::vector<Stored>& layers = differences_.emplace_back();
  for (int layer = 1; layer < LayerCount(shard); ++layer)
    layers.push_back({LayerOf(shard, layer), LayerNumber(number, layer), 0});
  shards_.back().differences = layers.data();
  return absl::OkStatus();
}

absl::Status ManifestIndex::AddParts(const std::vector<std::string>& parts, uint64_t number) {
  std::vector<v1::Part*> parsed(parts.size());
  part_arenas_.resize(part_arenas_.size() + parts.size());
  const auto arenas = std::span(part_arenas_).last(parts.size());
  RETURN_IF_ERROR(InParallel(parts.size(), 1, [&](size_t index, size_t /*end*/) {
    arenas[index] = std::make_unique<google::protobuf::Arena>();
    parsed[index] = google::protobuf::Arena::CreateMessage<v1::Part>(arenas[index].get());
    if (!parsed[index]->ParseFromString(parts[index])) return MalformedManifest();
    for (const v1::Shard& shard : parsed[index]->shards()) RETURN_IF_ERROR(CheckStored(shard));
    return absl::OkStatus();
  }));
  size_t count = by_name_.size();
  for (const v1::Part* part : parsed) count += part->shards_size();
  by_name_.reserve(count);
  for (const v1::Part* part : parsed) {
    for (const v1::Shard& shard : part->shards()) RETURN_IF_ERROR(Index(shard, number++));
  }
  return absl::OkStatus();
}

absl::Status ManifestIndex::Read(v1::ReadManifestRequest& request, const FetchPage& fetch) {
  const uint64_t first = request.cursor();
  std::vector<std::string> parts;
  absl::Status fetched;
  for (bool more = true; more;) {
    v1::ReadManifestReply& reply =
        *google::protobuf::Arena::CreateMessage<v1::ReadManifestReply>(&arena_);
    if (fetched = fetch(request, reply); !fetched.ok()) break;
    if (reply.numbers_size() != reply.shards_size()) return MalformedManifest();
    for (int i = 0; i < reply.shards_size(); ++i) {
      if (!request.entries_only()) RETURN_IF_ERROR(CheckStored(reply.shards(i)));
      RETURN_IF_ERROR(Index(reply.shards(i), reply.numbers(i)));
    }
    for (std::string& part : *reply.mutable_parts()) parts.push_back(std::move(part));
    more = reply.has_next();
    if (more) request.set_cursor(reply.next());
  }
  RETURN_IF_ERROR(AddParts(parts, first));
  return fetched;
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
