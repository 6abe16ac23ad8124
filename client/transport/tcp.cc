// Links over TCP. Host memory goes straight to and from the socket.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/transport.h"
#include "common/net/link_messages.h"
#include "common/net/socket.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

Socket::Payload PayloadOf(std::span<const SlotSegment> segments) {
  Socket::Payload payload;
  for (const SlotSegment& segment : segments) payload.push_back(segment.bytes);
  return payload;
}

class TcpLink final : public Link {
 public:
  TcpLink(Socket socket, uint32_t slots, const WaitLimits& limits)
      : socket_(std::move(socket)), slots_(slots), limits_(limits) {}

  uint32_t slots() const override { return slots_; }

  absl::Status Send(const v1::Request& request, std::span<const SlotSegment> segments) override {
    return socket_.Send(request.SerializeAsString(), PayloadOf(segments), limits_);
  }

  absl::StatusOr<v1::Reply> Receive() override {
    ASSIGN_OR_RETURN(const std::string message, socket_.ReceiveMessage(limits_));
    return ParseLinkMessage<v1::Reply>(message);
  }

  absl::Status Fetch(uint32_t /*slot*/, std::span<const SlotSegment> segments) override {
    return socket_.ReceivePayload(PayloadOf(segments), limits_);
  }

 private:
  Socket socket_;
  const uint32_t slots_;
  const WaitLimits limits_;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(v1::Endpoint endpoint, std::shared_ptr<const Tls> tls)
      : endpoint_(std::move(endpoint)), tls_(std::move(tls)) {}

  // A stream is as fast as one core can copy, at each of its ends.
  size_t links() const override {
    return std::clamp(std::thread::hardware_concurrency() / 2, 2U, 8U);
  }

  absl::StatusOr<std::unique_ptr<Link>> Connect(const WaitLimits& limits) override {
    ASSIGN_OR_RETURN(Socket socket, Socket::Connect(AddressOf(endpoint_), limits));
    if (tls_ != nullptr) RETURN_IF_ERROR(socket.StartTls(*tls_, endpoint_.host()));
    RETURN_IF_ERROR(socket.Send(HelloFor(endpoint_), {}, limits));
    ASSIGN_OR_RETURN(const std::string message, socket.ReceiveMessage(limits));
    ASSIGN_OR_RETURN(const v1::Welcome welcome, ParseWelcome(message));
    return std::make_unique<TcpLink>(std::move(socket), welcome.slots(), limits);
  }

  absl::Status CheckReaches(Memory& memory) override {
    return memory.on_host() ? absl::OkStatus()
                            : absl::UnavailableError("tcp cannot reach GPU memory");
  }

  absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> bytes,
                                                 uint64_t slot_offset) override {
    RETURN_IF_ERROR(CheckReaches(memory));
    return std::vector<SlotSegment>{{.bytes = bytes, .slot_offset = slot_offset}};
  }

 private:
  const v1::Endpoint endpoint_;
  const std::shared_ptr<const Tls> tls_;
};

}  // namespace

std::unique_ptr<Transport> NewTcpTransport(v1::Endpoint endpoint, std::shared_ptr<const Tls> tls) {
  return std::make_unique<TcpTransport>(std::move(endpoint), std::move(tls));
}

}  // namespace ckptd::client
