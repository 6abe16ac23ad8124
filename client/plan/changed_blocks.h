// Which blocks of a shard have to move, where the other end has another version of it.
#ifndef CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_
#define CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_

#include <span>

#include "absl/strings/string_view.h"
#include "common/digest.h"
#include "common/layout/ranges.h"

namespace ckptd::client {

// By their numbers. `stored` is the other version's digests, or empty. Unchanged blocks are sent
// too where leaving them out would gain little, or would cut the shard into too many pieces.
Ranges BlocksToSend(std::span<const Digest> digests, absl::string_view stored);
// The same as ranges of the shard's `bytes`.
Ranges BytesToSend(absl::string_view digests, absl::string_view stored, uint64_t bytes);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_
