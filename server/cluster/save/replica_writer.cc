#include "server/cluster/save/replica_writer.h"

#include <functional>

#include "absl/strings/escaping.h"
#include "common/id.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kBytesPerPut = 400;

absl::Status WriterGone() {
  return absl::UnavailableError("the save has ended, or the node has restarted since it began");
}

// Without what differs between two tries of a put, or between its copies.
cluster::Landing LandingOf(int32_t rank, const v1::Request& put) {
  cluster::Landing landing;
  landing.set_rank(rank);
  *landing.mutable_put()->mutable_pieces() = put.pieces();
  landing.mutable_put()->set_digests(put.digests());
  landing.mutable_put()->set_stripe(put.stripe());
  return landing;
}

}  // namespace

absl::StatusOr<std::shared_ptr<ReplicaWriter>> ReplicaWriter::Create(
    NodeContext& context, cluster::EnlistRequest request) {
  std::shared_ptr<ReplicaWriter> writer(new ReplicaWriter(context, std::move(request)));
  const absl::MutexLock lock(&writer->mutex_);
  for (const cluster::EnlistRequest::Duty& duty : writer->request_.duties()) {
    LocalStripes::StripeLock stripe_lock = context.local_stripes.TryLock(duty.stripe());
    if (stripe_lock == nullptr || context.local_stripes.Has(duty.stripe())) return WriterGone();
    writer->stripes_.emplace(
        duty.index(), Stripe{duty, std::move(stripe_lock),
                             PackWriter(context.packs, std::bind_front(NewPackId, duty.stripe()))});
  }
  return writer;
}

// The coordinator charges what is declared. This only keeps a client from sending far more.
absl::Status ReplicaWriter::CheckAllowance(uint64_t total) const {
  const auto allows = [&](const RunState& run) {
    const auto intent = run.intents.find(absl::BytesToHexString(request_.checkpoint()));
    return total <= 64 * kMiB + (intent == run.intents.end() ? 0 : 2 * intent->second.charged());
  };
  if (!request_.metered() || allows(*context_.metadata.Cached(request_.run()).run))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const RunView view, context_.metadata.Read(request_.run()));
  if (allows(*view.run)) return absl::OkStatus();
  return absl::AbortedError("the save has ended, or has sent far more than it declared");
}

absl::StatusOr<PackLocation> ReplicaWriter::Follow(Stripe& stripe, const v1::Spot& spot,
                                                   uint64_t bytes) {
  const std::optional<Id> pack = Id::FromBytes(spot.pack());
  if (!pack || StripeOf(spot.pack()) != stripe.duty.stripe()) {
    return absl::InvalidArgumentError("a put's spot is not in its stripe");
  }
  const auto after = stripe.ends.lower_bound({*pack, spot.offset() + bytes});
  if (after != stripe.ends.begin() && std::prev(after)->first.first == *pack &&
      std::prev(after)->second > spot.offset()) {
    return absl::InvalidArgumentError("a put's spot overlaps another's");
  }
  ASSIGN_OR_RETURN(PackLocation location,
                   stripe.writer.Follow(*pack, spot.capacity(), spot.offset(), bytes));
  stripe.ends[{*pack, spot.offset()}] = spot.offset() + bytes;
  return location;
}

absl::StatusOr<PackLocation> ReplicaWriter::FindRoom(int32_t rank, const v1::Request& put,
                                                     uint64_t bytes) {
  const std::string landing = LandingOf(rank, put).SerializeAsString();
  const Digest key = Hash(landing);
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(refusal_);
  if (sealed_) return PendingCheckpoint::Closed();
  const auto found = stripes_.find(put.stripe());
  if (found == stripes_.end() || found->second.duty.first() == put.has_spot() ||
      found->second.duty.stripe() == StripeOf(request_.checkpoint())) {
    return absl::InvalidArgumentError("a put does not follow the save's placement");
  }
  // A put that is sent again goes where it went before, or the copies could differ.
  if (const auto before = puts_.find(key); before != puts_.end()) return before->second.location;

  Stripe& stripe = found->second;
  RETURN_IF_ERROR(CheckAllowance(placed_ + bytes));
  RETURN_IF_ERROR(memory_.Add(kBytesPerPut + landing.size()));
  // Nobody here knows how much is to come, so packs grow with the save.
  const uint64_t expected = 2 * stripe.placed + (bytes > kSlotBytes / 2 ? 4 * kSlotBytes : 0);
  absl::StatusOr<PackLocation> location =
      put.has_spot() ? Follow(stripe, put.spot(), bytes) : stripe.writer.Allocate(bytes, expected);
  if (!location.ok()) return refusal_ = context_.local_stripes.MarkDiskFailed(location.status());
  const auto [numbered, fresh] = numbers_.try_emplace(location->id, numbers_.size());
  if (fresh) context_.local_stripes.Keep(context_.packs.Hold(location->id));
  location->pack = numbered->second;
  stripe.placed += bytes;
  placed_ += bytes;
  return puts_[key].location = *location;
}

