// Telling the server which shards a rank has, a page at a time.
#ifndef CKPTD_CLIENT_RUN_DECLARER_H_
#define CKPTD_CLIENT_RUN_DECLARER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ckptd/control.pb.h"
#include "client/control/session.h"
#include "common/wait.h"

namespace ckptd::client {

// While the server works on one page, the caller acts on the last reply and fills the next page.
class Declarer {
 public:
  // The shards that a reply names have been declared.
  using OnReply = std::function<absl::Status(const v1::DeclareReply& reply)>;

  // Both functions are called on the caller's thread.
  Declarer(Session& session, int32_t world_size, CancelCheck cancel_check, OnReply on_reply);
  ~Declarer() { abandoned_ = true; }

  // Adds the shard's description to the page, where the caller may set its digest.
  v1::Shard& Add(const v1::Shard& shard, bool may_differ,
                 const v1::Difference* difference = nullptr);
  bool full() const { return filled_ >= page_bytes_; }
  // Whether a reply is still to come.
  bool busy() const { return call_.valid(); }
  // Waits for that, sends the page unless it is empty, and passes the reply on.
  absl::Status Send();
  // Sends the rest, and waits until the server has said all that it needs.
  absl::Status Finish();

 private:
  absl::Status PassOn(const v1::DeclareReply& reply) const;

  Session& session_;
  const size_t page_bytes_;
  const CancelCheck cancel_check_;
  const OnReply on_reply_;
  google::protobuf::Arena arena_;
  v1::DeclareRequest* page_;
  v1::DeclareRequest* sent_;
  size_t filled_ = 0;
  size_t declared_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::future<absl::StatusOr<v1::DeclareReply>> call_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_DECLARER_H_
