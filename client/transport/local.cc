// Links to a ckptd on this host. The slots are shared memory, so a GPU copies straight into the
// buffer that goes to disk. They are this end's, because pinning them anew for each link would be
// slow.

#include <algorithm>
#include <array>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "client/transport/transport.h"
#include "common/net/socket.h"

namespace ckptd::client {
namespace {

class LocalLink final : public Link {
 public:
  LocalLink(Socket socket, std::shared_ptr<SharedSlots> slots, const WaitLimits& limits)
      : slots_(std::move(slots)), socket_(std::move(socket)), limits_(limits) {}
  ~LocalLink() override {
    if (unanswered_ > 0) slots_->Retire();
  }

  uint32_t slots() const override { return kSlotsPerLane; }

  absl::Status Send(const v1::Request& request, std::span<const SlotSegment> /*parts*/) override {
    ++unanswered_;
    return socket_.Send(request.SerializeAsString(), {}, limits_);
  }

  absl::StatusOr<v1::Reply> Receive() override {
    ASSIGN_OR_RETURN(const std::string message, socket_.ReceiveMessage(limits_));
    --unanswered_;
    return ParseLinkMessage<v1::Reply>(message);
  }

  absl::Status Fetch(uint32_t /*slot*/, std::span<const SlotSegment> /*parts*/) override {
    return absl::OkStatus();
  }

  std::shared_ptr<SharedSlots> shared_slots() const override { return slots_; }
  std::vector<Fd> TakeDescriptors() override { return socket_.TakeDescriptors(); }

 private:
  const std::shared_ptr<SharedSlots> slots_;
  Socket socket_;
  const WaitLimits limits_;
  int unanswered_ = 0;
};

class LocalTransport final : public Transport {
 public:
  LocalTransport(v1::Endpoint endpoint, MemoryMap& memories, std::unique_ptr<PackFiles> files)
      : endpoint_(std::move(endpoint)), memories_(memories), files_(std::move(files)) {}

  // A link is as fast as one of the server's cores. If that only hashes, a few fill a GPU's PCIe
  // link, and the slots of more would no longer fit in the cache.
  size_t links() const override {
    return std::clamp(std::thread::hardware_concurrency(), 2U, endpoint_.in_memory() ? 16U : 12U);
  }
  // The client's threads then have more to do, and share the cores with the server's.
  size_t links_while_decoding() const override { return 12; }

  absl::StatusOr<std::unique_ptr<Link>> Connect(const WaitLimits& limits) override {
    absl::StatusOr<std::shared_ptr<SharedSlots>> slots = memories_.BorrowSlots();
    if (!slots.ok()) return absl::UnavailableError(slots.status().message());
    ASSIGN_OR_RETURN(Socket socket, Socket::ConnectLocal(endpoint_.host()));
    v1::Hello hello;
    if ((*slots)->cpu() >= 0) hello.set_cpu((*slots)->cpu());
    RETURN_IF_ERROR(
        socket.Send(HelloFor(endpoint_, hello), {}, limits, std::array{(*slots)->fd()}));
    ASSIGN_OR_RETURN(const std::string message, socket.ReceiveMessage(limits));
    RETURN_IF_ERROR(ParseWelcome(message).status());
    return std::make_unique<LocalLink>(std::move(socket), *std::move(slots), limits);
  }

  absl::Status CheckReaches(Memory& /*memory*/) override {
    return absl::UnavailableError("the bytes go through the shared slots");
  }

  absl::StatusOr<std::vector<SlotSegment>> Reach(Memory& memory, std::span<std::byte> /*bytes*/,
                                                 uint64_t /*slot_offset*/) override {
    return CheckReaches(memory);
  }

  PackFiles* files() override { return files_.get(); }

 private:
  const v1::Endpoint endpoint_;
  MemoryMap& memories_;
  const std::unique_ptr<PackFiles> files_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> NewLocalTransport(v1::Endpoint endpoint,
                                                             MemoryMap& memories,
                                                             std::unique_ptr<PackFiles> files) {
  RETURN_IF_ERROR(Socket::ConnectLocal(endpoint.host()).status());
  return std::make_unique<LocalTransport>(std::move(endpoint), memories, std::move(files));
}

}  // namespace ckptd::client
