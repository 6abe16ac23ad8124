// Speaks the slot protocol by hand, over a real link to a real server.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/server_stub.h"
#include "client/control/session.h"
#include "client/run/probe.h"
#include "client/run/run.h"
#include "client/transport/routes.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/net/socket.h"
#include "common/net/ticket.h"
#include "common/status.h"
#include "common/wait.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"

namespace ckptd::test {
namespace {

const WaitLimits kPatience{absl::Minutes(1)};

// A save of one tensor, or a read of it, with its session and links.
class Peer {
 public:
  Peer(const TestServer& server, std::string transport, std::string bytes)
      : bytes_(std::move(bytes)),
        transport_(std::move(transport)),
        control_(server.address(), kPatience.timeout) {}

  void BeginSave(const std::string& run = "run") {
    v1::BeginSaveRequest begin;
    begin.set_run(run);
    begin.set_attempt(Id::Random().Bytes());
    begin.set_world_size(1);
    begin.set_timeout_ms(absl::ToInt64Milliseconds(absl::Hours(1)));
    v1::BeginSaveReply begun;
    ASSERT_OK(control_.Call(begin, begun));
    Attach(begun.lease());

    v1::DeclareRequest declare;
    declare.set_session(session_->id());
    v1::Shard& shard = *declare.add_shards();
    shard.set_name("w");
    shard.set_dtype("U8");
    shard.add_shape(std::ssize(bytes_));
    shard.add_size(std::ssize(bytes_));
    shard.add_offset(0);
    shard.set_digest(AsBytes(ShardDigest(DigestsOf(0, bytes_.size()))));
    v1::DeclareReply declared;
    ASSERT_OK(control_.Call(declare, declared));
  }

  void BeginRead() {
    v1::FindRequest find;
    find.set_run("run");
    v1::FindReply found;
    ASSERT_OK(control_.Call(find, found));
    Attach(found.lease());
  }

  absl::StatusOr<std::unique_ptr<client::Link>> Connect() { return transport().Connect(kPatience); }

  std::vector<Digest> DigestsOf(uint64_t offset, uint64_t length) const {
    std::vector<Digest> digests;
    HashBlocks(std::as_bytes(std::span(bytes_)).subspan(offset, length), digests);
    return digests;
  }

  v1::Request Request(v1::Request::Kind kind, uint32_t slot, uint64_t offset,
                      uint64_t length) const {
    v1::Request request;
    request.set_kind(kind);
    request.set_slot(slot);
    request.add_pieces()->set_offset(offset);
    request.mutable_pieces(0)->set_length(length);
    if (kind == v1::Request::PUT)
      request.set_digests(std::string(AsBytes(DigestsOf(offset, length))));
    return request;
  }

  absl::Status Send(client::Link& link, const v1::Request& request, uint64_t offset,
                    uint64_t length) {
    if (link.shared_slots() == nullptr) return link.Send(request, PartsOf(offset, length, 0));
    std::ranges::copy(all().subspan(offset, length), SlotOf(link, request.slot()).begin());
    return link.Send(request, {});
  }

  absl::Status Fetch(client::Link& link, const v1::Reply& reply, uint64_t length) {
    if (link.shared_slots() == nullptr)
      return link.Fetch(reply.slot(), PartsOf(0, length, reply.slot_offsets(0)));
    std::ranges::copy(SlotOf(link, reply.slot()).subspan(reply.slot_offsets(0), length),
                      all().begin());
    return absl::OkStatus();
  }

  absl::StatusOr<v1::Reply> Put(client::Link& link, uint64_t offset, uint64_t length) {
    RETURN_IF_ERROR(Send(link, Request(v1::Request::PUT, 0, offset, length), offset, length));
    return link.Receive();
  }

  absl::Status Seal() {
    v1::SealRequest seal;
    seal.set_session(session_->id());
    v1::Empty empty;
    return control_.Call(seal, empty);
  }

  client::Session& session() { return *session_; }
  std::string& bytes() { return bytes_; }

 private:
  std::span<std::byte> all() { return std::as_writable_bytes(std::span(bytes_)); }

  client::Transport& transport() { return *Must(routes_->Current(kPatience))->transport; }

  std::span<std::byte> SlotOf(const client::Link& link, uint32_t slot) {
    return Must(link.shared_slots()->SlotFor(memories_.host(), slot));
  }

