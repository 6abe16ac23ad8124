// ls, show, rm, rewind, pin and unpin: the commands that move no tensor bytes.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/cli/command.h"
#include "client/cli/store.h"
#include "client/cli/table.h"
#include "common/layout/box.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

std::string Timestamp(int64_t unix_ms) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromUnixMillis(unix_ms), absl::UTCTimeZone());
}

// Such as "42 s" or "3 d". The two clocks may disagree a little.
std::string Age(int64_t unix_ms) {
  const int64_t seconds =
      std::max<int64_t>(absl::ToInt64Seconds(absl::Now() - absl::FromUnixMillis(unix_ms)), 0);
  for (const auto& [unit, length] : {std::pair("d", 86400), {"h", 3600}, {"min", 60}}) {
    if (seconds >= 2 * length) return absl::StrCat(seconds / length, " ", unit);
  }
  return absl::StrCat(seconds, " s");
}

// JSON has no number for NaN or infinity, so those are strings.
Fields MetricFields(const ckpt::Metrics& metrics) {
  Fields fields = Fields::object();
  for (const auto& [name, value] : metrics)
    fields[name] = std::isfinite(value) ? Fields(value) : Fields(absl::StrCat(value));
  return fields;
}

std::string MetricText(const ckpt::Metrics& metrics) {
  return absl::StrJoin(metrics, " ", absl::PairFormatter("="));
}

Fields FieldsOf(const ckpt::CheckpointInfo& info) {
  Fields fields = {{"step", info.step},
                   {"id", info.id.ToString()},
                   {"pinned", info.pinned},
                   {"suspect", info.suspect},
                   {"damaged", info.damaged},
                   {"archived", info.archived},
                   {"only_archived", info.only_archived}};
  fields.update(!info.damage.empty() ? Fields{{"damage", info.damage}}
                                     : Fields{{"created", Timestamp(info.created_unix_ms)},
                                              {"bytes", info.bytes},
                                              {"stored_bytes", info.stored_bytes},
                                              {"tensor_count", info.tensors},
                                              {"blob_count", info.blobs},
                                              {"world_size", info.world_size},
                                              {"writer", info.writer},
                                              {"origin", info.origin},
                                              {"metrics", MetricFields(info.metrics)}});
  return fields;
}

using Infos = std::vector<ckpt::CheckpointInfo>;
using RunOverview = v1::OverviewReply::Run;

std::string StateOf(const ckpt::CheckpointInfo& info) {
  if (!info.damage.empty())
    return absl::StrCat("damaged, id ", info.id.ToString(), ": ", info.damage);
  if (info.damaged) return "damaged";
  return info.suspect ? "suspect: verify it" : "";
}

Row RowOf(const ckpt::CheckpointInfo& info) {
  const std::string step = std::to_string(info.step);
  const std::string state = absl::StrCat(info.pinned ? "pinned " : "", info.best ? "best " : "",
                                         info.only_archived ? "only archived "
                                         : info.archived    ? "archived "
                                                            : "",
                                         StateOf(info));
  if (!info.damage.empty()) return {step, "", "", "", "", "", "", "", state};
  return {step,
          Age(info.created_unix_ms),
          FormatBytes(info.bytes),
          FormatBytes(info.stored_bytes),
          std::to_string(info.tensors),
          std::to_string(info.world_size),
          info.writer,
          MetricText(info.metrics),
          state};
}

uint64_t SumOf(const Infos& infos, uint64_t ckpt::CheckpointInfo::* bytes) {
  uint64_t sum = 0;
  for (const ckpt::CheckpointInfo& info : infos) sum += info.*bytes;
  return sum;
}

Fields SavesOf(const RunOverview& run) {
  Fields saves = Fields::array();
  for (const v1::OverviewReply::Save& save : run.saves()) {
    saves.push_back({{"step", save.step()},
                     {"id", absl::BytesToHexString(save.id())},
                     {"started", Timestamp(save.started_unix_ms())},
                     {"world_size", save.world_size()}});
  }
  return saves;
}

