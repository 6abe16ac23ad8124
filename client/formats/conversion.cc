#include "client/formats/conversion.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/formats/file_names.h"
#include "client/formats/floats.h"
#include "client/formats/json.h"
#include "client/formats/model_config.h"
#include "client/formats/model_index.h"
#include "client/formats/quantized.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

class Conversion {
 public:
  Conversion(const std::string& dtype, const BlobReader& read, Excerpt& excerpt)
      : dtype_(dtype), read_(read), excerpt_(excerpt) {}

  absl::Status Complete() {
    std::vector<const Item*> tensors;
    bool converts = false;
    for (const auto& [key, item] : excerpt_.stored) {
      if (!item.blob) tensors.push_back(&item);
      converts = converts || (!item.blob && IsConvertible(item.dtype) && item.dtype != dtype_);
      // Even a small file may hold all the weights that its folder's config describes.
      const bool may_be_weights = item.blob && HasWeightsEnding(item.name);
      if (may_be_weights || IsWeightsFile(item)) unconverted_folders_.insert(FolderOf(key.first));
      if (!IsWeightsFile(item)) continue;
      excerpt_.notes.push_back(Quote(key.first) + " is as it was stored, with its old dtype");
    }
    for (const LaidOutFile& file : excerpt_.layout) {
      files_[file.path] = &file;
      unconverted_folders_.erase(FolderOf(file.path));
    }
    if (const Item* tensor = FindQuantized(tensors)) {
      quantized_ = absl::StrCat("it has the ", tensor->dtype, " tensor ", Quote(tensor->name));
    }
    for (const Item& item : excerpt_.items) {
      if (!item.blob || !quantized_.empty()) continue;
      const absl::Status updated = Update(item);
      if (updated.ok()) continue;
      return Error(Code::kFailedPrecondition, "cannot update ", Quote(item.name), " for ", dtype_,
                   ": ", updated.message(), "; push a corrected file, or pull without --dtype");
    }
    if (!quantized_.empty()) {
      excerpt_.rewritten.clear();
      if (!converts) return absl::OkStatus();
      return Error(Code::kFailedPrecondition, "the model is quantized (", quantized_,
                   "), and converting its scales to ", dtype_,
                   " would change it; pull without --dtype, or --select a part that is not "
                   "quantized");
    }
    for (Item& item : excerpt_.items) {
      const auto found = excerpt_.rewritten.find({item.name, item.rank});
      if (found != excerpt_.rewritten.end()) item.bytes = found->second.size();
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Update(const Item& blob) {
    const bool config = IsModelConfig(blob.name);
    if (config ? unconverted_folders_.contains(FolderOf(blob.name))
               : !IsIndex(blob.name) || files_.empty()) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(CheckJsonFileSize(blob.bytes));
    const std::string bytes = read_(excerpt_.stored.at({blob.name, blob.rank}));
    ASSIGN_OR_RETURN(std::string text,
                     config ? NewConfig(blob.name, bytes) : NewIndex(blob.name, bytes));
    if (!text.empty()) excerpt_.rewritten[{blob.name, blob.rank}] = std::move(text);
    return absl::OkStatus();
  }

  // These two give an empty text if the file stays as it is.
  absl::StatusOr<std::string> NewConfig(const std::string& path, const std::string& bytes) {
    ASSIGN_OR_RETURN(ConvertedConfig config, ConvertConfig(bytes, dtype_));
    if (!config.quantization_key.empty()) {
      quantized_ = absl::StrCat(Quote(path), " has ", Quote(config.quantization_key));
    }
    return std::move(config.text);
  }

  absl::StatusOr<std::string> NewIndex(const std::string& path, const std::string& bytes) const {
    const auto is_there = [&](const std::string& file) { return files_.contains(file); };
    ASSIGN_OR_RETURN(const ModelIndex index, ReadModelIndex(path, bytes, is_there));
    if (index.missing) return "";  // It is another variant's.
    uint64_t total = 0;
    for (const auto& [file, listed] : index.tensors) {
      for (const TensorInFile& tensor : files_.at(file)->content.tensors) {
        if (listed.contains(tensor.name)) total += tensor.end - tensor.begin;
      }
    }
    return WithTotalSize(bytes, total);
  }

  const std::string& dtype_;
  const BlobReader& read_;
  Excerpt& excerpt_;
  std::map<std::string, const LaidOutFile*> files_;  // By path.
  std::set<std::string> unconverted_folders_;        // Their only weights are in other formats.
  std::string quantized_;                            // How that shows.
};

}  // namespace

absl::Status CompleteConversion(const std::string& dtype, const BlobReader& read,
                                Excerpt& excerpt) {
  return Conversion(dtype, read, excerpt).Complete();
}

}  // namespace ckptd::client
