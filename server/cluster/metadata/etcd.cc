#include "server/cluster/metadata/etcd.h"

#include <algorithm>
#include <utility>
#include "absl/strings/match.h"
#include "common/limits.h"
#include "common/log.h"

namespace ckptd::server {
namespace {

constexpr char kTransact[] = "/etcdserverpb.KV/Txn";
// etcd limits a page by its keys, and gRPC by its bytes. The first page shows how large records
// are.
constexpr int64_t kFirstPageKeys = 512;
constexpr uint64_t kEtcdPageBytes = 8 * kMiB;
constexpr char kFull[] =
    "etcd is full; with etcdctl, compact and defragment it, and disarm its alarm";

}  // namespace

Etcd::Etcd(const std::vector<HostPort>& endpoints, const std::shared_ptr<const Tls>& tls,
           absl::Duration limit)
    : limit_(limit) {
  for (const HostPort& endpoint : endpoints) endpoints_.emplace_back("etcd", endpoint, tls);
}

absl::Status Etcd::CallCurrent(const char* method, const google::protobuf::Message& request,
                               google::protobuf::Message& reply) {
  size_t index = current_;
  // With this header, a member that has no leader says so at once.
  absl::Status status =
      endpoints_[index].Call(method, {{"hasleader", "true"}}, request, reply, limit_, {}).status;
  if (!status.ok()) current_.compare_exchange_strong(index, (index + 1) % endpoints_.size());
  const bool full = absl::StrContains(status.message(), "database space exceeded");
  return full ? absl::UnavailableError(kFull) : status;
}

absl::Status Etcd::CallAny(const char* method, const google::protobuf::Message& request,
                           google::protobuf::Message& reply) {
  bool probe = false;
  {
    // While etcd is away only one caller waits for it, or the others would use up the threads.
    const absl::MutexLock lock(&mutex_);
    if (probing_ && !down_.ok()) return down_;
    if (!down_.ok()) probe = probing_ = true;
  }
  absl::Status status;
  for (size_t tried = 0; tried < endpoints_.size(); ++tried) {
    status = CallCurrent(method, request, reply);
    if (status.ok()) break;
  }
  const absl::MutexLock lock(&mutex_);
  if (status.ok() != down_.ok()) {
    Log(Level::kWarning, status.ok() ? "etcd answers again" : status.message());
  }
  if (probe) probing_ = false;
  return down_ = status;
}

absl::StatusOr<etcd::Outcome> Etcd::Read(etcd::Transaction transaction) {
  for (auto* branch : {transaction.mutable_then(), transaction.mutable_otherwise()}) {
    for (etcd::Operation& operation : *branch) operation.mutable_get()->set_limit(kFirstPageKeys);
  }
  ASSIGN_OR_RETURN(etcd::Outcome outcome, ReadPage(transaction));
  const auto& asked = outcome.held() ? transaction.then() : transaction.otherwise();
  for (int index = 0; index < asked.size(); ++index) {
    RETURN_IF_ERROR(ReadRest(asked[index].get(), outcome.header().revision(),
                             *outcome.mutable_results(index)->mutable_got()));
  }
  return outcome;
}

absl::Status Etcd::ReadRest(etcd::Span span, int64_t revision, etcd::Entries& entries) {
  span.set_revision(revision);
  uint64_t page_bytes = entries.more() ? entries.ByteSizeLong() : 0;
  while (entries.more() && !entries.entries().empty()) {
    span.set_key(entries.entries().rbegin()->key() + '\0');
    span.set_limit(std::max<int64_t>(1, span.limit() * kEtcdPageBytes / page_bytes));
    etcd::Transaction next;
    *next.add_then()->mutable_get() = span;
    ASSIGN_OR_RETURN(etcd::Outcome outcome, ReadPage(next));
    etcd::Entries& page = *outcome.mutable_results(0)->mutable_got();
    page_bytes = page.ByteSizeLong();
    entries.set_more(page.more());
    for (etcd::Entry& entry : *page.mutable_entries()) *entries.add_entries() = std::move(entry);
  }
  return absl::OkStatus();
}

absl::StatusOr<etcd::Outcome> Etcd::ReadPage(const etcd::Transaction& transaction) {
  etcd::Outcome outcome;
  RETURN_IF_ERROR(CallAny(kTransact, transaction, outcome));
  if (outcome.results_size() ==
      (outcome.held() ? transaction.then() : transaction.otherwise()).size()) {
    return outcome;
  }
  return absl::UnavailableError("etcd's answer does not fit the question");
}

absl::StatusOr<etcd::Outcome> Etcd::Write(const etcd::Transaction& transaction) {
  etcd::Outcome outcome;
  const absl::Status status = CallCurrent(kTransact, transaction, outcome);
  if (!status.ok()) return absl::UnknownError(status.message());
  return outcome;
}

absl::StatusOr<int64_t> Etcd::Grant(absl::Duration lease) {
  etcd::GrantLease request;
  request.set_seconds(absl::ToInt64Seconds(absl::Ceil(lease, absl::Seconds(1))));
  etcd::Lease reply;
  RETURN_IF_ERROR(CallAny("/etcdserverpb.Lease/LeaseGrant", request, reply));
  return reply.id();
}

absl::StatusOr<bool> Etcd::Renew(int64_t lease) {
  etcd::LeaseId request;
  request.set_id(lease);
  etcd::Lease reply;
  // It is a stream, which looks like a unary call if it carries one request.
  RETURN_IF_ERROR(CallAny("/etcdserverpb.Lease/LeaseKeepAlive", request, reply));
  return reply.seconds() > 0;
}

void Etcd::Revoke(int64_t lease) {
  etcd::LeaseId request;
  request.set_id(lease);
  etcd::Lease reply;
  CallCurrent("/etcdserverpb.Lease/LeaseRevoke", request, reply).IgnoreError();
}

std::string Etcd::Alarm() {
  etcd::Alarms reply;
  CallCurrent("/etcdserverpb.Maintenance/Alarm", etcd::AskAlarms(), reply).IgnoreError();
  if (reply.alarms().empty()) return "";
  return reply.alarms(0).kind() == 1 ? kFull : "etcd has an alarm; see etcdctl alarm list";
}

bool IsEtcdFull(const absl::Status& status) { return status.message() == kFull; }

etcd::Span KeysUnder(const std::string& prefix) {
  etcd::Span span;
  span.set_key(prefix);
  span.set_end(prefix);
  ++span.mutable_end()->back();
  return span;
}

void RequireUnchanged(const std::string& key, int64_t revision, etcd::Transaction& transaction) {
  etcd::Unchanged& condition = *transaction.add_conditions();
  condition.set_target(2);
  condition.set_key(key);
  condition.set_modified(revision);
}

}  // namespace ckptd::server
