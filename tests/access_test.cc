// Who gets in, and how far: tokens, quotas and TLS.
#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/control/server_stub.h"
#include "client/transport/transport.h"
#include "common/net/ticket.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/cluster/metadata/keys.h"
#include "server/control/token_file.h"
#include "server/control/tokens.h"
#include "tests/support/certificates.h"
#include "tests/support/rig.h"
#include "tests/support/test_cluster.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Tokens : public testing::Test {
 protected:
  ckpt::RunOptions Make(const server::Caller& caller) const {
    WriteFile(folder_ / caller.name, Must(server::AddToken(file_, caller)) + "\n");
    return {.token_file = folder_ / caller.name};
  }

  void Revoke(const std::string& name) {
    std::string kept;
    for (const absl::string_view line : absl::StrSplit(ReadFile(file_), '\n')) {
      if (!absl::StartsWith(line, name + " ")) absl::StrAppend(&kept, line, "\n");
    }
    WriteFile(file_, kept);
  }

  bool EventuallyDenied(const ckpt::RunOptions& options) {
    return Eventually(
        [&] { return ckpt::Run::Open(server_.Url(), options).status().code() == Code::kDenied; });
  }

  std::vector<std::string> Listed(const std::string& prefix,
                                  const ckpt::RunOptions& options) const {
    std::vector<std::string> runs;
    for (const ckpt::CheckpointInfo& info : Must(ckpt::List(server_.Url(prefix), options)))
      runs.push_back(info.run);
    return runs;
  }

  const TempDir folder_;
  const std::string file_ = folder_ / "tokens";
  const ckpt::RunOptions admin_ = Make({.name = "admin", .writes = {""}});
  TestServer server_{"shm", {.token_file = file_}};
};

TEST_F(Tokens, OnlyOneThatMayWriteEverythingSeesOrChangesTheDisks) {
  const auto ask = [&](const ckpt::RunOptions& who) {
    client::ServerStub stub(server_.address(), absl::Minutes(1),
                            Must(client::Credentials::Load({who.token_file})));
    v1::DisksRequest request;
    request.set_retire(server_.folder() + "/a");
    v1::DisksReply reply;
    return stub.Call(request, reply);
  };
  EXPECT_FAILS(ask(Make({.name = "trainer", .reads = {""}, .writes = {"team"}})),
               absl::StatusCode::kPermissionDenied, "trainer");
  EXPECT_OK(ask(admin_));
}

TEST_F(Tokens, EveryMethodNeedsOne) {
  const auto tls = Must(client::Credentials::Load({admin_.token_file})).tls;
  client::ServerStub stranger(server_.address(), absl::Minutes(1), {.tls = tls});
  client::ServerStub guesser(server_.address(), absl::Minutes(1),
                             {.token = "ckpt_guess", .tls = tls});
  const auto& service = *v1::Empty::descriptor()->file()->service(0);
  for (int at = 0; at < service.method_count(); ++at) {
    const auto& request = *google::protobuf::MessageFactory::generated_factory()->GetPrototype(
        service.method(at)->input_type());
    v1::Empty reply;
    EXPECT_FAILS(stranger.Call(request, reply), absl::StatusCode::kPermissionDenied,
                 "wants a token");
    EXPECT_FAILS(guesser.Call(request, reply), absl::StatusCode::kPermissionDenied,
                 "does not know the token");
  }
  EXPECT_THAT(ReadFile(file_), Not(HasSubstr(ReadFile(admin_.token_file).substr(20, 16))));
}

