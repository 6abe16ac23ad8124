// The target for link messages: a client's requests, a server's replies, and a stranger's hello.
#include <sys/socket.h>

#include <cstring>

#include "client/transfer/link_driver.h"
#include "common/net/link_messages.h"
#include "common/net/socket.h"
#include "server/data/link_handler.h"
#include "tests/fuzz/targets.h"
#include "tests/support/rig.h"

namespace ckptd::test {
namespace {

constexpr size_t kBlobBytes = kBlockBytes + 100;
const Blobs kBlobs = {{"a", std::string(kBlobBytes, 'a')}, {"b", "aaa"}};

class ImmediateQueue final : public server::IoQueue {
 public:
  void Submit(Request request) override { done_.push_back({request.tag, request.Run()}); }
  std::vector<Completion> Reap() override { return std::exchange(done_, {}); }
  int fd() const override { return -1; }

 private:
  std::vector<Completion> done_;
};

// A client whose requests are the input. Those of an odd kind get the right digests.
class FuzzedClient final : public server::Link {
 public:
  FuzzedClient(Messages messages, bool local) : messages_(messages), local_(local) {}

  const char* transport() const override { return kTcp; }
  std::optional<int> near_cpu() const override { return std::nullopt; }
  bool local() const override { return local_; }
  absl::StatusOr<std::shared_ptr<const Pages>> Welcome(std::shared_ptr<const Pages> slots,
                                                       const WaitLimits& /*limits*/) override {
    slots_ = slots->bytes();
    return slots;
  }

  absl::StatusOr<std::optional<std::string>> Receive(const WaitLimits& /*limits*/,
                                                     int /*wake_fd*/) override {
    const auto message = ++received_ > 16 ? std::nullopt : messages_.Next();
    if (!message) return absl::UnavailableError("closed");
    v1::Request request;
    if (message->bytes.empty()) return std::nullopt;
    if (message->kind % 2 == 0 || !request.ParseFromString(message->bytes)) return message->bytes;
    std::vector<Digest> digests;
    for (const v1::Piece& piece : request.pieces()) {
      HashBlocks(std::as_bytes(std::span(kBlobs.at("a")))
                     .first(std::min<size_t>(piece.length(), kBlobBytes)),
                 digests);
    }
    request.set_digests(std::string(AsBytes(digests)));
    return request.SerializeAsString();
  }

  absl::Status Fill(server::SlotDigests& slot, const WaitLimits& /*limits*/) override {
    for (const std::span<std::byte> piece : slot.pieces())
      std::memset(Within(piece).data(), 'a', piece.size());
    return absl::OkStatus();
  }

  absl::Status Send(const server::Answer& answer, const WaitLimits& /*limits*/) override {
    Require(answer.reply.ByteSizeLong() <= kMaxLinkMessageBytes, "a reply fits a message");
    for (const std::span<std::byte> piece : answer.pieces) Within(piece);
    return absl::OkStatus();
  }

 private:
  std::span<std::byte> Within(std::span<std::byte> piece) const {
    Require(piece.data() >= slots_.data() &&
                piece.data() + piece.size() <= slots_.data() + slots_.size(),
            "a piece lies in the lane");
    return piece;
  }

  Messages messages_;
  const bool local_;
  std::span<std::byte> slots_;
  int received_ = 0;
};

void ServeRequests(uint8_t mode, Messages messages) {
  static const auto* const slots =
      new std::shared_ptr(std::make_shared<const Pages>(Pages::Allocate(kLaneBytes).value()));
  FakeDisk disk(kFakeDirectories);
  const std::unique_ptr<Rig> rig = Rig::Start(disk).value();
  v1::BeginSaveReply begun;
  if (mode % 3 == 0) {
    Require(rig->Save(Rig::SaveRequest("run", 1), kBlobs).ok(), "a save works");
    *begun.mutable_lease() = rig->Find("run", 1).value().lease();
  } else if (mode % 3 == 1) {
    begun = rig->Begin(Rig::SaveRequest("run", 1)).value();
    Require(rig->Declare(begun.lease(), kBlobs).ok(), "a declaration works");
  } else {
    Require(rig->sessions().BeginProbe(rig->caller(), {}, *begun.mutable_lease()).ok(),
            "a probe begins");
  }
  ImmediateQueue queue;
  server::LinkHandler(std::make_unique<FuzzedClient>(messages, mode >= 3),
                      rig->Admit(begun.lease()).value(), *slots, queue, {})
      .Serve([](absl::Duration /*held*/) { return false; }, [] { return false; })
      .IgnoreError();
  if (mode % 3 == 1 && !rig->Seal("run", begun).get().ok()) return;
  Require(mode % 3 == 2 || rig->Load("run", 1).value_or(Blobs()) == kBlobs,
          "what is committed is what was declared");
}

// A server whose replies are the input.
class FuzzedServer final : public client::Link {
 public:
  explicit FuzzedServer(Messages messages) : messages_(messages) {}

