#include "common/rdma/queue_pair.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "common/limits.h"
#include "common/log.h"

namespace ckptd {
namespace {

constexpr uint32_t kSendDepth = 256;
// Unsignalled requests keep their place in the send queue until a later one completes.
constexpr uint64_t kSignalEvery = 64;
constexpr size_t kMessageBuffers = kSlotsPerLane + 1;  // In each direction.
constexpr uint64_t kReceiveBit = uint64_t{1} << 63;
constexpr int kMaxReadsInFlight = 16;
constexpr uint8_t kRetries = 7;
constexpr char kLocalFault[] = "local fault";

uint8_t ReadDepth(int limit) { return static_cast<uint8_t>(std::min(limit, kMaxReadsInFlight)); }

absl::Status Unexpected(const CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_DISCONNECTED) {
    return absl::UnavailableError("the peer closed the connection");
  }
  return Error(Code::kUnavailable, Cm().rdma_event_str(event.type), " (status ", event.status, ")");
}

absl::Status NoteFailure(const ibv_wc& completion, ibv_context* device) {
  // It is how every connection ends.
  const bool flushed = completion.status == IBV_WC_WR_FLUSH_ERR;
  absl::Status failure = Error(
      Code::kUnavailable, "a transfer on ", ibv_get_device_name(device->device),
      " failed: ", ibv_wc_status_str(completion.status),
      flushed ? "" : absl::StrCat(" (vendor error 0x", absl::Hex(completion.vendor_err), ")"));
  if (flushed) return failure;
  Log(Level::kWarning, failure.message());
  LogAsyncEvents(device);
  for (const ibv_wc_status local :
       {IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_ACCESS_ERR, IBV_WC_LOC_QP_OP_ERR, IBV_WC_GENERAL_ERR}) {
    if (completion.status == local) failure.SetPayload(kLocalFault, absl::Cord("yes"));
  }
  return failure;
}

}  // namespace

bool IsLocalFault(const absl::Status& failure) {
  return failure.GetPayload(kLocalFault).has_value();
}

absl::StatusOr<CmEvent> AwaitCmEvent(rdma_event_channel* channel, const WaitLimits& limits) {
  while (true) {
    if (const std::unique_ptr<CmEvent> event = TakeCmEvent(channel)) return *event;
    RETURN_IF_ERROR(Await(channel->fd, POLLIN, limits));
  }
}

absl::StatusOr<std::unique_ptr<QueuePair>> QueuePair::Create(EventChannel channel, CmId id,
                                                             ibv_pd* domain) {
  absl::StatusOr<Pages> buffers = Pages::Allocate(2 * kMessageBuffers * kMaxLinkMessageBytes);
  if (!buffers.ok()) {
    id.reset();  // Before its channel.
    return buffers.status();
  }
  std::unique_ptr<QueuePair> pair(
      new QueuePair(std::move(channel), std::move(id), *std::move(buffers)));
  RETURN_IF_ERROR(pair->Init(domain));
  return pair;
}

absl::Status QueuePair::Init(ibv_pd* domain) {
  ibv_context* device = id_->verbs;
  ibv_port_attr port{};
  if (ibv_query_device(device, &device_) != 0 ||
      ibv_query_port(device, id_->port_num, &port) != 0) {
    return VerbsError(errno, "query the port", device);
  }
  max_message_ = port.max_msg_sz;
  ASSIGN_OR_RETURN(buffers_region_,
                   RegisterMemory(domain, buffers_.bytes(), IBV_ACCESS_LOCAL_WRITE));

  completions_.reset(ibv_create_comp_channel(device));
  if (completions_ == nullptr) return VerbsError(errno, "make a completion channel", device);
  fcntl(completions_->fd, F_SETFL, O_NONBLOCK);
  // An error flushes every outstanding request, so there is room for them all.
  queue_.reset(ibv_create_cq(device, kSendDepth + kMessageBuffers, nullptr, completions_.get(), 0));
  if (queue_ == nullptr) return VerbsError(errno, "make a completion queue", device);

  // sq_sig_all must stay 0. With it, mlx5 would have the CPU copy the bytes of a small READ to
  // their place, which may be on a GPU.
  ibv_qp_init_attr attributes{.send_cq = queue_.get(),
                              .recv_cq = queue_.get(),
                              .cap = {.max_send_wr = kSendDepth,
                                      .max_recv_wr = kMessageBuffers,
                                      .max_send_sge = 1,
                                      .max_recv_sge = 1},
                              .qp_type = IBV_QPT_RC};
  if (Cm().rdma_create_qp(id_.get(), domain, &attributes) != 0) {
    return VerbsError(errno, "make a queue pair", device);
  }
  for (size_t index = 0; index < kMessageBuffers; ++index) RETURN_IF_ERROR(PostReceive(index));
  return absl::OkStatus();
}

