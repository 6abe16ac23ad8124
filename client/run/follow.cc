#include "client/run/follow.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "client/control/retry_policy.h"
#include "common/clock.h"

namespace ckptd::client {
namespace {

// A folder that has no store yet has no server to wait on.
constexpr absl::Duration kFolderInterval = absl::Milliseconds(20);

absl::StatusOr<bool> AwaitNews(Context& context, const v1::Cursor& cursor, absl::Time deadline) {
  v1::WatchRequest request;
  request.set_run(context.url.run);
  *request.mutable_cursor() = cursor;
  RetryPolicy retries(context.options.timeout);
  while (true) {
    ServerStub& stub = context.servers.Pick();
    const absl::Duration wait =
        std::clamp(deadline - SteadyNow(), absl::ZeroDuration(), stub.silence_limit() / 4);
    request.set_wait_ms(absl::ToInt64Milliseconds(wait));
    v1::WatchReply reply;
    const absl::Status status = stub.Call(request, reply, [&] { return retries.Check({}); });
    if (absl::IsNotFound(status)) absl::SleepFor(std::min(wait, kFolderInterval));
    if (status.ok() || absl::IsNotFound(status)) return reply.news();
    RETURN_IF_ERROR(retries.After(status, {}));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> FindNext(const std::shared_ptr<Context>& context,
                                                     const v1::Cursor& cursor,
                                                     absl::Duration limit) {
  const absl::Time deadline = SteadyNow() + limit;
  v1::FindRequest request;
  *request.mutable_after() = cursor;
  do {
    ASSIGN_OR_RETURN(const bool news, AwaitNews(*context, cursor, deadline));
    if (!news) continue;
    absl::StatusOr<std::unique_ptr<Checkpoint>> found = Checkpoint::Find(context, request);
    if (!absl::IsNotFound(found.status())) return found;
  } while (SteadyNow() < deadline);
  return absl::DeadlineExceededError("the run has no new step yet");
}

}  // namespace ckptd::client
