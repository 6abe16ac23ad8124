#include "server/data/scrubber.h"

#include <algorithm>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/clock.h"
#include "common/layout/chains.h"
#include "common/layout/extents.h"
#include "common/layout/shard.h"
#include "common/layout/slot_layout.h"
#include "common/log.h"
#include "common/text.h"
#include "server/data/slot_job.h"

namespace ckptd::server {
namespace {

// A server that is often restarted would otherwise never begin a round.
constexpr absl::Duration kFirstRoundAfter = absl::Minutes(10);
// Extents that are known to be good in this round. Past this many, shared ones are read again.
constexpr size_t kMaxRemembered = 1 << 20;

}  // namespace

class Scrubber::Round {
 public:
  explicit Round(Scrubber& scrubber) : scrubber_(scrubber) {}

  // Fails if it cannot begin.
  absl::Status Run() {
    std::vector<v1::Summary> all;
    v1::ListRequest request;
    request.set_under(true);
    for (bool more = true; more;) {
      v1::ListReply page;
      RETURN_IF_ERROR(
          scrubber_.catalog_.List(request, [](const std::string&) { return true; }, page));
      for (const v1::Checkpoint& one : page.checkpoints()) {
        *request.mutable_after() = one.summary();
        if (one.damage().empty()) all.push_back(one.summary());
      }
      more = page.more();
    }
    // From anywhere, so that restarts do not keep it from the end.
    const size_t first = all.size() * Id::Random().bytes[0] / 256;
    for (size_t at = 0; at < all.size(); ++at) {
      if (scrubber_.stop_.HasBeenNotified()) return absl::OkStatus();
      Scrub(all[(first + at) % all.size()]);
    }
    scrubber_.events_.ScrubRoundEnded();
    Log(Level::kInfo, "scrubbed ", all.size(), " checkpoints, reading ", FormatBytes(bytes_), "; ",
        damaged_checkpoints_, " are damaged");
    return absl::OkStatus();
  }

 private:
  using PackRange =
      std::tuple<std::string, uint64_t, uint64_t>;  // A pack's id, an offset, a length.

  void Scrub(const v1::Summary& checkpoint) {
    checkpoint_ = checkpoint;
    const absl::Status walked = Walk();
    reader_.reset();
    ClearBatch();
    const std::set<std::string> damaged = std::exchange(damaged_, {});
    const bool put_off =
        absl::IsNotFound(walked) || absl::IsCancelled(walked) || absl::IsUnavailable(walked);
    if (damaged.empty() && walked.ok()) return scrubber_.catalog_.NoteScrubbed(checkpoint, true);
    if (damaged.empty() && put_off) return;
    ++damaged_checkpoints_;
    scrubber_.events_.Failed(Events::Stage::kScrub, Code::kDataLoss);
    scrubber_.catalog_.NoteScrubbed(checkpoint, false);
    const std::vector<std::string> names(damaged.begin(), damaged.end());
    Log(Level::kError, checkpoint.run(), "@", checkpoint.step(), " is damaged: ",
        names.empty() ? std::string(walked.message())
                      : ListSome(names, names.size()) + ": " + cause_);
  }

  absl::Status Walk() {
    ASSIGN_OR_RETURN(reader_, scrubber_.catalog_.Peek(checkpoint_));
    const v1::Root& root = reader_->manifest().root();
    uint64_t number = 0;
    for (const v1::PartRef& part : root.parts()) {
      for (const uint64_t end = number + part.shards(); number < end; ++number) {
        ASSIGN_OR_RETURN(const std::shared_ptr<const v1::Shard> shard, reader_->ShardAt(number));
        for (int layer = 0; layer < LayerCount(*shard); ++layer) {
          RETURN_IF_ERROR(CheckDigests(LayerOf(*shard, layer)));
          RETURN_IF_ERROR(Add(LayerOf(*shard, layer), LayerNumber(number, layer)));
        }
      }
      RETURN_IF_ERROR(Throttle(part.length()));
    }
    return Flush();
  }

  // Each manifest has its own copy of them, even of bytes that it shares.
  absl::Status CheckDigests(const v1::Shard& shard) {
    const auto digests = reader_->manifest().ReadShardDigests(shard.first_block(),
                                                              ShardBytes(shard), shard.digest());
    if (!absl::IsDataLoss(digests.status())) RETURN_IF_ERROR(digests.status());
    if (!digests.ok()) Note(shard, std::string(digests.status().message()));
    bytes_owed_ += BlockCount(ShardBytes(shard)) * sizeof(Digest);
    return absl::OkStatus();
  }

