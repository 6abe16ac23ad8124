#include "server/cluster/save/landings.h"

#include <algorithm>

#include "common/limits.h"

namespace ckptd::server {

void Landings::Add(const std::string& one) {
  if (pages_.empty() || pages_.back().size() + one.size() > kSlotBytes) {
    if (!pages_.empty()) pages_.back().shrink_to_fit();
    pages_.emplace_back();
  }
  pages_.back() += one;
}

absl::Status Landings::Read(uint64_t offset, std::span<std::byte> bytes) {
  for (const std::string& page : pages_) {
    if (offset < page.size())
      bytes = bytes.subspan(page.copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset));
    offset -= std::min<uint64_t>(offset, page.size());
  }
  return bytes.empty() ? absl::OkStatus() : absl::DataLossError("a save has fewer landings");
}

absl::StatusOr<uint64_t> Landings::Size() {
  uint64_t size = 0;
  for (const std::string& page : pages_) size += page.size();
  return size;
}

}  // namespace ckptd::server
