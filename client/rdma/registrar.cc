#include "client/rdma/registrar.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <ranges>

#include "client/rdma/windows.h"
#include "common/limits.h"

namespace ckptd::client {
namespace {

// Pinning host pages takes time in proportion to their number, and the first link waits for it.
constexpr uint64_t kHostWindowBytes = 64 * kMiB;
constexpr uint64_t kGpuWindowBytes = kGiB;
// Where not all fit the budget, a window may have to be registered again for a single tensor.
constexpr uint64_t kEvictedWindowBytes = 256 * kMiB;
// So that two fit for each NIC of the widest stripe.
constexpr uint64_t kWindowsInBudget = 8;

bool LackedRoom(const std::vector<NicDomain::Part>& parts) {
  return std::ranges::any_of(parts, [](const NicDomain::Part& part) {
    return absl::IsResourceExhausted(part.region.status());
  });
}

}  // namespace

// The registrar's lock guards what is not const.
class Registrar::Nic {
 public:
  const std::unique_ptr<NicDomain> domain;
  const std::map<Memory*, std::string> why_staged;
  size_t links = 0;
  std::deque<Window*> ahead{};
  std::map<std::byte*, std::shared_ptr<ibv_mr>> buffers{};
  std::jthread thread{};
};

Registrar::Registrar(MemoryRanges memory_ranges, RdmaOptions options)
    : memory_ranges_(std::move(memory_ranges)), options_(std::move(options)) {}

Registrar::~Registrar() {
  std::vector<std::jthread> threads;
  const absl::MutexLock lock(&mutex_);
  closing_ = true;
  threads.reserve(nics_.size());
  for (const auto& [context, nic] : nics_) threads.push_back(std::move(nic->thread));
}

const NicDomain& Registrar::DomainOf(const Nic& nic) { return *nic.domain; }

void Registrar::PlanAccounts() {
  std::map<Memory*, Account> accounts;
  for (const auto& [memory, ranges] : memory_ranges_.by_memory) {
    Account& account =
        accounts[memory] = {.memory = memory, .budget = memory->RegistrationBudget()};
    const bool host = memory->on_host();
    if (host)
      account.budget = std::min(account.budget, LockedMemoryLimit().value_or(UINT64_MAX) / 2);
    uint64_t total = 0;
    for (const std::span<std::byte> range : ranges) total += range.size();
    const uint64_t gpu_window = total > account.budget ? kEvictedWindowBytes : kGpuWindowBytes;
    const uint64_t largest = std::clamp(std::bit_floor(account.budget / kWindowsInBudget),
                                        kSlotBytes, host ? kHostWindowBytes : gpu_window);
    const std::vector<std::span<std::byte>> windows = PlanWindows(*memory, ranges, largest);
    for (const std::span<std::byte> bytes : windows)
      account.windows[EndOf(bytes)] = {.account = &account, .bytes = bytes};
    // Each check reads the process's whole list of mappings.
    account.checked =
        host && !windows.empty() &&
        memory->CheckPinnable({windows[0].data(), EndOf(windows.back())}, memory_ranges_.written)
            .ok();
  }
  const absl::MutexLock lock(&mutex_);
  accounts_ = std::move(accounts);
  for (Expectation& expectation : expectations_) FindWindows(expectation);
}

absl::StatusOr<Registrar::Nic*> Registrar::NicOf(const RdmaPort& port) {
  std::call_once(planned_, &Registrar::PlanAccounts, this);
  {
    const absl::MutexLock lock(&mutex_);
    if (nics_.contains(port.context)) return nics_[port.context].get();
  }
  ASSIGN_OR_RETURN(std::unique_ptr<NicDomain> domain,
                   NicDomain::Open(port, memory_ranges_.written));
  std::map<Memory*, std::string> why_staged;
  for (Memory* memory : std::views::keys(memory_ranges_.by_memory)) {
    if (memory->on_host()) continue;
    std::string why =
        WhyStaged(options_.staging, Topology().Gpu(memory->BusAddress()), port.pci, port.device);
    if (!why.empty()) why_staged[memory] = std::move(why);
  }

  const absl::MutexLock lock(&mutex_);
  std::unique_ptr<Nic>& nic = nics_[port.context];
  if (nic != nullptr) return nic.get();
  nic = std::make_unique<Nic>(std::move(domain), std::move(why_staged));
  for (const Expectation& expectation : expectations_)
    nic->ahead.insert(nic->ahead.end(), expectation.windows.begin(), expectation.windows.end());
  nic->thread = std::jthread(&Registrar::RegisterAhead, this, std::ref(*nic));
  return nic.get();
}

Registrar::Window* Registrar::WindowAt(Memory& memory, std::byte* address) {
  const auto account = accounts_.find(&memory);
  if (account == accounts_.end()) return nullptr;
  const auto found = account->second.windows.upper_bound(address);
  const bool inside =
      found != account->second.windows.end() && found->second.bytes.data() <= address;
  return inside ? &found->second : nullptr;
}

void Registrar::FindWindows(Expectation& expectation) {
  for (const std::span<std::byte> range : expectation.ranges) {
    for (std::byte* at = range.data(); at < EndOf(range);) {
      Window* window = WindowAt(*expectation.memory, at);
      if (window == nullptr) break;
      at = EndOf(window->bytes);
      if (!expectation.windows.empty() && expectation.windows.back() == window) continue;
      expectation.windows.push_back(window);
      if (window->expected++ > 0) continue;
      for (const auto& [context, nic] : nics_) nic->ahead.push_back(window);
    }
  }
}

Registrar::Token Registrar::Expect(Memory& memory, std::span<const Span> spans) {
  Expectation expectation{&memory};
  for (const Span& span : spans) {
    if (span.region->pattern.dense()) expectation.ranges.push_back(span.bytes());
  }
  const absl::MutexLock lock(&mutex_);
  const auto at = expectations_.insert(expectations_.end(), std::move(expectation));
  FindWindows(*at);
  return {nullptr, [this, at](void* /*nothing*/) {
            const absl::MutexLock again(&mutex_);
            for (Window* window : at->windows) releases_ += --window->expected == 0 ? 1 : 0;
            expectations_.erase(at);
          }};
}

Registrar::Token Registrar::Use(Nic& nic) {
  const absl::MutexLock lock(&mutex_);
  ++nic.links;
  return {nullptr, [this, &nic](void* /*nothing*/) {
            const absl::MutexLock again(&mutex_);
            --nic.links;
          }};
}

void Registrar::RegisterAhead(Nic& nic) {
  std::optional<uint64_t> stuck_at;  // Until there are more releases than these.
  const auto has_work = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closing_ || (nic.links > 0 && !nic.ahead.empty() && stuck_at != releases_);
  };
  const absl::MutexLock lock(&mutex_);
  for (mutex_.Await(absl::Condition(&has_work)); !closing_;
       mutex_.Await(absl::Condition(&has_work))) {
    if (TryAhead(nic, *nic.ahead.front())) {
      nic.ahead.pop_front();
    } else {
      stuck_at = releases_;
    }
  }
}

