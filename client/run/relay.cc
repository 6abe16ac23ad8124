#include "client/run/relay.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "client/plan/changed_blocks.h"
#include "client/plan/coverage.h"
#include "client/plan/get_planner.h"
#include "client/run/declarer.h"
#include "client/transfer/transfer.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/pages.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

// Enough to keep the slots of eight links busy on each side.
constexpr size_t kRelayBuffers = 64;
// One thread serves both transfers, so it waits only this long for either.
constexpr absl::Duration kRelayTurn = absl::Microseconds(250);

// A shard that the destination has asked for.
struct NeededShard {
  const ManifestIndex::Stored* stored;
  uint64_t number;            // What the destination calls it.
  Region whole;               // It has no memory, and stands for the shard in a Coverage.
  std::string stored_blocks;  // As in the Need.
  Ranges to_send = {{0, whole.pattern.run}};
};

// Returns them in the order in which they lie in the source.
absl::StatusOr<std::vector<NeededShard>> DeclareStored(std::span<const ManifestIndex::Stored> all,
                                                       Session& session,
                                                       const CancelCheck& cancel_check) {
  std::vector<NeededShard> needed;
  Declarer declarer(session, 1, cancel_check, [&](const v1::DeclareReply& reply) {
    for (const v1::DeclareReply::Need& need : reply.needed()) {
      if (std::cmp_greater_equal(need.layer(), LayerCount(all[need.index()].shard)))
        return absl::InternalError("the server names an undeclared difference");
      const ManifestIndex::Stored& stored = all[need.index()].Layer(static_cast<int>(need.layer()));
      needed.push_back({&stored,
                        need.shard(),
                        {.pattern = {.run = ShardBytes(stored.shard)}},
                        need.stored_blocks()});
    }
    return absl::OkStatus();
  });
  for (const ManifestIndex::Stored& stored : all) {
    declarer.Add(stored.shard, false);
    if (declarer.full()) RETURN_IF_ERROR(declarer.Send());
  }
  RETURN_IF_ERROR(declarer.Finish());
  std::ranges::sort(needed, {},
                    [](const NeededShard& one) { return one.stored->shard.first_block(); });
  return needed;
}

absl::Status LeaveOutStoredBlocks(Checkpoint& source, std::span<NeededShard> needed,
                                  const Progress& progress) {
  std::vector<const ManifestIndex::Stored*> partly_there;
  for (const NeededShard& shard : needed) {
    if (!shard.stored_blocks.empty()) partly_there.push_back(shard.stored);
  }
  ASSIGN_OR_RETURN(const auto digests, source.ReadDigests(partly_there, progress));
  for (auto next = digests.begin(); NeededShard & shard : needed) {
    if (shard.stored_blocks.empty()) continue;
    shard.to_send =
        BytesToSend(*next++, std::exchange(shard.stored_blocks, {}), shard.whole.pattern.run);
  }
  return absl::OkStatus();
}

// Each get lands in a buffer of its own, laid out as a put's slot is, and then becomes that put.
// Encoded blocks stay so.
class Pipeline {
 public:
  Pipeline(std::span<const NeededShard> needed, std::span<std::byte> memory, Memory& host)
      : needed_(needed), host_(host) {
    for (const NeededShard& shard : needed) {
      by_source_number_[shard.stored->number] = &shard;
      for (const Range& there : Without({{0, shard.whole.pattern.run}}, shard.to_send)) {
        const Span span{&shard.whole, there.begin, there.length()};
        landed_.Add({&span, 1});
      }
    }
    for (size_t index = 0; index < kRelayBuffers; ++index) {
      buffers_.push_back({&memory[index * kSlotBytes], {.run = kSlotBytes}});
    }
    for (const Region& buffer : buffers_) free_.push_back(&buffer);
  }

  void PutTo(Transfer& puts) {
    puts_ = &puts;
    puts.OnDone([this](const Batch& put) { free_.push_back(put.spans[0].region); });
  }

  // It may be repeated, with another transfer, and then gets only what has not landed yet.
  absl::Status Get(Transfer& gets, Report& report) {
    free_.insert(free_.end(), getting_.begin(), getting_.end());
    getting_.clear();
    gets.OnDone([this](const Batch& get) { Landed(get); });
    GetPlanner planner(
        v1::Request::GET, [&](Batch get) { return Start(gets, std::move(get)); },
        gets.pack_stripes());
    for (const NeededShard& shard : needed_) {
      const Pattern& all = shard.whole.pattern;
      for (const Span& span : landed_.Missing(&shard.whole, all.run)) {
        RETURN_IF_ERROR(planner.Add(shard.stored->shard, shard.stored->number, all, &host_, span));
      }
    }
    RETURN_IF_ERROR(planner.Flush());
    while (!getting_.empty()) RETURN_IF_ERROR(Turn(gets));
    return gets.Finish(report);
  }

