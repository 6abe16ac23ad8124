#include "server/cluster/node/peers.h"

#include <openssl/crypto.h>
#include <future>

#include "common/limits.h"
#include "common/names.h"
#include "common/net/link_messages.h"
#include "common/net/ticket.h"

namespace ckptd::server {
namespace {

constexpr char kPeerService[] = "ckptd.cluster.Peer";

// `purpose` keeps a call from passing for one of another method, or for a reply.
std::string ProofOf(const cluster::Envelope& envelope, const std::string& purpose,
                    const std::string& secret) {
  return HmacSha256(HmacSha256(secret, purpose + " " + envelope.nonce()), envelope.body());
}

cluster::Envelope Wrap(const Peers::Message& body, std::string nonce, const std::string& purpose,
                       const std::string& secret) {
  cluster::Envelope envelope;
  envelope.set_body(body.SerializeAsString());
  envelope.set_nonce(std::move(nonce));
  envelope.set_proof(ProofOf(envelope, purpose, secret));
  return envelope;
}

bool Unwrap(const cluster::Envelope& envelope, const std::string& purpose,
            const std::string& secret, Peers::Message& body) {
  const std::string right = ProofOf(envelope, purpose, secret);
  return envelope.proof().size() == right.size() &&
         CRYPTO_memcmp(envelope.proof().data(), right.data(), right.size()) == 0 &&
         body.ParseFromString(envelope.body());
}

}  // namespace

std::string Peers::KeyFor(const std::string& published) const {
  return options_.server_key ? HmacSha256(options_.server_key(), published) : published;
}

absl::StatusOr<RpcChannel*> Peers::ChannelTo(const std::string& address) {
  ASSIGN_OR_RETURN(HostPort where, ParseHostPort(address));
  const absl::MutexLock lock(&mutex_);
  return &channels_.try_emplace(address, "ckptd", std::move(where), tls_).first->second;
}

absl::Status Peers::Call(const std::string& node, const Message& request, Message& reply) {
  return Call(node, request, reply, false, {});
}

absl::Status Peers::CallPatiently(const std::string& node, const Message& request, Message& reply,
                                  const CancelCheck& cancel_check) {
  return Call(node, request, reply, true, cancel_check);
}

absl::Status Peers::Call(const std::string& node, const Message& request, Message& reply,
                         bool patient, const CancelCheck& callers_check) {
  const std::shared_ptr<const Members> members = metadata_.CachedMembers();
  const std::string name = "the node " + members->AddressOf(node);
  const auto down = [&] { return Error(Code::kUnavailable, name, " is down"); };
  if (!members->IsUp(node)) return down();
  const cluster::Presence& presence = *members->Find(node)->presence;
  cluster::Owner callee;
  callee.set_node(node);
  callee.set_incarnation(presence.incarnation());
  const CancelCheck cancel_check = [&] {
    if (callers_check) RETURN_IF_ERROR(callers_check());
    if (patient && metadata_.silent_for() > options_.node_timeout) {
      return absl::UnavailableError("etcd does not answer");
    }
    return metadata_.CachedMembers()->IsPresent(callee) ? absl::OkStatus() : down();
  };

  ASSIGN_OR_RETURN(RpcChannel* const channel, ChannelTo(members->AddressOf(node)));
  const std::string method = MethodFor(kPeerService, *request.GetDescriptor());
  const std::string key = KeyFor(presence.secret());
  const cluster::Envelope sent = Wrap(request, Id::Random().Bytes(), method, key);
  cluster::Envelope got;
  const RpcChannel::Answer answer = channel->Call(
      method, {}, sent, got, patient ? absl::Hours(1) : options_.call_limit(), cancel_check);
  if (!answer.from_server) return answer.status;
  // It may have restarted, with a new secret. In any case the client's token is not at fault.
  if (absl::IsPermissionDenied(answer.status)) {
    return Error(Code::kUnavailable, name, ": ", answer.status.message());
  }
  RETURN_IF_ERROR(Annotate(answer.status, name));
  if (got.nonce() == sent.nonce() && Unwrap(got, "reply", key, reply)) {
    return absl::OkStatus();
  }
  return Error(Code::kUnavailable, "whoever answers for ", name, " is not of this cluster");
}

std::string Peers::LinkKey(const std::string& published, const cluster::Owner& caller) const {
  return HmacSha256(KeyFor(published), "links of " + caller.incarnation());
}

absl::StatusOr<Socket> Peers::OpenLink(const std::string& node) {
  const std::shared_ptr<const Members> members = metadata_.CachedMembers();
  cluster::LinkRequest request;
  *request.mutable_caller() = self_;
  cluster::LinkReply reply;
  RETURN_IF_ERROR(Call(node, request, reply));
  if (!members->IsUp(node)) return absl::UnavailableError("the node has only just come up");
  ASSIGN_OR_RETURN(HostPort where, ParseHostPort(members->AddressOf(node)));
  where.port = reply.port();
  ASSIGN_OR_RETURN(Socket link, Socket::Connect(where, {options_.call_limit()}));
  if (tls_ != nullptr) RETURN_IF_ERROR(link.StartTls(*tls_, where.host));
  v1::Hello hello;
  hello.set_protocol_version(kProtocolVersion);
  hello.set_ticket(NextTicket(LinkKey(members->Find(node)->presence->secret(), self_)));
  RETURN_IF_ERROR(link.Send(hello.SerializeAsString(), {}, link_limits()));
  ASSIGN_OR_RETURN(const std::string message, link.ReceiveMessage(link_limits()));
  ASSIGN_OR_RETURN(const v1::Welcome welcome, ParseLinkMessage<v1::Welcome>(message));
  RETURN_IF_ERROR(ToStatus(welcome.failure()));
  return link;
}

Method Peers::MethodOf(Method::Pool pool, const Message& request_type, const Message& reply_type,
                       std::function<absl::Status(const Message&, Message&)> handle) const {
  const std::string method = MethodFor(kPeerService, *request_type.GetDescriptor());
  return {
      method, pool,
      [this, method, &request_type, &reply_type, handle = std::move(handle)](server::Call& call) {
        const std::unique_ptr<Message> request(request_type.New());
        const std::unique_ptr<Message> reply(reply_type.New());
        const absl::string_view bytes = call.request();
        const std::string key = KeyFor(secret_);
        cluster::Envelope got;
        if (bytes.size() > 64 * kKiB ||
            !got.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
            !Unwrap(got, method, key, *request)) {
          return call.Answer(
              absl::PermissionDeniedError("the caller is not a node of this cluster"), *reply);
        }
        const absl::Status status = handle(*request, *reply);
        call.Answer(status, Wrap(*reply, got.nonce(), "reply", key));
      }};
}

absl::Status ForEachNode(const std::vector<std::string>& nodes,
                         const std::function<absl::Status(const std::string& node)>& work) {
  std::vector<std::future<absl::Status>> calls;
  calls.reserve(nodes.size());
  for (const std::string& node : nodes) calls.push_back(std::async(std::launch::async, work, node));
  absl::Status status;
  for (std::future<absl::Status>& call : calls) status.Update(call.get());
  return status;
}

std::map<std::string, absl::StatusOr<cluster::StatusReply>> AskForStatus(Peers& peers,
                                                                         const Members& members) {
  std::map<std::string, absl::StatusOr<cluster::StatusReply>> answers;
  std::vector<std::string> nodes;
  for (const auto& [id, member] : members.nodes) {
    if (member.presence) answers[nodes.emplace_back(id)] = cluster::StatusReply();
  }
  ForEachNode(nodes, [&](const std::string& node) {
    absl::StatusOr<cluster::StatusReply>& answer = answers.at(node);
    absl::Status status = peers.Call(node, cluster::StatusRequest(), *answer);
    if (!status.ok()) answer = status;
    return status;
  }).IgnoreError();
  return answers;
}

}  // namespace ckptd::server