TEST_F(Tokens, GoOnlyToTheServerWhoseKeyTheyName) {
  WriteFile(folder_ / "foreign",
            Must(server::AddToken(folder_ / "others", {.name = "foreign", .writes = {""}})));
  EXPECT_FAILS(ckpt::Run::Open(server_.Url(), {.token_file = folder_ / "foreign"}), Code::kDenied,
               "not the one that the token was made for");
  // Opening makes a handshake of its own, so gRPC's and the links' checks are tried apart.
  client::Credentials misled = Must(client::Credentials::Load({folder_ / "foreign"}));
  const client::Credentials right = Must(client::Credentials::Load({admin_.token_file}));
  misled.token = right.token;
  v1::Lease lease;
  EXPECT_FAILS(client::ServerStub(server_.address(), absl::Minutes(1), misled)
                   .Call(v1::BeginProbeRequest(), lease),
               absl::StatusCode::kUnavailable, "its key is not the one");
  ASSERT_OK(client::ServerStub(server_.address(), absl::Minutes(1), right)
                .Call(v1::BeginProbeRequest(), lease));
  v1::Endpoint endpoint = *lease.endpoints().rbegin();
  endpoint.set_host(server_.address().host);
  EXPECT_FAILS(client::NewTcpTransport(endpoint, misled.tls)->Connect({absl::Minutes(1)}).status(),
               absl::StatusCode::kPermissionDenied, "its key is not the one");

  const TestServer plain;
  EXPECT_FAILS(ckpt::Run::Open(plain.Url(), admin_), Code::kDenied, "the token was not sent");
  EXPECT_FAILS(client::ServerStub(plain.address(), absl::Minutes(1), {.token = right.token})
                   .Call(v1::BeginProbeRequest(), lease),
               absl::StatusCode::kPermissionDenied, "never sent without TLS");
}

TEST_F(Tokens, KeepWhoeverOnlyReadsEtcdFromActingAsANode) {
  TestCluster nodes(1, {.token_file = file_, .cluster = {.replicas = 1}});
  const auto entries =
      TestEtcd::Shared().Entries(nodes.options().cluster.prefix + server::kPresenceKeys);
  cluster::Presence presence;
  ASSERT_EQ(entries.size(), 1);
  ASSERT_TRUE(presence.ParseFromString(entries.begin()->second));
  RpcChannel channel("ckptd", nodes[0].address(),
                     Must(client::Credentials::Load({admin_.token_file})).tls);
  const auto call_with = [&](const std::string& key) {
    const std::string method = "/ckptd.cluster.Peer/Status";
    cluster::Envelope envelope;
    envelope.set_proof(HmacSha256(HmacSha256(key, method + " "), ""));
    return channel.Call(method, {}, envelope, envelope, absl::Minutes(1), {}).status;
  };
  EXPECT_FAILS(call_with(presence.secret()), absl::StatusCode::kPermissionDenied, "not a node");
  EXPECT_OK(call_with(HmacSha256(Must(server::ReadTokenFile(file_)).key, presence.secret())));
}

TEST_F(Tokens, GiveRightsOnWholePartsOfNames) {
  for (const char* name : {"team/a", "team-b", "models/gpt2"}) {
    ckpt::Run run = server_.Open(admin_, name);
    ASSERT_OK(SaveBytes(run, 0, "secret"));
  }
  const ckpt::RunOptions user = Make({.name = "user", .reads = {"models"}, .writes = {"team"}});
  ckpt::Run own = server_.Open(user, "team/new");
  EXPECT_EQ(Must(SaveBytes(own, 0, "secret")).bytes_sent, 6)
      << "it has learnt what other runs hold";
  EXPECT_EQ(Must(RestoreBytes(own.Find())), "secret");

  ckpt::Run readable = server_.Open(user, "models/gpt2");
  EXPECT_EQ(Must(RestoreBytes(readable.Find())), "secret");
  EXPECT_FAILS(SaveBytes(readable, 1, "x"), Code::kDenied, R"("user" may not write "models/gpt2")");
  EXPECT_FAILS(readable.Remove(0), Code::kDenied, "may not write");
  EXPECT_FAILS(readable.Pin(0), Code::kDenied, "may not write");
  for (const char* name : {"team-b", "no-such-run"}) {
    EXPECT_FAILS(server_.Open(user, name).Find(), Code::kDenied, "may not read");
    EXPECT_FAILS(server_.Open(user, name).List(), Code::kDenied, "may not read");
    EXPECT_FAILS(ckpt::List(server_.Url(name), user), Code::kDenied, "may not read");
  }
  EXPECT_THAT(Listed("", user), ElementsAre("models/gpt2", "team/a", "team/new"));
  EXPECT_THAT(Listed("team", Make({.name = "narrow", .reads = {"team/a"}})), ElementsAre("team/a"));
}

