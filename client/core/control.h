// Calls to the server's control plane.
#ifndef CKPTD_CLIENT_CORE_CONTROL_H_
#define CKPTD_CLIENT_CORE_CONTROL_H_

#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/core/credentials.h"
#include "common/names.h"
#include "google/protobuf/message.h"

namespace ckptd::client {

// Called about ten times a second during a wait. A failure ends the wait, and is its result.
using Tick = std::function<absl::Status()>;
inline constexpr absl::Duration kTickInterval = absl::Milliseconds(100);

// Thread-safe.
class Control {
 public:
  struct Answer {
    absl::Status status;
    bool from_server;  // Otherwise the server may or may not have acted on the call.
  };

  Control(HostPort server, absl::Duration timeout, Credentials credentials = {});
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  const HostPort& server() const { return server_; }
  absl::Duration timeout() const { return timeout_; }
  const std::shared_ptr<const Tls>& tls() const { return credentials_.tls; }

  // The method is the one that takes this kind of request. No answer in time is Unavailable.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& reply,
                    const Tick& tick = {});
  Answer Try(const google::protobuf::Message& request, google::protobuf::Message& reply,
             absl::Duration limit, const Tick& tick);

 private:
  struct Channel;

  std::shared_ptr<Channel> Connect();
  Answer TryAs(const std::string& token, const google::protobuf::Message& request,
               google::protobuf::Message& reply, absl::Duration limit, const Tick& tick);

  const HostPort server_;
  const absl::Duration timeout_;
  const Credentials credentials_;
  absl::Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_) = credentials_.token;
  std::shared_ptr<Channel> channel_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CORE_CONTROL_H_
