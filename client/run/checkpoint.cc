#include "client/run/checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/plan/coverage.h"
#include "client/plan/get_planner.h"
#include "client/plan/state_check.h"
#include "client/run/patches.h"
#include "client/run/region_digests.h"
#include "client/run/replacements.h"
#include "client/transfer/transfer.h"
#include "common/backoff.h"
#include "common/clock.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/parallel.h"
#include "common/status.h"

namespace ckptd::client {

namespace {

// Lets the caller cancel before any bytes move.
CancelCheck CancelCheckOf(const Progress& progress) {
  return [&progress] { return Consult(progress); };
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Find(std::shared_ptr<Context> context,
                                                             v1::FindRequest request) {
  request.set_run(context->url.run);
  v1::FindReply reply;
  RetryPolicy retries(context->options.timeout);
  const absl::Status found = retries.Call(context->servers, request, reply, {});
  if (absl::IsNotFound(found) && request.which_case() == v1::FindRequest::WHICH_NOT_SET) {
    context->lineage.FoundEmpty();
  }
  RETURN_IF_ERROR(found);
  return std::unique_ptr<Checkpoint>(new Checkpoint(std::move(context), retries.answerer(), reply));
}

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::FindLatestOnce(
    std::shared_ptr<Context> context, const Progress& progress) {
  v1::FindRequest request;
  request.set_run(context->url.run);
  v1::FindReply reply;
  ServerStub& stub = context->servers.Pick();
  RETURN_IF_ERROR(stub.Call(request, reply, CancelCheckOf(progress)));
  std::unique_ptr<Checkpoint> found(new Checkpoint(std::move(context), stub, reply));
  if (reply.checkpoint().only_archived()) return absl::NotFoundError("it is only in the archive");
  return found;
}

absl::StatusOr<std::shared_ptr<Session>> Checkpoint::Hold(const CancelCheck& cancel_check) {
  const absl::MutexLock lock(&session_mutex_);
  if (!session_->node_silent() && session_->Renew(cancel_check).ok() && session_->answering())
    return session_;
  if (!session_->clustered()) RETURN_IF_ERROR(session_->contact());
  v1::FindRequest request;
  request.set_run(context_->url.run);
  request.set_id(info_.summary().id());
  v1::FindReply reply;
  ServerStub& stub = context_->servers.Pick();
  const absl::Status found = stub.Call(request, reply, cancel_check);
  if (absl::IsNotFound(found)) {
    return Error(Code::kAborted, "step ", info_.summary().step(),
                 " was removed while this process had no hold on it");
  }
  RETURN_IF_ERROR(found);
  return session_ = std::make_shared<Session>(stub, reply.lease());
}

void Checkpoint::KeepHolding() {
  while (!closing_.WaitForNotificationWithTimeout(absl::Seconds(1))) {
    {
      const absl::MutexLock lock(&session_mutex_);
      if (!absl::IsUnavailable(session_->verdict()) && !session_->node_silent()) continue;
    }
    // Briefly, since operations wait for it.
    const absl::Time deadline = SteadyNow() + Session::kBriefCallLimit;
    const auto held = Hold([&] {
      return closing_.HasBeenNotified() || SteadyNow() > deadline ? absl::CancelledError()
                                                                  : absl::OkStatus();
    });
    if (absl::IsAborted(held.status())) return;
  }
}

absl::Status Checkpoint::WithRetries(RetryPolicy& retries, const Progress& progress,
                                     const std::function<absl::Status(Session&)>& work) {
  const CancelCheck cancel_check = CancelCheckOf(progress);
  while (true) {
    const absl::StatusOr<std::shared_ptr<Session>> session =
        Hold([&] { return retries.Check(cancel_check); });
    absl::Status status = session.ok() ? work(**session) : session.status();
    if (status.ok()) return status;
    if (absl::IsDataLoss(status)) return Assess(status, progress);
    // In a cluster, that one node has the session does not show that the bytes can be had.
    RETURN_IF_ERROR(session.ok() && !(*session)->clustered()
                        ? retries.After(status, **session, cancel_check)
                        : retries.After(status, cancel_check));
  }
}

absl::Status Checkpoint::Assess(const absl::Status& outcome, const Progress& progress) {
  const absl::StatusOr<std::shared_ptr<Session>> session = Hold(CancelCheckOf(progress));
  if (!session.ok()) return outcome;
  v1::AssessRequest request;
  request.set_session((*session)->id());
  request.set_whole(outcome.ok());
  v1::AssessReply reply;
  (*session)->Call(request, reply, CancelCheckOf(progress)).IgnoreError();
  if (outcome.ok() || reply.advice().empty()) return outcome;
  return Error(outcome.code(), outcome.message(), "; step ", info_.summary().step(),
               " is damaged, and ", reply.advice());
}

absl::Status Checkpoint::ReadManifest(v1::ReadManifestRequest request, const Progress& progress,
                                      ManifestIndex& shards) {
  RetryPolicy retries(context_->options.timeout);
  return WithRetries(retries, progress, [&](Session& session) {
    request.set_session(session.id());
    return shards.Read(request, [&](const auto& asked, auto& reply) {
      return session.Call(asked, reply, CancelCheckOf(progress));
    });
  });
}

absl::StatusOr<std::vector<std::string>> Checkpoint::ReadDigests(
    std::span<const ManifestIndex::Stored* const> shards, const Progress& progress) {
  std::vector<std::string> digests;
  while (digests.size() < shards.size()) {
    v1::ReadManifestRequest request;
    for (size_t at = digests.size(); at < std::min(shards.size(), digests.size() + kTensorsAtOnce);
         ++at)
      request.add_digests_of(shards[at]->number);
    v1::ReadManifestReply reply;
    RetryPolicy retries(context_->options.timeout);
    RETURN_IF_ERROR(WithRetries(retries, progress, [&](Session& session) {
      request.set_session(session.id());
      return session.Call(request, reply, CancelCheckOf(progress));
    }));
    if (reply.digests().empty()) return absl::InternalError("the server sent no digests");
    std::ranges::move(*reply.mutable_digests(), std::back_inserter(digests));
  }
  return digests;
}

absl::StatusOr<const ManifestIndex*> Checkpoint::Entries(const Progress& progress) {
  const absl::MutexLock lock(&mutex_);
  if (entries_ == nullptr) {
    v1::ReadManifestRequest request;
    request.set_entries_only(true);
    auto entries = std::make_unique<ManifestIndex>();
    RETURN_IF_ERROR(ReadManifest(std::move(request), progress, *entries));
    entries_ = std::move(entries);
  }
  return entries_.get();
}

absl::Status Checkpoint::BringBack(const RestorePlan& plan, const Progress& progress) {
  if (!info_.only_archived()) return absl::OkStatus();
  RetryPolicy retries(context_->options.timeout);
  return WithRetries(retries, progress, [&](Session& session) {
    return AwaitPacks(session, plan, progress, retries);
  });
}

// It takes as long as it takes, since the server gives up on an archive that sends nothing.
absl::Status Checkpoint::AwaitPacks(Session& session, const RestorePlan& plan,
                                    const Progress& progress, RetryPolicy& retries) {
  if (!session.only_archived()) return absl::OkStatus();
  std::set<uint32_t> packs;
  for (const ShardRead& read : plan.reads) {
    for (int layer = 0; layer < LayerCount(read.stored->shard); ++layer) {
      for (const v1::Extent& extent : LayerOf(read.stored->shard, layer).extents())
        packs.insert(extent.pack());
    }
  }
  v1::BringBackRequest request;
  request.set_session(session.id());
  request.mutable_packs()->Add(packs.begin(), packs.end());
  const CancelCheck cancel_check = CancelCheckOf(progress);
  Backoff pauses(
      {absl::Milliseconds(20), session.clustered() ? 2 * kCheckInterval : kCheckInterval});
  for (RetryPolicy patience(context_->options.timeout); true;) {
    v1::BringBackReply reply;
    absl::Status status = session.Call(request, reply, cancel_check);
    if (status.ok() && reply.bytes_left() == 0) return status;
    if (status.ok()) {
      patience.Progressed();
      retries.Progressed();
      RETURN_IF_ERROR(pauses.Pause(cancel_check));
    } else if (!session.Renew(cancel_check).ok() || !session.answering()) {
      return status;
    } else if (status = patience.After(status, cancel_check); !status.ok()) {
      return Final(status);
    }
  }
}

absl::Status Checkpoint::ReadShardsOf(const State& state, const Progress& progress,
                                      ManifestIndex& shards) {
  std::set<absl::string_view> names;
  for (const View& view : state) names.insert(view.shard->name());
  for (auto name = names.begin(); name != names.end();) {
    v1::ReadManifestRequest request;
    for (size_t page = 0; name != names.end() && page < kPageBytes / 4; ++name) {
      request.add_names(name->data(), name->size());
      page += name->size() + 1;
    }
    RETURN_IF_ERROR(ReadManifest(std::move(request), progress, shards));
  }
  return absl::OkStatus();
}

absl::StatusOr<RestorePlan> Checkpoint::Plan(const State& views, const RestoreOptions& options,
                                             ManifestIndex& shards, Report& report) {
  // Where most of the manifest is wanted anyway, one pass over it serves for the entries too.
  const v1::Summary& summary = info_.summary();
  const bool whole = 2 * views.size() >= summary.tensors() + summary.blobs();
  const ManifestIndex* entries = &shards;
  if (whole) {
    RETURN_IF_ERROR(ReadManifest({}, options.progress, shards));
  } else {
    ASSIGN_OR_RETURN(entries, Entries(options.progress));
  }
  RETURN_IF_ERROR(
      CheckStateMatches(views, *entries, context_->options.rank, options.strict, report));
  if (!whole) RETURN_IF_ERROR(ReadShardsOf(views, options.progress, shards));

  ASSIGN_OR_RETURN(RestorePlan plan,
                   PlanRestore(views, shards, report.missing, context_->memories));
  report.step = summary.step();
  report.id = summary.id();
  report.bytes = plan.tied_bytes;
  for (const ShardRead& read : plan.reads) report.bytes += read.from.bytes();
  return plan;
}

// NOLINTBEGIN(misc-no-recursion): one level deep, since the copies of overlapping views lie apart.
absl::Status Checkpoint::PatchBases(Memory& memory, std::span<const ShardRead* const> reads,
                                    const Progress& progress, Report& report) {
  Patches patches(memory);
  Replacements overlapping(memory, context_->memories);  // Shared bytes would be patched twice.
  ExpectedDigests expected;  // A part of a shard has none. Its base and its patches are checked.
  for (const ShardRead* read : reads) {
    const v1::Shard& shard = read->stored->shard;
    if (read->overlaps) {
      overlapping.Add(*read);
      continue;
    }
    patches.Add(*read, FirstDifferenceAfter(shard, shard.digest()));
    if (read->whole()) expected.Add(read, DigestFrom(ContentDigest(shard)));
  }
  RETURN_IF_ERROR(patches.ReadAndApply(*this, progress, report));
  RETURN_IF_ERROR(overlapping.Read(*this, 0, progress, report));
  RETURN_IF_ERROR(overlapping.Apply());
  return expected.Check(memory);
}

absl::Status Checkpoint::Fill(const RestorePlan& plan, const Progress& progress, Report& report) {
  const uint64_t total = std::exchange(report.bytes, 0);
  std::map<Memory*, std::vector<const ShardRead*>> with_chains;
  for (const ShardRead& read : plan.reads) {
    report.bytes += read.from.bytes();
    if (!IsItsBase(read.stored->shard)) with_chains[read.memory].push_back(&read);
  }
  RETURN_IF_ERROR(Move(v1::Request::GET, plan, progress, report));
  for (const auto& [memory, reads] : with_chains)
    RETURN_IF_ERROR(PatchBases(*memory, reads, progress, report));
  report.bytes = total;
  return absl::OkStatus();
}
// NOLINTEND(misc-no-recursion)

absl::StatusOr<Report> Checkpoint::Restore(const State& state, const RestoreOptions& options) {
  const absl::Time start = SteadyNow();
  const State views = ForRank(state, context_->options.rank);
  Report report;
  ManifestIndex shards;
  ASSIGN_OR_RETURN(const RestorePlan plan, Plan(views, options, shards, report));
  RETURN_IF_ERROR(BringBack(plan, options.progress));
  std::set<Memory*> memories;
  for (const ShardRead& read : plan.reads) memories.insert(read.memory);
  for (Memory* memory : memories) {
    RETURN_IF_ERROR(memory->AwaitStream(options.stream, context_->options.timeout));
  }
  const absl::Status moved = Fill(plan, options.progress, report);
  RETURN_IF_ERROR(options.scratch ? moved : Annotate(moved, "the state may be partly overwritten"));
  if (!options.peek) context_->lineage.Restored(report.step, report.id);
  report.duration = SteadyNow() - start;
  return report;
}

absl::StatusOr<Report> Checkpoint::Verify(const Progress& progress) {
  const absl::Time start = SteadyNow();
  ManifestIndex shards;
  RETURN_IF_ERROR(ReadManifest({}, progress, shards));
  const RestorePlan plan = PlanVerify(shards);
  Report report{.step = info_.summary().step(), .id = info_.summary().id()};
  for (const ShardRead& read : plan.reads) report.bytes += read.from.bytes();
  RETURN_IF_ERROR(Move(v1::Request::CHECK, plan, progress, report));
  if (info_.damaged()) RETURN_IF_ERROR(Assess(absl::OkStatus(), progress));
  report.bytes_sent = report.bytes_on_link = 0;
  report.duration = SteadyNow() - start;
  return report;
}

absl::Status Checkpoint::Move(v1::Request::Kind kind, const RestorePlan& plan,
                              const Progress& progress, Report& report) {
  Coverage coverage;
  const auto missing = [&](const ShardRead& read) {
    const bool read_apart = read.overlaps && !IsItsBase(read.stored->shard);
    return coverage.Missing(&read.to, read_apart ? 0 : read.from.bytes());
  };
  const auto move = [&](Transfer& transfer) {
    GetPlanner planner(
        kind, [&](Batch batch) { return transfer.Push(std::move(batch)); },
        transfer.pack_stripes());
    for (const ShardRead& read : plan.reads) {
      for (const Span& span : missing(read)) {
        RETURN_IF_ERROR(
            planner.Add(read.stored->shard, read.stored->number, read.from, read.memory, span));
      }
    }
    RETURN_IF_ERROR(planner.Flush());
    return transfer.Finish(report);
  };
  RETURN_IF_ERROR(Read(plan, progress, move, report, &coverage));
  return InParallel(plan.reads.size(), kTensorsAtOnce, [&](size_t begin, size_t end) {
    for (const ShardRead& read : std::span(plan.reads).subspan(begin, end - begin)) {
      if (missing(read).empty()) continue;
      return Error(Code::kInternal, "some bytes of ", NameOf(read.stored->shard),
                   " were never read");
    }
    return absl::OkStatus();
  });
}

absl::Status Checkpoint::Read(const RestorePlan& plan, const Progress& progress,
                              const std::function<absl::Status(Transfer&)>& work, Report& report,
                              Coverage* coverage) {
  RetryPolicy retries(context_->options.timeout);
  Transfer::Totals so_far{.coverage = coverage};
  RETURN_IF_ERROR(WithRetries(retries, progress, [&](Session& session) {
    RETURN_IF_ERROR(AwaitPacks(session, plan, progress, retries));
    ASSIGN_OR_RETURN(
        const std::unique_ptr<Transfer> transfer,
        Transfer::Create(*context_, session, plan.memory_ranges, report.bytes, progress));
    const uint64_t before = so_far.bytes;
    transfer->CarryOver(std::move(so_far));
    absl::Status moved = work(*transfer);
    so_far = transfer->Abandon();
    if (session.clustered() && so_far.bytes > before) retries.Progressed();
    return moved;
  }));
  if (!retries.note().empty()) report.fallbacks.push_back(retries.note());
  return absl::OkStatus();
}

}  // namespace ckptd::client