void ReplicaWriter::Landed(int32_t rank, const v1::Request& put, const PackLocation& location,
                           v1::Reply& reply) {
  v1::Spot& spot = *reply.mutable_spot();
  spot.set_pack(location.id.Bytes());
  spot.set_capacity(location.capacity);
  spot.set_offset(location.offset);
  cluster::Landing landing = LandingOf(rank, put);
  const Digest key = Hash(landing.SerializeAsString());
  *landing.mutable_put()->mutable_spot() = spot;
  cluster::Landings one;
  *one.add_landings() = std::move(landing);
  const std::string bytes = one.SerializeAsString();

  const absl::MutexLock lock(&mutex_);
  if (sealed_ || !refusal_.ok() || std::exchange(puts_.at(key).landed, true)) return;
  Stripe& stripe = stripes_.at(put.stripe());
  const Digest print = Hash(bytes);
  stripe.fingerprint.low += print.low;
  stripe.fingerprint.high += print.high;
  if (stripe.duty.first()) landings_->Add(bytes);
}

absl::Status ReplicaWriter::WriteFailed(const PackLocation& location, const absl::Status& why) {
  const absl::Status explained = context_.packs.Explain(location.id, why);
  const absl::MutexLock lock(&mutex_);
  refusal_.Update(context_.local_stripes.MarkDiskFailed(explained));
  return refusal_;
}

absl::Status ReplicaWriter::Sync() {
  sealed_.emplace();
  for (auto& [index, stripe] : stripes_) {
    ASSIGN_OR_RETURN(const std::vector<v1::PackRef> packs, stripe.writer.Finish());
    cluster::SealReply::Sealed& sealed = *sealed_->add_stripes();
    sealed.set_index(index);
    Digest fingerprint = stripe.fingerprint;
    for (const v1::PackRef& pack : packs) {
      fingerprint.low += Hash(absl::StrCat(pack.id(), pack.length())).low;
      *sealed.add_packs() = pack;
    }
    sealed.set_fingerprint(AsBytes(fingerprint));
  }
  return absl::OkStatus();
}

absl::Status ReplicaWriter::Seal(cluster::SealReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (refusal_.ok() && !sealed_) refusal_ = context_.local_stripes.MarkDiskFailed(Sync());
  RETURN_IF_ERROR(refusal_);
  reply = *sealed_;
  for (const std::string& page : landings_->pages()) reply.add_landing_pages(page.size());
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<File>> ReplicaWriter::OpenLandings() {
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(refusal_);
  if (!sealed_) return absl::InvalidArgumentError("the save is not sealed");
  return landings_;
}

LocalStripes::StripeLock ReplicaWriter::LockOf(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [index, own] : stripes_) {
    if (own.duty.stripe() == stripe) return own.stripe_lock;
  }
  return nullptr;
}

void ReplicaWriter::Retire(const RunState& run) {
  std::map<std::string, LocalStripes::StripeLock> stripe_locks;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [index, stripe] : stripes_)
      stripe_locks[stripe.duty.stripe()] = stripe.stripe_lock;
    refusal_ = WriterGone();
    stripes_.clear();
    puts_.clear();
    landings_ = nullptr;
    memory_.Set(0);
  }
  for (const auto& [stripe, stripe_lock] : stripe_locks) {
    if (run.CopyOn(stripe, context_.id()) == nullptr)
      context_.local_stripes.Delete(stripe).IgnoreError();
  }
}

absl::Status ReplicaWriters::Enlist(const cluster::EnlistRequest& request) {
  ASSIGN_OR_RETURN(std::shared_ptr<ReplicaWriter> writer, ReplicaWriter::Create(context_, request));
  const absl::MutexLock lock(&mutex_);
  if (draining_) return absl::UnavailableError("it is shutting down");
  writers_[request.checkpoint()] = std::move(writer);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ReplicaWriter>> ReplicaWriters::Find(const std::string& checkpoint) {
  const absl::MutexLock lock(&mutex_);
  const auto found = writers_.find(checkpoint);
  if (found == writers_.end()) return WriterGone();
  return found->second;
}

void ReplicaWriters::Retire(const ClusterView& view) {
  std::map<std::string, std::shared_ptr<ReplicaWriter>> writers;
  {
    const absl::MutexLock lock(&mutex_);
    writers = writers_;
  }
  for (const auto& [checkpoint, writer] : writers) {
    if (view.revision < writer->request().revision()) continue;
    const std::shared_ptr<const RunState> run =
        context_.metadata.Cached(writer->request().run()).run;
    if (run->intents.contains(absl::BytesToHexString(checkpoint))) continue;
    writer->Retire(*run);
    const absl::MutexLock lock(&mutex_);
    writers_.erase(checkpoint);
  }
}

bool ReplicaWriters::Drain() {
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  return writers_.empty();
}

}  // namespace ckptd::server