QueuePair::~QueuePair() {
  if (id_->qp == nullptr) return;
  Cm().rdma_disconnect(id_.get());
  Cm().rdma_destroy_qp(id_.get());
}

absl::StatusOr<CmEvent> QueuePair::Connect(const std::string& message, const WaitLimits& limits) {
  const std::string data = AsPrivateData(message);
  // No responder resources: the peer never reads this end's memory.
  rdma_conn_param parameters{.private_data = data.data(),
                             .private_data_len = static_cast<uint8_t>(data.size()),
                             .initiator_depth = ReadDepth(device_.max_qp_init_rd_atom),
                             .retry_count = kRetries,
                             .rnr_retry_count = kRetries};
  if (Cm().rdma_connect(id_.get(), &parameters) != 0)
    return VerbsError(errno, "connect", id_->verbs);
  ASSIGN_OR_RETURN(CmEvent event, AwaitCmEvent(channel_.get(), limits));
  const bool refused = event.type == RDMA_CM_EVENT_REJECTED && !event.message.empty();
  if (event.type != RDMA_CM_EVENT_ESTABLISHED && !refused) return Unexpected(event);
  return event;
}

absl::Status QueuePair::Accept(const std::string& message, uint8_t reads_in,
                               const WaitLimits& limits) {
  const std::string data = AsPrivateData(message);
  rdma_conn_param parameters{
      .private_data = data.data(),
      .private_data_len = static_cast<uint8_t>(data.size()),
      .responder_resources = std::min(reads_in, ReadDepth(device_.max_qp_rd_atom)),
      .rnr_retry_count = kRetries};
  if (Cm().rdma_accept(id_.get(), &parameters) != 0) return VerbsError(errno, "accept", id_->verbs);
  ASSIGN_OR_RETURN(const CmEvent event, AwaitCmEvent(channel_.get(), limits));
  return event.type == RDMA_CM_EVENT_ESTABLISHED ? absl::OkStatus() : Unexpected(event);
}

std::span<std::byte> QueuePair::Buffer(size_t index) const {
  return buffers_.bytes().subspan(index * kMaxLinkMessageBytes, kMaxLinkMessageBytes);
}

absl::Status QueuePair::PostReceive(size_t index) {
  ibv_sge element{.addr = reinterpret_cast<uintptr_t>(Buffer(index).data()),
                  .length = kMaxLinkMessageBytes,
                  .lkey = buffers_region_->lkey};
  ibv_recv_wr request{.wr_id = kReceiveBit | index, .sg_list = &element, .num_sge = 1};
  ibv_recv_wr* bad = nullptr;
  const int error = ibv_post_recv(id_->qp, &request, &bad);
  return error == 0 ? absl::OkStatus() : VerbsError(error, "post a receive", id_->verbs);
}

absl::Status QueuePair::Post(ibv_wr_opcode opcode, const WorkRequest& transfer, bool signal,
                             const WaitLimits& limits) {
  if (posted_ >= kSendDepth) RETURN_IF_ERROR(AwaitCompleted(posted_ - kSendDepth + 1, limits));
  ++posted_;
  signal = signal || posted_ % kSignalEvery == 0;
  ibv_sge element{.addr = reinterpret_cast<uintptr_t>(transfer.local.data()),
                  .length = static_cast<uint32_t>(transfer.local.size()),
                  .lkey = transfer.lkey};
  ibv_send_wr request{.wr_id = posted_,
                      .sg_list = &element,
                      .num_sge = transfer.local.empty() ? 0 : 1,
                      .opcode = opcode,
                      .send_flags = signal ? unsigned{IBV_SEND_SIGNALED} : 0};
  request.wr.rdma = {.remote_addr = transfer.remote, .rkey = transfer.rkey};
  ibv_send_wr* bad = nullptr;
  const int error = ibv_post_send(id_->qp, &request, &bad);
  return error == 0 ? absl::OkStatus() : VerbsError(error, "post a request", id_->verbs);
}