void ListSteps(const Infos& infos, const RunOverview& run, Output& output) {
  Fields& checkpoints = output.json["checkpoints"] = Fields::array();
  const bool any_metrics =
      std::ranges::any_of(infos, [](const auto& info) { return !info.metrics.empty(); });
  std::vector<Row> rows = {{"STEP", "AGE", "SIZE", "STORED", "TENSORS", "RANKS", "WRITER",
                            any_metrics ? "METRICS" : "", ""}};
  for (const ckpt::CheckpointInfo& info : infos) {
    checkpoints.push_back(FieldsOf(info));
    checkpoints.back()["best"] = info.best;
    rows.push_back(RowOf(info));
  }
  for (const v1::OverviewReply::Save& save : run.saves()) {
    rows.push_back({std::to_string(save.step()), Age(save.started_unix_ms()), "", "", "",
                    std::to_string(save.world_size()), "", "", "saving"});
  }
  output.json.update({{"saves", SavesOf(run)}, {"disk_bytes", run.disk_bytes()}});
  if (rows.size() > 1) output.text = Table(rows);
  if (infos.size() < 2) return;
  absl::StrAppend(&output.text, FormatBytes(SumOf(infos, &ckpt::CheckpointInfo::bytes)),
                  " of checkpoints take ", FormatBytes(run.disk_bytes()), " on disk\n");
}

void ListRuns(const std::map<std::string, Infos>& by_run, v1::OverviewReply& overview,
              Output& output) {
  std::vector<Row> rows = {
      {"CHECKPOINTS", "PINNED", "LATEST", "AGE", "SIZE", "ON DISK", "SAVING", "RUN", ""}};
  Fields& runs = output.json["runs"] = Fields::array();
  for (const auto& [name, infos] : by_run) {
    const RunOverview& run = (*overview.mutable_runs())[name];
    const uint64_t bytes = SumOf(infos, &ckpt::CheckpointInfo::bytes);
    const auto pinned = std::ranges::count(infos, true, &ckpt::CheckpointInfo::pinned);
    const auto suspect = std::ranges::count_if(infos, [](const ckpt::CheckpointInfo& info) {
      return info.suspect || !info.damage.empty();
    });
    runs.push_back({{"run", name},
                    {"checkpoint_count", infos.size()},
                    {"pinned_count", pinned},
                    {"suspect_count", suspect},
                    {"latest_step", infos.empty() ? Fields() : Fields(infos.back().step)},
                    {"bytes", bytes},
                    {"stored_bytes", SumOf(infos, &ckpt::CheckpointInfo::stored_bytes)},
                    {"disk_bytes", run.disk_bytes()},
                    {"saves", SavesOf(run)}});
    if (name.empty()) {
      for (const ckpt::CheckpointInfo& info : infos) {
        runs.back()["checkpoints"].push_back(FieldsOf(info));
        rows.push_back({"1", info.pinned ? "1" : "", std::to_string(info.step), "", "", "", "",
                        "(unknown)", StateOf(info)});
      }
      continue;
    }
    runs.back()["writer"] = infos.empty() ? "" : infos.back().writer;
    rows.push_back({std::to_string(infos.size()), pinned == 0 ? "" : std::to_string(pinned),
                    infos.empty() ? "" : std::to_string(infos.back().step),
                    run.latest_unix_ms() == 0 ? "" : Age(run.latest_unix_ms()), FormatBytes(bytes),
                    FormatBytes(run.disk_bytes()),
                    run.saves().empty() ? "" : std::to_string(run.saves(0).step()), name,
                    suspect == 0 ? "" : absl::StrCat(suspect, " suspect")});
  }
  if (!by_run.empty()) absl::StrAppend(&output.text, output.text.empty() ? "" : "\n", Table(rows));
}

void AddTotal(const Infos& all, const v1::OverviewReply& overview, size_t runs, Output& output) {
  uint64_t disk_bytes = 0;
  for (const auto& [name, run] : overview.runs()) disk_bytes += run.disk_bytes();
  const uint64_t bytes = SumOf(all, &ckpt::CheckpointInfo::bytes);
  output.json["total"] = {
      {"checkpoint_count", all.size()}, {"bytes", bytes}, {"disk_bytes", disk_bytes}};
  if (runs < 2) return;
  absl::StrAppend(&output.text, "in all ", runs, " runs, ", FormatBytes(bytes),
                  " of checkpoints take ", FormatBytes(disk_bytes), " on disk\n");
}

