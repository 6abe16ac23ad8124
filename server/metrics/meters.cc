#include "server/metrics/meters.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <map>
#include <string>
#include <utility>

#include "common/net/link_messages.h"
#include "common/status.h"

namespace ckptd::server {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;

// In the order of their enums.
constexpr std::array kOperationNames = {"save", "restore", "verify", "probe", "peer"};
constexpr std::array kStageNames = {"call", "slot", "save", "scrub"};

class PrometheusMeters final : public Meters {
 public:
  PrometheusMeters() {
    auto& bytes = Family(prometheus::BuildCounter(), "link_bytes_total", "Bytes of slots served.");
    auto& times = Family(prometheus::BuildHistogram(), "slot_duration_seconds",
                         "From a slot's request until its reply, with the disks.");
    const Histogram::BucketBoundaries bounds = {0.001, 0.004, 0.016, 0.064, 0.25, 1, 4};
    for (const char* transport : kTransports) {
      for (size_t at = 0; at < kOperationNames.size(); ++at) {
        const prometheus::Labels labels = {{"transport", transport},
                                           {"operation", kOperationNames[at]}};
        slots_[transport][at] = {&bytes.Add(labels), &times.Add(labels, bounds)};
      }
    }
    auto& failures =
        Family(prometheus::BuildCounter(), "failures_total", "Failures, by where and why.");
    for (size_t stage = 0; stage < kStageNames.size(); ++stage) {
      for (size_t code = 1; code < kCodeCount; ++code) {
        failures_[stage][code] = &failures.Add(
            {{"stage", kStageNames[stage]}, {"cause", CauseName(static_cast<Code>(code))}});
      }
    }
  }

  std::shared_ptr<prometheus::Collectable> collectable() const override { return registry_; }

  void SlotServed(absl::string_view transport, Operation operation, uint64_t bytes,
                  absl::Duration taken) override {
    const auto [counter, histogram] = slots_.at(transport)[static_cast<size_t>(operation)];
    counter->Increment(static_cast<double>(bytes));
    histogram->Observe(absl::ToDoubleSeconds(taken));
  }
  void DiskRequests(int64_t more) override { disk_requests_.Increment(static_cast<double>(more)); }
  void SaveDurable(absl::Duration taken) override { saves_.Observe(absl::ToDoubleSeconds(taken)); }
  void Failed(Stage stage, Code cause) override {
    // That a run is new is an answer.
    if (cause == Code::kOk || (stage == Stage::kCall && cause == Code::kNotFound)) return;
    failures_[static_cast<size_t>(stage)].at(static_cast<size_t>(cause))->Increment();
  }
  void Scrubbed(uint64_t bytes) override { scrubbed_.Increment(static_cast<double>(bytes)); }
  void ScrubRoundEnded() override { scrub_rounds_.Increment(); }

 private:
  static constexpr size_t kCodeCount = static_cast<size_t>(Code::kUnauthenticated) + 1;

  template <typename Metric>
  prometheus::Family<Metric>& Family(prometheus::detail::Builder<Metric> builder,
                                     const std::string& name, const char* help) {
    return builder.Name("ckptd_" + name).Help(help).Register(*registry_);
  }

  const std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
  std::map<absl::string_view, std::array<std::pair<Counter*, Histogram*>, kOperationNames.size()>>
      slots_;
  std::array<std::array<Counter*, kCodeCount>, kStageNames.size()> failures_{};
  Gauge& disk_requests_ =
      Family(prometheus::BuildGauge(), "disk_requests", "Reads and writes that wait for the disks.")
          .Add({});
  Histogram& saves_ =
      Family(prometheus::BuildHistogram(), "save_duration_seconds",
             "From a save's first rank until it is durable.")
          .Add({}, Histogram::BucketBoundaries{0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000});
  Counter& scrubbed_ = Family(prometheus::BuildCounter(), "scrub_bytes_total",
                              "Bytes that the scrubber has checked.")
                           .Add({});
  Counter& scrub_rounds_ =
      Family(prometheus::BuildCounter(), "scrub_rounds_total", "Rounds that it has finished.")
          .Add({});
};

}  // namespace

std::unique_ptr<Meters> Meters::Create() { return std::make_unique<PrometheusMeters>(); }

}  // namespace ckptd::server
