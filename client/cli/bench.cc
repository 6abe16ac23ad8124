// bench: the link alone, the server's disks alone, and then saves and restores through both.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/bench_memory.h"
#include "client/cli/command.h"
#include "client/cli/progress_bar.h"
#include "client/run/probe.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

// Below this much of the slower of the link and the disks, neither explains the rate.
constexpr double kExplained = 0.7;
constexpr uint64_t kEnoughToJudge = 64 * kMiB;

struct Figure {
  const char* key;
  const char* label;
};

// The link, the disks, and both.
using Direction = std::array<Figure, 3>;
constexpr Direction kSaving = {{{"link_put", "link, to the server"},
                                {"disk_write", "disks, write and sync"},
                                {"save", "durable save"}}};
constexpr Direction kRestoring = {
    {{"link_get", "link, from the server"}, {"disk_read", "disks, read"}, {"restore", "restore"}}};

// GPU memory over rdma, forced either way.
struct ForcedStaging {
  client::Staging staging;
  Figure put;
  Figure get;
};
constexpr std::array<ForcedStaging, 2> kStagings = {{{client::Staging::kNever,
                                                      {"direct_put", "link, direct, out"},
                                                      {"direct_get", "link, direct, back"}},
                                                     {client::Staging::kAlways,
                                                      {"staged_put", "link, staged, out"},
                                                      {"staged_get", "link, staged, back"}}}};

std::string FallbackOf(const ckpt::Report& report) { return report.fallback; }
std::string FallbackOf(const client::Report& report) {
  return absl::StrJoin(report.fallbacks, "; ");
}

std::string NicsOf(const ckpt::Report& report) { return report.nics; }
std::string NicsOf(const client::Report& report) { return absl::StrJoin(report.nics, ", "); }

class BenchRunner {
 public:
  explicit BenchRunner(const Arguments& arguments) : arguments_(arguments), context_(Connect({})) {}

  void MeasureLink(BenchMemory& memory) {
    for (const auto kind : {v1::Request::PUT, v1::Request::GET}) {
      const client::Report report =
          Internally(client::ProbeLink(*context_, kind, memory.bytes(), bar_.callback()));
      Record(kind == v1::Request::PUT ? kSaving[0] : kRestoring[0], report, report.duration);
    }
    if (memory.on_host() || path_["transport"] != kRdma) return;
    for (size_t way = 0; way < kStagings.size(); ++way) {
      const auto& [staging, put, get] = kStagings[way];
      if (forced_[way] == nullptr) forced_[way] = Connect(staging);
      for (const auto kind : {v1::Request::PUT, v1::Request::GET}) {
        const client::Report report =
            Internally(client::ProbeLink(*forced_[way], kind, memory.bytes(), bar_.callback()));
        // Where the NIC cannot reach the GPU at all, there is no direct rate.
        if (staging == client::Staging::kNever && report.bytes_staged > 0) continue;
        rates_[(kind == v1::Request::PUT ? put : get).key].push_back(
            GigabytesPerSecond(report.bytes, absl::ToDoubleSeconds(report.duration)));
      }
    }
  }

  void MeasureDisks() {
    v1::MeasureDisksRequest request;
    request.set_bytes(arguments_.size);
    request.set_limit_ms(arguments_.run.timeout.count() / 4);
    v1::MeasureDisksReply reply;
    const CancelCheck cancel_check = [progress = bar_.callback()] {
      return client::Consult(progress);
    };
    const absl::Status measured = context_->servers.Pick()
                                      .Try(request, reply, context_->options.timeout, cancel_check)
                                      .status;
    if (absl::IsPermissionDenied(measured) && arguments_.only.empty()) {
      why_no_disks_ = std::string(measured.message());
      return;
    }
    Internally(measured);
    rates_[kSaving[1].key].push_back(reply.write_bytes_per_second() / 1e9);
    rates_[kRestoring[1].key].push_back(reply.read_bytes_per_second() / 1e9);
  }

  void MeasureStore(BenchMemory& memory, ckpt::Run& run) {
    const BenchMemory::RoundTripTimes trip =
        memory.RoundTrip(run, arguments_.tensor_size, bar_.callback());
    Record(kSaving[2], trip.saved, trip.until_durable);
    Record(kRestoring[2], trip.restored, trip.until_restored);
  }

