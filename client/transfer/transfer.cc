#include "client/transfer/transfer.h"

#include <algorithm>
#include <random>
#include <span>
#include <tuple>

#include "absl/strings/str_join.h"
#include "client/control/retry_policy.h"
#include "common/clock.h"
#include "common/digest.h"
#include "common/id.h"
#include "common/layout/shard.h"

namespace ckptd::client {
namespace {

// So that planning stays only a little ahead of the links.
constexpr size_t kMaxJobs = 256;
// Waking the planner for each batch would cost a tenth of the fastest link.
constexpr size_t kAnswersAtOnce = 32;
constexpr size_t kMaxReasons = 4;
constexpr char kNoTransport[] = "none";

absl::Status MalformedPlacement() {
  return absl::InternalError("the server sent a malformed placement");
}

std::set<std::string> NodesOf(const v1::Placement::Stripe& stripe) {
  return {stripe.nodes().begin(), stripe.nodes().end()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Transfer>> Transfer::Create(Context& context, Session& session,
                                                           MemoryRanges memory_ranges,
                                                           uint64_t total, Progress progress) {
  if (!session.clustered())
    return ToOneServer(context, session, std::move(memory_ranges), total, std::move(progress));
  std::unique_ptr<Transfer> transfer(
      new Transfer(context, session, std::move(memory_ranges), total, std::move(progress)));
  ASSIGN_OR_RETURN(v1::Placement placement, transfer->Locate());
  context.servers.ExpectCluster(placement.cluster());
  transfer->UsePlacement(std::move(placement));
  return transfer;
}

absl::StatusOr<std::unique_ptr<Transfer>> Transfer::ToOneServer(Context& context, Session& session,
                                                                MemoryRanges memory_ranges,
                                                                uint64_t total, Progress progress) {
  std::unique_ptr<Transfer> transfer(
      new Transfer(context, session, std::move(memory_ranges), total, std::move(progress)));
  const std::string address = session.stub().server().ToString();
  v1::Placement placement;
  v1::Placement::Stripe& stripe = *placement.add_stripes();
  stripe.add_nodes(address);
  stripe.set_whole(1);
  stripe.set_weight(1);
  transfer->UsePlacement(std::move(placement));
  ASSIGN_OR_RETURN(
      transfer->nodes_[address].transfer,
      NodeTransfer::Open(context, session, transfer->registrar_, transfer->ListenerFor(address),
                         [&] { return transfer->ReportProgress(); }));
  return transfer;
}

void Transfer::UsePlacement(v1::Placement placement) {
  placement_ = std::move(placement);
  std::mt19937_64 random(RandomSeed());
  for (const v1::Placement::Stripe& stripe : placement_.stripes()) {
    for (const std::string& address : stripe.nodes()) nodes_[address];
    if (stripe.weight() > 0)
      turns_.push_back(std::uniform_real_distribution()(random) / stripe.weight());
  }
}

BatchQueue::Listener Transfer::ListenerFor(const std::string& address) {
  return [this, address](absl::StatusOr<BatchQueue::Answered> event) {
    const absl::MutexLock lock(&mutex_);
    events_.emplace_back(address, std::move(event));
  };
}

absl::StatusOr<v1::Placement> Transfer::Locate() {
  v1::LocateRequest request;
  request.set_session(session_.id());
  v1::Placement placement;
  RETURN_IF_ERROR(session_.Call(request, placement, [this] { return ReportProgress(); }));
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
  if (!sound || !placement.has_attach()) return MalformedPlacement();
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

bool Transfer::full() const { return jobs_.size() >= kMaxJobs; }

size_t Transfer::links() const {
  size_t links = 0;
  for (const auto& [address, node] : nodes_) links += node.transfer ? node.transfer->links() : 0;
  return std::max<size_t>(links, 1);
}

absl::Status Transfer::Push(Batch batch) {
  RETURN_IF_ERROR(Check());
  while (full()) RETURN_IF_ERROR(Advance(kCheckInterval));
  if (batch.request.kind() == v1::Request::PUT) {
    if (clustered() && !saving_to_cluster()) return MalformedPlacement();
    batch.request.set_stripe(batch.stripe = NextStripe());
  }
  if (std::cmp_greater_equal(batch.stripe, placement_.stripes_size())) {
    return absl::DataLossError("the manifest lists no pack for some of its bytes");
  }
  const size_t number = batch.job = pushed_++;
  Job& job = jobs_[number];
  if (may_use_rdma_ && batch.request.kind() != v1::Request::CHECK && !batch.needs_codec())
    job.expected = registrar_.Expect(*batch.memory, batch.spans);
  job.batch = std::move(batch);
  return Continue(number);
}

absl::Status Transfer::Send(Batch batch, const std::string& address) {
  Node& node = nodes_[address];
  if (node.transfer == nullptr) {
    ASSIGN_OR_RETURN(ServerStub* const stub, context_.servers.At(address));
    ASSIGN_OR_RETURN(node.transfer,
                     NodeTransfer::Attach(context_, *stub, placement_.attach(), nodes_.size(),
                                          registrar_, ListenerFor(address)));
  }
  ++node.busy;
  node.transfer->Push(std::move(batch));
  return absl::OkStatus();
}

absl::Status Transfer::Continue(size_t number) {
  Job& job = jobs_.at(number);
  if (!job.pending.empty()) return absl::OkStatus();
  const bool put = job.batch.request.kind() == v1::Request::PUT;
  ASSIGN_OR_RETURN(const std::vector<std::string> next, put ? NextForPut(job) : NextForRead(job));
  if (!next.empty()) {
    job.pending.insert(next.begin(), next.end());
    for (const std::string& address : std::span(next).subspan(1))
      RETURN_IF_ERROR(Send(job.batch, address));
    return Send(std::move(job.batch), next.front());
  }
  if (totals_.coverage != nullptr) totals_.coverage->Add(job.batch.spans);
  totals_.bytes += job.batch.bytes;
  totals_.link_bytes += job.batch.link_bytes;
  totals_.staged += job.staged;
  session_.Progressed();
  if (on_done_) on_done_(job.batch);
  jobs_.erase(number);
  return absl::OkStatus();
}

std::vector<std::string> Transfer::NextForPut(const Job& job) const {
  const auto& nodes = placement_.stripes(static_cast<int>(job.batch.stripe)).nodes();
  if (job.answered.empty()) return {nodes[0]};
  std::vector<std::string> next;
  for (const std::string& address : nodes) {
    if (!job.answered.contains(address)) next.push_back(address);
  }
  return next;
}

absl::StatusOr<std::vector<std::string>> Transfer::NextForRead(const Job& job) {
  std::vector<std::string> next;
  const bool check = job.batch.request.kind() == v1::Request::CHECK;
  const bool good = job.bad && job.bad->empty();
  if (good && !check) return next;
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
    if (lacking && (good || !next.empty())) break;
    next.push_back(std::get<std::string>(choice));
    if (!check) break;
  }
  if (good || !next.empty()) return next;

  const std::string name = NameOf(*job.batch.shards[job.bad ? job.bad->front() : 0]);
  if (!absent.ok()) {
    absl::Status stuck = Annotate(absent, "no sound copy of " + name + " can be reached");
    return IsFinal(absent) ? Final(stuck) : stuck;
  }
  RETURN_IF_ERROR(ConfirmDamage(job));
  if (!check) return Error(Code::kDataLoss, name, " is damaged: ", job.cause);
  for (const uint32_t piece : *job.bad) totals_.damaged.insert(NameOf(*job.batch.shards[piece]));
  if (totals_.damage.empty()) totals_.damage = job.cause;
  return next;
}

absl::Status Transfer::ConfirmDamage(const Job& job) {
  if (!clustered()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::Placement now, Locate());
  const int index = static_cast<int>(job.batch.stripe);
  if (job.bad && index < now.stripes_size() && now.stripes(index).absent().empty() &&
      NodesOf(now.stripes(index)) == NodesOf(placement_.stripes(index))) {
    return absl::OkStatus();
  }
  return absl::UnavailableError("the checkpoint's copies have moved");
}

absl::Status Transfer::Answered(const std::string& address, BatchQueue::Answered answer) {
  Job& job = jobs_.at(answer.batch.job);
  Batch& batch = job.batch = std::move(answer.batch);
  --nodes_[address].busy;
  job.pending.erase(address);
  job.answered.insert(address);
  job.staged = std::max(job.staged, answer.staged);
  if (!answer.why_staged.empty() && totals_.why_staged.size() < kMaxReasons)
    totals_.why_staged.insert(answer.why_staged);
  if (batch.reply.has_spot()) *batch.request.mutable_spot() = batch.reply.spot();
  const auto& bad = batch.reply.bad_pieces();
  if (!bad.empty()) {
    Note(address,
         "its copy of " + NameOf(*batch.shards[bad[0]]) + " failed: " + batch.reply.cause());
    if (job.cause.empty()) job.cause = batch.reply.cause();
  }
  // A get needs all of its pieces from one node.
  if (!job.bad || batch.request.kind() == v1::Request::GET) job.bad.emplace(bad.begin(), bad.end());
  std::erase_if(*job.bad, [&](uint32_t piece) { return std::ranges::count(bad, piece) == 0; });
  return Continue(batch.job);
}

absl::Status Transfer::Lost(const std::string& address, const absl::Status& why) {
  if (!clustered()) return why;
  const bool gone = absl::IsUnavailable(why) || absl::IsAborted(why);
  absl::Status named = Annotate(why, "the node " + address);
  if (saving_to_cluster()) {
    // A node drops a save that has failed elsewhere, and does not know why.
    if (gone && session_.answering()) RETURN_IF_ERROR(session_.Renew());
    return named;
  }
  if (!gone) return named;
  const absl::Status failure = absl::UnavailableError(named.message());
  Node& node = nodes_[address];
  node.failure = IsFinal(why) && absl::IsUnavailable(why) ? Final(failure) : failure;
  Note(address, why.message());
  for (Batch& batch : node.transfer->TakeUnanswered()) {
    const size_t number = batch.job;
    Job& job = jobs_.at(number);
    job.batch = std::move(batch);
    job.pending.erase(address);
    RETURN_IF_ERROR(Continue(number));
  }
  return absl::OkStatus();
}

void Transfer::Note(const std::string& address, absl::string_view what) {
  notes_.try_emplace(address,
                     absl::StrCat("other copies stood in for the node ", address, ": ", what));
}

absl::Status Transfer::TakeEvents(absl::Duration limit) {
  std::deque<NodeEvent> events;
  {
    // In a cluster, an answer may have to go on to other nodes at once.
    const size_t enough = clustered() ? 1 : std::clamp<size_t>(jobs_.size(), 1, kAnswersAtOnce);
    const auto ready = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return events_.size() >= enough || (!events_.empty() && !events_.back().second.ok());
    };
    const absl::MutexLock lock(&mutex_);
    if (limit > absl::ZeroDuration()) mutex_.AwaitWithTimeout(absl::Condition(&ready), limit);
    events.swap(events_);
  }
  for (auto& [address, answer] : events) {
    RETURN_IF_ERROR(answer.ok() ? Answered(address, *std::move(answer))
                                : Lost(address, answer.status()));
  }
  return absl::OkStatus();
}

absl::Status Transfer::Advance(absl::Duration limit) {
  if (failure_.ok()) failure_ = TakeEvents(limit);
  if (failure_.ok()) failure_ = CheckIfDue();
  return failure_;
}

absl::Status Transfer::CheckIfDue() {
  if (SteadyNow() - last_check_ < kCheckInterval / 2) return absl::OkStatus();
  last_check_ = SteadyNow();
  RETURN_IF_ERROR(ReportProgress());
  for (auto& [address, node] : nodes_) {
    if (node.transfer != nullptr) node.transfer->CheckDeadlines();
  }
  RETURN_IF_ERROR(TakeEvents(absl::ZeroDuration()));
  // A reader has no more need of the node that it found the checkpoint on.
  return saving_to_cluster() ? session_.Check() : absl::OkStatus();
}

absl::Status Transfer::ReportProgress() const {
  return Consult(progress_, std::min(skipped_ + totals_.bytes, total_), total_);
}

// All at once, since each may take a while to end its session.
void Transfer::CloseNodes() {
  for (auto& [address, node] : nodes_) {
    if (node.transfer != nullptr) node.transfer->Close();
  }
}

Transfer::Totals Transfer::Abandon() {
  CloseNodes();
  nodes_.clear();
  return totals_;
}

absl::Status Transfer::Finish(Report& report) {
  while (!jobs_.empty()) RETURN_IF_ERROR(Advance(kCheckInterval));
  CloseNodes();
  if (!clustered() || report.transport == kNoTransport) report.transport.clear();
  for (auto& [address, node] : nodes_) {
    if (node.transfer == nullptr) continue;
    node.transfer->AwaitClosed();
    node.transfer->Describe(report);
  }
  if (report.transport.empty()) report.transport = kNoTransport;
  for (const auto& [address, note] : notes_) report.fallbacks.push_back(note);
  RETURN_IF_ERROR(ReportProgress());
  report.bytes_sent += totals_.bytes;
  report.bytes_on_link += totals_.link_bytes;
  report.bytes_staged += totals_.staged;
  AddNew(report.fallbacks, totals_.why_staged);
  if (totals_.damaged.empty()) return absl::OkStatus();
  return Error(Code::kDataLoss, "damaged: ", absl::StrJoin(totals_.damaged, ", "), ": ",
               totals_.damage);
}

}  // namespace ckptd::client
