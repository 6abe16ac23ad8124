#include "client/transport/routes.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "common/net/link_messages.h"
#include "common/status.h"
#include "common/text.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

// The GPU that has the most of it. Empty if it is all on the host.
PciDevice GpuOf(const MemoryRanges& memory_ranges) {
  std::pair<uint64_t, Memory*> most(0, nullptr);
  for (const auto& [memory, ranges] : memory_ranges.by_memory) {
    uint64_t bytes = 0;
    for (const std::span<std::byte> range : ranges) bytes += range.size();
    if (!memory->on_host() && bytes > most.first) most = {bytes, memory};
  }
  const std::string address = most.second == nullptr ? "" : most.second->BusAddress();
  return address.empty() ? PciDevice() : Topology().Gpu(address);
}

// By itself, gds is taken only for a restore onto a GPU, where it is native.
absl::Status CheckGds(const MemoryRanges& memory_ranges, bool automatic) {
  bool any_gpu = false;
  for (const auto& [memory, ranges] : memory_ranges.by_memory) {
    if (memory->on_host() || (automatic && !memory_ranges.written)) continue;
    RETURN_IF_ERROR(memory->CheckFileAccess(automatic));
    any_gpu = true;
  }
  return any_gpu || !automatic ? absl::OkStatus() : absl::UnavailableError("it would not help");
}

}  // namespace

absl::Status CheckTransportName(absl::string_view name) {
  if (name == kAuto || std::ranges::count(kTransports, name) > 0) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "unknown transport ", Quote(name),
               "; use auto, rdma, shm, tcp or gds");
}

bool MayUseRdma(const std::vector<v1::Endpoint>& offered, const std::string& wanted) {
  return (wanted == kAuto || wanted == kRdma) &&
         std::ranges::count(offered, kRdma, &v1::Endpoint::transport) > 0;
}

Routes::Routes(std::vector<v1::Endpoint> offered, const std::string& wanted,
               std::shared_ptr<const Tls> tls, MemoryRanges memory_ranges, MemoryMap& memories,
               uint64_t turn)
    : offered_(std::move(offered)),
      automatic_(wanted == kAuto),
      tls_(std::move(tls)),
      memory_ranges_(std::move(memory_ranges)),
      memories_(memories),
      turn_(turn),
      all_kinds_(automatic_ ? std::deque<std::string>(kTransports.begin(), kTransports.end())
                            : std::deque{wanted}) {}

void Routes::TurnToNextKind() {
  kind_ = kinds_.front();
  kinds_.pop_front();
  std::vector<v1::Endpoint> endpoints;
  std::ranges::copy_if(offered_, std::back_inserter(endpoints), [&](const v1::Endpoint& one) {
    mutex_.AssertHeld();
    return one.transport() == kind_;
  });
  parallel_rails_ = 1;
  if (endpoints.empty()) {
    if (!automatic_ || kind_ == kRdma) reasons_.push_back("the server offers no " + kind_);
  } else if (kind_ == kRdma) {
    const RailPlan plan = PlanRails(FindLocalNics(), endpoints, GpuOf(memory_ranges_), turn_);
    left_.assign(plan.rails.begin(), plan.rails.end());
    parallel_rails_ = plan.striped;
  } else {
    for (const v1::Endpoint& endpoint : endpoints) left_.push_back({endpoint});
  }
  any_tried_ = any_tried_ || !left_.empty();
}

absl::StatusOr<std::unique_ptr<Transport>> Routes::Make(const Rail& rail,
                                                        const WaitLimits& limits) {
  if (kind_ == kTcp) return NewTcpTransport(rail.endpoint, tls_);
  if (kind_ == kRdma) return NewRdmaTransport(rail.endpoint, rail.source, memory_ranges_, limits);
  if (kind_ == kShm) return NewLocalTransport(rail.endpoint, memories_, nullptr);
  if (kind_ != kGds) return Error(Code::kInternal, "the client lacks the transport ", kind_);
  ASSIGN_OR_RETURN(
      std::unique_ptr<Transport> gds,
      NewLocalTransport(rail.endpoint, memories_, std::make_unique<PackFiles>(automatic_)));
  RETURN_IF_ERROR(CheckGds(memory_ranges_, automatic_));
  if (std::ranges::all_of(memory_ranges_.by_memory,
                          [](const auto& in) { return in.first->on_host(); })) {
    reasons_.emplace_back("cuFile was not used, since it takes only dense GPU memory");
  }
  return gds;
}

absl::StatusOr<Route*> Routes::Current(const WaitLimits& limits, size_t worker) {
  const absl::MutexLock lock(&mutex_);
  while (in_use_.empty() || (in_use_.size() < parallel_rails_ && !left_.empty())) {
    if (left_.empty() && kinds_.empty()) {
      return Error(any_tried_ ? Code::kUnavailable : Code::kInternal,
                   absl::StrJoin(reasons_, "; "));
    }
    if (left_.empty()) {
      TurnToNextKind();
      continue;
    }
    absl::StatusOr<std::unique_ptr<Transport>> made = Make(left_[0], limits);
    if (absl::IsCancelled(made.status())) return made.status();
    if (made.ok()) {
      const bool alone = !automatic_ && left_.size() == 1 && in_use_.empty();
      in_use_.push_back(&made_.emplace_back(left_[0], *std::move(made), kind_ == kRdma && !alone));
    } else if (!automatic_ || kind_ == kRdma) {  // That ckptd is on another host is no fallback.
      NoteFallback(left_[0], made.status());
    }
    left_.pop_front();
  }
  return in_use_[worker % in_use_.size()];
}

void Routes::Failed(Route& route, const absl::Status& why, bool hopeless) {
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(in_use_, &route) == 0) return;
  // Other routes may finish the work before this one has had all its tries.
  if ((hopeless || in_use_.size() > 1) && !std::exchange(route.explained, true))
    NoteFallback(route.rail, why);
  if (hopeless) std::erase(in_use_, &route);
}

void Routes::StartOver() {
  const absl::MutexLock lock(&mutex_);
  if (!in_use_.empty() || !left_.empty() || !kinds_.empty()) return;
  kinds_ = all_kinds_;
  reasons_.resize(std::min(reasons_.size(), kListed));
}

void Routes::NoteFallback(const Rail& rail, const absl::Status& why) {
  std::string way = kind_;
  if (rail.source) absl::StrAppend(&way, " from ", rail.source->Numeric().host);
  if (rail.endpoint.port() != 0) absl::StrAppend(&way, " to ", AddressOf(rail.endpoint).ToString());
  std::string reason = absl::StrCat(way, ": ", why.message());
  if (std::ranges::count(reasons_, reason) == 0) reasons_.push_back(std::move(reason));
}

size_t Routes::in_use() const {
  const absl::MutexLock lock(&mutex_);
  return in_use_.size();
}

size_t Routes::links() const {
  const absl::MutexLock lock(&mutex_);
  return in_use_.empty() ? 1 : in_use_.size() * in_use_[0]->transport->links();
}

std::string Routes::name() const {
  const absl::MutexLock lock(&mutex_);
  return kind_;
}

std::set<std::string> Routes::registrations() const {
  const absl::MutexLock lock(&mutex_);
  std::set<std::string> all;
  for (const Route* route : in_use_) all.merge(route->transport->registrations());
  return all;
}

std::vector<std::string> Routes::reasons() const {
  const absl::MutexLock lock(&mutex_);
  return reasons_;
}

}  // namespace ckptd::client
