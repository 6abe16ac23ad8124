// The copy of its last save that a handle keeps, to make the next one's differences from.
#ifndef CKPTD_CLIENT_RUN_REFERENCES_H_
#define CKPTD_CLIENT_RUN_REFERENCES_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ckptd/manifest.pb.h"
#include "client/control/context.h"

namespace ckptd::client {

// Nothing relies on its bytes being right: a difference names what it was made from by its digest.
// For one save at a time.
class References {
 public:
  struct Kept {
    std::vector<std::byte*> copies;  // For each shard. Null if there was no room for it.
    uint64_t bytes = 0;
    bool saved = false;  // They hold what the handle last saved.
  };

  explicit References(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  const std::shared_ptr<Context>& context() const { return context_; }
  // Room for as many of these shards as fit the budget. It is the last save's if that fits them.
  Kept& For(Memory& memory, std::span<const v1::Shard* const> shards, uint64_t budget,
            CopyPlace place);
  // Frees what is kept in any other Memory.
  void KeepOnly(std::span<Memory* const> memories);

 private:
  struct Room {
    std::vector<std::string> places;
    std::shared_ptr<std::byte> owner;
    Kept kept;
  };

  const std::shared_ptr<Context> context_;  // It owns the Memories.
  std::map<Memory*, Room> rooms_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_REFERENCES_H_
