// The members of a tree of processes, which are asked together.
#ifndef CKPTD_CLIENT_PROCESS_MEMBERS_H_
#define CKPTD_CLIENT_PROCESS_MEMBERS_H_

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/process/member.h"
#include "client/process/suspend_store.h"

namespace ckptd::client {

using Members = std::span<Member>;

// All at once. Of several failures, it returns one that was not caused by another.
absl::Status AskAll(Members members, const process::Request& request,
                    const Progress& progress = {});
absl::Status AskAll(Members members, process::Request::Kind kind);

// For a SAVE or a REFILL, but without its kind.
absl::StatusOr<process::Request> StoreRequest(const Url& url, const RunOptions& options);
// Of their last replies, to one of those.
Report SumOfReports(Members members);

// Each checkpoint that they know of, once. `others_need_it` is whether it also has the memory of
// processes that are not among them.
struct KnownCheckpoint {
  std::string id;
  bool others_need_it;
  bool has_released_memory;  // Of one of them.
};
std::vector<KnownCheckpoint> KnownCheckpoints(Members members);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_MEMBERS_H_
