// The safetensors format: a header's length in 8 bytes, that much JSON, and the tensors' bytes.
#ifndef CKPTD_CLIENT_FORMATS_SAFETENSORS_H_
#define CKPTD_CLIENT_FORMATS_SAFETENSORS_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/layout/box.h"

namespace ckptd::client {

struct TensorInFile {
  std::string name;
  std::string dtype;
  Shape shape;
  uint64_t begin = 0;  // From the end of the header.
  uint64_t end = 0;
};

struct Safetensors {
  static constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
  static constexpr char kMetadataKey[] = "__metadata__";

  std::string header;                 // The JSON, with its padding.
  std::vector<TensorInFile> tensors;  // In the order of their bytes, which they cover exactly.
  size_t metadata_begin = 0;          // The place of the metadata's value in the header.
  size_t metadata_end = 0;

  static absl::StatusOr<Safetensors> FromFile(absl::string_view file);
  static absl::StatusOr<Safetensors> FromHeader(absl::string_view header);
  // Lays out tensors whose `end - begin` is their size, so that each is aligned for its dtype.
  static Safetensors Arrange(std::vector<TensorInFile> tensors);

  // Likewise, with the metadata of this one.
  Safetensors With(std::vector<TensorInFile> others) const;
  // The bytes before the first tensor.
  std::string Preamble() const;
  uint64_t data_start() const { return sizeof(uint64_t) + header.size(); }
  uint64_t file_size() const { return data_start() + (tensors.empty() ? 0 : tensors.back().end); }
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_SAFETENSORS_H_
