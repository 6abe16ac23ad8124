// Calls to a store that the public API has no function for. They throw a Failure.
#ifndef CKPTD_CLIENT_CLI_STORE_H_
#define CKPTD_CLIENT_CLI_STORE_H_

#include <memory>
#include <optional>
#include <string>

#include "client/cli/command.h"
#include "client/control/retry_policy.h"
#include "client/run/run.h"

namespace ckptd::cli {

class Store {
 public:
  explicit Store(const Arguments& arguments)
      : context_(Internally(
            client::Connect(UrlAt(arguments.url, std::nullopt), InternalOptions(arguments)))) {}

  // It may be repeated, with other nodes too.
  template <typename Reply>
  Reply Ask(const google::protobuf::Message& request) {
    Reply reply;
    Internally(
        client::RetryPolicy(context_->options.timeout).Call(context_->servers, request, reply, {}));
    return reply;
  }

  // The one that answered last.
  const HostPort& node() { return context_->servers.Pick().server(); }

  // It may be repeated, with that node alone.
  template <typename Reply>
  Reply AskOnly(const std::string& address, const google::protobuf::Message& request) {
    for (client::RetryPolicy policy(context_->options.timeout);;) {
      Reply reply;
      const absl::Status status = AskNode(address, request, reply);
      if (status.ok()) return reply;
      Internally(policy.After(status, {}));
    }
  }

  // Once.
  absl::Status AskNode(const std::string& address, const google::protobuf::Message& request,
                       google::protobuf::Message& reply) {
    return Internally(context_->servers.At(address))->Call(request, reply);
  }

 private:
  std::shared_ptr<client::Context> context_;
};

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_STORE_H_
