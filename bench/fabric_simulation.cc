// A simulation of what registering memory costs a restore. The client's own transfer restores 2,000
// allocations of 20 MiB from four nodes. The fabric, the GPU and the nodes are fakes that move no
// bytes: the link carries 50 GB/s, and the driver makes one registration at a time, in 3 ms.

#include <algorithm>
#include <deque>
#include <exception>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/transfer/transfer.h"
#include "common/clock.h"
#include "common/rdma/queue_pair.h"
#include "server/data/listener.h"
#include "server/rpc/rpc_server.h"
#include "tests/support/checks.h"
#include "tests/support/fabric/fake_fabric.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::bench {
namespace {

using test::Must;

constexpr size_t kCount = 2000;
constexpr size_t kEach = 20 * kMiB;
constexpr int kNodes = 4;
constexpr double kLinkRate = 50e9;
constexpr absl::Duration kRegistrationTime = absl::Milliseconds(3);
constexpr double kTarget = 0.8;

void Check(const absl::Status& status) { Must(status.ok() ? absl::StatusOr<int>(0) : status); }

// It answers every get at once.
class Node {
 public:
  Node(const std::string& nic_address, const v1::Placement& placement) {
    Address address = Must(Resolve({nic_address, 0}))[0];
    Cm().rdma_bind_addr(listener_.get(), address.get());
    Cm().rdma_listen(listener_.get(), 1);
    domain_ = Must(AllocateDomain(listener_->verbs));
    lease_.set_milliseconds(60'000);
    lease_.set_clustered(true);
    v1::Endpoint& endpoint = *lease_.add_endpoints();
    endpoint.set_transport(kRdma);
    endpoint.set_host(nic_address);
    endpoint.set_port(Address(rdma_get_local_addr(listener_.get())).Numeric().port);
    endpoint.set_ticket_key(std::string(32, 'k'));

    const auto method = [](const auto& request, const google::protobuf::Message& reply) {
      return server::Method{MethodFor(kControlService, *request.GetDescriptor()),
                            server::Method::Pool::kNone,
                            [&reply](server::Call& call) { call.Answer(absl::OkStatus(), reply); }};
    };
    control_ = Must(server::RpcServer::Start(
        Must(server::BindTcp(Must(Resolve({"127.0.0.1", 0}))[0])),
        [](int /*connection*/) { return "anyone"; }, nullptr,
        {method(v1::LocateRequest(), placement), method(v1::AttachRequest(), lease_),
         method(v1::RenewRequest(), nothing_), method(v1::EndRequest(), nothing_)},
        kGiB, server::Events::None()));
    accepting_ = std::jthread([this] { Accept(); });
  }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() { stop_->Set(); }

  std::string address() const { return absl::StrCat("127.0.0.1:", control_->port()); }
  const v1::Lease& lease() const { return lease_; }

 private:
  void Accept() {
    std::vector<std::jthread> links;
    for (absl::StatusOr<CmEvent> event; (event = AwaitCmEvent(channel_.get(), limits_)).ok();) {
      CmId id(event->id);
      if (Must(ParseLinkMessage<v1::Hello>(event->message)).ticket().empty()) {
        const std::string refusal = AsPrivateData("heard");
        Cm().rdma_reject(id.get(), refusal.data(), refusal.size());
        continue;
      }
      EventChannel own = Must(OpenEventChannel());
      Cm().rdma_migrate_id(id.get(), own.get());
      links.emplace_back(
          [this, pair = Must(QueuePair::Create(std::move(own), std::move(id), domain_.get()))] {
            Answer(*pair).IgnoreError();
          });
    }
  }

  absl::Status Answer(QueuePair& pair) {
    v1::Welcome welcome;
    welcome.set_slots(kSlotsPerLane);
    welcome.set_notifies(true);
    RETURN_IF_ERROR(pair.Accept(welcome.SerializeAsString(), 1, limits_));
    v1::Reply reply;
    reply.add_slot_offsets(0);
    reply.set_digests(std::string(BlockCount(kSlotBytes) * sizeof(Digest), '\0'));
    while (true) {
      ASSIGN_OR_RETURN(const std::optional<std::string> message, pair.Receive(limits_));
      reply.set_slot(Must(ParseLinkMessage<v1::Request>(message.value_or(""))).slot());
      RETURN_IF_ERROR(pair.Send(reply.SerializeAsString(), limits_));
    }
  }

  const std::unique_ptr<Event> stop_ = Must(Event::Create());
  const WaitLimits limits_{absl::Hours(1), stop_.get()};
  const EventChannel channel_ = Must(OpenEventChannel());
  const CmId listener_ = Must(CreateCmId(channel_.get()));
  ProtectionDomain domain_;
  v1::Lease lease_;
  const v1::Empty nothing_;
  std::unique_ptr<server::RpcServer> control_;
  std::jthread accepting_;
};

// In GB/s. The slots go to the nodes in turn, as those of a save have.
double Restore(const Node& first, const std::vector<client::Region>& tensors) {
  client::Context context({}, {.transport = kRdma, .timeout = absl::Minutes(1)}, {});
  client::Memory* memory = Must(context.memories.Find(tensors[0].base)).memory;
  client::MemoryRanges ranges{.written = true};
  for (const client::Region& tensor : tensors) ranges.Add(memory, tensor);
  client::Session session(*Must(context.servers.At(first.address())), first.lease());
  const v1::Shard shard;
  v1::Piece piece;
  piece.set_length(kSlotBytes);

  const absl::Time start = SteadyNow();
  auto transfer = Must(client::Transfer::Create(context, session, ranges, kCount * kEach, {}));
  uint32_t slots = 0;
  for (const client::Region& tensor : tensors) {
    for (uint64_t at = 0; at < kEach; at += kSlotBytes) {
      client::Batch batch{.stripe = slots++ % kNodes};
      client::Append(batch, piece, shard, memory, {&tensor, at, kSlotBytes});
      batch.request.set_kind(v1::Request::GET);
      Check(transfer->Push(std::move(batch)));
    }
  }
  client::Report report;
  Check(transfer->Finish(report));
  transfer.reset();
  if (report.bytes_staged > 0) throw std::runtime_error("some bytes were staged");
  return static_cast<double>(report.bytes_sent) / absl::ToDoubleNanoseconds(SteadyNow() - start);
}

// Returns the median's share of the link.
double Measure(const char* label, const Node& first, const test::MemoryKind& kind) {
  std::vector<std::unique_ptr<test::Buffer>> buffers;
  std::vector<client::Region> tensors;
  while (tensors.size() < kCount)
    tensors.push_back({buffers.emplace_back(kind.allocate(kEach))->data(), {.run = kEach}});
  std::vector<double> rates;
  while (rates.size() < 3) {
    test::TheFakeGpu().registrations = 0;
    rates.push_back(Restore(first, tensors));
  }
  while (!buffers.empty()) buffers.pop_back();  // In this order the addresses come free.
  std::ranges::sort(rates);
  const double share = rates[1] * 1e9 / kLinkRate;
  absl::PrintF("%-22s%5.1f GB/s (%.1f to %.1f), %.2f of the link, %d registrations\n", label,
               rates[1], rates[0], rates[2], share, test::TheFakeGpu().registrations.load());
  return share;
}

bool Simulate() {
  std::vector<test::FakeNic> nics = {{"client", "10.0.0.1"}};
  for (int index = 0; index < kNodes; ++index) {
    nics.push_back({.name = absl::StrCat("node", index),
                    .address = absl::StrCat("10.0.0.", index + 2),
                    .remote = true});
  }
  test::ResetFabric(nics);
  test::SetFabric({.bytes_per_second = kLinkRate, .moves_bytes = false});
  test::TheFakeGpu().hashes = false;
  test::TheFakeGpu().registration_time = kRegistrationTime;

  v1::Placement placement;
  placement.mutable_attach();
  std::deque<Node> nodes;
  for (int index = 0; index < kNodes; ++index) {
    v1::Placement::Stripe& stripe = *placement.add_stripes();
    stripe.add_nodes(nodes.emplace_back(nics[index + 1].address, placement).address());
    stripe.set_whole(1);
  }
  absl::PrintF(
      "A simulated restore of 2,000 allocations of 20 MiB from four nodes, medians of 3:\n");
  const double share = Measure("adjacent mappings", nodes[0], test::FakeMappedKind(kEach));
  Measure("separate allocations", nodes[0], test::FakeGpuKind());
  absl::PrintF("One registration for each allocation allows %.1f GB/s.\n",
               kEach / absl::ToDoubleNanoseconds(kRegistrationTime));
  absl::PrintF("The target for adjacent mappings, %.1f of the link, is %s.\n", kTarget,
               share >= kTarget ? "met" : "MISSED");
  return share >= kTarget;
}

}  // namespace
}  // namespace ckptd::bench

int main() try { return ckptd::bench::Simulate() ? 0 : 1; } catch (const std::exception& error) {
  absl::FPrintF(stderr, "fabric_simulation: %s\n", error.what());
  return 1;
}
