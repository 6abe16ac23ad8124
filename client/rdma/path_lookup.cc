#include "client/rdma/path_lookup.h"

#include <arpa/inet.h>
#include <cerrno>
#include <cstdint>
#include <optional>

#include "client/rdma/rail_memory.h"
#include "common/rdma/queue_pair.h"

namespace ckptd::client {
namespace {

constexpr int kLookupMilliseconds = 2000;

absl::Status LookupError(int error) {
  const absl::Status failure = VerbsError(error, "find an RDMA route", nullptr);
  return error == ETIMEDOUT ? absl::DeadlineExceededError(failure.message()) : failure;
}

// The kernel takes a path as the subnet manager sends it.
ibv_path_data OnTheWire(const ibv_sa_path_rec& path) {
  const auto with_selector = [](uint8_t selector, uint8_t value) {
    return static_cast<uint8_t>(selector << 6 | value);
  };
  return {
      .flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
      .path = {
          .dgid = path.dgid,
          .sgid = path.sgid,
          .dlid = path.dlid,
          .slid = path.slid,
          .flowlabel_hoplimit = htonl(ntohl(path.flow_label) << 8 | path.hop_limit),
          .tclass = path.traffic_class,
          .reversible_numpath = static_cast<uint8_t>(path.reversible << 7 | path.numb_path),
          .pkey = path.pkey,
          .qosclass_sl = htons(path.sl),
          .mtu = with_selector(path.mtu_selector, path.mtu),
          .rate = with_selector(path.rate_selector, path.rate),
          .packetlifetime = with_selector(path.packet_life_time_selector, path.packet_life_time),
          .preference = path.preference}};
}

absl::Status AskForPath(const Rail& rail, rdma_cm_id* id) {
  if (id->verbs != rail.nic.context)
    return absl::UnavailableError("the address has moved to another RDMA device");
  // The server's queue pair takes its class from the request, so this sets both directions.
  auto tos = static_cast<uint8_t>(rail.endpoint.tos());
  if (rail.endpoint.has_tos() &&
      Cm().rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)) != 0) {
    return VerbsError(errno, "set the traffic class", id->verbs);
  }
  if (const std::optional<ibv_sa_path_rec> known = RailMemory::OfThisProcess().path(rail)) {
    ibv_path_data path = OnTheWire(*known);
    if (Cm().rdma_set_option(id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, &path, sizeof(path)) == 0)
      return absl::OkStatus();
  }
  return Cm().rdma_resolve_route(id, kLookupMilliseconds) == 0 ? absl::OkStatus()
                                                               : LookupError(errno);
}

absl::StatusOr<FoundPath> LookUpOnce(const Rail& rail, const WaitLimits& limits) {
  FoundPath found;
  ASSIGN_OR_RETURN(found.channel, OpenEventChannel());
  ASSIGN_OR_RETURN(found.id, StartLookup(rail, found.channel.get()));
  while (true) {
    ASSIGN_OR_RETURN(const CmEvent event, AwaitCmEvent(found.channel.get(), limits));
    ASSIGN_OR_RETURN(const bool ready, ContinueLookup(rail, event));
    if (ready) return found;
  }
}

}  // namespace

absl::StatusOr<CmId> StartLookup(const Rail& rail, rdma_event_channel* channel) {
  ASSIGN_OR_RETURN(CmId id, CreateCmId(channel));
  Address source = rail.nic.interface.address;
  Address destination = rail.destination;
  if (Cm().rdma_resolve_addr(id.get(), source.get(), destination.get(), kLookupMilliseconds) != 0)
    return LookupError(errno);
  return id;
}

absl::StatusOr<bool> ContinueLookup(const Rail& rail, const CmEvent& event) {
  if (event.type == RDMA_CM_EVENT_ADDR_RESOLVED) {
    RETURN_IF_ERROR(AskForPath(rail, event.id));
    return false;
  }
  if (event.type != RDMA_CM_EVENT_ROUTE_RESOLVED)
    return LookupError(event.status < 0 ? -event.status : ENODEV);
  if (rail.nic.fabric == kInfiniBand && event.id->route.num_paths > 0)
    RailMemory::OfThisProcess().SetPath(rail, *event.id->route.path_rec);
  return true;
}

absl::StatusOr<FoundPath> LookUpPath(const Rail& rail, const WaitLimits& limits) {
  for (int tried = 1;; ++tried) {
    absl::StatusOr<FoundPath> found = LookUpOnce(rail, limits);
    if (!absl::IsDeadlineExceeded(found.status())) return found;
    if (tried == kLookupTries) return absl::UnavailableError(found.status().message());
  }
}

}  // namespace ckptd::client
