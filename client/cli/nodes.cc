// drain, forget and replicas: the commands that change a cluster.
#include <string>
#include <utility>

#include "client/cli/command.h"
#include "client/cli/store.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

Output ChangeCluster(const Arguments& arguments, const v1::AdministerRequest& request, Fields json,
                     const std::string& text) {
  if (!arguments.url.folder.empty())
    throw Failure(ckpt::Code::kInvalidArgument, "a folder is not a cluster");
  if (!arguments.url.run.empty()) {
    throw Failure(ckpt::Code::kInvalidArgument,
                  "this changes the whole cluster, so leave the run out of the URL");
  }
  Store store(arguments);
  // Finds a node that works, since not every change can be repeated.
  store.Ask<v1::SurveyReply>(v1::SurveyRequest());
  v1::Empty reply;
  Internally(store.AskNode(store.node().ToString(), request, reply));
  json["url"] = arguments.url.ToString();
  return {std::move(json), Printable(text) + "\n"};
}

}  // namespace

Output Drain(const Arguments& arguments) {
  v1::AdministerRequest request;
  *(arguments.undo ? request.mutable_undrain() : request.mutable_drain()) =
      Printable(arguments.node);
  return ChangeCluster(
      arguments, request, {{"node", arguments.node}, {"draining", !arguments.undo}},
      arguments.undo ? arguments.node + " takes copies again"
                     : "draining " + arguments.node + "; ckpt doctor shows when it is drained");
}

Output Forget(const Arguments& arguments) {
  v1::AdministerRequest request;
  request.set_forget(Printable(arguments.node));
  return ChangeCluster(arguments, request, {{"node", arguments.node}, {"forgotten", true}},
                       "forgot " + arguments.node);
}

Output Replicas(const Arguments& arguments) {
  v1::AdministerRequest request;
  request.set_replicas(arguments.replicas);
  return ChangeCluster(arguments, request, {{"replicas", arguments.replicas}},
                       absl::StrCat("the number of copies is now ", arguments.replicas));
}

}  // namespace ckptd::cli
