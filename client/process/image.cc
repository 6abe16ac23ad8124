#include "client/process/image.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "common/layout/shard.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr char kOwner[] = "process";  // Has the process's identity.
constexpr char kGpuPrefix[] = "gpu/";
constexpr uint64_t kLongestIdentity = 256;

// Fails unless the checkpoint is of this process.
absl::StatusOr<Image> AsImage(std::unique_ptr<Checkpoint> checkpoint, const CudaProcess& process) {
  ASSIGN_OR_RETURN(const std::string identity, process.Identity());
  ASSIGN_OR_RETURN(const ManifestIndex* entries, checkpoint->Entries());
  const std::string step = absl::StrCat("step ", checkpoint->info().summary().step());
  const std::span<const ManifestIndex::Stored> owner = entries->Named(kOwner);
  if (owner.empty() || EntryBytes(owner[0].shard) > kLongestIdentity) {
    return Error(Code::kFailedPrecondition, step, " was not made by `ckpt suspend`");
  }
  std::string stored(EntryBytes(owner[0].shard), '\0');
  RETURN_IF_ERROR(checkpoint->Restore(StateOf({}, stored), {.strict = false}).status());
  if (stored != identity) {
    return Error(Code::kFailedPrecondition, step, " is of another process than ", process.name(),
                 ": it has ", Quote(stored), ", not ", Quote(identity));
  }
  Image image{std::move(checkpoint)};
  for (const ManifestIndex::Stored& entry : entries->all()) {
    absl::string_view name = entry.shard.name();
    if (absl::ConsumePrefix(&name, kGpuPrefix))
      image.sizes[std::string(name)] = EntryBytes(entry.shard);
  }
  return image;
}

}  // namespace

State StateOf(const Regions& regions, std::string& identity) {
  State state;
  for (const auto& [uuid, region] : regions) AddBytes(state, kGpuPrefix + uuid, region);
  AddBytes(state, kOwner, std::as_writable_bytes(std::span(identity)));
  return state;
}

absl::StatusOr<Image> FindImage(const SuspendStore& store, const CudaProcess& process) {
  ASSIGN_OR_RETURN(std::unique_ptr<Checkpoint> checkpoint, store.Find());
  return AsImage(std::move(checkpoint), process);
}

absl::StatusOr<Image> FindCurrentImage(const SuspendStore& store, const CudaProcess& process,
                                       std::optional<int64_t> step) {
  std::vector<v1::Summary> pinned;  // The latest first.
  RETURN_IF_ERROR(List(store.context(), false, [&](const v1::Checkpoint& one) {
    if (one.pinned() && one.summary().step() >= step.value_or(0)) pinned.push_back(one.summary());
  }));
  std::ranges::reverse(pinned);
  for (const v1::Summary& summary : pinned) {
    absl::StatusOr<std::unique_ptr<Checkpoint>> found = store.Find(summary.id());
    if (absl::IsNotFound(found.status())) continue;
    RETURN_IF_ERROR(found.status());
    absl::StatusOr<Image> image = AsImage(*std::move(found), process);
    if (absl::IsFailedPrecondition(image.status())) continue;
    if (!image.ok() || step.value_or(summary.step()) == summary.step()) return image;
    return Error(Code::kFailedPrecondition, process.name(), " has run since step ", *step,
                 ", and was last suspended to step ", summary.step());
  }
  ASSIGN_OR_RETURN(const Image spent, FindImage(store, process));
  return Error(Code::kFailedPrecondition, "step ", spent.summary().step(), " is not pinned, so ",
               process.name(), " has run since it was made; pin it only if that is not so");
}

}  // namespace ckptd::client
