// The index of a sharded model, such as model.safetensors.index.json: which file has each tensor.
#ifndef CKPTD_CLIENT_FORMATS_MODEL_INDEX_H_
#define CKPTD_CLIENT_FORMATS_MODEL_INDEX_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ckptd::client {

struct ModelIndex {
  // Files are named by their paths within the pushed folder.
  std::map<std::string, std::set<std::string>> tensors;  // Of each listed file that is there.
  std::optional<std::string> missing;                    // A listed file that is not there.
};

// `path` is the index's own. Its bytes may be in any encoding that DecodeText takes.
absl::StatusOr<ModelIndex> ReadModelIndex(const std::string& path, absl::string_view bytes,
                                          const std::function<bool(const std::string&)>& is_there);

// The index in UTF-8, with nothing else changed. One that states no total size gets none.
absl::StatusOr<std::string> WithTotalSize(absl::string_view bytes, uint64_t total_size);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_MODEL_INDEX_H_
