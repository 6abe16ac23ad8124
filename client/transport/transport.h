// The seam between the pipelines and what carries slots to the server.
#ifndef CKPTD_CLIENT_TRANSPORT_TRANSPORT_H_
#define CKPTD_CLIENT_TRANSPORT_TRANSPORT_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/control.pb.h"
#include "ckptd/link.pb.h"
#include "client/memory/memory_map.h"
#include "client/rdma/rails.h"
#include "client/rdma/registrar.h"
#include "client/transport/pack_files.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/net/link_messages.h"
#include "common/net/ticket.h"
#include "common/net/tls.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// Bytes at this end that a link can move, and their place in the slot.
struct SlotSegment {
  std::span<std::byte> bytes;
  uint64_t slot_offset = 0;
  uint32_t key = 0;
  std::shared_ptr<const void> registration;  // Keeps the key valid.
};

// One data connection, with a lane of the server's. Whatever goes wrong with the connection is
// Unavailable. Not thread-safe. Once the destructor has returned, it touches no segment.
class Link {
 public:
  virtual ~Link() = default;

  virtual uint32_t slots() const = 0;
  // A put comes with its segments, which must stay as they are until the reply.
  virtual absl::Status Send(const v1::Request& request, std::span<const SlotSegment> segments) = 0;
  virtual absl::StatusOr<v1::Reply> Receive() = 0;
  // Must follow the reply of each get that succeeded, with all its pieces in order.
  virtual absl::Status Fetch(uint32_t slot, std::span<const SlotSegment> segments) = 0;

  // Whether it is to keep its lane although it has nothing to do. It does not wait.
  virtual bool MayLinger() { return false; }

  // Where this end can touch the slots, it copies to and from them itself, and needs no segments.
  virtual std::shared_ptr<SharedSlots> shared_slots() const { return nullptr; }
  // Those of the last reply's packs.
  virtual std::vector<Fd> TakeDescriptors() { return {}; }
};

// One endpoint, for one operation. It must outlive its links and segments. Thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // How many links it takes to fill the path.
  virtual size_t links() const = 0;
  // The most that are of use while a GPU decodes what they bring.
  virtual size_t links_while_decoding() const { return SIZE_MAX; }
  // Returns once the server has a lane for the link. `limits` goes for all its waits.
  virtual absl::StatusOr<std::unique_ptr<Link>> Connect(const WaitLimits& limits) = 0;

  // Whether links may reach any of this memory in place, or why not.
  virtual absl::Status CheckReaches(Memory& memory) = 0;
  // The segments by which links reach `bytes` in place, or why they cannot. The bytes lie within
  // the memory ranges, or are a buffer of the library's.
  virtual absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> bytes,
                                                         uint64_t slot_offset) = 0;
  // The ways in which the memory ranges have been registered so far.
  virtual std::set<std::string> registrations() const { return {}; }
  // Null unless a GPU is to read and write the server's files itself.
  virtual PackFiles* files() { return nullptr; }
};

// The endpoint must have its host.
std::unique_ptr<Transport> NewTcpTransport(v1::Endpoint endpoint,
                                           std::shared_ptr<const Tls> tls = nullptr);
// For shm, and with `files` for gds.
absl::StatusOr<std::unique_ptr<Transport>> NewLocalTransport(v1::Endpoint endpoint,
                                                             MemoryMap& memories,
                                                             std::unique_ptr<PackFiles> files);
// `registrar` must outlive it.
absl::StatusOr<std::unique_ptr<Transport>> NewRdmaTransport(Rail rail, Registrar& registrar);

inline HostPort AddressOf(const v1::Endpoint& endpoint) {
  return {endpoint.host(), static_cast<uint16_t>(endpoint.port())};
}

inline std::string HelloFor(const v1::Endpoint& endpoint, v1::Hello hello = {}) {
  hello.set_protocol_version(kProtocolVersion);
  hello.set_ticket(NextTicket(endpoint.ticket_key()));
  return hello.SerializeAsString();
}

// Fails with the server's reason, if it refused the link.
inline absl::StatusOr<v1::Welcome> ParseWelcome(const std::string& message) {
  ASSIGN_OR_RETURN(v1::Welcome welcome, ParseLinkMessage<v1::Welcome>(message));
  RETURN_IF_ERROR(ToStatus(welcome.failure()));
  if (welcome.slots() == 0) return absl::UnavailableError("the server refused the link");
  welcome.set_slots(std::min(welcome.slots(), kSlotsPerLane));
  return welcome;
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_TRANSPORT_H_
