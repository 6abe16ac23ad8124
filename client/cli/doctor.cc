// doctor: this host, the server, the store and trial transfers, and then the path that a save
// takes.
#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/cli/command.h"
#include "client/cli/store.h"
#include "client/cli/table.h"
#include "client/cli/trials.h"
#include "client/doctor/judge.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

// From each node, since each has its own rclone and credentials.
void TryArchive(Store& store, v1::SurveyReply& survey) {
  v1::Empty none;
  // The server may have just started, and then waits for its first look.
  if (!survey.archive().trouble().empty() &&
      store.AskNode(store.node().ToString(), v1::TryArchiveRequest(), none).ok()) {
    survey = store.Ask<v1::SurveyReply>(v1::SurveyRequest());
  }
  for (const v1::SurveyReply::Node& node : survey.nodes()) {
    if (!node.up() || !survey.archive().trouble().empty()) continue;
    const std::string address = node.address().empty() ? store.node().ToString() : node.address();
    if (const absl::Status tried = store.AskNode(address, v1::TryArchiveRequest(), none);
        !tried.ok())
      survey.mutable_archive()->set_trouble(absl::StrCat("from ", address, ": ", tried.message()));
  }
}

class Examination {
 public:
  explicit Examination(const Arguments& arguments) : arguments_(arguments) {}

  Output Run() {
    const bool has_url = !arguments_.url.servers.empty();
    if (has_url) output_.json["url"] = arguments_.url.ToString();
    std::optional<doctor::Host> host;
    if (arguments_.only != "store") {
      host = doctor::ExamineHost(Internally(client::RdmaOptions::FromEnvironment()));
      Add("host", "This host", doctor::JudgeHost(*host));
    }
    if (has_url && arguments_.only != "host") {
      try {
        AskStore(host);
      } catch (const Failure& failure) {
        if (failure.code() == ckpt::Code::kCancelled ||
            failure.code() == ckpt::Code::kInvalidArgument)
          throw;
        Unanswered(failure);
      }
    } else {
      conclusion_ = "A save to another host should take " + doctor::ExpectedPath(*host) +
                    "; give a URL to try it.";
    }
    output_.json["healthy"] = output_.exit_status == 0;
    output_.json["findings"] = std::move(findings_);
    if (!conclusion_.empty()) {
      output_.json["conclusion"] = conclusion_;
      absl::StrAppend(&output_.text, "\n", Printable(conclusion_), "\n");
    }
    return std::move(output_);
  }

 private:
  void Add(const char* part, const std::string& title, const doctor::Findings& findings) {
    constexpr std::array kVerdicts = {"ok", "note", "warning", "problem"};
    absl::StrAppend(&output_.text, output_.text.empty() ? "" : "\n", Printable(title), "\n");
    for (const doctor::Finding& one : findings) {
      const char* verdict = kVerdicts[static_cast<size_t>(one.verdict)];
      findings_.push_back({{"part", part},
                           {"check", one.check},
                           {"verdict", verdict},
                           {"text", Printable(one.text)},
                           {"fix", Printable(one.fix)}});
      absl::StrAppendFormat(&output_.text, "  %-9s%-10s%s\n", verdict, one.check,
                            Printable(one.text));
      if (!one.fix.empty())
        absl::StrAppendFormat(&output_.text, "%21sfix: %s\n", "", Printable(one.fix));
      if (one.verdict == doctor::Verdict::kProblem) output_.exit_status = 1;
    }
  }

  void Unanswered(const Failure& failure) {
    const auto problem = [&](const char* check, const char* fix) {
      return doctor::Findings{
          {doctor::Verdict::kProblem, check, failure.what(), FixFor(failure, fix)}};
    };
    if (output_.json.contains("server_version")) {
      Add("store", "The store",
          problem("cluster", "see that etcd has a quorum, and that this node reaches it"));
    } else {
      Add("server", "The server",
          problem("server", "see that ckptd runs, and that its --listen is reachable from here"));
    }
    output_.json["error"] = {{"code", ckpt::CodeName(failure.code())},
                             {"message", HideTokens(failure.what())}};
    if (failure.code() == ckpt::Code::kUnavailable) output_.exit_status = 4;
    conclusion_ = "No save can be made.";
  }

