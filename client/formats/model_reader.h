// A safetensors file or a Hugging Face model folder, as the tensors and blobs of a checkpoint.
#ifndef CKPTD_CLIENT_FORMATS_MODEL_READER_H_
#define CKPTD_CLIENT_FORMATS_MODEL_READER_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/layout.h"
#include "client/formats/model_files.h"

namespace ckptd::client {

struct Model {
  struct Entry {
    Item item;
    std::byte* data;  // Read-only.
  };

  std::vector<Entry> entries;
  std::vector<std::string> notes;  // What the user may not expect.
  std::vector<std::shared_ptr<const void>> owners;
  // These are of the checkpoint that the folder was pulled from, if a program saved that.
  std::optional<int64_t> step{};
  int32_t ranks = 0;
  std::vector<std::pair<std::string, double>> metrics{};
};

// Checks every safetensors file that counts. docs/model-folders.md gives the rules.
absl::StatusOr<Model> ReadModel(const std::filesystem::path& path,
                                OutsideFiles outside = OutsideFiles::kWeights);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_MODEL_READER_H_
