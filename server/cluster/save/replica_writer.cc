#include "server/cluster/save/replica_writer.h"

#include <functional>

#include "absl/strings/escaping.h"
#include "common/id.h"
#include "common/limits.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kBytesPerPut = 400;

absl::Status ShareGone() {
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

absl::StatusOr<std::shared_ptr<Share>> Share::Create(Site& site, cluster::EnlistRequest request) {
  std::shared_ptr<Share> share(new Share(site, std::move(request)));
  const absl::MutexLock lock(&share->mutex_);
  for (const cluster::EnlistRequest::Duty& duty : share->request_.duties()) {
    Shelf::Mark mark = site.shelf.TryMark(duty.stripe());
    if (mark == nullptr || site.shelf.Has(duty.stripe())) return ShareGone();
    share->stripes_.emplace(
        duty.index(), Stripe{duty, std::move(mark),
                             PackWriter(site.packs, std::bind_front(NewPackId, duty.stripe()))});
  }
  return share;
}

// The coordinator charges what is declared. This only keeps a client from sending far more.
absl::Status Share::CheckAllowance(uint64_t total) const {
  const auto allows = [&](const RunState& run) {
    const auto intent = run.intents.find(absl::BytesToHexString(request_.checkpoint()));
    return total <= 64 * kMiB + (intent == run.intents.end() ? 0 : 2 * intent->second.charged());
  };
  if (!request_.metered() || allows(*site_.ledger.Cached(request_.run()).run))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const RunView view, site_.ledger.Read(request_.run()));
  if (allows(*view.run)) return absl::OkStatus();
  return absl::AbortedError("the save has ended, or has sent far more than it declared");
}

absl::StatusOr<PackWriter::Place> Share::Follow(Stripe& stripe, const v1::Spot& spot,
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
  ASSIGN_OR_RETURN(PackWriter::Place place,
                   stripe.writer.Follow(*pack, spot.capacity(), spot.offset(), bytes));
  stripe.ends[{*pack, spot.offset()}] = spot.offset() + bytes;
  return place;
}

absl::StatusOr<PackWriter::Place> Share::Place(int32_t rank, const v1::Request& put,
                                               uint64_t bytes) {
  const std::string landing = LandingOf(rank, put).SerializeAsString();
  const Digest key = Hash(landing);
  const absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(refusal_);
  if (sealed_) return Draft::Closed();
  const auto found = stripes_.find(put.stripe());
  if (found == stripes_.end() || found->second.duty.first() == put.has_spot() ||
      found->second.duty.stripe() == StripeOf(request_.checkpoint())) {
    return absl::InvalidArgumentError("a put does not follow the save's placement");
  }
  // A put that is sent again goes where it went before, or the copies could differ.
  if (const auto before = puts_.find(key); before != puts_.end()) return before->second.place;

  Stripe& stripe = found->second;
  RETURN_IF_ERROR(CheckAllowance(placed_ + bytes));
  RETURN_IF_ERROR(memory_.Add(kBytesPerPut + landing.size()));
  // Nobody here knows how much is to come, so packs grow with the save.
  const uint64_t expected = 2 * stripe.placed + (bytes > kSlotBytes / 2 ? 4 * kSlotBytes : 0);
  absl::StatusOr<PackWriter::Place> place =
      put.has_spot() ? Follow(stripe, put.spot(), bytes) : stripe.writer.Allocate(bytes, expected);
  if (!place.ok()) return refusal_ = site_.shelf.Ail(place.status());
  const auto [numbered, fresh] = numbers_.try_emplace(place->id, numbers_.size());
  if (fresh) site_.shelf.Keep(site_.packs.Hold(place->id));
  place->pack = numbered->second;
  stripe.placed += bytes;
  placed_ += bytes;
  return puts_[key].place = *place;
}

