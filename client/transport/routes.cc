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

constexpr absl::Duration kCostlyFailure = absl::Seconds(3);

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
               std::shared_ptr<const Tls> tls, Registrar& registrar, MemoryMap& memories,
               uint64_t turn)
    : offered_(std::move(offered)),
      automatic_(wanted == kAuto),
      tls_(std::move(tls)),
      registrar_(registrar),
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
  any_tried_ = any_tried_ || !endpoints.empty();
  if (endpoints.empty()) {
    if (!automatic_ || kind_ == kRdma) NoteFallback("the server offers no " + kind_);
  } else if (kind_ == kRdma) {
    rails_.emplace(std::move(endpoints), registrar_.options().devices,
                   GpuOf(registrar_.memory_ranges()), turn_, !automatic_);
    find_rails_ = true;
  } else {
    left_.assign(endpoints.begin(), endpoints.end());
  }
}

absl::Status Routes::TakeRails(const WaitLimits& limits, const CancelCheck& cancel_check) {
  for (const Route* route : in_use_) {
    if (route->batches_done > 0) rails_->NoteWorking(*route->rail);
  }
  absl::StatusOr<RailFinder::Found> found = rails_->Find(limits, cancel_check);
  if (absl::IsCancelled(found.status())) return found.status();
  find_rails_ = false;
  if (!found.ok())
    found = RailFinder::Found{.reasons = {absl::StrCat(kRdma, ": ", found.status().message())}};
  for (std::string& reason : found->reasons) NoteFallback(std::move(reason));

  const std::vector<Route*> before = std::exchange(in_use_, {});
  for (const Rail& rail : found->rails) {
    const std::string name = absl::StrCat(kRdma, " ", rail.Name());
    if (const auto same = std::ranges::find(before, name, &Route::name); same != before.end()) {
      in_use_.push_back(*same);
    } else if (auto made = NewRdmaTransport(rail, registrar_); made.ok()) {
      const bool replaceable = automatic_ || found->has_spares;
      in_use_.push_back(&made_.emplace_back(name, rail, *std::move(made), replaceable));
    } else {
      NoteFallback(absl::StrCat(name, ": ", made.status().message()));
      rails_->GiveUp(rail, made.status(), /*lasting=*/false);
      find_rails_ = true;
    }
  }
  for (Route* route : before) {
    if (std::ranges::count(in_use_, route) == 0 && !route->last_failure.empty())
      NoteFallback(absl::StrCat(route->name, ": ", route->last_failure));
  }
  return absl::OkStatus();
}

void Routes::TakeNextEndpoint() {
  const v1::Endpoint endpoint = std::move(left_.front());
  left_.pop_front();
  const std::string name =
      endpoint.port() == 0 ? kind_ : absl::StrCat(kind_, " to ", AddressOf(endpoint).ToString());
  if (absl::StatusOr<std::unique_ptr<Transport>> made = Make(endpoint); made.ok()) {
    in_use_.push_back(&made_.emplace_back(name, std::nullopt, *std::move(made), false));
  } else if (!automatic_) {  // That ckptd is on another host is no fallback.
    NoteFallback(absl::StrCat(name, ": ", made.status().message()));
  }
}

absl::StatusOr<std::unique_ptr<Transport>> Routes::Make(const v1::Endpoint& endpoint) {
  if (kind_ == kTcp) return NewTcpTransport(endpoint, tls_);
  if (kind_ == kShm) return NewLocalTransport(endpoint, memories_, nullptr);
  if (kind_ != kGds) return Error(Code::kInternal, "the client lacks the transport ", kind_);
  ASSIGN_OR_RETURN(std::unique_ptr<Transport> gds,
                   NewLocalTransport(endpoint, memories_, std::make_unique<PackFiles>(automatic_)));
  const MemoryRanges& memory_ranges = registrar_.memory_ranges();
  RETURN_IF_ERROR(CheckGds(memory_ranges, automatic_));
  if (std::ranges::all_of(memory_ranges.by_memory,
                          [](const auto& in) { return in.first->on_host(); })) {
    NoteFallback("cuFile was not used, since it takes only dense GPU memory");
  }
  return gds;
}

absl::StatusOr<Route*> Routes::Current(const WaitLimits& limits, size_t worker,
                                       const CancelCheck& cancel_check) {
  const absl::MutexLock lock(&mutex_);
  while (in_use_.empty() || find_rails_) {
    if (find_rails_) {
      RETURN_IF_ERROR(TakeRails(limits, cancel_check));
    } else if (!left_.empty()) {
      TakeNextEndpoint();
    } else if (!kinds_.empty()) {
      TurnToNextKind();
    } else {
      return Error(any_tried_ ? Code::kUnavailable : Code::kInternal,
                   absl::StrJoin(reasons_, "; "));
    }
  }
  return in_use_[worker % in_use_.size()];
}

void Routes::Failed(Route& route, const absl::Status& why, bool hopeless) {
  const absl::MutexLock lock(&mutex_);
  if (std::ranges::count(in_use_, &route) == 0) return;
  // Other routes may finish the work before this one has had all its tries.
  if ((hopeless || in_use_.size() > 1) && !std::exchange(route.explained, true))
    NoteFallback(absl::StrCat(route.name, ": ", why.message()));
  if (!route.explained) route.last_failure = std::string(why.message());
  // A link that is up shows more than a probe would.
  if (route.rail && (hopeless || route.links_up == 0)) find_rails_ = true;
  if (!hopeless) return;
  std::erase(in_use_, &route);
  // One that fails at once costs little to try again.
  const bool lasting = route.batches_done == 0 && SteadyNow() - route.made > kCostlyFailure;
  if (route.rail) rails_->GiveUp(*route.rail, why, lasting);
}

void Routes::StartOver() {
  const absl::MutexLock lock(&mutex_);
  if (!in_use_.empty() || find_rails_ || !left_.empty() || !kinds_.empty()) return;
  kinds_ = all_kinds_;
  reasons_.resize(std::min(reasons_.size(), kListed));
}

void Routes::NoteFallback(std::string reason) {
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

size_t Routes::links_while_decoding() const {
  const absl::MutexLock lock(&mutex_);
  return in_use_.empty() ? 1 : in_use_[0]->transport->links_while_decoding();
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

std::set<std::string> Routes::nics() const {
  const absl::MutexLock lock(&mutex_);
  std::set<std::string> all;
  for (const Route& route : made_) {
    if (route.rail && route.batches_done > 0) all.insert(route.rail->Nics());
  }
  return all;
}

std::vector<std::string> Routes::reasons() const {
  const absl::MutexLock lock(&mutex_);
  return reasons_;
}

}  // namespace ckptd::client
