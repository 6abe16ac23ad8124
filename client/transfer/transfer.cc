#include "client/transfer/transfer.h"

#include <algorithm>
#include <random>
#include <tuple>

#include "client/control/retry_policy.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/layout/shard.h"

namespace ckptd::client {
namespace {

// No more than a transfer takes without waiting.
constexpr size_t kMaxJobs = BatchQueue::kMaxWaiting;
constexpr char kNoTransport[] = "none";

std::set<std::string> NodesOf(const v1::Placement::Stripe& stripe) {
  return {stripe.nodes().begin(), stripe.nodes().end()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transfer>> Transfer::Create(Context& context, Session& session,
                                                           MemoryRanges memory_ranges,
                                                           uint64_t total, Progress progress) {
  std::unique_ptr<Transfer> spread(
      new Transfer(context, session, std::move(memory_ranges), total, std::move(progress)));
  ASSIGN_OR_RETURN(spread->placement_, spread->Locate());
  context.servers.ExpectCluster(spread->placement_.cluster());
  std::mt19937_64 random(RandomSeed());
  for (const v1::Placement::Stripe& stripe : spread->placement_.stripes()) {
    for (const std::string& address : stripe.nodes()) spread->nodes_[address];
    if (!spread->saving()) continue;
    spread->turns_.push_back(std::uniform_real_distribution()(random) / stripe.weight());
  }
  return spread;
}

absl::StatusOr<v1::Placement> Transfer::Locate() {
  v1::LocateRequest request;
  request.set_session(session_.id());
  v1::Placement placement;
  RETURN_IF_ERROR(
      session_.Call(request, placement, [this] { return ReportProgress(totals_.bytes); }));
  const auto& stripes = placement.stripes();
  const bool sound = placement.attach().has_rank()
                         ? !stripes.empty() && std::ranges::all_of(stripes,
                                                                   [](const auto& one) {
                                                                     return one.weight() > 0 &&
                                                                            !one.nodes().empty();
                                                                   })
                         : std::ranges::all_of(placement.pack_stripes(), [&](uint32_t stripe) {
                             return std::cmp_less(stripe, stripes.size());
                           });
  if (!sound) return absl::InternalError("the server sent a malformed placement");
  return placement;
}

std::vector<uint32_t> Transfer::pack_stripes() const {
  return {placement_.pack_stripes().begin(), placement_.pack_stripes().end()};
}

uint32_t Transfer::NextStripe() {
  // Many ranks keep the nodes busy between them, and each then stays long enough to use its lane.
  const size_t run = std::clamp<size_t>(context_.options.world_size / turns_.size(), 1, 64);
  if (pushed_ % run == 0) {
    stripe_ = std::ranges::min_element(turns_) - turns_.begin();
    turns_[stripe_] += 1 / placement_.stripes(static_cast<int>(stripe_)).weight();
  }
  return stripe_;
}

absl::Status Transfer::Push(Batch batch) {
  RETURN_IF_ERROR(Check());
  while (jobs_.size() >= kMaxJobs) RETURN_IF_ERROR(Advance(kCheckInterval));
  if (saving()) batch.request.set_stripe(batch.stripe = NextStripe());
  if (std::cmp_greater_equal(batch.stripe, placement_.stripes_size())) {
    return absl::DataLossError("the manifest lists no pack for some of its bytes");
  }
  const size_t number = batch.job = pushed_++;
  jobs_[number].batch = std::move(batch);
  return Continue(number);
}

absl::Status Transfer::Send(Job& job, const std::string& address) {
  Node& node = nodes_[address];
  if (node.leg == nullptr) {
    ASSIGN_OR_RETURN(ServerStub* const stub, context_.servers.At(address));
    const auto post = [this, address](absl::StatusOr<Batch> batch, uint64_t staged = 0,
                                      const std::string& why = "") {
      const absl::MutexLock lock(&mutex_);
      news_.push_back({address, std::move(batch), staged, why});
    };
    node.leg = std::make_unique<Leg>(context_, *stub, placement_.attach(), memory_ranges_,
                                     NodeTransfer::Relay{post, nodes_.size()}, post);
  }
  ++node.busy;
  job.pending.insert(address);
  node.leg->Push(job.batch);
  return absl::OkStatus();
}

absl::Status Transfer::Continue(size_t number) {
  Job& job = jobs_.at(number);
  if (!job.pending.empty()) return absl::OkStatus();
  if (!saving()) RETURN_IF_ERROR(ContinueRead(job));
  for (const std::string& address :
       placement_.stripes(static_cast<int>(job.batch.stripe)).nodes()) {
    if (!saving() || job.answered.contains(address)) continue;
    RETURN_IF_ERROR(Send(job, address));
    if (job.answered.empty()) break;
  }
  if (!job.pending.empty()) return absl::OkStatus();
  totals_.NoteDone(job.batch, job.staged);
  session_.Progressed();
  jobs_.erase(number);
  return absl::OkStatus();
}

absl::Status Transfer::ContinueRead(Job& job) {
  const bool check = job.batch.request.kind() == v1::Request::CHECK;
  const bool good = job.bad && job.bad->empty();
  if (good && !check) return absl::OkStatus();
  const v1::Placement::Stripe& stripe = placement_.stripes(static_cast<int>(job.batch.stripe));
  std::vector<std::tuple<bool, size_t, uint64_t, std::string>> choices;
  absl::Status absent =
      stripe.absent().empty() ? absl::OkStatus() : absl::UnavailableError(stripe.absent());
  for (int at = 0; at < stripe.nodes_size(); ++at) {
    const std::string& address = stripe.nodes(at);
    const Node& node = nodes_[address];
    if (job.answered.contains(address)) continue;
    if (!node.failure.ok()) {
      absent = node.failure;
      continue;
    }
    const uint64_t chance =
        Hash(absl::StrCat(address, job.batch.job, " ", context_.options.rank)).low;
    choices.emplace_back(std::cmp_greater_equal(at, stripe.whole()), node.busy, chance, address);
  }
  std::ranges::sort(choices);
  for (const auto& choice : choices) {
    const bool lacking = std::get<bool>(choice);
    if (lacking && (good || !job.pending.empty())) break;
    RETURN_IF_ERROR(Send(job, std::get<std::string>(choice)));
    if (!check) break;
  }
  if (good || !job.pending.empty()) return absl::OkStatus();

  const std::string name = NameOf(*job.batch.shards[job.bad ? job.bad->front() : 0]);
  if (!absent.ok()) {
    absl::Status stuck = Annotate(absent, "no sound copy of " + name + " can be reached");
    return IsFinal(absent) ? Final(stuck) : stuck;
  }
  RETURN_IF_ERROR(ConfirmDamage(job));
  if (!check) return Error(Code::kDataLoss, name, " is damaged: ", job.cause);
  for (const uint32_t piece : *job.bad) {
    totals_.NoteDamaged(NameOf(*job.batch.shards[piece]), job.cause);
  }
  return absl::OkStatus();
}

absl::Status Transfer::ConfirmDamage(const Job& job) {
  ASSIGN_OR_RETURN(const v1::Placement now, Locate());
  const int index = static_cast<int>(job.batch.stripe);
  if (job.bad && index < now.stripes_size() && now.stripes(index).absent().empty() &&
      NodesOf(now.stripes(index)) == NodesOf(placement_.stripes(index))) {
    return absl::OkStatus();
  }
  return absl::UnavailableError("the checkpoint's copies have moved");
}

absl::Status Transfer::Answered(const News& news) {
  const Batch& batch = *news.batch;
  Job& job = jobs_.at(batch.job);
  --nodes_[news.node].busy;
  job.pending.erase(news.node);
  job.answered.insert(news.node);
  job.staged = std::max(job.staged, news.staged);
  totals_.NoteStaged(news.why_staged);
  if (batch.reply.has_spot()) *job.batch.request.mutable_spot() = batch.reply.spot();
  const auto& bad = batch.reply.bad_pieces();
  if (!bad.empty()) {
    Note(news.node,
         "its copy of " + NameOf(*batch.shards[bad[0]]) + " failed: " + batch.reply.cause());
    if (job.cause.empty()) job.cause = batch.reply.cause();
  }
  // A get needs all of its pieces from one node.
  if (!job.bad || batch.request.kind() == v1::Request::GET) job.bad.emplace(bad.begin(), bad.end());
  std::erase_if(*job.bad, [&](uint32_t piece) { return std::ranges::count(bad, piece) == 0; });
  return Continue(batch.job);
}

absl::Status Transfer::Lost(const std::string& address, const absl::Status& why) {
  const bool gone = absl::IsUnavailable(why) || absl::IsAborted(why);
  absl::Status named = Annotate(why, "the node " + address);
  if (saving()) {
    // A node drops a save that has failed elsewhere, and does not know why.
    if (gone && session_.answering()) RETURN_IF_ERROR(session_.Renew());
    return named;
  }
  if (!gone) return named;
  const absl::Status failure = absl::UnavailableError(named.message());
  nodes_[address].failure = IsFinal(why) && absl::IsUnavailable(why) ? Final(failure) : failure;
  Note(address, why.message());
  std::vector<size_t> orphans;
  for (auto& [number, job] : jobs_) {
    if (job.pending.erase(address) > 0) orphans.push_back(number);
  }
  for (const size_t number : orphans) RETURN_IF_ERROR(Continue(number));
  return absl::OkStatus();
}

void Transfer::Note(const std::string& address, absl::string_view what) {
  notes_.try_emplace(address,
                     absl::StrCat("other copies stood in for the node ", address, ": ", what));
}

absl::Status Transfer::Advance(absl::Duration limit) {
  std::deque<News> news;
  {
    const auto any = [this] { return !news_.empty(); };
    const absl::MutexLock lock(&mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&any), limit);
    news.swap(news_);
  }
  for (const News& one : news) {
    RETURN_IF_ERROR(one.batch.ok() ? Answered(one) : Lost(one.node, one.batch.status()));
  }
  if (!ReportIsDue()) return absl::OkStatus();
  RETURN_IF_ERROR(ReportProgress(totals_.bytes));
  // A reader has no more need of the node that it found the checkpoint on.
  return saving() ? session_.Check() : absl::OkStatus();
}

void Transfer::CloseLegs() {
  for (auto& [address, node] : nodes_) {
    if (node.leg != nullptr) node.leg->Close();
  }
}

BatchQueue::Totals Transfer::Abandon() {
  CloseLegs();
  nodes_.clear();
  return totals_;
}

absl::Status Transfer::Finish(Report& report) {
  while (!jobs_.empty()) RETURN_IF_ERROR(Advance(kCheckInterval));
  CloseLegs();
  if (report.transport == kNoTransport) report.transport.clear();
  for (auto& [address, node] : nodes_) {
    if (node.leg != nullptr) node.leg->Describe(report);
  }
  if (report.transport.empty()) report.transport = kNoTransport;
  for (const auto& [address, note] : notes_) report.fallbacks.push_back(note);
  return Conclude(totals_, report);
}

}  // namespace ckptd::client