void Share::Landed(int32_t rank, const v1::Request& put, const PackWriter::Place& place,
                   v1::Reply& reply) {
  v1::Spot& spot = *reply.mutable_spot();
  spot.set_pack(place.id.Bytes());
  spot.set_capacity(place.capacity);
  spot.set_offset(place.offset);
  cluster::Landing landing = LandingOf(rank, put);
  const Digest key = Hash(landing.SerializeAsString());
  *landing.mutable_put()->mutable_spot() = spot;
  std::string bytes = landing.SerializeAsString();

  const absl::MutexLock lock(&mutex_);
  if (sealed_ || !refusal_.ok() || std::exchange(puts_.at(key).landed, true)) return;
  Stripe& stripe = stripes_.at(put.stripe());
  const Digest print = Hash(bytes);
  stripe.fingerprint.low += print.low;
  stripe.fingerprint.high += print.high;
  if (stripe.duty.first()) landings_.push_back(std::move(bytes));
}

absl::Status Share::WriteFailed(const absl::Status& why) {
  const absl::MutexLock lock(&mutex_);
  refusal_.Update(site_.shelf.Ail(why));
  return refusal_;
}

absl::Status Share::Sync() {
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

absl::Status Share::Seal(uint64_t cursor, cluster::SealReply& reply) {
  const absl::MutexLock lock(&mutex_);
  if (refusal_.ok() && !sealed_) refusal_ = site_.shelf.Ail(Sync());
  RETURN_IF_ERROR(refusal_);
  if (cursor == 0) reply = *sealed_;
  for (size_t bytes = 0; cursor < landings_.size() && bytes < kPageBytes; ++cursor) {
    reply.add_landings()->ParseFromString(landings_[cursor]);
    bytes += landings_[cursor].size();
  }
  if (cursor < landings_.size()) reply.set_next(cursor);
  return absl::OkStatus();
}

Shelf::Mark Share::MarkOf(const std::string& stripe) {
  const absl::MutexLock lock(&mutex_);
  for (const auto& [index, own] : stripes_) {
    if (own.duty.stripe() == stripe) return own.mark;
  }
  return nullptr;
}

void Share::Retire(const RunState& run) {
  std::map<std::string, Shelf::Mark> marks;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [index, stripe] : stripes_) marks[stripe.duty.stripe()] = stripe.mark;
    refusal_ = ShareGone();
    stripes_.clear();
    puts_.clear();
    landings_ = {};
    memory_.Set(0);
  }
  for (const auto& [stripe, mark] : marks) {
    if (run.CopyOn(stripe, site_.id()) == nullptr) site_.shelf.Delete(stripe).IgnoreError();
  }
}

absl::Status Shares::Enlist(const cluster::EnlistRequest& request) {
  ASSIGN_OR_RETURN(std::shared_ptr<Share> share, Share::Create(site_, request));
  const absl::MutexLock lock(&mutex_);
  if (draining_) return absl::UnavailableError("it is shutting down");
  shares_[request.checkpoint()] = std::move(share);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Share>> Shares::Find(const std::string& checkpoint) {
  const absl::MutexLock lock(&mutex_);
  const auto found = shares_.find(checkpoint);
  if (found == shares_.end()) return ShareGone();
  return found->second;
}

void Shares::Retire(const ClusterView& view) {
  std::map<std::string, std::shared_ptr<Share>> shares;
  {
    const absl::MutexLock lock(&mutex_);
    shares = shares_;
  }
  for (const auto& [checkpoint, share] : shares) {
    if (view.revision < share->request().revision()) continue;
    const std::shared_ptr<const RunState> run = site_.ledger.Cached(share->request().run()).run;
    if (run->intents.contains(absl::BytesToHexString(checkpoint))) continue;
    share->Retire(*run);
    const absl::MutexLock lock(&mutex_);
    shares_.erase(checkpoint);
  }
}

bool Shares::Drain() {
  const absl::MutexLock lock(&mutex_);
  draining_ = true;
  return shares_.empty();
}

}  // namespace ckptd::server