void ListQuotas(const v1::OverviewReply& overview, Output& output) {
  Fields& quotas = output.json["quotas"] = Fields::array();
  for (const v1::OverviewReply::Quota& quota : overview.quotas()) {
    const std::string prefix = quota.prefix().empty() ? "/" : quota.prefix();
    quotas.push_back(
        {{"prefix", prefix}, {"used_bytes", quota.used()}, {"limit_bytes", quota.limit()}});
    absl::StrAppend(&output.text, "the quota of ", Quote(prefix), ": ", FormatBytes(quota.used()),
                    " of ", FormatBytes(quota.limit()), " used\n");
  }
}

void ListArchive(const v1::ArchiveStatus& archive, Output& output) {
  const std::string& trouble = archive.trouble().empty() ? archive.stall() : archive.trouble();
  output.json["archive"] = {
      {"path", archive.path()},
      {"archived_count", archive.archived()},
      {"only_archived_count", archive.only_archived()},
      {"waiting_count", archive.waiting()},
      {"oldest_waiting",
       archive.waiting() == 0 ? Fields() : Fields(Timestamp(archive.oldest_waiting_unix_ms()))},
      {"trouble", trouble}};
  absl::StrAppend(&output.text, "the archive ", Printable(archive.path()), " has ",
                  archive.archived(), " of ", archive.archived() + archive.waiting());
  if (archive.waiting() > 0)
    absl::StrAppend(&output.text, ", and is ", Age(archive.oldest_waiting_unix_ms()), " behind");
  absl::StrAppend(&output.text, trouble.empty() ? "" : "; ", Printable(trouble), "\n");
}

int64_t StepOf(const Arguments& arguments, const char* alternative) {
  if (arguments.url.step) return *arguments.url.step;
  throw Failure(
      ckpt::Code::kInvalidArgument,
      absl::StrCat("say which step, as in ", arguments.url.ToString(), "@100", alternative));
}

Output RemoveById(const Arguments& arguments) {
  v1::RemoveRequest request;
  request.set_run(arguments.url.run);
  request.set_id(arguments.id.value_or(Id()).Bytes());
  const auto reply = Store(arguments).Ask<v1::RemoveReply>(request);
  return {{{"url", arguments.url.ToString()}, {"removed", reply.removed()}},
          absl::StrCat("removed the checkpoint ", absl::BytesToHexString(request.id()), "\n")};
}

Output SetPinned(const Arguments& arguments, bool pinned) {
  const int64_t step = StepOf(arguments, "");
  ckpt::Run run = OpenRun(arguments);
  Must(pinned ? run.Pin(step) : run.Unpin(step));
  const std::string url = arguments.url.ToString();
  return {{{"url", url}, {"step", step}, {"pinned", pinned}},
          absl::StrCat(pinned ? "pinned " : "unpinned ", url, "\n")};
}

}  // namespace

Output List(const Arguments& arguments) {
  const Url& url = arguments.url;
  // First, so that a save that ends meanwhile is not missed.
  v1::OverviewRequest request;
  request.set_run(url.run);
  auto overview = Store(arguments).Ask<v1::OverviewReply>(request);
  std::map<std::string, Infos> by_run;
  for (ckpt::CheckpointInfo& info : Must(ckpt::List(UrlAt(url, std::nullopt), arguments.run))) {
    if (!url.step || (info.run == url.run && info.step == url.step))
      by_run[info.run].push_back(std::move(info));
  }
  if (url.step && by_run.empty()) {
    throw Failure(ckpt::Code::kNotFound, "there is no checkpoint " + url.ToString());
  }
  for (auto& [name, run] : *overview.mutable_runs()) {
    if (url.step) run.clear_saves();
    if (!run.saves().empty()) by_run[name];
  }
  Infos all;
  for (const auto& [name, infos] : by_run) all.insert(all.end(), infos.begin(), infos.end());
  const size_t runs = by_run.size();
  Output output{.json = {{"url", url.ToString()}}};
  if (!url.run.empty()) {
    ListSteps(by_run[url.run], (*overview.mutable_runs())[url.run], output);
    by_run.erase(url.run);
  }
  ListRuns(by_run, overview, output);
  if (output.text.empty()) output.text = "no checkpoints in " + url.ToString() + "\n";
  if (!url.step) AddTotal(all, overview, runs, output);
  ListQuotas(overview, output);
  if (overview.has_archive()) ListArchive(overview.archive(), output);
  return output;
}

