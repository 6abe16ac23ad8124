#include "server/cluster/node/adoption.h"

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "server/catalog/local/file_catalog.h"

namespace ckptd::server {
namespace {

void Adopt(NodeContext& context, const cluster::CheckpointRecord& record, RunState& run) {
  const auto at = run.checkpoints.try_emplace(HexId(record.summary()), record).first;
  if (record.pinned()) at->second.set_pinned(true);
  for (const cluster::CheckpointRecord::Use& use : record.uses()) {
    if (context.local_stripes.Has(use.stripe())) run.ClaimCopy(use.stripe(), context.id());
  }
}

}  // namespace

absl::Status TidySingleStore(const ServerResources& resources) {
  ASSIGN_OR_RETURN(
      const std::unique_ptr<FileCatalog> catalog,
      FileCatalog::Open(resources.directories, resources.packs,
                        {SteadyNow, absl::InfiniteDuration(), resources.reference_age, 0}));
  ASSIGN_OR_RETURN(const ArchiveRecords::Snapshot snapshot, catalog->TakeSnapshot());
  if (!snapshot.removed.empty()) {
    return absl::FailedPreconditionError(
        "the archive still has checkpoints that were removed; start with --archive and without "
        "--etcd until it is up to date");
  }
  if (resources.archive == nullptr && HasOnlyArchived(snapshot.runs))
    return absl::FailedPreconditionError(
        "some checkpoints are only in the archive; give --archive");
  if (catalog->IsSound()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a manifest is damaged; start without --etcd, and remove its checkpoint first");
}

absl::Status ReportCheckpoints(NodeContext& context) {
  std::map<std::string, std::vector<cluster::CheckpointRecord>> by_run;
  for (const std::string& stripe : context.local_stripes.StripesOfManifests()) {
    ASSIGN_OR_RETURN(std::shared_ptr<File> file, context.local_stripes.OpenManifest(stripe));
    const absl::StatusOr<Manifest> manifest = Manifest::Open(std::move(file));
    if (absl::IsDataLoss(manifest.status())) {
      context.local_stripes.MarkSuspect(stripe);
      continue;
    }
    RETURN_IF_ERROR(manifest.status());
    cluster::CheckpointRecord record = RecordFor(manifest->root(), manifest->file_bytes());
    record.set_pinned(context.local_stripes.IsPinned(stripe));
    record.set_unproven(context.directories.stamped());  // A single server's were all published.
    record.set_keep_last(0);  // Pins may be missing, so retention waits for the run's next save.
    by_run[record.summary().run()].push_back(std::move(record));
  }
  for (const auto& [run, records] : by_run) {
    RETURN_IF_ERROR(context.metadata.Update(run, [&](RunState& state, const Members& /*members*/) {
      for (const cluster::CheckpointRecord& record : records) Adopt(context, record, state);
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

std::string WhyWithheld(const cluster::CheckpointRecord& record) {
  const v1::Summary& summary = record.summary();
  if (record.set_aside()) {
    return absl::StrCat("a damaged ", Label(summary.run(), summary.step()),
                        " is set aside; free its space with ckpt rm URL --id ", HexId(summary));
  }
  return absl::StrCat("the rebuild found ", Label(summary.run(), summary.step()),
                      " without all of its packs, so it is not served; start the nodes that are "
                      "missing, or remove it with ckpt rm URL --id ",
                      HexId(summary));
}

}  // namespace ckptd::server