  absl::Status Add(const v1::Shard& shard, uint64_t number) {
    const v1::Root& root = reader_->manifest().root();
    for (const PackRead& read : ReadsOf(shard, kWholeShard, kMiB)) {
      if (std::cmp_greater_equal(read.pack, root.packs_size())) {
        return Error(Code::kDataLoss, "the manifest lists no pack ", read.pack);
      }
      PackRange range(root.packs(static_cast<int>(read.pack)).id(), read.stored.begin,
                      read.stored.length());
      if (reader_->IsElsewhere(read.pack) || good_.contains(range)) continue;
      while (ranges_.size() == kMaxPiecesPerSlot || !layout_.Add(read)) {
        RETURN_IF_ERROR(Flush());
      }
      v1::Piece& piece = *request_.add_pieces();
      piece.set_shard(number);
      piece.set_offset(read.bytes.begin);
      piece.set_length(read.bytes.length());
      ranges_.push_back(std::move(range));
    }
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (ranges_.empty()) return absl::OkStatus();
    request_.set_kind(v1::Request::CHECK);
    const std::unique_ptr<SlotJob> job = NewGetJob(reader_, request_, scrubber_.slot_.bytes());
    Answer answer;
    RETURN_IF_ERROR(RunToEnd(*job, answer));
    for (const uint32_t piece : answer.reply.bad_pieces()) {
      ASSIGN_OR_RETURN(const auto shard,
                       reader_->ShardAt(request_.pieces(static_cast<int>(piece)).shard()));
      Note(*shard, answer.reply.cause());
      ranges_[piece] = {};
    }
    if (good_.size() > kMaxRemembered) good_.clear();
    good_.insert(ranges_.begin(), ranges_.end());
    for (const ReadLayout::Read& read : layout_.reads()) bytes_owed_ += read.length;
    ClearBatch();
    return Throttle(0);
  }

  void ClearBatch() {
    request_.Clear();
    ranges_.clear();
    layout_ = {};
  }

  void Note(const v1::Shard& shard, const std::string& cause) {
    if (damaged_.empty()) cause_ = cause;
    damaged_.insert(NameOf(shard));
  }

  // Waits until the rate allows what has been read. Time that was lost is not made up for.
  absl::Status Throttle(uint64_t more) {
    const uint64_t bytes = std::exchange(bytes_owed_, 0) + more;
    bytes_ += bytes;
    scrubber_.events_.Scrubbed(bytes);
    throttled_until_ =
        std::max(SteadyNow(),
                 throttled_until_ + absl::Seconds(1) * bytes / scrubber_.options_.bytes_per_second);
    do {
      if (!scrubber_.catalog_.Has(checkpoint_)) return absl::NotFoundError("it was removed");
      if (scrubber_.stop_.WaitForNotificationWithTimeout(
              std::min(throttled_until_ - SteadyNow(), absl::Milliseconds(100)))) {
        return absl::CancelledError("stopping");
      }
    } while (SteadyNow() < throttled_until_);
    return absl::OkStatus();
  }

  Scrubber& scrubber_;
  absl::flat_hash_set<PackRange> good_;
  absl::Time throttled_until_ = SteadyNow();
  uint64_t bytes_owed_ = 0;
  uint64_t bytes_ = 0;
  uint64_t damaged_checkpoints_ = 0;

  // Of the checkpoint at hand.
  v1::Summary checkpoint_;
  std::shared_ptr<CheckpointReader> reader_;
  std::set<std::string> damaged_;
  std::string cause_;

  // Of the batch at hand.
  v1::Request request_;
  ReadLayout layout_;
  std::vector<PackRange> ranges_;
};

absl::StatusOr<std::unique_ptr<Scrubber>> Scrubber::Start(Catalog& catalog, const Options& options,
                                                          Events& events) {
  ASSIGN_OR_RETURN(Pages slot, Pages::Allocate(kSlotBytes));
  return std::unique_ptr<Scrubber>(new Scrubber(catalog, options, events, std::move(slot)));
}

Scrubber::Scrubber(Catalog& catalog, const Options& options, Events& events, Pages slot)
    : catalog_(catalog), options_(options), events_(events), slot_(std::move(slot)) {
  if (options_.bytes_per_second > 0) thread_ = std::jthread([this] { Run(); });
}

void Scrubber::Run() {
  absl::Time next = SteadyNow() + std::min(options_.interval, kFirstRoundAfter);
  while (!stop_.WaitForNotificationWithTimeout(next - SteadyNow())) {
    next = SteadyNow() + options_.interval;
    if (const absl::Status begun = Round(*this).Run(); !begun.ok()) {
      Log(Level::kWarning, "the scrubber will try again: ", begun.message());
      next = std::min(next, SteadyNow() + kFirstRoundAfter);
    }
  }
}

}  // namespace ckptd::server