absl::Status QueuePair::PostAll(ibv_wr_opcode opcode, std::span<const WorkRequest> transfers,
                                const WaitLimits& limits) {
  for (const WorkRequest& whole : transfers) {
    for (uint64_t at = 0; at < whole.local.size(); at += max_message_) {
      const uint64_t length = std::min(max_message_, whole.local.size() - at);
      const bool last = &whole == &transfers.back() && at + length == whole.local.size();
      const WorkRequest part{whole.local.subspan(at, length), whole.lkey, whole.remote + at,
                             whole.rkey};
      RETURN_IF_ERROR(Post(opcode, part, last, limits));
    }
  }
  return absl::OkStatus();
}

absl::Status QueuePair::Write(std::span<const WorkRequest> transfers, const WaitLimits& limits) {
  return PostAll(IBV_WR_RDMA_WRITE, transfers, limits);
}

absl::Status QueuePair::Read(std::span<const WorkRequest> transfers, const WaitLimits& limits) {
  RETURN_IF_ERROR(PostAll(IBV_WR_RDMA_READ, transfers, limits));
  return AwaitCompleted(posted_, limits);
}

absl::Status QueuePair::Send(const std::string& message, const WaitLimits& limits) {
  if (message.size() > kMaxLinkMessageBytes) {
    return Error(Code::kInternal, "a link message of ", message.size(), " bytes is too long");
  }
  if (sends_.size() == kMessageBuffers) {
    RETURN_IF_ERROR(AwaitCompleted(sends_.front(), limits));
    sends_.pop_front();
  }
  const std::span<std::byte> buffer =
      Buffer(kMessageBuffers + send_count_++ % kMessageBuffers).first(message.size());
  std::memcpy(buffer.data(), message.data(), message.size());
  RETURN_IF_ERROR(
      Post(IBV_WR_SEND, {.local = buffer, .lkey = buffers_region_->lkey}, true, limits));
  sends_.push_back(posted_);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<std::string>> QueuePair::Receive(const WaitLimits& limits,
                                                              int wake_fd) {
  while (inbox_.empty()) {
    ASSIGN_OR_RETURN(const bool moved, Progress(limits, wake_fd));
    if (!moved) return std::nullopt;
  }
  std::string message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

absl::Status QueuePair::AwaitCompleted(uint64_t count, const WaitLimits& limits) {
  while (completed_ < count) {
    ASSIGN_OR_RETURN(const bool moved, Progress(limits, -1));
    if (!moved) return Silence(limits);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> QueuePair::Reap() {
  std::array<ibv_wc, 16> done{};
  const int count = ibv_poll_cq(queue_.get(), done.size(), done.data());
  if (count < 0) return VerbsError(EIO, "poll for completions", id_->verbs);
  for (const ibv_wc& completion : std::span(done).first(count)) {
    if (completion.status != IBV_WC_SUCCESS) return NoteFailure(completion, id_->verbs);
    if ((completion.wr_id & kReceiveBit) == 0) {
      completed_ = completion.wr_id;
      continue;
    }
    if (inbox_.size() >= kMessageBuffers)
      return absl::InternalError("the peer ignores its credits");
    const size_t index = completion.wr_id & ~kReceiveBit;
    inbox_.emplace_back(reinterpret_cast<const char*>(Buffer(index).data()), completion.byte_len);
    RETURN_IF_ERROR(PostReceive(index));
  }
  return count > 0;
}

absl::StatusOr<bool> QueuePair::Progress(const WaitLimits& limits, int wake_fd) {
  while (true) {
    // Arm first, then look: a completion in between is either seen or wakes the poll.
    if (const int error = ibv_req_notify_cq(queue_.get(), 0)) {
      return VerbsError(error, "wait for completions", id_->verbs);
    }
    ASSIGN_OR_RETURN(const bool reaped, Reap());
    if (reaped) return true;

    std::array<pollfd, 3> fds = {{{.fd = completions_->fd, .events = POLLIN},
                                  {.fd = channel_->fd, .events = POLLIN},
                                  {.fd = wake_fd, .events = POLLIN}}};
    RETURN_IF_ERROR(Poll(fds, limits).status());
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    if (fds[0].revents != 0) {
      if (ibv_get_cq_event(completions_.get(), &queue, &context) == 0) ibv_ack_cq_events(queue, 1);
    } else if (fds[1].revents != 0) {
      if (const auto event = TakeCmEvent(channel_.get())) return Unexpected(*event);
    } else {
      return false;
    }
  }
}

}  // namespace ckptd