  uint32_t slots() const override { return 2; }
  absl::Status Send(const v1::Request& /*request*/,
                    std::span<const client::SlotSegment> /*parts*/) override {
    return absl::OkStatus();
  }
  absl::StatusOr<v1::Reply> Receive() override {
    const auto message = messages_.Next();
    if (!message) return absl::UnavailableError("closed");
    return ParseLinkMessage<v1::Reply>(message->bytes);
  }
  absl::Status Fetch(uint32_t /*slot*/, std::span<const client::SlotSegment> parts) override {
    for (const client::SlotSegment& part : parts)
      std::memset(part.bytes.data(), 'a', part.bytes.size());
    return absl::OkStatus();
  }

 private:
  Messages messages_;
};

void TakeReplies(v1::Request::Kind kind, Messages messages) {
  static auto* const memories = new client::MemoryMap();
  std::string bytes(100, 'a');
  const client::Region region{reinterpret_cast<std::byte*>(bytes.data()), {.run = bytes.size()}};
  const v1::Shard shard;
  client::BatchQueue batches(Event::Create().value(), /*sole=*/true, [](const auto& /*news*/) {});
  client::Batch batch{
      .memory = &memories->host(), .spans = {client::Span::Whole(region)}, .shards = {&shard}};
  batch.request.set_kind(kind);
  batch.request.add_pieces()->set_length(bytes.size());
  // More than can be answered, so that the driver never waits for work.
  for (int count = 0; count < 40; ++count) batches.Push(batch);
  client::Route route{.transport = client::NewTcpTransport({})};
  client::LinkDriver(std::make_unique<FuzzedServer>(messages), route, batches, *memories)
      .Run()
      .IgnoreError();
}

// The stream that a stranger sends to a listener.
void HearHello(absl::string_view input) {
  std::array<int, 2> ends{};
  Require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0,
          "there are sockets");
  Socket socket{Fd(ends[0])};
  const Fd stranger(ends[1]);
  server::Tickets tickets;
  const auto grant = std::make_shared<const server::Grant>();
  const std::string key = tickets.NewKey(grant);
  for (; !input.empty(); input.remove_prefix(std::min<size_t>(7, input.size()))) {
    std::ignore = write(stranger.get(), input.data(), std::min<size_t>(7, input.size()));
    const absl::StatusOr<std::optional<std::string>> message = socket.TryReceiveMessage(1024);
    if (!message.ok()) return;
    if (!*message) continue;
    client::ParseWelcome(**message).IgnoreError();
    v1::Hello hello = ParseLinkMessage<v1::Hello>(**message).value_or(v1::Hello());
    hello.set_ticket(key.substr(0, kTicketIdBytes) + hello.ticket());
    Require(!tickets.Admit(hello).ok(), "knowing a key's id admits nobody");
  }
}

}  // namespace

void FuzzLink(absl::string_view input) {
  if (input.empty()) return;
  const uint8_t mode = static_cast<uint8_t>(input[0]) % 10;
  input.remove_prefix(1);
  if (mode < 6) return ServeRequests(mode, Messages(input));
  if (mode < 9)
    return TakeReplies(static_cast<v1::Request::Kind>(mode - 5), Messages(input.substr(0, 72)));
  HearHello(input);
}

}  // namespace ckptd::test