TEST_F(Tokens, AnothersSessionIsOfNoUse) {
  ckpt::Run run = server_.Open(admin_);
  const ckpt::Id id = Must(SaveBytes(run, 0, "secret")).id;
  const auto control = [&](const ckpt::RunOptions& options) {
    return client::ServerStub(server_.address(), absl::Minutes(1),
                              Must(client::Credentials::Load({options.token_file})));
  };
  v1::FindRequest find;
  find.set_run("run");
  v1::FindReply found;
  ASSERT_OK(control(admin_).Call(find, found));
  const ckpt::RunOptions other = Make({.name = "other", .writes = {"other"}});
  const auto in_session = [&](auto request) {
    request.set_session(found.lease().session());
    v1::Empty reply;
    EXPECT_FAILS(control(other).Call(request, reply), absl::StatusCode::kPermissionDenied,
                 "may not read");
  };
  in_session(v1::ReadManifestRequest());
  in_session(v1::RenewRequest());
  in_session(v1::EndRequest());
  v1::SealRequest seal;
  seal.set_run("run");
  seal.set_checkpoint(id.bytes.data(), id.bytes.size());
  in_session(seal);
  v1::MeasureDisksReply rates;
  EXPECT_FAILS(control(other).Call(v1::MeasureDisksRequest(), rates),
               absl::StatusCode::kPermissionDenied, "the whole store");
}

TEST_F(Tokens, RevokingOneEndsItsSaveUnlessItsFileHasANewOne) {
  const ckpt::RunOptions user = Make({.name = "user", .writes = {""}});
  const ckpt::RunOptions stale{.token_file = folder_ / "stale"};
  std::filesystem::copy(user.token_file, stale.token_file);
  std::string bytes = "x";
  ckpt::Run rotated = server_.Open(user, "rotated");
  ckpt::Run revoked = server_.Open(stale, "revoked");
  ckpt::Save goes_on = Must(rotated.StartSave(0, StateOf(bytes), {.hold = true}));
  ckpt::Save ends = Must(revoked.StartSave(0, StateOf(bytes), {.hold = true}));
  std::filesystem::rename(Make({.name = "next", .writes = {""}}).token_file, user.token_file);
  Revoke("user");
  EXPECT_FAILS(ends.WaitDurable(), Code::kDenied, "revoked");
  goes_on.Commit();
  EXPECT_OK(goes_on.WaitDurable());
}

TEST_F(Tokens, RevokingOneEndsItsLinksLongBeforeItsLease) {
  const ckpt::RunOptions user = Make({.name = "user", .reads = {""}});
  client::ServerStub control(server_.address(), absl::Minutes(1),
                             Must(client::Credentials::Load({user.token_file})));
  v1::Lease lease;
  ASSERT_OK(control.Call(v1::BeginProbeRequest(), lease));
  v1::Endpoint endpoint = *lease.endpoints().rbegin();
  endpoint.set_host(server_.address().host);
  const auto links = [&] {
    return client::NewTcpTransport(endpoint, control.tls())->Connect({absl::Minutes(1)}).ok();
  };
  ASSERT_TRUE(links());
  Revoke("user");
  ASSERT_TRUE(EventuallyDenied(user));
  for (int second = 0; second < 8; ++second) {
    absl::SleepFor(absl::Milliseconds(150));
    server_.Advance(absl::Seconds(1));
  }
  EXPECT_FALSE(links());
}

TEST_F(Tokens, AFileFromAnyEditorReadsTheSameAndABadOneChangesNothing) {
  const ckpt::RunOptions user = Make({.name = "user", .reads = {"run"}});
  const std::string clean = ReadFile(file_);
  const std::string windows =
      "# Ours.\r\n\r\n " + absl::StrReplaceAll(clean, {{"\n", " # Why.\r\n"}, {" ", " \t"}});
  std::string utf16 = "\xff\xfe";
  for (const char one : windows) utf16 += std::string{one, '\0'};
  for (const std::string& text :
       {"\xef\xbb\xbf" + windows, utf16, clean.substr(0, clean.size() - 1),
        absl::StrReplaceAll(clean, {{"\n", "\r"}})}) {
    WriteFile(file_, text);
    const ckpt::RunOptions added = Make({.name = "added", .reads = {""}});
    server_.Restart();
    WriteFile(added.token_file, "\xef\xbb\xbf " + ReadFile(added.token_file) + "\r\n");
    for (const ckpt::RunOptions& options : {admin_, user, added})
      EXPECT_OK(server_.Open(options).List());
  }
  WriteFile(file_, clean + ReadFile(user.token_file));
  const absl::Status bad = server::ReadTokenFile(file_).status();
  EXPECT_FAILS(bad, absl::StatusCode::kInvalidArgument,
               "line 4: a name must not start with ckptd_token_");
  EXPECT_THAT(std::string(bad.message()), Not(HasSubstr(ReadFile(user.token_file).substr(20, 16))));
  WriteFile(folder_ / "guess", "guess" + ReadFile(user.token_file));
  EXPECT_TRUE(EventuallyDenied({.token_file = folder_ / "guess"}));  // That has it read the file.
  server_.Advance(absl::Seconds(2));
  EXPECT_OK(server_.Open(user).List());
  WriteFile(file_, "");
  EXPECT_TRUE(EventuallyDenied(user));
}

