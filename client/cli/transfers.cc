// push, pull and verify: the commands that read every byte.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "client/cli/command.h"
#include "client/cli/converter.h"
#include "client/cli/failures.h"
#include "client/cli/progress_bar.h"
#include "client/formats/conversion.h"
#include "client/formats/folder_plan.h"
#include "client/formats/model_reader.h"
#include "client/formats/new_folder.h"
#include "client/formats/pulled_folder.h"
#include "client/run/run.h"
#include "common/clock.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

using client::Item;

void AddTo(ckpt::State& state, const Item& item, std::byte* data) {
  if (item.blob) return state.AddBlob(item.name, data, item.bytes, {.of_rank = item.rank});
  state.Add(item.name, {.data = data,
                        .dtype = ckpt::DTypeFromName(item.dtype),
                        .shape = {item.shape.begin(), item.shape.end()},
                        .of_rank = item.rank});
}

client::View ViewOf(const client::Model::Entry& entry) {
  const Item& item = entry.item;
  const auto shard = std::make_shared<v1::Shard>();
  shard->set_name(item.name);
  shard->set_blob(item.blob);
  shard->set_dtype(item.blob ? "U8" : item.dtype);
  if (item.rank) shard->set_rank(*item.rank);
  for (const int64_t length : item.blob ? Shape{static_cast<int64_t>(item.bytes)} : item.shape) {
    shard->add_shape(length);
    shard->add_size(length);
    shard->add_offset(0);
  }
  client::View view{.shard = shard, .data = entry.data, .of_rank = item.rank};
  Internally(client::CheckView(view));
  return view;
}

// None: the run's next. A pulled checkpoint keeps its step, if the run has not come that far.
std::optional<int64_t> StepToPush(client::Run& run, client::Model& model) {
  if (!model.step) return std::nullopt;
  bool passed = false;
  Internally(client::List(*run.context(), /*under=*/false, [&](const v1::Checkpoint& one) {
    passed = passed || (one.summary().step() >= *model.step && !one.damaged());
  }));
  if (!passed) return model.step;
  model.notes.push_back(
      absl::StrCat("it was pulled from step ", *model.step, ", but the run has come that far"));
  return std::nullopt;
}

v1::Summary SummaryOf(const ckpt::CheckpointInfo& info) {
  v1::Summary summary;
  summary.set_step(info.step);
  summary.set_world_size(info.world_size);
  for (const auto& [name, value] : info.metrics) {
    v1::Metric& metric = *summary.add_metrics();
    metric.set_name(name);
    metric.set_value(value);
  }
  return summary;
}

std::vector<Item> ItemsOf(const ckpt::Checkpoint& checkpoint) {
  std::vector<Item> items;
  for (const bool blob : {false, true}) {
    for (const ckpt::Entry& entry : Must(blob ? checkpoint.Blobs() : checkpoint.Tensors())) {
      items.push_back({entry.name, blob, ckpt::DTypeName(entry.dtype),
                       Shape(entry.shape.begin(), entry.shape.end()), entry.bytes, entry.rank});
    }
  }
  return items;
}

std::string ReadWholeBlob(const ckpt::Checkpoint& checkpoint, const Item& blob) {
  std::string bytes(blob.bytes, '\0');
  ckpt::State state;
  AddTo(state, blob, reinterpret_cast<std::byte*>(bytes.data()));
  Must(checkpoint.Restore(state, {.strict = false}));
  return bytes;
}

std::vector<client::LaidOutFile> LayoutOf(const ckpt::Checkpoint& checkpoint,
                                          const std::vector<Item>& items) {
  const auto found = std::ranges::find(items, client::kLayoutBlob, &Item::name);
  if (found == items.end() || !found->blob || found->rank) return {};
  Must(Annotate(client::CheckLayoutSize(found->bytes), client::kLayoutBlob));
  absl::StatusOr<std::vector<client::LaidOutFile>> layout =
      client::DecodeLayout(ReadWholeBlob(checkpoint, *found));
  Must(Annotate(layout.status(), client::kLayoutBlob));
  return *std::move(layout);
}

client::Excerpt ExcerptOf(const ckpt::Checkpoint& checkpoint, const client::Wanted& wanted) {
  const std::vector<Item> items = ItemsOf(checkpoint);
  client::Excerpt excerpt =
      Internally(client::TakeExcerpt(items, LayoutOf(checkpoint, items), wanted));
  if (!wanted.dtype.empty()) {
    const auto read = [&](const Item& blob) { return ReadWholeBlob(checkpoint, blob); };
    Internally(client::CompleteConversion(wanted.dtype, read, excerpt));
  }
  return excerpt;
}

}  // namespace

