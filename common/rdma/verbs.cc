#include "common/rdma/verbs.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>
#include <mutex>

#include "common/log.h"
#include "common/text.h"

namespace ckptd {

absl::StatusOr<EventChannel> OpenEventChannel() {
  // Older kernels let a fork move registered pages from under the NIC unless verbs is told first.
  static std::once_flag fork_safety;
  std::call_once(fork_safety, [] {
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) ibv_fork_init();
  });

  int count = 0;
  if (ibv_device** devices = ibv_get_device_list(&count)) ibv_free_device_list(devices);
  if (count == 0) return absl::UnavailableError("this host has no RDMA device");
  ASSIGN_OR_RETURN(std::shared_ptr<const void> library, HoldCm());
  EventChannel channel(Cm().rdma_create_event_channel(), {std::move(library)});
  if (channel == nullptr) return VerbsError(errno, "open /dev/infiniband/rdma_cm", nullptr);
  fcntl(channel->fd, F_SETFL, O_NONBLOCK);
  return channel;
}

absl::StatusOr<CmId> CreateCmId(rdma_event_channel* channel) {
  rdma_cm_id* id = nullptr;
  if (Cm().rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP) != 0) {
    return VerbsError(errno, "make an rdma_cm id", nullptr);
  }
  return CmId(id);
}

absl::StatusOr<ProtectionDomain> AllocateDomain(ibv_context* device) {
  ProtectionDomain domain(ibv_alloc_pd(device));
  if (domain == nullptr) return VerbsError(errno, "make a protection domain", device);
  return domain;
}

absl::StatusOr<MemoryRegion> RegisterMemory(ibv_pd* domain, std::span<std::byte> bytes,
                                            unsigned access) {
  const auto iova = reinterpret_cast<uintptr_t>(bytes.data());
  MemoryRegion region(ibv_reg_mr_iova2(domain, bytes.data(), bytes.size(), iova, access));
  if (region != nullptr) return region;
  const int error = errno;
  absl::Status failure =
      VerbsError(error, absl::StrCat("register ", FormatBytes(bytes.size())), domain->context);
  errno = error;
  return failure;
}

std::optional<uint64_t> LockedMemoryLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
    return std::nullopt;
  // A capability counts only in the first user namespace, so the kernel is asked.
  const size_t beyond = limit.rlim_cur + 1;
  void* locked = mmap(nullptr, beyond, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  if (locked == MAP_FAILED) return limit.rlim_cur;
  munmap(locked, beyond);
  return std::nullopt;
}

absl::Status VerbsError(int error, absl::string_view what, const ibv_context* device) {
  std::string failed = absl::StrCat("cannot ", what);
  if (device != nullptr) absl::StrAppend(&failed, " with ", ibv_get_device_name(device->device));
  if (const auto limit = LockedMemoryLimit(); limit && (error == ENOMEM || error == EPERM)) {
    return Error(Code::kUnavailable, failed, ": the locked-memory limit is ", FormatBytes(*limit),
                 "; lift it with \"ulimit -l unlimited\" or LimitMEMLOCK=infinity");
  }
  return absl::UnavailableError(ErrnoError(error, failed).message());
}

std::unique_ptr<CmEvent> TakeCmEvent(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  if (Cm().rdma_get_cm_event(channel, &event) != 0) return nullptr;
  const rdma_conn_param& peer = event->param.conn;
  auto copy = std::make_unique<CmEvent>(CmEvent{.type = event->event,
                                                .status = event->status,
                                                .id = event->id,
                                                .reads_in = peer.responder_resources});
  if (peer.private_data != nullptr && peer.private_data_len > 0) {
    const absl::string_view data(static_cast<const char*>(peer.private_data),
                                 peer.private_data_len);
    copy->message = std::string(data.substr(1, static_cast<uint8_t>(data[0])));
  }
  Cm().rdma_ack_cm_event(event);
  return copy;
}

std::string AsPrivateData(const std::string& message) {
  return static_cast<char>(message.size()) + message;
}

void LogAsyncEvents(ibv_context* device) {
  // Others in the process may share the descriptor, so its mode is put back.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const int mode = fcntl(device->async_fd, F_GETFL);
  if (mode < 0 || fcntl(device->async_fd, F_SETFL, mode | O_NONBLOCK) != 0) return;
  constexpr int kMostAtOnce = 64;
  ibv_async_event event{};
  for (int taken = 0; taken < kMostAtOnce && ibv_get_async_event(device, &event) == 0; ++taken) {
    const ibv_event_type type = event.event_type;
    const bool of_port = type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR;
    const std::string port = of_port ? absl::StrCat(" port ", event.element.port_num) : "";
    ibv_ack_async_event(&event);
    // These come in the ordinary course of things, the second with each new container.
    if (type == IBV_EVENT_COMM_EST || type == IBV_EVENT_GID_CHANGE) continue;
    Log(type == IBV_EVENT_PORT_ACTIVE ? Level::kInfo : Level::kWarning,
        ibv_get_device_name(device->device), port, " reports: ", ibv_event_type_str(type));
  }
  fcntl(device->async_fd, F_SETFL, mode);
}

bool TakesDmaBuf(ibv_pd* domain) {
  // A device that has the call objects to the descriptor.
  const MemoryRegion none(ibv_reg_dmabuf_mr(domain, 0, 0, 0, -1, 0));
  return errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
}

}  // namespace ckptd
