#include "server/store/packs/pack_copy.h"

#include <algorithm>
#include <span>
#include <vector>

#include "common/digest.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

absl::Status WriteAllButZeroes(File& file, uint64_t offset, std::span<const std::byte> bytes) {
  const auto is_hole = [&](size_t at) {
    return std::ranges::all_of(bytes.subspan(at, std::min(kBlockBytes, bytes.size() - at)),
                               [](std::byte one) { return one == std::byte{0}; });
  };
  for (size_t begin = 0; begin < bytes.size(); begin += kBlockBytes) {
    size_t end = begin;
    while (end < bytes.size() && !is_hole(end)) end = std::min(end + kBlockBytes, bytes.size());
    if (end > begin) RETURN_IF_ERROR(file.Write(offset + begin, bytes.subspan(begin, end - begin)));
    begin = end;
  }
  return absl::OkStatus();
}

// Returns the digests of its blocks, and leaves none of it in the page cache.
absl::StatusOr<std::vector<Digest>> ReadThrough(Disk& disk, const std::string& path, File* into,
                                                const std::function<bool()>& go_on) {
  ASSIGN_OR_RETURN(const std::shared_ptr<File> file, disk.Open(path, Disk::Mode::kBuffered));
  ASSIGN_OR_RETURN(const uint64_t size, file->Size());
  if (into != nullptr) RETURN_IF_ERROR(into->Truncate(size));
  std::vector<Digest> digests;
  std::vector<std::byte> buffer(std::min(size, kSlotBytes));
  for (uint64_t at = 0; at < size; at += buffer.size()) {
    if (!go_on()) return absl::CancelledError("the copy was stopped");
    const std::span<std::byte> bytes = std::span(buffer).first(std::min(buffer.size(), size - at));
    RETURN_IF_ERROR(file->Read(at, bytes));
    disk.Evict(path, at, bytes.size());
    HashBlocks(bytes, digests);
    if (into != nullptr) RETURN_IF_ERROR(WriteAllButZeroes(*into, at, bytes));
  }
  return digests;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AtomicFile>> CopyPack(Disk& disk, const std::string& from,
                                                     const std::string& temporary,
                                                     const std::function<bool()>& go_on) {
  ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> copy, AtomicFile::Create(disk, temporary));
  ASSIGN_OR_RETURN(const std::vector<Digest> read,
                   ReadThrough(disk, from, copy->file().get(), go_on));
  RETURN_IF_ERROR(copy->Sync());
  disk.Evict(temporary, 0, read.size() * kBlockBytes);
  ASSIGN_OR_RETURN(const std::vector<Digest> stored, ReadThrough(disk, temporary, nullptr, go_on));
  if (stored == read) return copy;
  return Error(Code::kDataLoss, temporary, " does not read back as it was written");
}

}  // namespace ckptd::server