Output Show(const Arguments& arguments) {
  const ckpt::Checkpoint checkpoint = FindCheckpoint(arguments);
  const ckpt::CheckpointInfo info = checkpoint.info();
  const std::string url = UrlAt(arguments.url, info.step);
  Output output{.json = {{"url", url}}};
  output.json.update(FieldsOf(info));
  std::vector<Row> rows = {{"TYPE", "SHAPE", "SIZE", "NAME"}};
  for (const bool blob : {false, true}) {
    Fields& list = output.json[blob ? "blobs" : "tensors"] = Fields::array();
    for (const ckpt::Entry& entry : Must(blob ? checkpoint.Blobs() : checkpoint.Tensors())) {
      const std::string type = blob ? "blob" : ckpt::DTypeName(entry.dtype);
      Fields& fields = list.emplace_back(Fields{{"name", entry.name}, {"bytes", entry.bytes}});
      if (!blob) fields.update({{"dtype", type}, {"shape", entry.shape}});
      if (entry.rank) fields["rank"] = *entry.rank;
      rows.push_back({type, blob ? "" : FormatShape(entry.shape), FormatBytes(entry.bytes),
                      entry.name + (entry.rank ? absl::StrCat(" (rank ", *entry.rank, ")") : "")});
    }
  }
  output.text = Table({{"url", url},
                       {"id", info.id.ToString()},
                       {"created", absl::StrCat(Timestamp(info.created_unix_ms), ", ",
                                                Age(info.created_unix_ms), " ago")},
                       {"writer", absl::StrCat(info.writer.empty() ? "unknown" : info.writer,
                                               info.origin.empty() ? "" : ", on ", info.origin)},
                       {"size", absl::StrCat(FormatBytes(info.bytes), ", stored in ",
                                             FormatBytes(info.stored_bytes))},
                       {"holds", absl::StrCat("tensors: ", info.tensors, ", blobs: ", info.blobs)},
                       {"ranks", std::to_string(info.world_size)},
                       {"pinned", info.pinned ? "yes" : "no"},
                       {"archived", info.only_archived ? "yes, and not on the disks"
                                    : info.archived    ? "yes"
                                                       : "no"},
                       {"metrics", info.metrics.empty() ? "none" : MetricText(info.metrics)},
                       {"state", info.suspect ? StateOf(info) : "no damage is known"}}) +
                "\n" + Table(rows);
  return output;
}

Output Remove(const Arguments& arguments) {
  if ((arguments.all && arguments.url.step) ||
      (arguments.id && (arguments.all || arguments.url.step))) {
    throw Failure(ckpt::Code::kInvalidArgument, "give only one of a step, --all and --id");
  }
  if (arguments.id) return RemoveById(arguments);
  uint64_t removed = 1;
  if (arguments.all) {
    removed = Must(OpenRun(arguments).RemoveAll());
  } else {
    const int64_t step = StepOf(arguments, ", or give --all");
    Must(OpenRun(arguments).Remove(step));
  }
  const std::string url = arguments.url.ToString();
  return {{{"url", url}, {"removed", removed}},
          absl::StrCat("removed ", url, arguments.all ? absl::StrCat(": ", removed, " in all") : "",
                       "\n")};
}

Output Rewind(const Arguments& arguments) {
  const int64_t step = StepOf(arguments, "");
  const uint64_t removed = Must(OpenRun(arguments).Rewind(step));
  const std::string url = arguments.url.ToString();
  return {{{"url", url}, {"step", step}, {"removed", removed}},
          absl::StrCat("rewound to ", url, "; later steps removed: ", removed, "\n")};
}

Output Pin(const Arguments& arguments) { return SetPinned(arguments, true); }
Output Unpin(const Arguments& arguments) { return SetPinned(arguments, false); }

}  // namespace ckptd::cli