Output DescribeTransfer(const char* verb, const Url& run, const ckpt::Report& report,
                        absl::Time start, const std::vector<std::string>& notes) {
  const std::string url = UrlAt(run, report.step);
  const double seconds = absl::ToDoubleSeconds(SteadyNow() - start);
  Output output{.json = {{"url", url},
                         {"step", report.step},
                         {"id", report.id.ToString()},
                         {"bytes", report.bytes},
                         {"bytes_sent", report.bytes_sent},
                         {"bytes_on_link", report.bytes_on_link},
                         {"bytes_staged", report.bytes_staged},
                         {"seconds", seconds},
                         {"transport", report.transport},
                         {"nics", report.nics},
                         {"fallback", report.fallback},
                         {"notes", notes}}};
  const bool partly_staged = !report.nics.empty() && report.bytes_staged > 0;
  const std::string staged =
      partly_staged ? ", with " + FormatBytes(report.bytes_staged) + " staged" : "";
  output.text = absl::StrFormat(
      "%s %s: %s in %.2f s, %.2f GB/s%s%s\n", verb, url, FormatBytes(report.bytes), seconds,
      GigabytesPerSecond(report.bytes, seconds),
      report.transport == "none" ? ", with no bytes to move"
                                 : " over " + WithNics(report.transport, report.nics) + staged,
      report.fallback.empty() ? "" : " (" + Printable(report.fallback) + ")");
  if (report.bytes_on_link < report.bytes_sent - report.bytes_sent / 100) {
    absl::StrAppend(&output.text, "compressed, ", FormatBytes(report.bytes_sent), " moved as ",
                    FormatBytes(report.bytes_on_link), "\n");
  }
  for (const std::string& note : notes)
    absl::StrAppend(&output.text, "note: ", Printable(note), "\n");
  return output;
}

Output Push(const Arguments& arguments) {
  const absl::Time start = SteadyNow();
  client::Model model = Must(
      client::ReadModel(arguments.path, arguments.follow_links ? client::OutsideFiles::kAll
                                                               : client::OutsideFiles::kWeights));
  client::State state;
  for (const client::Model::Entry& entry : model.entries) state.push_back(ViewOf(entry));
  CheckRoomToConnect();  // The model's headers may have taken it.
  const std::unique_ptr<client::Run> run =
      Internally(client::Run::Open(UrlAt(arguments.url, std::nullopt), InternalOptions(arguments)));
  const ProgressBar bar("push");
  const std::shared_ptr<client::Save> save = Internally(run->StartSave(
      state, {.step = arguments.url.step ? arguments.url.step : StepToPush(*run, model),
              .overwrite = arguments.overwrite,
              .progress = bar.callback(),
              .metrics = model.metrics,
              .ranks = model.ranks}));
  const ckpt::Report report = PublicReport(save->AwaitDurable(absl::InfiniteDuration()));
  return DescribeTransfer("pushed", arguments.url, report, start, model.notes);
}

Output Pull(const Arguments& arguments) {
  const absl::Time start = SteadyNow();
  const ckpt::Checkpoint checkpoint = FindCheckpoint(arguments);
  const client::Excerpt excerpt = ExcerptOf(checkpoint, arguments.wanted);
  const bool whole = arguments.wanted.select.empty() && !arguments.wanted.no_tensors;
  client::FolderPlan plan =
      whole && arguments.wanted.dtype.empty() && excerpt.layout.empty()
          ? Internally(client::PlanPulledFolder(excerpt.items, SummaryOf(checkpoint.info())))
          : client::PlanFolder(excerpt.items, excerpt.layout);

  const ProgressBar bar("pull");
  const std::unique_ptr<client::NewFolder> folder = Must(client::NewFolder::Create(arguments.path));
  ckpt::State state;
  Converter converter;
  uint64_t read_earlier = 0;
  for (const client::FolderPlan::File& file : plan.files) {
    const std::span<std::byte> bytes = Must(folder->Add(file.path, file.size));
    std::ranges::copy(std::as_bytes(std::span(file.preamble)), bytes.begin());
    for (const auto& [item, offset] : file.items) {
      const Item& stored = excerpt.stored.at({item.name, item.rank});
      if (const auto text = excerpt.rewritten.find({item.name, item.rank});
          text != excerpt.rewritten.end()) {
        std::ranges::copy(std::as_bytes(std::span(text->second)), bytes.data() + offset);
        read_earlier += stored.bytes;
      } else if (stored.dtype == item.dtype) {
        AddTo(state, stored, bytes.data() + offset);
      } else {
        converter.Add(stored, item.dtype, bytes.data() + offset);
      }
    }
  }
  const ckpt::Progress progress = bar.callback();
  const auto overall = [&](uint64_t done, uint64_t total) {
    return progress(done, total + converter.bytes());
  };
  ckpt::Report report = Must(checkpoint.Restore(state, {.strict = false, .progress = overall}));
  plan.notes.insert(plan.notes.end(), excerpt.notes.begin(), excerpt.notes.end());
  converter.Run(checkpoint, progress, report);
  Must(folder->Publish());
  report.bytes += read_earlier;
  if (whole) report.bytes = checkpoint.info().bytes;  // With the layout, as push counts.
  return DescribeTransfer("pulled", arguments.url, report, start, plan.notes);
}

Output Verify(const Arguments& arguments) {
  const ckpt::Checkpoint checkpoint = FindCheckpoint(arguments);
  const ProgressBar bar("verify");
  const ckpt::Report report = Must(checkpoint.Verify(bar.callback()));
  const std::string url = UrlAt(arguments.url, report.step);
  return {{{"url", url},
           {"step", report.step},
           {"id", report.id.ToString()},
           {"bytes", report.bytes},
           {"seconds", report.seconds},
           {"fallback", report.fallback}},
          absl::StrFormat("%s is whole: %s read and checked in %.2f s%s\n", url,
                          FormatBytes(report.bytes), report.seconds,
                          report.fallback.empty() ? "" : " (" + Printable(report.fallback) + ")")};
}

}  // namespace ckptd::cli
