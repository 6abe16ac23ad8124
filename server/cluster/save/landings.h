// Where a node has stored the puts of a save, with their digests, as its coordinator reads that.
#ifndef CKPTD_SERVER_CLUSTER_SAVE_LANDINGS_H_
#define CKPTD_SERVER_CLUSTER_SAVE_LANDINGS_H_

#include <cstdint>
#include <deque>
#include <span>
#include <string>

#include "server/store/disk/read_only_file.h"

namespace ckptd::server {

// A file of pages, each of which is a cluster::Landings and fits a slot. Once no more are added, it
// is thread-safe.
class Landings final : public ReadOnlyFile {
 public:
  // A cluster::Landings with one.
  void Add(const std::string& one);
  const std::deque<std::string>& pages() const { return pages_; }

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override;
  absl::StatusOr<uint64_t> Size() override;

 private:
  std::deque<std::string> pages_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_SAVE_LANDINGS_H_
