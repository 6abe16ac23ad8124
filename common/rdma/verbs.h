// Owned verbs and rdma_cm objects, and the errors that making them gives.
#ifndef CKPTD_COMMON_RDMA_VERBS_H_
#define CKPTD_COMMON_RDMA_VERBS_H_

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/rdma/rdma_cm.h"
#include "common/status.h"

namespace ckptd {

template <typename T, auto Destroy>
struct Destroyer {
  void operator()(T* object) const { Destroy(object); }
};
template <typename T, auto Destroy>
using Owned = std::unique_ptr<T, Destroyer<T, Destroy>>;

using ProtectionDomain = Owned<ibv_pd, ibv_dealloc_pd>;
using MemoryRegion = Owned<ibv_mr, ibv_dereg_mr>;
struct CloseChannel {
  std::shared_ptr<const void> library;
  void operator()(rdma_event_channel* channel) const { Cm().rdma_destroy_event_channel(channel); }
};
inline void DestroyCmId(rdma_cm_id* id) { Cm().rdma_destroy_id(id); }

// Its ids, and whatever is made on their devices, must not outlive it.
using EventChannel = std::unique_ptr<rdma_event_channel, CloseChannel>;
using CmId = Owned<rdma_cm_id, DestroyCmId>;

// Non-blocking. Unavailable, with the reason, on a host that has no RDMA device.
absl::StatusOr<EventChannel> OpenEventChannel();
absl::StatusOr<CmId> CreateCmId(rdma_event_channel* channel);
absl::StatusOr<ProtectionDomain> AllocateDomain(ibv_context* device);

// Work requests address the region by the pointers in `bytes`. A failure leaves its cause in errno.
absl::StatusOr<MemoryRegion> RegisterMemory(ibv_pd* domain, std::span<std::byte> bytes,
                                            unsigned access);

// None if the process has no limit, or the privilege to pass it.
std::optional<uint64_t> LockedMemoryLimit();

// Unavailable: "cannot WHAT with DEVICE: why", and how to raise the locked-memory limit where that
// is the likely cause. `device` may be null.
absl::Status VerbsError(int error, absl::string_view what, const ibv_context* device);

// An rdma_cm event, copied and acknowledged.
struct CmEvent {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  std::string message;  // What the peer put in the private data.
  uint8_t reads_in;     // RDMA READs that the peer would have outstanding.
};

// Null if none is waiting.
std::unique_ptr<CmEvent> TakeCmEvent(rdma_event_channel* channel);

// Private data may arrive padded, so it starts with the message's length.
std::string AsPrivateData(const std::string& message);

// Logs what the device has reported by itself since the last call, such as a port that went down.
void LogAsyncEvents(ibv_context* device);

// Whether its driver can register a dma-buf.
bool TakesDmaBuf(ibv_pd* domain);

}  // namespace ckptd

#endif  // CKPTD_COMMON_RDMA_VERBS_H_
