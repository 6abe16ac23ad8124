#include "client/control/server_list.h"

#include <algorithm>
#include <future>
#include <random>

#include "absl/strings/str_join.h"
#include "client/control/session.h"
#include "common/clock.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/net/address.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

absl::StatusOr<v1::PingReply> Greet(ServerStub& stub, const CancelCheck& cancel_check) {
  const auto check_tls = [&] {
    return CheckTls(stub.server(), stub.tls().get(),
                    std::min(stub.timeout() / 4, Session::kBriefCallLimit));
  };
  if (stub.tls() != nullptr) RETURN_IF_ERROR(check_tls());  // First, or gRPC would log about it.
  v1::PingRequest request;
  request.set_protocol_version(kProtocolVersion);
  v1::PingReply reply;
  const ServerStub::Answer answer = stub.Try(request, reply, stub.timeout(), cancel_check);
  if (!answer.from_server && stub.tls() == nullptr && cancel_check().ok())
    RETURN_IF_ERROR(check_tls());
  RETURN_IF_ERROR(answer.status);
  return reply;
}

// A session's calls and links must all reach one node, so such a name serves only to find the
// nodes.
bool MayNameSeveral(const HostPort& name, const v1::PingReply& cluster) {
  if (cluster.nodes().empty() || std::ranges::count(cluster.nodes(), name.ToString()) > 0)
    return false;
  return Resolve(name).value_or(std::vector<Address>()).size() > 1;
}

}  // namespace

absl::Status ServerList::Connect(const std::vector<HostPort>& named) {
  absl::Mutex mutex;
  ServerStub* first = nullptr;
  v1::PingReply introduction;
  absl::Time stop_waiting = absl::InfiniteFuture();
  absl::Status mixed;
  const auto greet = [&](ServerStub* stub) {
    const std::string address = stub->server().ToString();
    // One that the first does not know is given a moment, since it may be of another store.
    const auto cancel_check = [&] {
      const absl::MutexLock lock(&mutex);
      const bool known = std::ranges::count(introduction.nodes(), address) > 0;
      return known || SteadyNow() > stop_waiting ? absl::CancelledError() : absl::OkStatus();
    };
    ASSIGN_OR_RETURN(v1::PingReply reply, Greet(*stub, cancel_check));
    if (named.size() > 1 && reply.cluster().empty()) {
      return Error(Code::kInvalidArgument, "the URL names several servers, and ckptd at ", address,
                   " is not a node of a cluster");
    }
    const absl::MutexLock lock(&mutex);
    if (first == nullptr) {
      first = stub;
      introduction = std::move(reply);
      stop_waiting = SteadyNow() + std::min(timeout_ / 4, Session::kBriefCallLimit);
    } else if (reply.cluster() != introduction.cluster()) {
      mixed = Error(Code::kInvalidArgument,
                    "the URL names nodes of different clusters: ", first->server().ToString(),
                    " and ", address);
    }
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> greetings;
  greetings.reserve(named.size());
  for (const HostPort& server : named) {
    greetings.push_back(std::async(named.size() > 1 ? std::launch::async : std::launch::deferred,
                                   greet, &Add(server)));
  }
  absl::Status refusal;
  std::vector<std::string> silences;
  for (std::future<absl::Status>& greeting : greetings) {
    const absl::Status status = greeting.get();
    if (absl::IsUnavailable(status)) {
      silences.emplace_back(status.message());
    } else {
      refusal.Update(status);
    }
  }
  RETURN_IF_ERROR(mixed);
  if (first == nullptr) {
    return refusal.ok() ? absl::UnavailableError(absl::StrJoin(silences, "; "))
                        : credentials_.Explain(refusal);
  }
  if (introduction.cluster().empty()) return absl::OkStatus();

  ExpectCluster(introduction.cluster());
  for (const std::string& address : introduction.nodes()) RETURN_IF_ERROR(At(address).status());
  const bool ambiguous = MayNameSeveral(first->server(), introduction);
  const absl::MutexLock lock(&mutex_);
  // So that the clients of a node that dies do not all turn to the same other.
  std::ranges::shuffle(stubs_, std::mt19937_64(RandomSeed()));
  std::ranges::stable_partition(stubs_, [&](const auto& one) { return one.get() == first; });
  if (ambiguous) stubs_.erase(stubs_.begin());
  return absl::OkStatus();
}

absl::Status ServerList::ConnectFolder(const Url& url, bool will_save) {
  folder_ = std::make_unique<Folder>(url.folder);
  ServerStub& stub = Add(url.servers[0]);
  const absl::Status reached = folder_->Reach(false, timeout_, {}).status();
  if (!absl::IsNotFound(reached)) RETURN_IF_ERROR(reached);
  if (reached.ok()) return Greet(stub, [] { return absl::OkStatus(); }).status();
  return will_save ? folder_->CheckWritable() : absl::OkStatus();
}

ServerStub& ServerList::Add(const HostPort& server) {
  const absl::MutexLock lock(&mutex_);
  for (const std::unique_ptr<ServerStub>& stub : stubs_) {
    if (stub->server() == server) return *stub;
  }
  ServerStub& added = *stubs_.emplace_back(
      std::make_unique<ServerStub>(server, timeout_, credentials_, folder_.get()));
  added.ExpectCluster(cluster_);
  return added;
}

ServerStub& ServerList::Pick() {
  const absl::MutexLock lock(&mutex_);
  return **std::ranges::min_element(stubs_, {}, &ServerStub::last_failed);
}

absl::StatusOr<ServerStub*> ServerList::At(const std::string& address) {
  const absl::StatusOr<HostPort> server = ParseHostPort(address);
  if (server.ok()) return &Add(*server);
  return Error(Code::kInternal, "the server names a node ", Quote(address));
}

void ServerList::ExpectCluster(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  // It goes into a header.
  if (clustered_ || !Id::FromHex(id)) return;
  cluster_ = id;
  clustered_ = true;
  for (const std::unique_ptr<ServerStub>& stub : stubs_) stub->ExpectCluster(id);
}

}  // namespace ckptd::client