  // Sends what has landed. Returns whether the destination is well.
  bool Put() {
    for (; failure_.ok() && !ready_.empty(); ready_.pop_front()) {
      failure_ = puts_->Push(std::move(ready_.front()));
    }
    if (failure_.ok()) failure_ = puts_->Check();
    return failure_.ok();
  }
  const absl::Status& put_failure() const { return failure_; }

 private:
  absl::Status Turn(Transfer& gets) {
    RETURN_IF_ERROR(gets.Check(kRelayTurn));
    return Put() ? absl::OkStatus() : absl::CancelledError();
  }

  absl::Status Start(Transfer& gets, Batch get) {
    while (free_.empty()) RETURN_IF_ERROR(Turn(gets));
    const Region* buffer = getting_.emplace_back(free_.back());
    free_.pop_back();
    const std::vector<uint64_t> offsets = OffsetsInPut(get.request);
    for (int index = 0; index < get.request.pieces_size(); ++index)
      get.spans[index] = {buffer, offsets[index], LinkBytes(get.request.pieces(index))};
    get.as_stored = true;
    return gets.Push(std::move(get));
  }

  void Landed(const Batch& get) {
    std::erase(getting_, get.spans[0].region);
    Batch& put = ready_.emplace_back(Batch{.as_stored = true});
    for (int index = 0; index < get.request.pieces_size(); ++index) {
      v1::Piece piece = get.request.pieces(index);
      const NeededShard& shard = *by_source_number_.at(piece.shard());
      const Span part{&shard.whole, piece.offset(), piece.length()};
      landed_.Add({&part, 1});
      piece.set_shard(shard.number);
      Append(put, std::move(piece), shard.stored->shard, &host_, get.spans[index]);
    }
    put.request.set_kind(v1::Request::PUT);
    put.request.set_digests(get.reply.digests());
  }

  const std::span<const NeededShard> needed_;
  Memory& host_;
  Transfer* puts_ = nullptr;
  absl::flat_hash_map<uint64_t, const NeededShard*> by_source_number_;
  std::vector<Region> buffers_;
  std::vector<const Region*> free_;
  std::vector<const Region*> getting_;
  std::deque<Batch> ready_;
  Coverage landed_;
  absl::Status failure_;
};

}  // namespace

absl::Status Relay::Send(Session& session, const Progress& progress,
                         const std::function<void()>& /*captured*/, Report& report) {
  report.bytes = source_.info().summary().bytes();
  ASSIGN_OR_RETURN(std::vector<NeededShard> needed,
                   DeclareStored(shards_.all(), session, [&] { return Consult(progress); }));
  const absl::Status compared = LeaveOutStoredBlocks(source_, needed, progress);
  source_failed_ = !compared.ok();
  if (source_failed_) return Final(Annotate(compared, "reading the source"));
  uint64_t bytes = 0;
  for (const NeededShard& shard : needed) {
    for (const Range& run : shard.to_send) bytes += run.length();
  }

  ASSIGN_OR_RETURN(const Pages pages, Pages::Allocate(kRelayBuffers * kSlotBytes));
  Memory& host = destination_.memories.host();
  MemoryRanges ranges{.by_memory = {{&host, {pages.bytes()}}}};
  // The transfers end first, since their batches point into it.
  Pipeline pipeline(needed, pages.bytes(), host);
  ASSIGN_OR_RETURN(const std::unique_ptr<Transfer> puts,
                   Transfer::Create(destination_, session, ranges, report.bytes, progress));
  puts->Skip(report.bytes - std::min(report.bytes, bytes));
  pipeline.PutTo(*puts);
  ranges.written = true;
  RestorePlan everything = PlanVerify(shards_);
  everything.memory_ranges = ranges;
  Report read;
  const absl::Status got = source_.Read(
      everything, [&](uint64_t /*done*/, uint64_t /*total*/) { return pipeline.Put(); },
      [&](Transfer& gets) { return pipeline.Get(gets, read); }, read);
  if (!pipeline.Put()) return pipeline.put_failure();
  source_failed_ = !got.ok();
  // It has had its own retries.
  if (source_failed_) return Final(Annotate(got, "reading the source"));
  RETURN_IF_ERROR(puts->Finish(report));
  AddNew(report.fallbacks, read.fallbacks);
  if (report.bytes_sent == bytes) return absl::OkStatus();
  return Error(Code::kInternal, "the server asked for ", bytes, " bytes, and acknowledged ",
               report.bytes_sent);
}

}  // namespace ckptd::client
