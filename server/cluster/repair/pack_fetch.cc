#include "server/cluster/repair/pack_fetch.h"

#include <algorithm>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "common/pages.h"
#include "server/cluster/node/peer_reader.h"
#include "server/cluster/node/remote_file.h"

namespace ckptd::server {
namespace {

// A part of the pack that is read and written at once.
struct Chunk {
  Range range;  // Aligned.
  std::vector<const BlockRun*> block_runs;
};

std::vector<Chunk> ChunksOf(const PackContents& pack) {
  std::vector<Chunk> chunks;
  for (const auto& [offset, blocks] : pack.block_runs) {
    const Range range{RoundDown(offset, kDiskAlignment),
                      RoundUp(blocks.read.stored.end, kDiskAlignment)};
    if (chunks.empty() || range.end - chunks.back().range.begin > kSlotBytes ||
        range.begin > chunks.back().range.end + kBlockBytes) {
      chunks.push_back({range});
    }
    chunks.back().range.end = std::max(chunks.back().range.end, range.end);
    chunks.back().block_runs.push_back(&blocks);
  }
  return chunks;
}

class PackFetch {
 public:
  PackFetch(NodeContext& context, const std::vector<std::string>& nodes, const PackContents& pack,
            const Fetched& fetched, File& file)
      : context_(context), nodes_(nodes), fetched_(fetched), file_(file), chunks_(ChunksOf(pack)) {
    which_.set_pack(pack.id.Bytes());
    for (const std::string& node : nodes)
      sources_.push_back(OpenRemoteFile(context.peers, node, which_));
  }

  absl::Status Run() {
    for (const std::string& node : nodes_) {
      std::vector<size_t> indexes;
      Ranges ranges;
      for (size_t index = 0; index < chunks_.size(); ++index) {
        if (stored_[index]) continue;
        indexes.push_back(index);
        ranges.push_back(chunks_[index].range);
      }
      absl::Status stored;
      ReadFromPeer(
          context_.peers, node, which_, ranges,
          [&](size_t at, std::span<std::byte> bytes) { return stored = Store(indexes[at], bytes); })
          .IgnoreError();
      RETURN_IF_ERROR(stored);
    }
    // No copy could be read through, so the rest is put together from what each has.
    ASSIGN_OR_RETURN(const Pages buffer, Pages::Allocate(kSlotBytes));
    for (size_t index = 0; index < chunks_.size(); ++index) {
      if (!stored_[index])
        RETURN_IF_ERROR(Store(index, buffer.bytes().first(chunks_[index].range.length())));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Store(size_t index, std::span<std::byte> bytes) {
    const Chunk& chunk = chunks_[index];
    for (const BlockRun* blocks : chunk.block_runs) {
      const Range& range = blocks->read.stored;
      const std::span<std::byte> own =
          bytes.subspan(range.begin - chunk.range.begin, range.length());
      if (!blocks->Check(own).ok()) RETURN_IF_ERROR(Mend(*blocks, own));
    }
    if (index > 0) ShareEdge(index - 1, index, bytes.first(kDiskAlignment));
    if (index + 1 < chunks_.size()) ShareEdge(index, index, bytes.last(kDiskAlignment));
    RETURN_IF_ERROR(context_.local_stripes.MarkDiskFailed(file_.Write(chunk.range.begin, bytes)));
    stored_[index] = true;
    return fetched_(bytes.size());
  }

  // Chunk `lower` and the next may share a page, and each has checked only its own part of that. So
  // the one that is written later takes the other's part.
  void ShareEdge(size_t lower, size_t index, std::span<std::byte> page) {
    const Chunk& upper = chunks_[lower + 1];
    if (chunks_[lower].range.end <= upper.range.begin) return;
    const auto other = edges_.extract(lower);
    if (other.empty()) return edges_[lower].assign(page.begin(), page.end());
    const size_t split = upper.block_runs[0]->read.stored.begin - upper.range.begin;
    const std::span<const std::byte> theirs = other.mapped();
    if (index == lower) {
      std::ranges::copy(theirs.subspan(split), page.subspan(split).begin());
    } else {
      std::ranges::copy(theirs.first(split), page.begin());
    }
  }

  absl::Status Mend(const BlockRun& blocks, std::span<std::byte> bytes) {
    const PackRead& whole = blocks.read;
    absl::Status read = ReadFromAny(blocks, bytes);
    if (!absl::IsDataLoss(read)) return read;
    // Each copy may be wrong in another block.
    for (uint64_t at = whole.bytes.begin; at < whole.bytes.end; at += kBlockBytes) {
      const PackRead one = whole.Covering({at, at + 1});
      RETURN_IF_ERROR(
          ReadFromAny({one, blocks.manifest},
                      bytes.subspan(one.stored.begin - whole.stored.begin, one.stored.length())));
    }
    return absl::OkStatus();
  }

  // Moves the source that has served to the front.
  absl::Status ReadFromAny(const BlockRun& blocks, std::span<std::byte> bytes) {
    absl::Status status = absl::UnavailableError("no node has a copy");
    for (auto source = sources_.begin(); source != sources_.end(); ++source) {
      absl::Status read = (*source)->Read(blocks.read.stored.begin, bytes);
      if (read.ok()) read = blocks.Check(bytes);
      if (read.ok()) {
        std::rotate(sources_.begin(), source, source + 1);
        return read;
      }
      if (source == sources_.begin() || absl::IsDataLoss(read)) status = read;
    }
    return status;
  }

  NodeContext& context_;
  const std::vector<std::string>& nodes_;
  const Fetched& fetched_;
  File& file_;
  const std::vector<Chunk> chunks_;
  std::vector<bool> stored_ = std::vector<bool>(chunks_.size());
  cluster::ReadRequest which_;
  std::vector<std::shared_ptr<File>> sources_;
  std::map<size_t, std::vector<std::byte>> edges_;  // By the lower chunk.
};

}  // namespace

absl::Status FetchPack(NodeContext& context, const std::vector<std::string>& nodes,
                       const PackContents& pack, const Fetched& fetched, File& file) {
  return PackFetch(context, nodes, pack, fetched, file).Run();
}

}  // namespace ckptd::server
