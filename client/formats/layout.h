// The blob in which a push records its safetensors files, so that a pull gives the same bytes back.
#ifndef CKPTD_CLIENT_FORMATS_LAYOUT_H_
#define CKPTD_CLIENT_FORMATS_LAYOUT_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "client/formats/safetensors.h"

namespace ckptd::client {

// Blobs under this are the format's own: the layout, files whose names were taken, and trees.
inline constexpr char kReservedFolder[] = ".ckpt/";
inline constexpr char kLayoutBlob[] = ".ckpt/layout.json";
// Before the names of the blobs in which the Python package records how a state was nested.
inline constexpr char kTreeBlobs[] = ".ckpt/tree";
// The file in which a pull describes the others. It is never a blob.
inline constexpr char kPulledRecord[] = ".ckpt/checkpoint.json";
// Before the path of a file whose own path is a tensor's name.
inline constexpr char kDisplacedFiles[] = ".ckpt/files/";

struct LaidOutFile {
  std::string path;
  Safetensors content;
  std::string prefix;              // Before each tensor's name in the checkpoint.
  std::set<std::string> unlisted;  // Tensors that the index passes over. They are kept as blobs.

  std::string StoredName(const std::string& tensor) const {
    return unlisted.contains(tensor) ? absl::StrCat(kReservedFolder, "unlisted/", path, "/", tensor)
                                     : prefix + tensor;
  }
};

// Before a layout is stored or read.
absl::Status CheckLayoutSize(uint64_t bytes);
std::string EncodeLayout(const std::vector<LaidOutFile>& files);
absl::StatusOr<std::vector<LaidOutFile>> DecodeLayout(absl::string_view blob);

// A tensor or blob of a checkpoint.
struct Item {
  std::string name;
  bool blob = false;
  std::string dtype;  // Of a tensor.
  Shape shape;
  uint64_t bytes = 0;
  std::optional<int> rank;
};

// Weights that a push kept as a blob: a second copy of the model, or one in another format.
bool IsWeightsFile(const Item& item);

// What a tensor of the file is in the checkpoint.
Item ItemOf(const LaidOutFile& file, const TensorInFile& tensor);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_LAYOUT_H_
