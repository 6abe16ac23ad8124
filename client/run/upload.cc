#include "client/run/upload.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/control/retry_policy.h"
#include "client/plan/changed_blocks.h"
#include "client/run/declarer.h"
#include "client/run/measuring_planner.h"
#include "client/run/put_stream.h"
#include "common/digest.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<std::unique_ptr<Upload>> Upload::Prepare(Context& context, const Demand& demand,
                                                        const State& state, bool for_others) {
  std::unique_ptr<Upload> upload(new Upload(context, demand));
  const State& views = upload->views_ = ForRank(state, context.options.rank);
  std::future<absl::Status> checked =
      std::async(views.size() > kTensorsAtOnce ? std::launch::async : std::launch::deferred,
                 [&] { return CheckState(views, context.options.world_size == 1); });
  MemoryLocator locator(context.memories);
  for (const View& view : views) {
    if (view.of_rank && !for_others) {
      return Error(Code::kInvalidArgument, Quote(view.shard->name()), ": of_rank is for restores");
    }
    CaptureSource source{.region = view.Whole(), .must_copy = view.copy};
    const uint64_t blocks = BlockCount(source.region.pattern.bytes());
    ASSIGN_OR_RETURN(source.memory, locator.Locate(view, source.region));
    std::vector<Item>& items = upload->groups_[source.memory].items;
    if (items.empty() && upload->groups_.size() == 1) items.reserve(views.size());
    const uint64_t first = items.empty() ? 0 : items.back().end_block;
    items.push_back({&view, std::move(source), first, first + blocks});
  }
  RETURN_IF_ERROR(checked.get());
  return upload;
}

absl::Status Upload::StartHashing(void* stream) {
  for (auto& [memory, group] : groups_) {
    std::vector<Span> spans;
    for (const Item& item : group.items) {
      if (item.bytes() > 0) spans.push_back(Span::Whole(item.source.region));
    }
    ASSIGN_OR_RETURN(group.hashing, memory->StartHashing(std::move(spans), stream));
  }
  return absl::OkStatus();
}

absl::Status Upload::StartCopying(CaptureOptions options, bool direct, void* stream,
                                  std::shared_ptr<References> references) {
  const auto place_on = [&](Memory& gpu) {
    return direct && context_.peermem_need.Holds(gpu, context_.options.rdma.devices)
               ? CopyPlace::kGpuForPeermem
               : CopyPlace::kGpu;
  };
  std::vector<Item*> items;
  for (auto& [memory, group] : groups_) {
    for (Item& item : group.items) {
      if (item.bytes() > 0) items.push_back(&item);
    }
  }
  if (references != nullptr) {
    std::vector<Differ::Source> all;
    all.reserve(items.size());
    for (Item* item : items) all.emplace_back(item->view->shard.get(), &item->source);
    differ_.emplace(std::move(references), all, options, place_on);
    for (Item* item : items) item->compared = differ_->Find(item->source);
  }
  std::vector<CaptureSource*> sources;
  for (Item* item : items) {
    if (item->compared == nullptr) sources.push_back(&item->source);
  }
  return capture_.Start(sources, options, direct, place_on, context_.memories.host(), stream);
}

absl::Status Upload::MakeDifferences(const CancelCheck& cancel_check) {
  if (!differ_ || differences_made_) return differences_made_.value_or(absl::OkStatus());
  for (auto& [memory, group] : groups_) {
    std::span<const Digest> ready;
    while (ready.size() < group.items.back().end_block) {
      RETURN_IF_ERROR(cancel_check());
      ASSIGN_OR_RETURN(ready, group.hashing->Await(group.items.back().end_block, kCheckInterval));
    }
    for (const Item& item : group.items) {
      if (item.compared != nullptr)
        item.compared->draft.digests = ready.first(item.end_block).subspan(item.first_block);
    }
  }
  return differences_made_.emplace(differ_->Run(cancel_check));
}

void Upload::Saved() {
  if (differ_) differ_->Saved();
}

void Upload::AwaitHostDigests() {
  const auto host = groups_.find(&context_.memories.host());
  if (host == groups_.end()) return;
  const Group& group = host->second;
  group.hashing->Await(group.items.back().end_block, absl::InfiniteDuration()).IgnoreError();
}

MemoryRanges Upload::InPlace() const {
  MemoryRanges memory_ranges;
  for (const auto& [memory, group] : groups_) {
    for (const Item& item : group.items) {
      if (!item.copied()) memory_ranges.Add(memory, item.source.region);
    }
  }
  return memory_ranges;
}