bool Registrar::TryAhead(Nic& nic, Window& window) {
  Account& account = *window.account;
  Registration& registration = window.registrations[&nic];
  if (window.expected == 0 || registration.busy || registration.parts != nullptr ||
      registration.left_to_links || nic.why_staged.contains(account.memory)) {
    return true;
  }
  const uint64_t limit = account.budget - std::min(account.budget, window.bytes.size());
  uint64_t needed = account.used;
  for (auto at = account.registered.begin(); needed > limit && at != account.registered.end();
       ++at) {
    if ((*at)->window->expected == 0) needed -= (*at)->bytes;
  }
  if (needed > limit) return false;

  Parts parts = Make(nic, window, Evict(account, limit, false));
  if (LackedRoom(*parts) && account.used > 0) {
    registration.left_to_links = true;
    mutex_.Unlock();
    parts = nullptr;
    mutex_.Lock();
  }
  Keep(registration, std::move(parts));
  return true;
}

Registrar::Parts Registrar::RegisterNow(Nic& nic, Window& window) {
  Registration& registration = window.registrations[&nic];
  mutex_.Await(absl::Condition(+[](bool* busy) { return !*busy; }, &registration.busy));
  registration.reached = true;
  if (registration.parts != nullptr) return registration.parts;

  Account& account = *window.account;
  const uint64_t limit = account.budget - std::min(account.budget, window.bytes.size());
  Parts parts = Make(nic, window, Evict(account, limit, true));
  if (LackedRoom(*parts)) {  // Locked memory or BAR1 has run out before the budget has.
    const uint64_t held = account.used;
    if (std::vector<Parts> evicted = Evict(account, 0, true); !evicted.empty()) {
      evicted.push_back(std::move(parts));
      parts = Make(nic, window, std::move(evicted));
      if (!LackedRoom(*parts)) account.budget = std::min(account.budget, held);
    }
  }
  Keep(registration, parts);
  return parts;
}

