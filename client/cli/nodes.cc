// doctor, drain, forget and replicas: the commands about a store's nodes.
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cli/command.h"
#include "client/cli/table.h"
#include "client/core/retries.h"
#include "client/core/run.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

using SurveyedNode = v1::SurveyReply::Node;

std::shared_ptr<client::Context> ConnectToStore(const Arguments& arguments) {
  return Internally(
      client::Connect(UrlAt(arguments.url, std::nullopt), InternalOptions(arguments)));
}

v1::SurveyReply SurveyOf(client::Context& context) {
  v1::SurveyReply reply;
  Internally(client::Retries(context.options.timeout)
                 .Call(context.servers, v1::SurveyRequest(), reply, {}));
  return reply;
}

std::string StateOf(const SurveyedNode& node) {
  if (!node.draining()) return node.up() ? "up" : "down";
  if (node.stored_bytes() == 0 && node.saves() == 0) return "drained";
  return node.up() ? "draining" : "down, draining";
}

std::string RemarkOn(const SurveyedNode& node) {
  if (!node.trouble().empty()) return "takes no new copies: " + node.trouble();
  if (node.stray_stripes() == 0) return "";
  return absl::StrCat(node.stray_stripes(), " sets of files that no checkpoint names");
}

Output ChangeCluster(const Arguments& arguments, const v1::AdministerRequest& request, Fields json,
                     const std::string& text) {
  if (!arguments.url.run.empty()) {
    throw Failure(ckpt::Code::kInvalidArgument,
                  "this changes the whole cluster, so leave the run out of the URL");
  }
  const std::shared_ptr<client::Context> context = ConnectToStore(arguments);
  SurveyOf(*context);  // Finds a node that works, since not every change can be repeated.
  v1::Empty reply;
  Internally(context->servers.Pick().Call(request, reply));
  json["url"] = arguments.url.ToString();
  return {std::move(json), Printable(text) + "\n"};
}

}  // namespace

Output Doctor(const Arguments& arguments) {
  const std::shared_ptr<client::Context> context = ConnectToStore(arguments);
  const v1::SurveyReply survey = SurveyOf(*context);
  bool healthy =
      survey.awaited() == 0 && survey.short_checkpoints() == 0 && survey.troubles().empty();
  Fields nodes = Fields::array();
  std::vector<Row> rows = {{"NODE", "ADDRESS", "STATE", "STORED", "FREE", ""}};
  for (const SurveyedNode& node : survey.nodes()) {
    const std::string address =
        node.address().empty() ? arguments.url.servers[0].ToString() : node.address();
    healthy = healthy && (StateOf(node) == "drained" || (node.up() && node.trouble().empty()));
    nodes.push_back({{"id", node.id()},
                     {"address", address},
                     {"up", node.up()},
                     {"draining", node.draining()},
                     {"trouble", node.trouble()},
                     {"stored_bytes", node.stored_bytes()},
                     {"free_bytes", node.free_bytes()},
                     {"stray_stripes", node.stray_stripes()}});
    rows.push_back({node.id().substr(0, 8), address, StateOf(node),
                    FormatBytes(node.stored_bytes()),
                    node.up() ? FormatBytes(node.free_bytes()) : "", RemarkOn(node)});
  }
  std::string text = survey.cluster().empty()
                         ? "a single server\n"
                         : absl::StrCat("cluster ", Printable(survey.cluster()),
                                        ", with --replicas ", survey.replicas(), "\n");
  for (const std::string& trouble : survey.troubles()) text += Printable(trouble) + "\n";
  if (survey.awaited() > 0) {
    absl::StrAppend(&text, "it waits for ", survey.awaited(), " more of its nodes to report\n");
  }
  absl::StrAppend(&text, "\n", Table(rows), "\ncheckpoints: ", survey.checkpoints(),
                  "; lacking sound copies: ", survey.short_checkpoints(), "\n");

  Fields lacking = Fields::array();
  rows = {{"COPIES", "CHECKPOINT"}};
  for (const v1::SurveyReply::Short& one : survey.worst()) {
    lacking.push_back(
        {{"run", one.summary().run()}, {"step", one.summary().step()}, {"copies", one.copies()}});
    rows.push_back({absl::StrCat(one.copies(), " of ", survey.replicas()),
                    absl::StrCat(one.summary().run(), "@", one.summary().step())});
  }
  if (!lacking.empty()) absl::StrAppend(&text, "\n", Table(rows));
  return {{{"url", arguments.url.ToString()},
           {"healthy", healthy},
           {"cluster", survey.cluster()},
           {"replicas", survey.replicas()},
           {"awaited_nodes", survey.awaited()},
           {"nodes", nodes},
           {"checkpoint_count", survey.checkpoints()},
           {"lacking_count", survey.short_checkpoints()},
           {"lacking", lacking}},
          text,
          healthy ? 0 : 1};
}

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
