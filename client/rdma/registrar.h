// Registering one operation's memory with this host's NICs, for all of its nodes and links.
//
// The operation says which bytes it is about to move, and a thread for each device registers their
// windows before a link needs them. A window then stays registered until the operation ends, unless
// its memory's budget is used up and another window needs the room. No lock is held while a window
// is registered or deregistered.
#ifndef CKPTD_CLIENT_RDMA_REGISTRAR_H_
#define CKPTD_CLIENT_RDMA_REGISTRAR_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/memory/memory_ranges.h"
#include "client/rdma/nic_domain.h"
#include "client/rdma/options.h"
#include "common/status.h"

namespace ckptd::client {

// Bytes that a NIC can reach.
struct RegisteredBytes {
  std::span<std::byte> bytes;
  uint32_t key = 0;
  std::shared_ptr<const void> registration;  // Keeps the key valid.
};

// It must outlive all that it gives out. Once it is destroyed, nothing is registered. Thread-safe.
class Registrar {
 public:
  class Nic;
  // It has its effect until it is dropped.
  using Token = std::shared_ptr<void>;

  explicit Registrar(MemoryRanges memory_ranges = {}, RdmaOptions options = {});
  Registrar(const Registrar&) = delete;
  Registrar& operator=(const Registrar&) = delete;
  ~Registrar();

  const MemoryRanges& memory_ranges() const { return memory_ranges_; }
  const RdmaOptions& options() const { return options_; }

  // The same for all ports of a device.
  absl::StatusOr<Nic*> NicOf(const RdmaPort& port);
  static const NicDomain& DomainOf(const Nic& nic);

  // These spans are about to move.
  Token Expect(Memory& memory, std::span<const Span> spans);
  // A link of this NIC is up, or waits for its lane. Only then are windows registered ahead for it.
  Token Use(Nic& nic);

  // Fails, with the reason, if all of this memory has to be staged.
  static absl::Status CheckReaches(const Nic& nic, Memory& memory);
  // The bytes lie within the memory ranges, or are a buffer of the library's. It fails, with the
  // reason, if they have to be staged.
  absl::StatusOr<std::vector<RegisteredBytes>> Reach(Nic& nic, Memory& memory,
                                                     std::span<std::byte> bytes);

 private:
  using Parts = std::shared_ptr<const std::vector<NicDomain::Part>>;

  struct Window;
  // One window's with one NIC.
  struct Registration {
    Window* window = nullptr;
    bool busy = false;           // A thread is making it.
    bool left_to_links = false;  // There was no room to make it ahead.
    bool reached = false;        // By a link, since it was made.
    Parts parts;
    uint64_t bytes = 0;  // What it counts against the budget.
  };
  // The windows of one Memory.
  struct Account {
    Memory* memory = nullptr;
    bool checked = false;  // As for NicDomain::Register.
    uint64_t budget = 0;
    uint64_t used = 0;
    std::map<std::byte*, Window> windows;  // By their end.
    std::list<Registration*> registered;   // The oldest first.
  };
  struct Window {
    Account* account = nullptr;
    std::span<std::byte> bytes;
    size_t expected = 0;
    std::map<const Nic*, Registration> registrations;
  };
  struct Expectation {
    Memory* memory;
    std::vector<std::span<std::byte>> ranges;
    std::vector<Window*> windows;  // Once there are any.
  };

  // It asks the driver about every allocation, so it waits for the first NIC.
  void PlanAccounts();
  Window* WindowAt(Memory& memory, std::byte* address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FindWindows(Expectation& expectation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void RegisterAhead(Nic& nic);
  // Returns false if it has to wait for room.
  bool TryAhead(Nic& nic, Window& window) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Parts RegisterNow(Nic& nic, Window& window) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes registrations away until the account uses at most `limit`. `urgently` also takes those
  // that are still expected, if no link has them now.
  std::vector<Parts> Evict(Account& account, uint64_t limit, bool urgently)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Lets go of the lock while it drops `evicted` and registers the window.
  Parts Make(Nic& nic, Window& window, std::vector<Parts> evicted)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Keep(Registration& registration, Parts parts) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<RegisteredBytes> ReachBuffer(Nic& nic, Memory& memory, std::span<std::byte> bytes);

  const MemoryRanges memory_ranges_;
  const RdmaOptions options_;
  std::once_flag planned_;
  absl::Mutex mutex_;
  std::map<ibv_context*, std::unique_ptr<Nic>> nics_ ABSL_GUARDED_BY(mutex_);
  std::map<Memory*, Account> accounts_ ABSL_GUARDED_BY(mutex_);
  std::list<Expectation> expectations_ ABSL_GUARDED_BY(mutex_);
  uint64_t releases_ ABSL_GUARDED_BY(mutex_) = 0;  // Counts the chances of new room.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_REGISTRAR_H_
