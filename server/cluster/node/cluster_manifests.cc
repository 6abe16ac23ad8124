#include "server/cluster/node/cluster_manifests.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "common/id.h"
#include "common/limits.h"
#include "server/catalog/steps.h"
#include "server/cluster/node/peer_reader.h"
#include "server/cluster/node/remote_file.h"

namespace ckptd::server {
namespace {

cluster::ReadRequest NameForPeers(const v1::Summary& manifest) {
  cluster::ReadRequest which;
  *which.mutable_manifest() = manifest;
  return which;
}

// The files of one manifest. Each keeps its identity, by which the manifest knows it.
class ManifestCopies {
 public:
  ManifestCopies(NodeContext& context, v1::Summary summary)
      : context_(context), summary_(std::move(summary)) {}

  std::vector<std::shared_ptr<File>> List() {
    std::vector<Copy> copies = context_.metadata.Cached(summary_.run()).run->CopiesOf(stripe_);
    std::ranges::stable_sort(copies, {}, [&](const Copy& copy) {
      return std::tuple(copy.state(), copy.node() != context_.id(),
                        Affinity(copy.node(), context_.id()));
    });
    std::vector<std::shared_ptr<File>> files;
    const absl::MutexLock lock(&mutex_);
    for (const Copy& copy : copies) {
      std::shared_ptr<File>& file = files_[copy.node()];
      if (file == nullptr && copy.node() == context_.id()) {
        file = context_.local_stripes.OpenManifest(stripe_).value_or(nullptr);
      }
      if (file == nullptr)
        file = OpenRemoteFile(context_.peers, copy.node(), NameForPeers(summary_));
      files.push_back(file);
    }
    if (others_.empty()) others_ = context_.local_stripes.OpenOtherCopies(stripe_);
    files.insert(files.end(), others_.begin(), others_.end());
    return files;
  }

  // Another node's scrubber finds what is wrong there.
  void MarkSuspect(const File& copy) {
    const absl::MutexLock lock(&mutex_);
    if (files_[context_.id()].get() == &copy) context_.local_stripes.MarkSuspect(stripe_);
  }

 private:
  NodeContext& context_;
  const v1::Summary summary_;
  const std::string stripe_ = StripeOf(summary_.id());
  absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<File>> files_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<File>> others_ ABSL_GUARDED_BY(mutex_);  // On this node.
};

absl::Status CheckIsOf(const Manifest& manifest, const v1::Summary& summary) {
  if (ManifestName(manifest.root().summary()) == ManifestName(summary)) return absl::OkStatus();
  return absl::DataLossError("it is another checkpoint's");
}

}  // namespace

absl::StatusOr<Manifest> ClusterManifests::Open(const v1::Summary& summary) {
  const auto copies = std::make_shared<ManifestCopies>(context_, summary);
  const std::string name = "the manifest of " + Label(summary.run(), summary.step());
  const std::vector<std::shared_ptr<File>> files = copies->List();
  if (files.empty()) return Error(Code::kUnavailable, "no node has reported ", name);
  absl::StatusOr<Manifest> manifest =
      Manifest::Open(files[0], {std::bind_front(&ManifestCopies::List, copies),
                                std::bind_front(&ManifestCopies::MarkSuspect, copies)});
  RETURN_IF_ERROR(
      Annotate(manifest.ok() ? CheckIsOf(*manifest, summary) : manifest.status(), name));
  return manifest;
}

absl::StatusOr<std::shared_ptr<ClusterManifests::Shared>> ClusterManifests::OpenShared(
    const v1::Summary& summary) {
  {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(open_, [](const auto& at) { return at.second.expired(); });
    if (std::shared_ptr<Shared> shared = open_[summary.id()].lock()) return shared;
  }
  ASSIGN_OR_RETURN(Manifest manifest, Open(summary));
  std::shared_ptr<Shared> shared(new Shared{std::move(manifest)});
  const absl::MutexLock lock(&mutex_);
  open_[summary.id()] = shared;
  return shared;
}

absl::StatusOr<std::shared_ptr<CheckpointReader>> ClusterManifests::NewReader(
    const v1::Summary& summary, bool packs) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Shared> shared, OpenShared(summary));
  const RunView view = context_.metadata.Cached(summary.run());
  const auto holds = std::make_shared<PackHolds>();
  for (const v1::PackRef& ref : shared->manifest.root().packs()) {
    const Copy* copy = packs ? view.run->CopyOn(StripeOf(ref.id()), context_.id()) : nullptr;
    PackHold& hold = holds->emplace_back();
    if (copy != nullptr && copy->state() != kLeaving) hold = HoldFor(ref, context_.packs);
    if (hold != nullptr && !hold->present && context_.packs.volumes().CheckAllSound().ok())
      hold.reset();
  }
  return std::make_shared<CheckpointReader>(
      shared->manifest, context_.packs, cache_, holds,
      std::shared_ptr<CheckpointReader::Parts>(shared, &shared->parts));
}

std::shared_ptr<CheckpointReader> ClusterManifests::NewReaderOf(Manifest manifest) {
  const auto holds = std::make_shared<PackHolds>(manifest.root().packs_size());
  return std::make_shared<CheckpointReader>(std::move(manifest), context_.packs, cache_, holds,
                                            std::make_shared<CheckpointReader::Parts>());
}

void ClusterManifests::Offer(const v1::Summary& summary, const std::shared_ptr<File>& file) {
  const absl::MutexLock lock(&mutex_);
  std::erase_if(offered_, [](const auto& at) { return at.second.expired(); });
  offered_[summary.id()] = file;
}

absl::Status ClusterManifests::Fetch(const v1::Summary& summary, const std::string& node,
                                     bool thorough,
                                     const std::function<absl::Status(uint64_t bytes)>& fetched) {
  const cluster::ReadRequest which = NameForPeers(summary);
  ASSIGN_OR_RETURN(const uint64_t size, OpenRemoteFile(context_.peers, node, which)->Size());
  const Ranges ranges = InSlots(size);
  return context_.local_stripes.KeepManifest(summary, [&](const std::shared_ptr<File>& file) {
    const auto store = [&](size_t index, std::span<std::byte> bytes) {
      RETURN_IF_ERROR(
          context_.local_stripes.MarkDiskFailed(file->Write(ranges[index].begin, bytes)));
      return fetched(bytes.size());
    };
    RETURN_IF_ERROR(ReadFromPeer(context_.peers, node, which, ranges, store));
    ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Open(file));
    RETURN_IF_ERROR(CheckIsOf(manifest, summary));
    return thorough ? manifest.Check() : absl::OkStatus();
  });
}

absl::StatusOr<std::shared_ptr<File>> ClusterManifests::OpenHere(const v1::Summary& summary) {
  {
    const absl::MutexLock lock(&mutex_);
    const auto found = offered_.find(summary.id());
    if (std::shared_ptr<File> file = found == offered_.end() ? nullptr : found->second.lock())
      return file;
  }
  return context_.local_stripes.OpenManifest(StripeOf(summary.id()));
}

}  // namespace ckptd::server