  void Describe(Output& output) const {
    output.json.update(path_);
    if (!path_.empty()) {
      const std::string fallback = path_["fallback"];
      absl::StrAppend(&output.text, " over ", WithNics(path_["transport"], path_["nics"]),
                      fallback.empty() ? "" : " (" + Printable(fallback) + ")");
    }
    absl::StrAppend(&output.text, ", median of ", arguments_.repeat, "\n");
    for (const Direction& direction : {kSaving, kRestoring}) Describe(direction, output);
    for (const ForcedStaging& way : kStagings) {
      for (const Figure& figure : {way.put, way.get}) {
        if (rates_.contains(figure.key)) Describe(figure, output);
      }
    }
    if (why_no_disks_.empty()) return;
    output.json["disks_not_measured"] = why_no_disks_;
    absl::StrAppend(&output.text, "the disks were not measured: ", Printable(why_no_disks_), "\n");
  }

 private:
  std::shared_ptr<client::Context> Connect(std::optional<client::Staging> staging) const {
    client::RunOptions options = InternalOptions(arguments_);
    if (options.transport == kGds) options.transport = kShm;  // gds has no link of its own.
    return Internally(client::Connect(arguments_.url.ToString(), std::move(options), staging));
  }

  void Record(const Figure& figure, const auto& report, absl::Duration taken) {
    rates_[figure.key].push_back(GigabytesPerSecond(report.bytes, absl::ToDoubleSeconds(taken)));
    // A rail that failed in any round has slowed that round.
    if (!FallbackOf(report).empty()) fallback_ = FallbackOf(report);
    path_ = {{"transport", report.transport},
             {"nics", NicsOf(report)},
             {"bytes_staged", report.bytes_staged},
             {"fallback", fallback_}};
  }

  // Returns the median.
  double Describe(const Figure& figure, Output& output) const {
    std::vector<double> rates = rates_.at(figure.key);
    std::ranges::sort(rates);
    const double median = (rates[(rates.size() - 1) / 2] + rates[rates.size() / 2]) / 2;
    output.json[absl::StrCat(figure.key, "_gb_per_s")] = {{"median", median},
                                                          {"min", rates.front()},
                                                          {"max", rates.back()},
                                                          {"rounds", rates_.at(figure.key)}};
    absl::StrAppendFormat(&output.text, "%-23s%.3g GB/s (%.3g to %.3g)\n", figure.label, median,
                          rates.front(), rates.back());
    return median;
  }

  void Describe(const Direction& direction, Output& output) const {
    std::vector<double> medians;
    for (const Figure& figure : direction) {
      if (rates_.contains(figure.key)) medians.push_back(Describe(figure, output));
    }
    if (medians.size() < direction.size() || arguments_.size < kEnoughToJudge) return;
    const char* bottleneck = medians[0] < medians[1] ? "link" : "disks";
    if (medians[2] < kExplained * std::min(medians[0], medians[1])) bottleneck = "processors";
    output.json[absl::StrCat(direction[2].key, "_bottleneck")] = bottleneck;
    absl::StrAppend(&output.text, "  bottleneck: the ", bottleneck, "\n");
  }

  const Arguments& arguments_;
  const std::shared_ptr<client::Context> context_;
  std::array<std::shared_ptr<client::Context>, kStagings.size()> forced_;
  const ProgressBar bar_{"bench"};  // Also between the transfers.
  std::map<std::string, std::vector<double>> rates_;
  std::string why_no_disks_;
  std::string fallback_;
  Fields path_ = Fields::object();  // That the last transfer took.
};

}  // namespace

Output Bench(const Arguments& arguments) {
  if (arguments.url.step) throw Failure(ckpt::Code::kInvalidArgument, "bench takes no step");
  const auto wanted = [&](const char* part) {
    return arguments.only.empty() || arguments.only == part;
  };
  BenchMemory memory(arguments.memory, arguments.only == "disks" ? 1 : arguments.size);
  ckpt::Run run = OpenRun(ScratchUnder(arguments, "bench"));
  const absl::Cleanup remove = [&run] { run.RemoveAll(); };

  BenchRunner bencher(arguments);
  memory.Scramble();
  for (int round = 0; round < arguments.repeat; ++round) {
    if (wanted("link")) bencher.MeasureLink(memory);
    if (wanted("disks")) bencher.MeasureDisks();
    if (wanted("store")) bencher.MeasureStore(memory, run);
  }
  const char* where = memory.on_host() ? "host" : "gpu";
  Output output{{{"bytes", arguments.size}, {"repeat", arguments.repeat}, {"memory", where}},
                FormatBytes(arguments.size)};
  if (arguments.only != "disks")
    output.text += memory.on_host() ? " of host memory" : " of GPU memory";
  bencher.Describe(output);
  return output;
}

}  // namespace ckptd::cli
