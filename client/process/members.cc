#include "client/process/members.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

// The process has another working directory, and other descriptors.
absl::StatusOr<std::string> PathForProcess(const std::string& path) {
  if (path.empty()) return "";
  std::error_code ignored;
  const std::filesystem::path real = std::filesystem::canonical(path, ignored);
  if (std::filesystem::is_regular_file(real, ignored)) return real.string();
  return Error(Code::kInvalidArgument, Quote(path), " must be a file, since the process reads it");
}

}  // namespace

absl::Status AskAll(Members members, const process::Request& request, const Progress& progress) {
  std::vector<absl::Status> results(members.size());
  std::vector<std::pair<uint64_t, uint64_t>> told(members.size());
  absl::Mutex mutex;
  bool failed = false;
  const auto ask = [&](size_t rank) {
    process::Request own = request;
    own.set_rank(static_cast<int32_t>(rank));
    own.set_processes(static_cast<int32_t>(members.size()));
    results[rank] = members[rank].Ask(own, [&](const process::Reply& reply) {
      const absl::MutexLock lock(&mutex);
      told[rank] = {reply.bytes_done(), reply.bytes()};
      uint64_t all_done = 0;
      uint64_t all = 0;
      for (const auto& [done, total] : told) {
        all_done += done;
        all += total;
      }
      return !failed && Consult(progress, all_done, all).ok();
    });
    const absl::MutexLock lock(&mutex);
    failed |= !results[rank].ok();
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(members.size());
    for (size_t rank = 0; rank < members.size(); ++rank) threads.emplace_back(ask, rank);
  }
  const auto weight = [](const absl::Status& status) {
    if (status.ok()) return 0;
    if (absl::IsAborted(status)) return 1;
    return absl::IsCancelled(status) ? 2 : 3;
  };
  return results.empty() ? absl::OkStatus() : *std::ranges::max_element(results, {}, weight);
}

absl::Status AskAll(Members members, process::Request::Kind kind) {
  process::Request request;
  request.set_kind(kind);
  return AskAll(members, request);
}

absl::StatusOr<process::Request> StoreRequest(const Url& url, const RunOptions& options) {
  process::Request request;
  request.set_url(url.ToString());
  request.set_transport(options.transport);
  request.set_timeout_ms(absl::ToInt64Milliseconds(options.timeout));
  if (!url.folder.empty()) return request;
  const CredentialFiles files = WithEnvironment(options.credentials);
  ASSIGN_OR_RETURN(*request.mutable_token_file(), PathForProcess(files.token));
  ASSIGN_OR_RETURN(*request.mutable_tls_ca(), PathForProcess(files.tls.authority));
  ASSIGN_OR_RETURN(*request.mutable_tls_cert(), PathForProcess(files.tls.certificate));
  ASSIGN_OR_RETURN(*request.mutable_tls_key(), PathForProcess(files.tls.key));
  return request;
}

Report SumOfReports(Members members) {
  Report sum;
  std::set<std::string> transports;
  for (const Member& member : members) {
    const process::Reply& reply = member.reply();
    sum.bytes += reply.bytes();
    sum.bytes_sent += reply.bytes_sent();
    sum.bytes_on_link += reply.bytes_on_link();
    sum.bytes_staged += reply.bytes_staged();
    sum.nics.insert(reply.nics().begin(), reply.nics().end());
    AddNew(sum.fallbacks, reply.fallbacks());
    if (reply.bytes_sent() > 0) transports.insert(reply.transport());
  }
  sum.transport = transports.empty() ? "none" : absl::StrJoin(transports, ",");
  return sum;
}

std::vector<KnownCheckpoint> KnownCheckpoints(Members members) {
  std::map<std::string, int32_t> absent;
  std::set<std::string> only_copies;
  for (const Member& member : members) {
    if (member.reply().released()) only_copies.insert(member.reply().saved().rbegin()->id());
    for (const process::Saved& saved : member.reply().saved())
      --absent.try_emplace(saved.id(), saved.processes()).first->second;
  }
  std::vector<KnownCheckpoint> known;
  known.reserve(absent.size());
  for (const auto& [id, count] : absent) known.push_back({id, count > 0, only_copies.contains(id)});
  return known;
}

}  // namespace ckptd::client