TEST(Caller, IsNamedByItsTokenOrElseByItsConnection) {
  const TempDir folder;
  const std::string token = Must(server::AddToken(folder / "tokens", {"alice", {""}}));
  const auto name = [&](const std::string& path) {
    return Must(Must(server::Tokens::Open(path, SteadyNow))->Identify("Bearer " + token, "bob"))
        ->name;
  };
  EXPECT_EQ(name(folder / "tokens"), "alice");
  EXPECT_EQ(name(""), "bob");
}

TEST(Quota, CountsWhatTheRunsUnderAPrefixHaveOnTheDisks) {
  FakeDisk disk(kFakeDirectories);
  TestServer server(disk, {.quotas = {{"team", 5 * kMiB}, {"team/small", kMiB}}});
  ckpt::Run first = server.Open({}, "team/a");
  ckpt::Run second = server.Open({}, "team/b");
  ckpt::Run small = server.Open({}, "team/small");
  ckpt::Run free = server.Open({}, "team-b");
  const std::string bytes = RandomBytes(3 * kMiB, 1);
  EXPECT_FAILS(SaveBytes(small, 0, bytes), Code::kNoSpace, R"(the quota of "team/small" is 1 MiB)");
  ASSERT_TRUE(Eventually([&] { return SaveBytes(first, 0, bytes).ok(); }));
  ASSERT_OK(SaveBytes(first, 1, bytes)) << "bytes that are shared count once";
  EXPECT_OK(SaveBytes(free, 0, bytes));
  for (int start = 0; start < 2; ++start) {
    EXPECT_FAILS(SaveBytes(second, 0, bytes), Code::kNoSpace, R"(the quota of "team" is 5 MiB)");
    server.Restart();
  }
  ASSERT_OK(server.Open({}, "team/a").Remove(0));
  EXPECT_FAILS(SaveBytes(second, 0, bytes), Code::kNoSpace, "quota");
  ASSERT_OK(server.Open({}, "team/a").Remove(1));
  EXPECT_OK(SaveBytes(second, 0, bytes));
}

TEST(Quota, CountsSpaceThatIsSetAside) {
  FakeDisk disk(kFakeDirectories);
  const TestServer server(disk, {.quotas = {{"", 6 * kMiB}}});
  client::ServerStub control(server.address(), absl::Minutes(1));
  const auto reserve_a_byte = [&](const std::string& run) {
    v1::BeginSaveRequest request = Rig::SaveRequest(run, 1);
    request.set_reserve_bytes(1);
    v1::BeginSaveReply reply;
    return control.Call(request, reply);
  };
  ASSERT_OK(reserve_a_byte("first"));
  EXPECT_FAILS(reserve_a_byte("second"), absl::StatusCode::kResourceExhausted, "quota");
}

TEST(Quota, IsNotTakenUpByTheScrubber) {
  FakeDisk disk(kFakeDirectories);
  const TestServer server(disk,
                          {.quotas = {{"", 5 * kMiB}}, .scrub = {kKiB, absl::Milliseconds(1)}});
  ckpt::Run run = server.Open({.keep_last = 1});
  for (int step = 0; step < 10; ++step)
    ASSERT_OK(SaveBytes(run, step, RandomBytes(2 * kMiB, step)));
}

class Tls : public testing::Test, protected Certificates {
 protected:
  ckpt::RunOptions As(const std::string& name) const {
    return {.tls_ca = Pem("ca"), .tls_cert = Pem(name), .tls_key = Key(name)};
  }

  static void RoundTrip(const TestServer& server, const ckpt::RunOptions& options) {
    ckpt::Run run = server.Open(options);
    const std::string bytes = RandomBytes(9 * kMiB + 1, 1);
    EXPECT_EQ(Must(SaveBytes(run, 0, bytes)).transport, "tcp");
    EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes);
  }
};

