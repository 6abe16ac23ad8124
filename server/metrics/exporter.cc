#include "server/metrics/exporter.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "common/log.h"
#include "common/net/address.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

// Users name runs, so only those that were saved last get series of their own.
constexpr size_t kMaxRunLabels = 200;

class Readings {
 public:
  template <typename Number>
  void Add(const std::string& name, const char* help, Number value,
           std::vector<prometheus::ClientMetric::Label> labels = {}) {
    prometheus::MetricFamily& family = families_[name];
    family.name = "ckptd_" + name;
    family.help = help;
    family.type = prometheus::MetricType::Gauge;
    family.metric.push_back({.label = std::move(labels), .gauge = {static_cast<double>(value)}});
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  std::map<std::string, prometheus::MetricFamily> families_;
};

void ReadServer(const v1::InspectReply& server, Readings& out) {
  out.Add("build_info", "Always 1.", 1, {{"version", server.version()}});
  out.Add("lanes", "Lanes that the server has.", server.lanes());
  out.Add("lanes_busy", "Lanes that a link holds.", server.busy_lanes());
  out.Add("links_waiting", "Links that wait for a lane.", server.waiting_links());
  out.Add("sessions", "Sessions of savers and readers.", server.sessions());
  out.Add("saves_in_flight", "Saves that this server coordinates.", server.saves());
  out.Add("metadata_bytes", "Memory of sessions and open saves.", server.metadata_bytes());
  out.Add("metadata_limit_bytes", "The most that they may take.", server.metadata_limit());
  for (const v1::InspectReply::Disk& disk : server.disks()) {
    const prometheus::ClientMetric::Label label = {"directory", Printable(disk.directory())};
    out.Add("disk_sound", "1, unless the data directory is away or failing.",
            disk.health() == v1::InspectReply::Disk::SOUND ? 1 : 0, {label});
    if (disk.health() == v1::InspectReply::Disk::AWAY) continue;
    out.Add("disk_size_bytes", "Of a data directory's file system.", disk.size_bytes(), {label});
    out.Add("disk_free_bytes", "What is free there.", disk.free_bytes(), {label});
  }
}

void ReadStore(const v1::SurveyReply& survey, Readings& out) {
  out.Add("checkpoints", "In the whole store.", survey.checkpoints());
  out.Add("checkpoints_lacking_copies", "Those with fewer sound copies than they should have.",
          survey.short_checkpoints());
  int down = 0;
  int troubles = survey.troubles_size();
  for (const v1::SurveyReply::Node& node : survey.nodes()) {
    down += node.up() || node.drained() ? 0 : 1;
    troubles += node.trouble().empty() ? 0 : 1;
  }
  out.Add("nodes", "Nodes of the store.", survey.nodes_size());
  out.Add("nodes_down", "Those that are down, and not drained.", down);
  out.Add("store_troubles", "Other faults of the store that ckpt doctor would name.", troubles);
}

void ReadArchive(const v1::ArchiveStatus& archive, Readings& out) {
  out.Add("archive_up", "1, unless ckpt doctor would name a fault of the archive.",
          archive.trouble().empty() && archive.stall().empty());
  out.Add("checkpoints_archived", "Those that the archive has.", archive.archived());
  out.Add("checkpoints_only_archived", "Those that have left the disks.", archive.only_archived());
  out.Add("checkpoints_awaiting_archive", "Those that it does not have yet.", archive.waiting());
  const absl::Time oldest = absl::FromUnixMillis(archive.oldest_waiting_unix_ms());
  out.Add("archive_lag_seconds", "The age of the oldest of those, or 0.",
          archive.waiting() == 0 ? 0 : absl::ToDoubleSeconds(absl::Now() - oldest));
}

void ReadRuns(const v1::OverviewReply& overview, Readings& out) {
  std::vector<std::pair<int64_t, std::string>> latest;
  for (const auto& [name, run] : overview.runs()) {
    if (run.latest_unix_ms() > 0) latest.emplace_back(run.latest_unix_ms(), name);
  }
  out.Add("runs", "Runs that have checkpoints.", latest.size());
  std::ranges::sort(latest, std::greater());
  latest.resize(std::min(latest.size(), kMaxRunLabels));
  for (const auto& [time, name] : latest) {
    out.Add("run_checkpoint_age_seconds", "Since the run's latest checkpoint was made.",
            absl::ToDoubleSeconds(absl::Now() - absl::FromUnixMillis(time)), {{"run", name}});
    out.Add("run_disk_bytes", "What one copy of the run's checkpoints takes.",
            overview.runs().at(name).disk_bytes(), {{"run", name}});
  }
}

class Gauges final : public prometheus::Collectable {
 public:
  Gauges(Catalog& catalog, Exporter::Inspect inspect)
      : catalog_(catalog), inspect_(std::move(inspect)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    Readings out;
    ReadServer(inspect_(), out);
    const auto all = [](const std::string& /*run*/) { return true; };
    v1::SurveyReply survey;
    v1::OverviewReply overview;
    const bool up = catalog_.Survey(all, survey).ok() && catalog_.Overview(all, overview).ok();
    out.Add("catalog_up", "Whether the catalog answers; in a cluster, that takes etcd.", up);
    if (up) {
      ReadStore(survey, out);
      ReadRuns(overview, out);
      if (survey.has_archive()) ReadArchive(survey.archive(), out);
    }
    return out.Take();
  }

 private:
  Catalog& catalog_;
  const Exporter::Inspect inspect_;
};

struct HttpExporter final : Exporter {
  std::shared_ptr<Gauges> gauges;
  std::unique_ptr<prometheus::Exposer> exposer;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Exporter>> Exporter::Start(const HostPort& where,
                                                          const Meters& meters, Catalog& catalog,
                                                          Inspect inspect) {
  ASSIGN_OR_RETURN(const Address address, ResolveToListen(where));
  auto exporter = std::make_unique<HttpExporter>();
  exporter->gauges = std::make_shared<Gauges>(catalog, std::move(inspect));
  try {
    exporter->exposer = std::make_unique<prometheus::Exposer>(address.Numeric().ToString());
  } catch (const std::exception&) {
    return Error(Code::kInternal, "--metrics-listen: cannot listen on ", where.ToString(),
                 "; is the port in use?");
  }
  exporter->exposer->RegisterCollectable(meters.collectable());
  exporter->exposer->RegisterCollectable(exporter->gauges);
  const HostPort bound{where.host,
                       static_cast<uint16_t>(exporter->exposer->GetListeningPorts().at(0))};
  Log(Level::kInfo, "metrics at http://", bound.ToString(), "/metrics");
  return exporter;
}

}  // namespace ckptd::server
