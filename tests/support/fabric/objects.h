// What the fake fabric's two halves share. One lock guards all of it.
#ifndef CKPTD_TESTS_SUPPORT_FABRIC_OBJECTS_H_
#define CKPTD_TESTS_SUPPORT_FABRIC_OBJECTS_H_

#include <infiniband/sa.h>
#include <rdma/rdma_cma.h>
#include <sys/eventfd.h>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "common/fd.h"
#include "tests/support/fabric/fake_fabric.h"

namespace ckptd::test {

namespace fabric {

// Its descriptor is readable while it has items.
template <typename Item>
struct Mailbox {
  void Push(Item item) {
    items.push_back(std::move(item));
    eventfd_write(fd.get(), 1);
  }
  std::optional<Item> Pop() {
    eventfd_t one = 0;
    if (eventfd_read(fd.get(), &one) != 0) return std::nullopt;
    std::optional<Item> item = std::move(items.front());
    items.pop_front();
    return item;
  }

  Fd fd{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE)};
  std::deque<Item> items;
};

struct Device : ibv_context {
  FakeNic nic;
  ibv_device description{};
  bool gone = false;
  Mailbox<ibv_event_type> events;
};

struct CompletionChannel : ibv_comp_channel {
  Mailbox<ibv_cq*> events;
};

struct CompletionQueue : ibv_cq {
  std::deque<ibv_wc> completions;
  bool armed = false;
};

struct Id;
struct Pair : ibv_qp {
  Id* id = nullptr;
  std::deque<std::pair<uint64_t, ibv_sge>> receives;
  bool failed = false;
};

struct Id : rdma_cm_id {
  Device* device = nullptr;
  Id* peer = nullptr;
  bool listening = false;
  bool connected = false;
  uint8_t tos = 0;
  ibv_sa_path_rec path{};
};

struct Region : ibv_mr {
  uint64_t iova = 0;
  unsigned access = 0;
};

struct State {
  std::mutex mutex;
  FabricSettings settings;
  FabricCounts counts;
  std::list<Device> devices;  // None is ever freed.
  std::set<Id*> ids;
  std::map<uint32_t, Region> regions;  // By key.
  uint32_t next_key = 1;
  uint16_t next_port = 1024;
  absl::Time wire_free = absl::InfinitePast();
};
State& TheState();

// These two need the lock.
bool Reaches(const Device& from, const Device& to);
void TellRemoval(const Device& device);

void SetUpVerbs(Device& device);
void ReplaceVerbs();
void ReplaceCm();

}  // namespace fabric

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FABRIC_OBJECTS_H_