MemoryRanges Upload::Copies() const {
  MemoryRanges memory_ranges = capture_.memory_ranges();
  if (late_) late_->AddTo(memory_ranges);
  if (differ_) differ_->AddTo(memory_ranges);
  return memory_ranges;
}

bool Upload::DoWithoutState() { return without_state_ = late_ && late_->has_all(); }

bool Upload::reads_in_place() const {
  return std::ranges::any_of(groups_, [](const auto& at) {
    return std::ranges::any_of(at.second.items,
                               [](const Item& item) { return item.bytes() > 0 && !item.copied(); });
  });
}

absl::Status Upload::AwaitCopies(const CancelCheck& cancel_check) {
  AwaitHostDigests();  // A GPU makes its digests before its copies.
  while (true) {
    ASSIGN_OR_RETURN(const bool made, capture_.Await(kCheckInterval));
    if (made) return absl::OkStatus();
    RETURN_IF_ERROR(cancel_check());
  }
}

std::vector<std::shared_ptr<const void>> Upload::TakeKeepAlives() {
  std::vector<std::shared_ptr<const void>> taken;
  for (View& view : views_) {
    if (view.keep_alive != nullptr) taken.push_back(std::move(view.keep_alive));
  }
  return taken;
}

// What is read in place and the copies each have a transfer of their own, so that no registration
// outlives the caller's memory.
class Upload::Sending {
 public:
  Sending(Upload& upload, Session& session, const Progress& progress, Report& report)
      : upload_(upload), session_(session), progress_(progress), report_(report) {}

  absl::Status Run(const std::function<void()>& captured) {
    const bool was_in_place = in_place_;
    RETURN_IF_ERROR(Open());
    RETURN_IF_ERROR(
        upload_.Declare(session_, cancel_check_, std::bind_front(&Sending::Put, this), report_));
    const uint64_t skipped = report_.bytes - std::min(report_.bytes, needed_);
    stream_->transfer().Skip(skipped);
    std::vector<Batch> late_copies;
    if (was_in_place) {
      RETURN_IF_ERROR(FinishInPlace());
      captured();
      if (upload_.late_) late_copies = upload_.late_->CopiesToSend(report_);
      if (!later_.empty() || !late_copies.empty()) {
        RETURN_IF_ERROR(Open());
        stream_->transfer().Skip(skipped + report_.bytes_sent);
      }
    } else if (upload_.without_state_) {
      std::optional<std::vector<Batch>> copies = upload_.late_->CopiesFor(numbers_, report_);
      if (!copies) return Final(absl::UnavailableError(kCannotStartOver));
      late_copies = *std::move(copies);
    }
    if (stream_) RETURN_IF_ERROR(FinishCopies(std::move(late_copies)));
    // The server checks each shard's ranges and digest before it commits.
    if (report_.bytes_sent == needed_) return absl::OkStatus();
    return Error(Code::kInternal, "the server asked for ", needed_, " bytes, and acknowledged ",
                 report_.bytes_sent);
  }

 private:
  absl::Status Open() {
    ASSIGN_OR_RETURN(std::unique_ptr<Transfer> transfer,
                     Transfer::Create(upload_.context_, session_,
                                      in_place_ ? upload_.InPlace() : upload_.Copies(),
                                      report_.bytes, progress_));
    stream_.emplace(std::move(transfer), upload_.context_.pace);
    return absl::OkStatus();
  }

  absl::Status Put(const Item& item, const v1::DeclareReply::Need& need) {
    const v1::Shard* shard = item.view->shard.get();
    if (need.layer() > 0) {
      if (need.layer() > 1 || item.difference() == nullptr)
        return absl::InternalError("the server names an undeclared difference");
      return PutCopy({shard, need.shard(), &upload_.context_.memories.host(),
                      Span::Whole(item.compared->stored), item.compared->stored_digests});
    }
    Ranges blocks = BlocksToSend(item.digests, need.stored_blocks());
    const CaptureSource& source = item.source;
    if (!item.copied() && !in_place_) {
      const Ranges& copied = upload_.put_in_place_[&item];
      if (!Without(blocks, copied).empty()) return Final(absl::UnavailableError(kCannotStartOver));
      if (!copied.empty()) numbers_[shard] = need.shard();
      blocks = copied;
    } else if (!item.copied() && upload_.late_) {
      upload_.put_in_place_[&item] = blocks;
    }
    const PutSource whole{shard, need.shard(), item.copied() ? source.copy_memory : source.memory,
                          Span::Whole(item.copied() ? source.copy : source.region), item.digests};
    for (const Range& run : blocks) {
      const PutSource part = whole.Blocks(run.begin, run.length());
      if (item.copied()) {
        RETURN_IF_ERROR(PutCopy(part));
        continue;
      }
      needed_ += part.span.length;
      if (in_place_) RETURN_IF_ERROR(planner_.Add(part));
    }
    return absl::OkStatus();
  }