  // Kept, since a put's parts must outlive its reply.
  std::vector<client::SlotSegment>& PartsOf(uint64_t offset, uint64_t length,
                                            uint64_t slot_offset) {
    return parts_.emplace_back(
        Must(transport().Reach(memories_.host(), all().subspan(offset, length), slot_offset)));
  }

  void Attach(const v1::Lease& lease) {
    session_ = std::make_unique<client::Session>(control_, lease);
    routes_ = std::make_unique<client::Routes>(session_->endpoints(), transport_, nullptr,
                                               registrar_, memories_, 0);
  }

  std::string bytes_;
  const std::string transport_;
  client::MemoryMap memories_;
  client::Registrar registrar_{{.by_memory = {{&memories_.host(), {all()}}}, .written = true}};
  client::ServerStub control_;
  std::unique_ptr<client::Session> session_;
  std::unique_ptr<client::Routes> routes_;
  std::deque<std::vector<client::SlotSegment>> parts_;
};

std::string Stored(const TestServer& server) { return Must(RestoreBytes(server.Open().Find())); }

TEST_P(LinkSuite, CarriesAPutInEverySlotAtOnce) {
  const TestServer server(GetParam());
  const std::array<uint64_t, 5> cuts = {0, kSlotBytes, kSlotBytes + kBlockBytes, 5 * kMiB,
                                        5 * kMiB + 7};
  Peer peer(server, GetParam(), RandomBytes(cuts.back(), 1));
  peer.BeginSave();
  const auto link = Must(peer.Connect());
  ASSERT_EQ(link->slots(), 4);
  for (uint32_t slot = 0; slot < 4; ++slot) {
    const uint64_t length = cuts[slot + 1] - cuts[slot];
    ASSERT_OK(peer.Send(*link, peer.Request(v1::Request::PUT, slot, cuts[slot], length), cuts[slot],
                        length));
  }
  std::set<uint32_t> returned;
  for (int i = 0; i < 4; ++i) {
    const v1::Reply reply = Must(link->Receive());
    EXPECT_FALSE(reply.has_failure() || !reply.bad_pieces().empty());
    returned.insert(reply.slot());
  }
  EXPECT_THAT(returned, testing::ElementsAre(0, 1, 2, 3));
  ASSERT_OK(peer.Seal());
  EXPECT_TRUE(Stored(server) == peer.bytes());
}

TEST_P(LinkSuite, RefusesWrongBytesAndTakesAPutTwice) {
  const TestServer server(GetParam());
  Peer peer(server, GetParam(), RandomBytes(1000, 2));
  peer.BeginSave();
  const auto link = Must(peer.Connect());
  const v1::Request put = peer.Request(v1::Request::PUT, 0, 0, 1000);
  peer.bytes()[999] ^= 1;
  ASSERT_OK(peer.Send(*link, put, 0, 1000));
  EXPECT_THAT(Must(link->Receive()).bad_pieces(), testing::ElementsAre(0));
  peer.bytes()[999] ^= 1;
  for (int i = 0; i < 2; ++i)
    EXPECT_THAT(Must(peer.Put(*link, 0, 1000)).bad_pieces(), testing::IsEmpty());
  ASSERT_OK(peer.Seal());
  EXPECT_EQ(Stored(server), peer.bytes());
}

TEST_P(LinkSuite, ASaveWithAPieceMissingOrSwappedIsNotCommitted) {
  const TestServer server(GetParam());
  for (const bool swap : {false, true}) {
    Peer peer(server, GetParam(), RandomBytes(2 * kBlockBytes, 3));
    peer.BeginSave();
    const auto link = Must(peer.Connect());
    ASSERT_OK(peer.Put(*link, 0, kBlockBytes));
    peer.bytes().back() ^= 1;
    if (swap) {
      ASSERT_OK(peer.Put(*link, kBlockBytes, kBlockBytes));
    }
    EXPECT_FAILS(peer.Seal(), Code::kAborted, R"("w" was not sent as it was declared)");
  }
  EXPECT_FAILS(server.Open().Find(), ckpt::Code::kNotFound, "");
}

TEST_P(LinkSuite, GetsWholePartialAndStridedPieces) {
  const TestServer server(GetParam());
  const std::string stored = RandomBytes(kMiB + 5, 4);
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveBytes(run, 0, stored));
  Peer peer(server, GetParam(), std::string(stored.size(), '\0'));
  peer.BeginRead();
  const auto link = Must(peer.Connect());
  for (const auto [offset, length, repeats] :
       {std::array<uint32_t, 3>{0, kMiB + 5, 0}, {65000, 1000, 0}, {7, 33, 900}}) {
    v1::Request get = peer.Request(v1::Request::GET, 2, offset, length);
    get.mutable_pieces(0)->set_repeats(repeats);
    get.mutable_pieces(0)->set_stride(1001);
    std::string expected;
    for (size_t i = 0; i <= repeats; ++i) expected += stored.substr(offset + i * 1001, length);
    ASSERT_OK(link->Send(get, {}));
    const v1::Reply reply = Must(link->Receive());
    ASSERT_EQ(reply.slot_offsets_size(), 1);
    ASSERT_OK(peer.Fetch(*link, reply, expected.size()));
    EXPECT_TRUE(peer.bytes().starts_with(expected));
    EXPECT_EQ(reply.digests(), AsBytes(peer.DigestsOf(0, expected.size())));
  }
  ASSERT_OK(link->Send(peer.Request(v1::Request::GET, 0, kMiB, 6), {}));
  EXPECT_FAILS(ToStatus(Must(link->Receive()).failure()), Code::kInvalidArgument, "one extent");
}

TEST_P(LinkSuite, ClosesALinkThatBreaksTheRules) {
  const TestServer server(GetParam());
  Peer peer(server, GetParam(), RandomBytes(100, 5));
  peer.BeginSave();
  for (const v1::Request& request :
       {peer.Request(v1::Request::GET, 0, 0, 100), peer.Request(v1::Request::PUT, 4, 0, 100),
        peer.Request(v1::Request::PUT, 0, 0, 0)}) {
    const auto link = Must(peer.Connect());
    ASSERT_OK(link->Send(request, {}));
    EXPECT_FAILS(link->Receive(), Code::kUnavailable, "");
  }
  const auto link = Must(peer.Connect());
  EXPECT_FAILS(ToStatus(Must(peer.Put(*link, 1, 99)).failure()), Code::kInvalidArgument,
               "whole blocks");
}

TEST_P(LinkSuite, AnEndedSessionLosesItsLaneAndItsTicket) {
  const TestServer server(GetParam(), {.lanes = 1});
  Peer paused(server, GetParam(), RandomBytes(kMiB, 6));
  paused.BeginSave("other");
  const auto stale = Must(paused.Connect());
  paused.session().End(absl::AbortedError("paused for too long"));

  Peer next(server, GetParam(), RandomBytes(kMiB, 7));
  next.BeginSave();
  auto link = Must(next.Connect());
  EXPECT_FAILS(paused.Put(*stale, 0, kMiB), Code::kUnavailable, "");
  EXPECT_FAILS(paused.Connect(), Code::kUnavailable, "the session has ended");
  ASSERT_OK(next.Put(*link, 0, kMiB));
  ASSERT_OK(next.Seal());
  EXPECT_TRUE(Stored(server) == next.bytes());
}

TEST_P(LinkSuite, TakesOnlyATicketThatIsRightAndNew) {
  const TestServer server(GetParam());
  Peer peer(server, GetParam(), "bytes");
  peer.BeginSave();
  std::vector<v1::Endpoint> endpoints = peer.session().endpoints();
  for (v1::Endpoint& endpoint : endpoints) endpoint.mutable_ticket_key()->back() ^= 1;
  client::MemoryMap memories;
  client::Registrar registrar;
  client::Routes forged(endpoints, GetParam(), nullptr, registrar, memories, 0);
  EXPECT_FAILS(Must(forged.Current(kPatience))->transport->Connect(kPatience),
               Code::kPermissionDenied, "ticket");

  // Whoever has seen a ticket on the wire sends it first. Every kind of link is admitted in one
  // place.
  const v1::Endpoint tcp = peer.session().endpoints().back();
  uint64_t serial = 0;
  NextTicket(tcp.ticket_key())
      .copy(reinterpret_cast<char*>(&serial), sizeof(serial), kTicketIdBytes);
  v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  hello.set_ticket(MakeTicket(tcp.ticket_key(), serial + 1));
  Socket first = Must(Socket::Connect(client::AddressOf(tcp), kPatience));
  ASSERT_OK(first.Send(hello.SerializeAsString(), {}, kPatience));
  ASSERT_OK(client::ParseWelcome(Must(first.ReceiveMessage(kPatience))));
  EXPECT_FAILS(peer.Connect(), Code::kUnavailable, "ticket has been used");
  EXPECT_OK(peer.Connect());
}

TEST_P(LinkSuite, TheNextClientFindsNothingInALaneEvenByItsDigests) {
  const TestServer server(GetParam(), {.lanes = 1});
  Peer owner(server, GetParam(), RandomBytes(1000, 11));
  owner.BeginSave("other");
  ASSERT_OK(owner.Put(*Must(owner.Connect()), 0, 1000));
  Peer guesser(server, GetParam(), owner.bytes());
  guesser.BeginSave();
  const auto link = Must(guesser.Connect());
  const v1::Request guess = guesser.Request(v1::Request::PUT, 0, 0, 1000);
  guesser.bytes().assign(1000, '\0');
  // Only tcp has to send the bytes of a put.
  ASSERT_OK(GetParam() == "tcp" ? guesser.Send(*link, guess, 0, 1000) : link->Send(guess, {}));
  EXPECT_THAT(Must(link->Receive()).bad_pieces(), testing::ElementsAre(0));
}

TEST_P(LinkSuite, AsksForTheLaneBackWhenAnotherLinkWaits) {
  const TestServer server(GetParam(), {.lanes = 1, .turn = absl::ZeroDuration()});
  Peer peer(server, GetParam(), RandomBytes(100, 8));
  peer.BeginSave();
  auto first = Must(peer.Connect());
  EXPECT_FALSE(Must(peer.Put(*first, 0, 100)).yield());
  auto second = std::async(std::launch::async, [&] { return peer.Connect(); });
  EXPECT_TRUE(Eventually([&] { return Must(peer.Put(*first, 0, 100)).yield(); }));
  first.reset();
  EXPECT_OK(peer.Put(*Must(second.get()), 0, 100));
}

TEST_P(LinkSuite, ASessionWithEveryLaneMakesRoomForOneWithNone) {
  const TestServer server(GetParam(), {.lanes = 2, .turn = absl::Hours(1)});
  std::array<Peer, 2> peers = {Peer(server, GetParam(), "greedy"),
                               Peer(server, GetParam(), "modest")};
  peers[0].BeginSave("other");
  peers[1].BeginSave();
  std::array links = {Must(peers[0].Connect()), Must(peers[0].Connect())};
  auto waiting = std::async(std::launch::async, [&] { return peers[1].Connect(); });
  EXPECT_TRUE(Eventually([&] { return Must(peers[0].Put(*links[0], 0, 6)).yield(); }));
  links[0].reset();
  EXPECT_OK(peers[1].Put(*Must(waiting.get()), 0, 6));
}

TEST_P(LinkSuite, AProbeMovesCheckedBytesStoresNoneAndSeesNobodyElses) {
  const TestServer server(GetParam(), {.lanes = 1});
  const std::string secret = RandomBytes(kMiB, 10);
  std::string bytes = secret;
  const auto probe = [&](v1::Request::Kind kind) {
    const auto context = Must(
        client::Connect(server.Url(), {.transport = GetParam(), .timeout = kPatience.timeout}));
    return Must(client::ProbeLink(*context, kind, std::as_writable_bytes(std::span(bytes)), {}));
  };
  EXPECT_EQ(probe(v1::Request::PUT).bytes_sent, kMiB);
  bytes.assign(kMiB, '\0');
  EXPECT_EQ(probe(v1::Request::GET).bytes_sent, kMiB);
  EXPECT_NE(bytes.substr(0, 16), std::string(16, '\0'));
  EXPECT_EQ(bytes.find(secret.substr(0, 16)), std::string::npos);
  EXPECT_THAT(server.Packs(), testing::IsEmpty());
}

TEST_P(LinkSuite, AStoppedServerIsUnavailable) {
  TestServer server(GetParam());
  Peer peer(server, GetParam(), RandomBytes(100, 9));
  peer.BeginSave();
  const auto link = Must(peer.Connect());
  server.Stop();
  EXPECT_FAILS(link->Receive(), Code::kUnavailable, "");
  EXPECT_FAILS(peer.Connect(), Code::kUnavailable, "");
}

}  // namespace
}  // namespace ckptd::test
