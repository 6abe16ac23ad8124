// Which blocks of a shard a save sends, where the server has an earlier version of it.
#ifndef CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_
#define CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_

#include <span>

#include "absl/strings/string_view.h"
#include "common/digest.h"
#include "common/layout/ranges.h"

namespace ckptd::client {

// By their numbers. `stored` is as in a Need. Unchanged blocks are sent too where leaving them out
// would gain little, or would cut the shard into too many pieces.
Ranges BlocksToSend(std::span<const Digest> digests, absl::string_view stored);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PLAN_CHANGED_BLOCKS_H_