TEST_F(Tls, CarriesSavesAndRestoresAndEachMisfitIsNamed) {
  const TestServer server("tcp", {.tls = {"", Pem("server"), Key("server")}});
  WriteFile(Pem("windows"),
            "\xef\xbb\xbf" + absl::StrReplaceAll(ReadFile(Pem("ca")), {{"\n", "\r\n"}}));
  RoundTrip(server, {.tls_ca = Pem("windows")});
  EXPECT_FAILS(ckpt::Run::Open(server.Url()), Code::kDenied, "speaks only TLS");
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), {.tls_ca = Pem("other-ca")}), Code::kDenied,
               "not trusted");
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), {.tls_ca = Key("ca")}), Code::kInvalidArgument,
               "no certificate");
  EXPECT_FAILS(
      ckpt::Run::Open(server.Url(),
                      {.tls_ca = Pem("ca"), .tls_cert = Pem("client"), .tls_key = Key("ca")}),
      Code::kInvalidArgument, "is not the key of");
  EXPECT_FAILS(ckpt::Run::Open(TestServer().Url(), As("client")), Code::kDenied,
               "does not speak TLS");
  const TestServer misnamed("tcp", {.tls = {"", Pem("client"), Key("client")}});
  EXPECT_FAILS(ckpt::Run::Open(misnamed.Url(), As("client")), Code::kDenied, "mismatch");
}

TEST_F(Tls, FollowsItsFilesOnBothPlanesAndIgnoresHalfAChange) {
  const TestServer server("tcp", {.tls = {"", Pem("server"), Key("server")}});
  const Certificates next;
  const ckpt::RunOptions after{.tls_ca = next.Pem("ca")};
  WriteFile(Pem("server"), ReadFile(next.Pem("server")));
  RoundTrip(server, {.tls_ca = Pem("ca")});
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), after), Code::kDenied, "not trusted");
  WriteFile(Key("server"), ReadFile(next.Key("server")));
  ASSERT_OK(server.Open(after).Remove(0));
  RoundTrip(server, after);
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), {.tls_ca = Pem("ca")}), Code::kDenied, "not trusted");
}

TEST_F(Tls, FollowsTheClientsFilesAndTheirAuthority) {
  WriteFile(Pem("clients"), ReadFile(Pem("ca")));
  TestServer server("tcp", {.tls = {Pem("clients"), Pem("server"), Key("server")}});
  ckpt::Run run = server.Open(As("client"));
  WriteFile(Pem("clients"), ReadFile(Pem("other-ca")));
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), As("client")), Code::kDenied, "does not trust");
  WriteFile(Pem("client"), ReadFile(Pem("stranger")));
  WriteFile(Key("client"), ReadFile(Key("stranger")));
  EXPECT_OK(SaveBytes(run, 0, "by a new link"));
  server.Restart();
  EXPECT_OK(SaveBytes(run, 1, "by a new channel"));
}

TEST_F(Tls, ThatIsMutualKeepsStrangersFromBothPlanes) {
  const TestServer server("tcp", {.tls = {Pem("ca"), Pem("server"), Key("server")}});
  RoundTrip(server, As("client"));
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), {.tls_ca = Pem("ca")}), Code::kDenied,
               "wants a client certificate");
  EXPECT_FAILS(ckpt::Run::Open(server.Url(), As("stranger")), Code::kDenied, "does not trust");

  const auto credentials = [&](const std::string& name) {
    return Must(client::Credentials::Load({"", {Pem("ca"), Pem(name), Key(name)}}));
  };
  v1::Lease lease;
  EXPECT_FALSE(client::ServerStub(server.address(), absl::Minutes(1), credentials("stranger"))
                   .Call(v1::BeginProbeRequest(), lease)
                   .ok());
  ASSERT_OK(client::ServerStub(server.address(), absl::Minutes(1), credentials("client"))
                .Call(v1::BeginProbeRequest(), lease));
  v1::Endpoint endpoint = lease.endpoints(0);
  endpoint.set_host(server.address().host);
  const auto link = [&](std::shared_ptr<const ckptd::Tls> tls) {
    return client::NewTcpTransport(endpoint, std::move(tls))->Connect({absl::Minutes(1)}).status();
  };
  EXPECT_FALSE(link(nullptr).ok());
  EXPECT_FALSE(link(credentials("stranger").tls).ok());
  EXPECT_OK(link(credentials("client").tls));
}

}  // namespace
}  // namespace ckptd::test
