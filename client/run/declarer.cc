#include "client/run/declarer.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "common/backoff.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {

Declarer::Declarer(Session& session, int32_t world_size, CancelCheck cancel_check, OnReply on_reply)
    : session_(session),
      // The server holds a page of every rank at once.
      page_bytes_(
          std::clamp<size_t>(64 * kPageBytes / world_size, kPageBytes / 64, kPageBytes / 4)),
      cancel_check_(std::move(cancel_check)),
      on_reply_(std::move(on_reply)),
      page_(google::protobuf::Arena::CreateMessage<v1::DeclareRequest>(&arena_)),
      sent_(google::protobuf::Arena::CreateMessage<v1::DeclareRequest>(&arena_)) {
  page_->set_session(session.id());
  sent_->set_session(session.id());
}

v1::Shard& Declarer::Add(const v1::Shard& shard, bool may_differ,
                         const v1::Difference* difference) {
  if (may_differ) page_->add_may_differ(page_->shards_size());
  ++declared_;
  v1::Shard& added = *page_->add_shards() = shard;
  added.clear_extents();
  added.clear_first_block();
  if (difference != nullptr) *added.add_differences() = *difference;
  for (v1::Difference& one : *added.mutable_differences()) {
    one.mutable_stored()->clear_extents();
    one.mutable_stored()->clear_first_block();
  }
  filled_ += added.ByteSizeLong() + sizeof(Digest);
  return added;
}

absl::Status Declarer::PassOn(const v1::DeclareReply& reply) const {
  const auto stray = [&](size_t index) { return index >= declared_; };
  if (std::ranges::any_of(reply.differing(), stray) ||
      std::ranges::any_of(reply.needed(), stray, &v1::DeclareReply::Need::index)) {
    return absl::InternalError("the server names an undeclared shard");
  }
  return on_reply_(reply);
}

absl::Status Declarer::Send() {
  std::optional<v1::DeclareReply> earlier;
  if (busy()) {
    while (call_.wait_for(absl::ToChronoMilliseconds(kCheckInterval)) != std::future_status::ready)
      RETURN_IF_ERROR(cancel_check_());
    ASSIGN_OR_RETURN(earlier, call_.get());
  }
  if (std::exchange(filled_, 0) > 0) {
    std::swap(page_, sent_);
    call_ = std::async(std::launch::async, [this]() -> absl::StatusOr<v1::DeclareReply> {
      v1::DeclareReply reply;
      RETURN_IF_ERROR(session_.Call(*sent_, reply, [this] {
        return abandoned_ ? absl::CancelledError("cancelled") : absl::OkStatus();
      }));
      return reply;
    });
    page_->clear_shards();
    page_->clear_may_differ();
  }
  return earlier ? PassOn(*earlier) : absl::OkStatus();
}

absl::Status Declarer::Finish() {
  while (filled_ > 0 || busy()) RETURN_IF_ERROR(Send());
  page_->set_last(true);
  for (Backoff backoff({absl::Milliseconds(1), kCheckInterval});;) {
    v1::DeclareReply reply;
    RETURN_IF_ERROR(session_.Call(*page_, reply, cancel_check_));
    RETURN_IF_ERROR(PassOn(reply));
    if (!reply.wait()) return absl::OkStatus();
    RETURN_IF_ERROR(backoff.Pause(cancel_check_));
  }
}

}  // namespace ckptd::client
