// Getting an rdma_cm id ready to connect along a rail: first the peer's hardware address, and then
// the path to it. On InfiniBand the path is a query to the subnet manager, so it is asked only
// once.
#ifndef CKPTD_CLIENT_RDMA_PATH_LOOKUP_H_
#define CKPTD_CLIENT_RDMA_PATH_LOOKUP_H_

#include "client/rdma/rails.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

inline constexpr int kLookupTries = 3;

// Its events come on `channel`.
absl::StatusOr<CmId> StartLookup(const Rail& rail, rdma_event_channel* channel);
// Takes the id's next event, and returns whether the id is ready. DeadlineExceeded if the look-up
// has timed out, so that another may do better.
absl::StatusOr<bool> ContinueLookup(const Rail& rail, const CmEvent& event);

struct FoundPath {
  EventChannel channel;
  CmId id;
};

// All of that, with several tries.
absl::StatusOr<FoundPath> LookUpPath(const Rail& rail, const WaitLimits& limits);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_PATH_LOOKUP_H_
