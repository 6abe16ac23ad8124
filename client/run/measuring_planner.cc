#include "client/run/measuring_planner.h"

#include <algorithm>
#include <utility>

#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// The links wait for the first lot, which on the host takes a core's time.
constexpr uint64_t kHostBlocksAtOnce = 128;

}  // namespace

// Each link has one of the server's cores, which decodes what it checks. On the host, one of the
// client's encodes it too, and a single core measures for all links. These rates are below what
// such cores reach, so a save that the codec holds back passes them.
bool CompressionPays(bool on_host, bool store_in_memory, const Pace& pace) {
  if (!on_host) return pace.bytes_on_each_link < 3e9;
  return !store_in_memory && pace.bytes_on_each_link < 1e9 && pace.bytes_on_links < 2.5e9;
}

MeasuringPlanner::MeasuringPlanner(Context& context, const Session& session, Emit emit)
    : context_(context),
      store_in_memory_(std::ranges::any_of(session.endpoints(), &v1::Endpoint::in_memory)),
      planner_(std::move(emit)) {}

bool MeasuringPlanner::Compresses(const Memory& memory) const {
  const Compression wanted = context_.options.compression;
  if (wanted != Compression::kAuto) return wanted == Compression::kOn;
  return CompressionPays(memory.on_host(), store_in_memory_, context_.pace);
}

absl::Status MeasuringPlanner::Add(const PutSource& source) {
  const Span& whole = source.span;
  if (whole.length < kShortestEncoded || whole.length > kMaxEncodedShardBytes ||
      !whole.region->pattern.dense()) {
    return planner_.Add(source);
  }
  const uint64_t most = source.memory->on_host() ? kHostBlocksAtOnce : kMaxMeasuredBlocks;
  if (!waiting_.empty() && waiting_[0].memory != source.memory) RETURN_IF_ERROR(Measure());
  for (uint64_t block = 0; block < source.digests.size();) {
    const uint64_t count = std::min(source.digests.size() - block, most - waiting_blocks_);
    const PutSource part = source.Blocks(block, count);
    block += count;
    if (!Compresses(*source.memory)) {
      RETURN_IF_ERROR(planner_.Add(part));
      continue;
    }
    waiting_.push_back(part);
    waiting_blocks_ += count;
    if (waiting_blocks_ == most) RETURN_IF_ERROR(Measure());
  }
  return absl::OkStatus();
}

absl::Status MeasuringPlanner::Measure() {
  if (waiting_.empty()) return absl::OkStatus();
  std::vector<Span> spans;
  spans.reserve(waiting_.size());
  for (const PutSource& source : waiting_) spans.push_back(source.span);
  ASSIGN_OR_RETURN(MemoryMap::BorrowedQueue queue, context_.memories.Borrow(*waiting_[0].memory));
  ASSIGN_OR_RETURN(const std::vector<BlockForm> forms, queue->Measure(spans));
  queue.reset();
  std::span<const BlockForm> left = forms;
  for (const PutSource& source : waiting_) {
    RETURN_IF_ERROR(planner_.Add(source, left.first(source.digests.size())));
    left = left.subspan(source.digests.size());
  }
  waiting_.clear();
  waiting_blocks_ = 0;
  return absl::OkStatus();
}

absl::Status MeasuringPlanner::Flush() {
  RETURN_IF_ERROR(Measure());
  return planner_.Flush();
}

}  // namespace ckptd::client
