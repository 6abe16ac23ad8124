#include "client/rdma/rail_probes.h"

#include <algorithm>
#include <cerrno>
#include <string>

#include "ckptd/link.pb.h"
#include "client/rdma/path_lookup.h"
#include "client/rdma/rail_memory.h"
#include "common/clock.h"
#include "common/limits.h"

namespace ckptd::client {

RailProbes::Probe::~Probe() {
  if (id->qp != nullptr) Cm().rdma_destroy_qp(id.get());
}

absl::StatusOr<std::unique_ptr<RailProbes>> RailProbes::Create(const std::vector<Rail>& rails) {
  ASSIGN_OR_RETURN(EventChannel channel, OpenEventChannel());
  return std::unique_ptr<RailProbes>(new RailProbes(rails, std::move(channel)));
}

bool RailProbes::AwaitsSubnetManager(size_t rail) const {
  return states_[rail].path_timeouts < kLookupTries &&
         std::ranges::any_of(
             probes_, [&](const Probe& one) { return one.rail == rail && one.at_manager; });
}

// The kernel sends a lost request again only after 4 s, which is too late.
void RailProbes::Send(size_t rail) {
  constexpr int kMostDoublings = 5;
  State& state = states_[rail];
  if (state.outcome || SteadyNow() < state.next_try || AwaitsSubnetManager(rail)) return;
  state.next_try = SteadyNow() + absl::Seconds(1 << std::min(state.tries, kMostDoublings));
  // The path that was known may be what is wrong.
  if (state.tries++ > 0) RailMemory::OfThisProcess().SetPath(rails_[rail], std::nullopt);
  absl::StatusOr<CmId> id = StartLookup(rails_[rail], channel_.get());
  if (id.ok()) {
    probes_.emplace_back(rail, *std::move(id));
  } else if (!absl::IsDeadlineExceeded(id.status())) {
    End(rail, id.status());
  }
}

absl::Status RailProbes::Advance(const WaitLimits& limits) {
  pollfd events{.fd = channel_->fd, .events = POLLIN};
  RETURN_IF_ERROR(Poll({&events, 1}, limits).status());
  while (const std::unique_ptr<CmEvent> event = TakeCmEvent(channel_.get())) {
    const auto probe =
        std::ranges::find(probes_, event->id, [](const Probe& one) { return one.id.get(); });
    if (probe == probes_.end()) continue;
    const absl::StatusOr<bool> answered = Handle(*probe, *event);
    if (absl::IsDeadlineExceeded(answered.status())) {
      State& state = states_[probe->rail];
      if (probe->at_manager && ++state.path_timeouts < kLookupTries) state.next_try = SteadyNow();
      probes_.erase(probe);
    } else if (answered.value_or(true)) {
      End(probe->rail, answered.status());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> RailProbes::Handle(Probe& probe, const CmEvent& event) {
  if (probe.id->qp == nullptr) {
    ASSIGN_OR_RETURN(const bool ready, ContinueLookup(rails_[probe.rail], event));
    probe.at_manager = !ready && rails_[probe.rail].nic.fabric == kInfiniBand;
    if (ready) RETURN_IF_ERROR(Connect(probe.id.get()));
    return false;
  }
  if (event.type == RDMA_CM_EVENT_UNREACHABLE) return absl::DeadlineExceededError("");
  if (event.type != RDMA_CM_EVENT_REJECTED)
    return Error(Code::kUnavailable, Cm().rdma_event_str(event.type), " (status ", event.status,
                 ")");
  if (!event.message.empty()) return true;
  // The kernel wants the request's device to have the address, a listener, and a route back.
  return Error(Code::kUnavailable, "the server's kernel refused the request (reason ", event.status,
               "); check its arp_ignore, and that its route back goes through the same NIC");
}

// It needs a queue pair of its own: the server's kernel would end any connection that has the same
// number.
absl::Status RailProbes::Connect(rdma_cm_id* id) {
  auto& queue = queues_[id->verbs];
  if (queue == nullptr) queue.reset(ibv_create_cq(id->verbs, 1, nullptr, nullptr, 0));
  if (queue == nullptr) return VerbsError(errno, "make a completion queue", id->verbs);
  ibv_qp_init_attr attributes{
      .send_cq = queue.get(),
      .recv_cq = queue.get(),
      .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
      .qp_type = IBV_QPT_RC};
  if (Cm().rdma_create_qp(id, nullptr, &attributes) != 0)
    return VerbsError(errno, "make a queue pair", id->verbs);
  v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  const std::string data = AsPrivateData(hello.SerializeAsString());
  rdma_conn_param parameters{.private_data = data.data(),
                             .private_data_len = static_cast<uint8_t>(data.size())};
  return Cm().rdma_connect(id, &parameters) == 0 ? absl::OkStatus()
                                                 : VerbsError(errno, "connect", id->verbs);
}

void RailProbes::End(size_t rail, const absl::Status& outcome) {
  states_[rail].outcome = outcome;
  probes_.remove_if([rail](const Probe& probe) { return probe.rail == rail; });
  if (!outcome.ok()) RailMemory::OfThisProcess().SetPath(rails_[rail], std::nullopt);
}

}  // namespace ckptd::client
