// Which files a checkpoint becomes, and where each of its tensors and blobs goes in them.
#ifndef CKPTD_CLIENT_FORMATS_FOLDER_PLAN_H_
#define CKPTD_CLIENT_FORMATS_FOLDER_PLAN_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "client/formats/layout.h"

namespace ckptd::client {

struct FolderPlan {
  struct File {
    std::string path;      // Relative, and never with a part that is "..".
    std::string preamble;  // Its first bytes.
    uint64_t size = 0;
    std::vector<std::pair<Item, uint64_t>> items;  // With their offsets.
  };

  std::vector<File> files;
  std::vector<std::string> notes;  // The names that had to change.
};

inline constexpr uint64_t kLargestShardFile = 5'000'000'000;

// `layout` is empty unless the checkpoint was pushed. `items` are all the rest. Their tensors go
// into model.safetensors, or into several files with an index; per-rank values go under rank-N/.
// Names are not trusted: one that is no safe path, or is taken, is escaped into a single file name.
FolderPlan PlanFolder(const std::vector<Item>& items, const std::vector<LaidOutFile>& layout,
                      uint64_t largest_file = kLargestShardFile);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_FOLDER_PLAN_H_
