#include "server/data/socket_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/limits.h"
#include "server/data/listener.h"

namespace ckptd::server {
namespace {

class SocketLink : public Link {
 public:
  explicit SocketLink(Socket socket) : socket_(std::move(socket)) {}

  absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> slots,
                                                       const WaitLimits& limits) override {
    within_message_ = limits;
    v1::Welcome welcome;
    welcome.set_slots(slots->bytes().size() / kSlotBytes);
    RETURN_IF_ERROR(socket_.Send(welcome.SerializeAsString(), {}, limits));
    return slots;
  }

  absl::StatusOr<std::optional<std::string>> Receive(const WaitLimits& limits,
                                                     int wake_fd) override {
    if (socket_.tls() != nullptr && socket_.tls()->buffered()) {
      return socket_.ReceiveMessage(within_message_);
    }
    std::array<pollfd, 2> fds = {
        {{.fd = socket_.fd(), .events = POLLIN}, {.fd = wake_fd, .events = POLLIN}}};
    RETURN_IF_ERROR(Poll(fds, limits).status());
    if (fds[0].revents == 0) return std::nullopt;
    return socket_.ReceiveMessage(within_message_);
  }

 protected:
  Socket socket_;

 private:
  WaitLimits within_message_;
};

class TcpLink final : public SocketLink {
 public:
  using SocketLink::SocketLink;

  const char* transport() const override { return kTcp; }

  std::optional<int> near_cpu() const override {
    int cpu = -1;
    socklen_t length = sizeof(cpu);
    getsockopt(socket_.fd(), SOL_SOCKET, SO_INCOMING_CPU, &cpu, &length);
    return cpu < 0 ? std::nullopt : std::optional(cpu);
  }

  absl::Status Fill(SlotDigests& slot, const WaitLimits& limits) override {
    Pieces step;
    uint64_t room = kCachedBytes;
    for (std::span<std::byte> piece : slot.pieces()) {
      while (piece.size() >= room) {
        step.push_back(piece.first(room));
        piece = piece.subspan(std::exchange(room, kCachedBytes));
        RETURN_IF_ERROR(socket_.ReceivePayload(std::exchange(step, {}), limits));
        slot.Arrived(piece.data());
      }
      step.push_back(piece);
      room -= piece.size();
    }
    return socket_.ReceivePayload(step, limits);
  }

  absl::Status Send(const Answer& answer, const WaitLimits& limits) override {
    return socket_.Send(answer.reply.SerializeAsString(), answer.pieces, limits);
  }
};

class LocalLink final : public SocketLink {
 public:
  LocalLink(Socket socket, const v1::Hello& hello) : SocketLink(std::move(socket)) {
    if (hello.has_cpu()) cpu_ = hello.cpu();
  }

  const char* transport() const override { return kShm; }
  std::optional<int> near_cpu() const override { return cpu_; }
  bool local() const override { return true; }

  absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> /*slots*/,
                                                       const WaitLimits& limits) override {
    std::vector<Fd> brought = socket_.TakeDescriptors();
    brought.resize(1);
    absl::StatusOr<Pages> slots = Pages::MapShared(brought[0], kLaneBytes);
    if (!slots.ok()) {
      socket_.Send(Refusal(slots.status()), {}, limits).IgnoreError();
      return slots.status();
    }
    return SocketLink::Welcome(std::make_shared<const Pages>(*std::move(slots)), limits);
  }

  absl::Status Send(const Answer& answer, const WaitLimits& limits) override {
    std::vector<int> fds;
    fds.reserve(answer.files.size());
    for (const std::shared_ptr<File>& file : answer.files) fds.push_back(file->fd());
    return socket_.Send(answer.reply.SerializeAsString(), {}, limits, fds);
  }

 private:
  std::optional<int> cpu_;
};

}  // namespace

std::unique_ptr<Link> NewTcpLink(Socket socket) {
  return std::make_unique<TcpLink>(std::move(socket));
}

std::unique_ptr<Link> NewLocalLink(Socket socket, const v1::Hello& hello) {
  return std::make_unique<LocalLink>(std::move(socket), hello);
}

}  // namespace ckptd::server
