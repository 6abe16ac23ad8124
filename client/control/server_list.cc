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

absl::StatusOr<v1::PingReply> Greet(Control& control, const Tick& tick) {
  const auto check_tls = [&] {
    return CheckTls(control.server(), control.tls().get(),
                    std::min(control.timeout() / 4, Session::kCourtesy));
  };
  if (control.tls() != nullptr) RETURN_IF_ERROR(check_tls());  // First, or gRPC would log about it.
  v1::PingRequest request;
  request.set_protocol_version(kProtocolVersion);
  v1::PingReply reply;
  const Control::Answer answer = control.Try(request, reply, control.timeout(), tick);
  if (!answer.from_server && control.tls() == nullptr && tick().ok()) RETURN_IF_ERROR(check_tls());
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

absl::Status Servers::Connect(const std::vector<HostPort>& named) {
  absl::Mutex mutex;
  Control* first = nullptr;
  v1::PingReply introduction;
  absl::Time stop_waiting = absl::InfiniteFuture();
  absl::Status mixed;
  const auto greet = [&](Control* control) {
    const std::string address = control->server().ToString();
    // One that the first does not know is given a moment, since it may be of another store.
    const auto tick = [&] {
      const absl::MutexLock lock(&mutex);
      const bool known = std::ranges::count(introduction.nodes(), address) > 0;
      return known || SteadyNow() > stop_waiting ? absl::CancelledError() : absl::OkStatus();
    };
    ASSIGN_OR_RETURN(v1::PingReply reply, Greet(*control, tick));
    if (named.size() > 1 && reply.cluster().empty()) {
      return Error(Code::kInvalidArgument, "the URL names several servers, and ckptd at ", address,
                   " is not a node of a cluster");
    }
    const absl::MutexLock lock(&mutex);
    if (first == nullptr) {
      first = control;
      introduction = std::move(reply);
      stop_waiting = SteadyNow() + std::min(timeout_ / 4, Session::kCourtesy);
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
  std::ranges::shuffle(controls_, std::mt19937_64(RandomSeed()));
  std::ranges::stable_partition(controls_, [&](const auto& one) { return one.get() == first; });
  if (ambiguous) controls_.erase(controls_.begin());
  return absl::OkStatus();
}

Control& Servers::Add(const HostPort& server) {
  const absl::MutexLock lock(&mutex_);
  for (const std::unique_ptr<Control>& control : controls_) {
    if (control->server() == server) return *control;
  }
  Control& added =
      *controls_.emplace_back(std::make_unique<Control>(server, timeout_, credentials_));
  added.ExpectCluster(cluster_);
  return added;
}

Control& Servers::Pick() {
  const absl::MutexLock lock(&mutex_);
  return **std::ranges::min_element(controls_, {}, &Control::last_failed);
}

absl::StatusOr<Control*> Servers::At(const std::string& address) {
  const absl::StatusOr<HostPort> server = ParseHostPort(address);
  if (server.ok()) return &Add(*server);
  return Error(Code::kInternal, "the server names a node ", Quote(address));
}

void Servers::ExpectCluster(const std::string& id) {
  const absl::MutexLock lock(&mutex_);
  // It goes into a header.
  if (clustered_ || !Id::FromHex(id)) return;
  cluster_ = id;
  clustered_ = true;
  for (const std::unique_ptr<Control>& control : controls_) control->ExpectCluster(id);
}

}  // namespace ckptd::client