  absl::Status PutCopy(const PutSource& source) {
    needed_ += source.span.length;
    if (source.memory->on_host()) report_.bytes_staged += source.span.length;
    if (!in_place_) return planner_.Add(source);
    later_.push_back(source);
    return absl::OkStatus();
  }

  absl::Status Emit(Batch batch) {
    return in_place_ && upload_.late_ ? upload_.late_->Add(std::move(batch), *stream_)
                                      : stream_->Push(std::move(batch));
  }

  absl::Status FinishInPlace() {
    RETURN_IF_ERROR(planner_.Flush());
    if (upload_.late_) RETURN_IF_ERROR(upload_.late_->PushOrCopy(*stream_));
    RETURN_IF_ERROR(stream_->transfer().Finish(report_));
    in_place_ = false;
    stream_.reset();
    RETURN_IF_ERROR(upload_.AwaitCopies(cancel_check_));
    session_.Progressed();
    return absl::OkStatus();
  }

  absl::Status FinishCopies(std::vector<Batch> late_copies) {
    for (Batch& batch : late_copies) RETURN_IF_ERROR(stream_->Push(std::move(batch)));
    for (const PutSource& source : later_) RETURN_IF_ERROR(planner_.Add(source));
    RETURN_IF_ERROR(planner_.Flush());
    return stream_->transfer().Finish(report_);
  }

  Upload& upload_;
  Session& session_;
  const Progress& progress_;
  Report& report_;
  bool in_place_ = upload_.reads_in_place() && !upload_.without_state_;
  std::optional<PutStream> stream_;
  MeasuringPlanner planner_{upload_.context_, session_, std::bind_front(&Sending::Emit, this)};
  const CancelCheck cancel_check_ = [this] {
    if (stream_) return stream_->transfer().Check();
    return progress_(0, report_.bytes) ? session_.Check() : absl::CancelledError("cancelled");
  };
  uint64_t needed_ = 0;
  std::vector<PutSource> later_;  // Copies that wait for the capture.
  LateCopier::Numbers numbers_;   // Of what only the late copies have.
};

absl::Status Upload::Send(Session& session, const Progress& progress,
                          const std::function<void()>& captured, Report& report) {
  for (const auto& [memory, group] : groups_) {
    for (const Item& item : group.items) {
      report.bytes += item.bytes();
      if (item.source.target == CopyTarget::kGpu) report.bytes_copied_on_gpu += item.bytes();
      if (item.source.target == CopyTarget::kHost) report.bytes_copied_to_host += item.bytes();
    }
  }
  if (differ_ && !differ_->note().empty()) report.fallbacks.push_back(differ_->note());
  if (!without_state_ && capture_.late_budgets() && reads_in_place())
    late_.emplace(context_, *capture_.late_budgets(), demand_);
  if (!without_state_) put_in_place_.clear();
  return Sending(*this, session, progress, report).Run(captured);
}

absl::Status Upload::Declare(Session& session, const CancelCheck& cancel_check, const Put& put,
                             Report& report) {
  std::vector<const Item*> declared;
  const auto on_reply = [&](const v1::DeclareReply& reply) {
    for (const uint32_t index : reply.differing())
      report.differing.push_back(declared[index]->view->shard->name());
    for (const v1::DeclareReply::Need& need : reply.needed())
      RETURN_IF_ERROR(put(*declared[need.index()], need));
    return absl::OkStatus();
  };
  Declarer declarer(session, context_.options.world_size, cancel_check, on_reply);
  for (auto& [memory, group] : groups_) {
    std::span<const Digest> ready;
    for (auto item = group.items.begin(); item != group.items.end();) {
      RETURN_IF_ERROR(cancel_check());
      const size_t before = ready.size();
      const absl::Duration limit = declarer.busy() ? absl::ZeroDuration() : kCheckInterval;
      ASSIGN_OR_RETURN(ready, group.hashing->Await(item->end_block, limit));
      if (ready.size() > before) session.Progressed();
      for (; item != group.items.end() && item->end_block <= ready.size() && !declarer.full();
           ++item) {
        item->digests = ready.subspan(item->first_block, item->end_block - item->first_block);
        declared.push_back(&*item);
        const Digest digest = ShardDigest(item->digests);
        declarer.Add(*item->view->shard, item->view->may_differ, item->difference())
            .set_digest(&digest, sizeof(digest));
      }
      RETURN_IF_ERROR(declarer.Send());
    }
  }
  return declarer.Finish();
}

}  // namespace ckptd::client
