#include "client/formats/pulled_folder.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ckptd/pulled.pb.h"
#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "common/text_file.h"
#include "google/protobuf/util/json_util.h"

namespace ckptd::client {
namespace {

using PulledFile = v1::PulledCheckpoint::File;

constexpr uint32_t kPulledVersion = 1;

void DescribePulled(const FolderPlan::File& file, PulledFile& pulled) {
  pulled.set_path(file.path);
  for (const auto& [item, offset] : file.items) {
    if (item.rank) pulled.set_rank(*item.rank);
    v1::Shard& shard = file.preamble.empty() ? *pulled.mutable_whole() : *pulled.add_tensors();
    shard.set_name(item.name);
    shard.set_blob(item.blob);
    shard.set_dtype(item.dtype);
    shard.mutable_shape()->Assign(item.shape.begin(), item.shape.end());
  }
}

absl::StatusOr<v1::PulledCheckpoint> DecodePulled(absl::string_view bytes) {
  RETURN_IF_ERROR(CheckLayoutSize(bytes.size()));
  v1::PulledCheckpoint record;
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  const auto parsed =
      google::protobuf::util::JsonStringToMessage(DecodeText(bytes), &record, options);
  if (!parsed.ok()) {
    return Error(Code::kInvalidArgument,
                 "it is malformed: ", Printable(parsed.message().ToString()));
  }
  if (record.version() > kPulledVersion) {
    return absl::InvalidArgumentError("it is of another version; use a newer ckpt");
  }
  const auto in_range = [&](const PulledFile& file) {
    return file.rank() >= 0 && file.rank() < record.world_size();
  };
  if (record.version() == 0 || record.step() < 0 || record.world_size() < 1 ||
      record.world_size() > kMaxWorldSize || !std::ranges::all_of(record.files(), in_range)) {
    return absl::InvalidArgumentError("its version, step, world size or a rank is out of range");
  }
  return record;
}

absl::Status AddPulled(const PulledFile& pulled, const FileBytes& file, Model& model) {
  const std::optional<int> rank = pulled.has_rank() ? std::optional(pulled.rank()) : std::nullopt;
  const auto add = [&](const Item& item, uint64_t offset) {
    model.entries.push_back({item, file.bytes().data() + offset});
    model.entries.back().item.rank = rank;
  };
  const uint64_t size = file.bytes().size();
  if (pulled.has_whole()) {
    v1::Shard whole = pulled.whole();
    *whole.mutable_size() = whole.shape();
    whole.mutable_offset()->Resize(whole.shape_size(), 0);
    RETURN_IF_ERROR(CheckShard(whole));
    if (ShardBytes(whole) != size) {
      return Error(Code::kInvalidArgument, "it has ", size, " bytes, and was ", TypeOf(whole));
    }
    add({whole.name(), whole.blob(), whole.dtype(), ShapeOf(whole), size}, 0);
  }
  if (pulled.tensors().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Safetensors content, Safetensors::FromFile(file.text()));
  std::map<std::string, const v1::Shard*> lacking;
  for (const v1::Shard& tensor : pulled.tensors()) lacking[tensor.name()] = &tensor;
  for (const TensorInFile& tensor : content.tensors) {
    const auto was = lacking.extract(tensor.name);
    if (was && (was.mapped()->dtype() != tensor.dtype || ShapeOf(*was.mapped()) != tensor.shape)) {
      return Error(Code::kInvalidArgument, Quote(tensor.name), " is no longer ",
                   TypeOf(*was.mapped()));
    }
    add(ItemOf({}, tensor), content.data_start() + tensor.begin);
  }
  if (lacking.empty()) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "it lacks ", Quote(lacking.begin()->first));
}

}  // namespace

absl::StatusOr<FolderPlan> PlanPulledFolder(const std::vector<Item>& items,
                                            const v1::Summary& summary) {
  FolderPlan plan = PlanFolder(items, {});
  // Their paths are made here, since no name of the checkpoint's is trusted.
  int trees = 0;
  for (const Item& item : items) {
    if (!item.blob || !item.name.starts_with(kTreeBlobs)) continue;
    plan.files.push_back({.path = absl::StrCat(kTreeBlobs, "-", trees++, ".json"),
                          .size = item.bytes,
                          .items = {{item, 0}}});
  }
  v1::PulledCheckpoint record;
  record.set_version(kPulledVersion);
  record.set_step(summary.step());
  record.set_world_size(summary.world_size());
  *record.mutable_metrics() = summary.metrics();
  for (const FolderPlan::File& file : plan.files) DescribePulled(file, *record.add_files());
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string json;
  if (!google::protobuf::util::MessageToJsonString(record, &json, options).ok()) {
    return Error(Code::kInternal, "cannot encode ", kPulledRecord);
  }
  plan.files.push_back({.path = kPulledRecord, .preamble = json, .size = json.size()});
  return plan;
}

absl::StatusOr<Model> ReadPulledFolder(ModelFiles found) {
  const auto named = [&](const std::string& path) { return Quote((found.root / path).string()); };
  const absl::StatusOr<v1::PulledCheckpoint> record =
      DecodePulled(found.files.at(kPulledRecord)->text());
  if (!record.ok()) return Annotate(record.status(), named(kPulledRecord));
  Model model{
      .notes = std::move(found.notes), .step = record->step(), .ranks = record->world_size()};
  for (const v1::Metric& metric : record->metrics()) {
    model.metrics.emplace_back(metric.name(), metric.value());
  }
  std::set<std::string> listed = {kPulledRecord};
  for (const PulledFile& pulled : record->files()) {
    const auto file = found.files.find(pulled.path());
    const absl::Status added = file == found.files.end()
                                   ? absl::InvalidArgumentError("it is missing")
                                   : AddPulled(pulled, *file->second, model);
    if (!added.ok()) {
      return Error(added.code(), named(pulled.path()),
                   " is not as it was pulled: ", added.message(),
                   "; put it back, or remove the folder .ckpt to push the files as a model");
    }
    listed.insert(pulled.path());
  }
  std::set<std::string> names;
  for (const Model::Entry& entry : model.entries) names.insert(entry.item.name);
  for (const auto& [path, file] : found.files) {
    model.owners.push_back(file);
    if (listed.contains(path)) continue;
    const bool reserved = path.starts_with(kReservedFolder);
    model.notes.push_back(Quote(path) + " is not from the pull, and " +
                          (reserved ? "was left out" : "is stored as a plain file"));
    if (reserved) continue;
    model.entries.push_back({{.name = names.contains(path) ? kDisplacedFiles + path : path,
                              .blob = true,
                              .bytes = file->bytes().size()},
                             file->bytes().data()});
  }
  return model;
}

}  // namespace ckptd::client
