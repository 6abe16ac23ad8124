// The blocks that manifests have in a pack, and checking a copy of the pack against their digests.
#ifndef CKPTD_SERVER_CATALOG_PACK_CONTENTS_H_
#define CKPTD_SERVER_CATALOG_PACK_CONTENTS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "common/id.h"
#include "common/layout/extents.h"
#include "common/limits.h"
#include "server/catalog/manifest.h"

namespace ckptd::server {

// Told of the bytes as they come, by several threads. A failure ends the work.
using Fetched = std::function<absl::Status(uint64_t bytes)>;

inline constexpr uint64_t kMostBlockRunBytes = kSlotBytes / 8;

// Whole blocks that follow one another.
struct BlockRun {
  PackRead read;
  const Manifest* manifest;

  absl::Status Check(std::span<const std::byte> stored) const;
};

struct PackContents {
  Id id;
  uint64_t length = 0;
  uint64_t bytes = 0;
  std::map<uint64_t, BlockRun> block_runs;  // By offset in the pack.
};

// Adds what the manifest has in each pack, given by its place in the root. They point to the
// manifest.
absl::Status AddContents(const Manifest& manifest, const std::map<uint32_t, PackContents*>& packs);
absl::StatusOr<std::vector<PackContents>> ContentsOf(const Manifest& manifest,
                                                     std::span<const uint32_t> packs);

// The bytes are aligned for a direct file.
using PackStep = std::function<absl::Status(uint64_t offset, std::span<std::byte> bytes)>;

// What a scan of the range reads: the blocks that begin in it may end after it.
Range ScannedFor(const PackContents& pack, Range range);
// Reads that in order, checks the blocks that begin in the range, and gives the range to `take`.
absl::Status ScanPack(const PackContents& pack, Range range, const PackStep& read,
                      const PackStep& take);
// Whether the copy on this server's disks has all of the blocks. The caller must hold them.
absl::StatusOr<bool> HasContents(PackStore& packs, const PackContents& pack,
                                 const Fetched& fetched);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_PACK_CONTENTS_H_
