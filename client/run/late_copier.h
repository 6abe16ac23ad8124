// Capturing a state that did not fit a copy at the call.
//
// Its batches are sent in place, from the first on. From the last back, others are copied as they
// would cross the link: to spare GPU memory, and to pinned host memory if the job would otherwise
// have to wait for the store. Those are sent once the state is captured.
#ifndef CKPTD_CLIENT_RUN_LATE_COPIER_H_
#define CKPTD_CLIENT_RUN_LATE_COPIER_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "client/control/context.h"
#include "client/memory/memory_ranges.h"
#include "client/plan/batch.h"
#include "client/plan/report.h"
#include "client/run/capture.h"
#include "client/run/demand.h"
#include "client/run/put_stream.h"

namespace ckptd::client {

// For one thread. Nothing of it is in flight on a GPU once it is destroyed.
class LateCopier {
 public:
  // What a later session calls each shard that it needs.
  using Numbers = absl::flat_hash_map<const v1::Shard*, uint64_t>;

  LateCopier(Context& context, LateBudgets budgets, const Demand& demand);

  // It may push some of those that it has, without waiting.
  absl::Status Add(Batch batch, PutStream& stream);
  // After the last. Returns once each batch is pushed or copied.
  absl::Status PushOrCopy(PutStream& stream);

  // Whether even the batches that were pushed have a copy.
  bool has_all() const { return copied_ == entries_.size(); }
  // The copies that have not been pushed. Adds them to the report.
  std::vector<Batch> CopiesToSend(Report& report) const;
  // The copies for a save that starts over. Nothing, if it needs a shard that has none.
  std::optional<std::vector<Batch>> CopiesFor(const Numbers& numbers, Report& report) const;
  // Adds the memory that the copies are in.
  void AddTo(MemoryRanges& memory_ranges) const;

 private:
  struct Room {
    Memory* memory;
    Region region;
    uint64_t used = 0;
    std::shared_ptr<std::byte> owner{};
  };
  struct Entry {
    Batch batch;
    uint64_t size;  // Of its copy.
    bool pushed = false;
    const Room* room = nullptr;  // Set once it is to be copied.
    uint64_t offset = 0;
  };

  // Returns false if it does not fit.
  bool Place(Entry& entry, Room& room);
  void TakeGpuRoom();
  bool HostCopyPays(const PutStream& stream) const;
  void BeginHostCopy();
  // Places batches in as many chunks as are pinned by now.
  void TakeHostRoom();
  absl::Status Feed(PutStream& stream);
  absl::Status CopyNext();
  static Batch CopyOf(const Entry& entry, const Numbers* numbers, Report& report);

  Context& context_;
  const LateBudgets budgets_;
  const Demand& demand_;
  size_t host_chunks_;  // That it may use.
  std::deque<Entry> entries_;
  size_t next_push_ = 0;
  uint64_t undecided_bytes_ = 0;  // Of the batches that are neither pushed nor placed,
  uint64_t undecided_size_ = 0;   // and what their copies would take.
  size_t copied_ = 0;

  bool host_begun_ = false;
  bool pushed_too_ = false;  // They get a copy as well, so that the save can start over.
  size_t host_end_ = 0;      // The entries before this may yet be placed on the host.
  size_t chunks_taken_ = 0;

  std::deque<Room> rooms_;
  std::deque<const Entry*> to_copy_;
  std::deque<MemoryMap::BorrowedQueue> copying_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_LATE_COPIER_H_