std::vector<Registrar::Parts> Registrar::Evict(Account& account, uint64_t limit, bool urgently) {
  std::vector<Parts> evicted;
  const auto take_each = [&](auto&& in_order, const auto& wanted) {
    for (Registration* registration : in_order) {
      if (account.used <= limit) return;
      if (registration->parts == nullptr || !wanted(*registration)) continue;
      account.used -= std::exchange(registration->bytes, 0);
      registration->reached = false;
      evicted.push_back(std::move(registration->parts));
    }
  };
  const auto idle = [](const Registration& one) { return one.parts.use_count() == 1; };
  take_each(account.registered, [](const Registration& one) { return one.window->expected == 0; });
  if (urgently) {
    // One that has been used may only seem expected, since batches are taken as done in bunches.
    take_each(account.registered,
              [&](const Registration& one) { return one.reached && idle(one); });
    take_each(std::views::reverse(account.registered), idle);  // The newest is needed last.
  }
  if (!evicted.empty())
    account.registered.remove_if([](const Registration* one) { return one->parts == nullptr; });
  return evicted;
}

Registrar::Parts Registrar::Make(Nic& nic, Window& window, std::vector<Parts> evicted) {
  Account& account = *window.account;
  Registration& registration = window.registrations[&nic];
  registration.window = &window;
  registration.busy = true;
  account.used += window.bytes.size();
  mutex_.Unlock();
  evicted.clear();
  Parts parts = std::make_shared<std::vector<NicDomain::Part>>(
      nic.domain->Register(*account.memory, window.bytes, account.checked));
  mutex_.Lock();
  account.used -= window.bytes.size();
  return parts;
}

void Registrar::Keep(Registration& registration, Parts parts) {
  registration.busy = false;
  registration.parts = std::move(parts);
  ++releases_;  // It may have taken less room than was set aside for it.
  if (registration.parts == nullptr) return;
  for (const NicDomain::Part& part : *registration.parts)
    registration.bytes += part.region.ok() ? part.bytes.size() : 0;
  if (registration.bytes == 0) return;  // A failure is never evicted, and so is not tried again.
  Account& account = *registration.window->account;
  account.used += registration.bytes;
  account.registered.push_back(&registration);
}

absl::StatusOr<RegisteredBytes> Registrar::ReachBuffer(Nic& nic, Memory& memory,
                                                       std::span<std::byte> bytes) {
  absl::ReleasableMutexLock finding(&mutex_);
  std::shared_ptr<ibv_mr> region = nic.buffers[bytes.data()];
  finding.Release();
  if (region == nullptr) {
    const auto make = [&] {
      return memory.on_host() ? nic.domain->RegisterOwn(bytes)
                              : nic.domain->RegisterWhole(memory, bytes, /*checked=*/false);
    };
    absl::StatusOr<MemoryRegion> made = make();
    if (!made.ok()) {  // The windows may have used up the locked memory, or BAR1.
      std::vector<Parts> evicted;
      absl::ReleasableMutexLock evicting(&mutex_);
      if (accounts_.contains(&memory)) evicted = Evict(accounts_[&memory], 0, true);
      evicting.Release();
      evicted.clear();
      made = make();
    }
    ASSIGN_OR_RETURN(region, std::move(made));
    const absl::MutexLock keeping(&mutex_);
    nic.buffers[bytes.data()] = region;
  }
  return RegisteredBytes{bytes, region->lkey, region};
}

absl::Status Registrar::CheckReaches(const Nic& nic, Memory& memory) {
  const auto found = nic.why_staged.find(&memory);
  return found == nic.why_staged.end() ? absl::OkStatus() : absl::UnavailableError(found->second);
}

absl::StatusOr<std::vector<RegisteredBytes>> Registrar::Reach(Nic& nic, Memory& memory,
                                                              std::span<std::byte> bytes) {
  RETURN_IF_ERROR(CheckReaches(nic, memory));
  std::vector<RegisteredBytes> reached;
  while (!bytes.empty()) {
    absl::ReleasableMutexLock lock(&mutex_);
    Window* window = WindowAt(memory, bytes.data());
    const Parts parts = window == nullptr ? nullptr : RegisterNow(nic, *window);
    lock.Release();
    if (parts == nullptr) {
      ASSIGN_OR_RETURN(reached.emplace_back(), ReachBuffer(nic, memory, bytes));
      break;
    }
    const NicDomain::Part& part = *std::ranges::upper_bound(
        *parts, bytes.data(), {}, [](const NicDomain::Part& one) { return EndOf(one.bytes); });
    RETURN_IF_ERROR(part.region.status());
    const size_t length = std::min<size_t>(bytes.size(), EndOf(part.bytes) - bytes.data());
    reached.push_back({bytes.first(length), (*part.region)->lkey, parts});
    bytes = bytes.subspan(length);
  }
  return reached;
}

}  // namespace ckptd::client
