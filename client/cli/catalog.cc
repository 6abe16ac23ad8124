// ls, show, rm, pin and unpin: the commands that move no tensor bytes.

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/command.h"
#include "client/cli/table.h"
#include "common/box.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

std::string Created(const ckpt::CheckpointInfo& info) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromUnixMillis(info.created_unix_ms),
                          absl::UTCTimeZone());
}

Fields FieldsOf(const ckpt::CheckpointInfo& info) {
  Fields fields = {{"step", info.step},
                   {"id", info.id.ToString()},
                   {"pinned", info.pinned},
                   {"suspect", info.suspect}};
  fields.update(!info.damage.empty() ? Fields{{"damage", info.damage}}
                                     : Fields{{"created", Created(info)},
                                              {"bytes", info.bytes},
                                              {"stored_bytes", info.stored_bytes},
                                              {"tensor_count", info.tensors},
                                              {"blob_count", info.blobs},
                                              {"world_size", info.world_size}});
  return fields;
}

Row RowOf(const ckpt::CheckpointInfo& info) {
  const std::string step = std::to_string(info.step);
  if (!info.damage.empty()) return {step, "", "", "", "damaged: " + info.damage};
  return {step, Created(info), FormatBytes(info.bytes), std::to_string(info.tensors),
          absl::StrCat(info.pinned ? "pinned " : "", info.suspect ? "suspect: verify it" : "")};
}

// `others` is ordered by run and step.
void ListRuns(const std::vector<ckpt::CheckpointInfo>& others, Output& output) {
  std::vector<Row> rows = {{"CHECKPOINTS", "LATEST", "STORED", "RUN"}};
  Fields& runs = output.json["runs"] = Fields::array();
  for (auto first = others.begin(); first != others.end();) {
    auto end = first;
    uint64_t stored = 0;
    for (; end != others.end() && end->run == first->run; ++end) stored += end->stored_bytes;
    const int64_t latest = std::prev(end)->step;
    runs.push_back({{"run", first->run},
                    {"checkpoint_count", end - first},
                    {"latest_step", latest},
                    {"stored_bytes", stored}});
    rows.push_back({std::to_string(end - first), std::to_string(latest), FormatBytes(stored),
                    first->run.empty() ? "(unknown) damaged: " + first->damage : first->run});
    first = end;
  }
  if (!others.empty()) absl::StrAppend(&output.text, output.text.empty() ? "" : "\n", Table(rows));
}

int64_t StepOf(const Arguments& arguments, const char* alternative) {
  if (arguments.url.step) return *arguments.url.step;
  throw Failure(
      ckpt::Code::kInvalidArgument,
      absl::StrCat("say which step, as in ", arguments.url.ToString(), "@100", alternative));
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
  Fields checkpoints = Fields::array();
  std::vector<Row> rows = {{"STEP", "CREATED", "SIZE", "TENSORS", ""}};
  std::vector<ckpt::CheckpointInfo> others;
  for (ckpt::CheckpointInfo& info : Must(ckpt::List(UrlAt(url, std::nullopt), arguments.run))) {
    if (url.run.empty() || info.run != url.run) {
      if (!url.step) others.push_back(std::move(info));
    } else if (url.step.value_or(info.step) == info.step) {
      checkpoints.push_back(FieldsOf(info));
      rows.push_back(RowOf(info));
    }
  }
  if (url.step && checkpoints.empty()) {
    throw Failure(ckpt::Code::kNotFound, "there is no checkpoint " + url.ToString());
  }
  Output output{.json = {{"url", url.ToString()}}, .text = checkpoints.empty() ? "" : Table(rows)};
  if (!url.run.empty()) output.json["checkpoints"] = std::move(checkpoints);
  ListRuns(others, output);
  if (output.text.empty()) output.text = "no checkpoints in " + url.ToString() + "\n";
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
                       {"created", Created(info)},
                       {"size", absl::StrCat(FormatBytes(info.bytes), ", stored in ",
                                             FormatBytes(info.stored_bytes))},
                       {"ranks", std::to_string(info.world_size)},
                       {"pinned", info.pinned ? "yes" : "no"}}) +
                "\n" + Table(rows);
  return output;
}

Output Remove(const Arguments& arguments) {
  if (arguments.all && arguments.url.step) {
    throw Failure(ckpt::Code::kInvalidArgument, "give a step or --all, not both");
  }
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

Output Pin(const Arguments& arguments) { return SetPinned(arguments, true); }
Output Unpin(const Arguments& arguments) { return SetPinned(arguments, false); }

}  // namespace ckptd::cli