  // With `host`, it also tries transfers.
  void AskStore(const std::optional<doctor::Host>& host) {
    Store store(arguments_);

    const auto server = store.Ask<v1::InspectReply>(v1::InspectRequest());
    const HostPort node = store.node();
    output_.json["server_version"] = server.version();
    const auto judge = [&](const v1::InspectReply& reply, const std::string& address) {
      doctor::Findings found = doctor::JudgeServer(reply, address);
      if (host)
        std::ranges::move(doctor::JudgeRails(host->ports, reply), std::back_inserter(found));
      return found;
    };
    Add("server", "The server", judge(server, node.ToString()));
    auto survey = store.Ask<v1::SurveyReply>(v1::SurveyRequest());
    if (survey.has_archive()) TryArchive(store, survey);
    std::vector<HostPort> others;
    doctor::Findings findings = doctor::JudgeStore(survey);
    for (const v1::SurveyReply::Node& other : survey.nodes()) {
      const absl::StatusOr<HostPort> address = ParseHostPort(other.address());
      if (!other.up() || !other.trouble().empty() || !address.ok() || *address == node) continue;
      others.push_back(*address);
      v1::InspectReply reply;
      if (!store.AskNode(other.address(), v1::InspectRequest(), reply).ok()) continue;
      for (doctor::Finding& one : judge(reply, other.address())) {
        if (one.check != "server") one.text = other.address() + ": " + one.text;
        if (one.verdict != doctor::Verdict::kOk) findings.push_back(std::move(one));
      }
    }
    Add("store",
        survey.cluster().empty() ? "The store"
                                 : absl::StrCat("The cluster ", survey.cluster(),
                                                ", with --replicas ", survey.replicas()),
        findings);
    ListNodes(survey, node);
    ListLacking(survey);
    if (!host) return;
    const Trials trials = RunTrials(arguments_, *host, node, server, others);
    Add("trials", "Trial transfers", trials.findings);
    output_.json["transport"] = trials.transport;
    conclusion_ =
        trials.path.empty() ? "No save can be made." : "A save will take " + trials.path + ".";
  }

  void ListNodes(const v1::SurveyReply& survey, const HostPort& asked) {
    output_.json.update({{"cluster", survey.cluster()},
                         {"replicas", survey.replicas()},
                         {"awaited_nodes", survey.awaited()}});
    Fields& nodes = output_.json["nodes"] = Fields::array();
    std::vector<Row> rows = {{"", "NODE", "ADDRESS", "STATE", "STORED", "FREE", ""}};
    for (const v1::SurveyReply::Node& node : survey.nodes()) {
      const std::string address = node.address().empty() ? asked.ToString() : node.address();
      const bool drained = node.drained();
      nodes.push_back({{"id", node.id()},
                       {"address", address},
                       {"zone", node.zone()},
                       {"up", node.up()},
                       {"draining", node.draining()},
                       {"drained", drained},
                       {"trouble", node.trouble()},
                       {"stored_bytes", node.stored_bytes()},
                       {"free_bytes", node.free_bytes()},
                       {"stray_stripes", node.stray_stripes()}});
      rows.push_back({"", node.id().substr(0, 8), address,
                      absl::StrCat(node.up() ? "up" : "down", drained           ? ", drained"
                                                              : node.draining() ? ", draining"
                                                                                : ""),
                      FormatBytes(node.stored_bytes()),
                      node.up() ? FormatBytes(node.free_bytes()) : "", node.zone()});
      if (!node.zone().empty()) rows[0].back() = "ZONE";
    }
    if (!survey.cluster().empty()) absl::StrAppend(&output_.text, "\n", Table(rows));
  }

  void ListLacking(const v1::SurveyReply& survey) {
    output_.json.update({{"checkpoint_count", survey.checkpoints()},
                         {"lacking_count", survey.short_checkpoints()}});
    Fields& lacking = output_.json["lacking"] = Fields::array();
    std::vector<Row> rows = {{"", "COPIES", "CHECKPOINT"}};
    for (const v1::SurveyReply::Short& one : survey.worst()) {
      const v1::Summary& summary = one.summary();
      lacking.push_back(
          {{"run", summary.run()}, {"step", summary.step()}, {"copies", one.copies()}});
      rows.push_back({"", absl::StrCat(one.copies(), " of ", survey.replicas()),
                      absl::StrCat(summary.run(), "@", summary.step())});
    }
    if (!lacking.empty()) absl::StrAppend(&output_.text, "\n", Table(rows));
  }

  const Arguments& arguments_;
  Output output_{Fields::object()};
  Fields findings_ = Fields::array();
  std::string conclusion_;
};

}  // namespace

Output Doctor(const Arguments& arguments) {
  if (arguments.only == "store" && arguments.url.servers.empty()) {
    throw Failure(ckpt::Code::kInvalidArgument, "--only store needs a URL");
  }
  return Examination(arguments).Run();
}

}  // namespace ckptd::cli
