#include "client/run/region_digests.h"

#include "client/plan/batch.h"
#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<std::vector<std::vector<Digest>>> HashBlocksOf(
    Memory& memory, std::span<const ShardRead* const> reads) {
  std::vector<Span> spans;
  for (const ShardRead* read : reads) spans.push_back(Span::Whole(read->to));
  ASSIGN_OR_RETURN(const std::vector<Digest> all, memory.differences().Hash(spans));
  std::vector<std::vector<Digest>> digests;
  for (std::span<const Digest> left = all; const Span& span : spans) {
    const std::span<const Digest> own = left.first(BlockCount(span.length));
    digests.emplace_back(own.begin(), own.end());
    left = left.subspan(own.size());
  }
  return digests;
}

absl::StatusOr<std::vector<Digest>> HashRegions(Memory& memory,
                                                std::span<const ShardRead* const> reads) {
  ASSIGN_OR_RETURN(const auto blocks, HashBlocksOf(memory, reads));
  std::vector<Digest> digests;
  digests.reserve(blocks.size());
  for (const std::vector<Digest>& own : blocks) digests.push_back(ShardDigest(own));
  return digests;
}

void ExpectedDigests::Add(const ShardRead* read, Digest digest) {
  reads.push_back(read);
  digests.push_back(digest);
}

absl::StatusOr<const ShardRead*> ExpectedDigests::FirstWrong(Memory& memory) const {
  ASSIGN_OR_RETURN(const std::vector<Digest> found, HashRegions(memory, reads));
  for (size_t at = 0; at < reads.size(); ++at) {
    if (found[at] != digests[at]) return reads[at];
  }
  return nullptr;
}

absl::Status ExpectedDigests::Check(Memory& memory) const {
  ASSIGN_OR_RETURN(const ShardRead* wrong, FirstWrong(memory));
  return wrong == nullptr ? absl::OkStatus() : WrongWhereItLanded(wrong->stored->shard);
}

}  // namespace ckptd::client
