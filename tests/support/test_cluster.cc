#include "tests/support/test_cluster.h"

#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "client/control/server_list.h"
#include "common/id.h"
#include "server/cluster/metadata/etcd.h"

namespace ckptd::test {
namespace {

absl::Status AskCluster(const std::string& url, const google::protobuf::Message& request,
                        google::protobuf::Message& reply) {
  client::ServerList servers(absl::Minutes(1), {});
  RETURN_IF_ERROR(servers.Connect(Must(ParseUrl(url)).servers));
  return servers.Pick().Call(request, reply);
}

}  // namespace

TestEtcd::TestEtcd(TlsFiles tls) : tls_(std::move(tls)), address_{"127.0.0.1", port_.number()} {
  Start();
}

TestEtcd& TestEtcd::Shared() {
  static TestEtcd etcd;
  return etcd;
}

void TestEtcd::Start(const std::vector<std::string>& flags) {
  const std::string url = (tls_.key.empty() ? "http://" : "https://") + address_.ToString();
  std::vector<std::string> command = {"etcd",
                                      "--data-dir=" + folder(),
                                      "--listen-client-urls=" + url,
                                      "--advertise-client-urls=" + url,
                                      "--listen-peer-urls=http://127.0.0.1:0",
                                      "--heartbeat-interval=20",
                                      "--election-timeout=100",
                                      "--enable-grpc-gateway=false"};
  if (!tls_.key.empty()) {
    command.insert(command.end(), {"--client-cert-auth", "--trusted-ca-file=" + tls_.authority,
                                   "--cert-file=" + tls_.certificate, "--key-file=" + tls_.key});
  }
  command.insert(command.end(), flags.begin(), flags.end());
  process_.emplace(command);
  if (!Eventually([&] { return absl::StrContains(process_->error(), "ready to serve client"); })) {
    throw std::runtime_error("etcd does not start: " + process_->error());
  }
}

absl::Status TestEtcd::Put(const std::string& key, const std::string& value) const {
  etcd::Transaction transaction;
  etcd::Put& put = *transaction.add_then()->mutable_put();
  put.set_key(key);
  put.set_value(value);
  return server::Etcd({address_}, nullptr, absl::Minutes(1)).Write(transaction).status();
}

std::map<std::string, std::string> TestEtcd::Entries(const std::string& prefix) const {
  etcd::Transaction transaction;
  *transaction.add_then()->mutable_get() = server::KeysUnder(prefix);
  const etcd::Outcome outcome =
      Must(server::Etcd({address_}, nullptr, absl::Minutes(1)).Read(transaction));
  std::map<std::string, std::string> entries;
  for (const etcd::Entry& entry : outcome.results(0).got().entries())
    entries[entry.key()] = entry.value();
  return entries;
}

TestCluster::TestCluster(size_t nodes, server::ServerOptions options, const std::string& transport,
                         const TestEtcd& etcd)
    : transport_(transport), options_(std::move(options)) {
  options_.cluster.etcd.push_back(etcd.address());
  options_.cluster.prefix = "/" + Id::Random().Hex() + "/";
  while (nodes_.size() < nodes) Add();
}

std::string TestCluster::Url(const std::string& run) const {
  ckptd::Url url{.run = run};
  for (const TestServer& node : nodes_) url.servers.push_back(node.address());
  return url.ToString();
}

ckpt::Run TestCluster::Open(const ckpt::RunOptions& options, const std::string& run) const {
  return Must(ckpt::Run::Open(Url(run), options));
}

v1::SurveyReply TestCluster::Survey() const {
  v1::SurveyReply reply;
  EXPECT_OK(AskCluster(Url(), v1::SurveyRequest(), reply));
  return reply;
}

absl::Status TestCluster::Administer(const v1::AdministerRequest& request) const {
  v1::Empty reply;
  return AskCluster(Url(), request, reply);
}

uint64_t TestCluster::PackBytes() const {
  uint64_t bytes = 0;
  for (const TestServer& node : nodes_) bytes += node.PackBytes();
  return bytes;
}

}  // namespace ckptd::test
