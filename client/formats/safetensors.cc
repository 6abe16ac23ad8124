#include "client/formats/safetensors.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "client/formats/json.h"
#include "common/box.h"
#include "common/dtype.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

std::optional<Shape> Counts(const Json& list) {
  if (!list.is_array()) return std::nullopt;
  Shape counts;
  for (const Json& item : list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > INT64_MAX) return std::nullopt;
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

absl::StatusOr<TensorInFile> ParseTensor(const std::string& name, const Json& fields) {
  RETURN_IF_ERROR(CheckEntryName(name));
  const Json& dtype = Member(fields, "dtype");
  const std::optional<Shape> shape = Counts(Member(fields, "shape"));
  const std::optional<Shape> offsets = Counts(Member(fields, "data_offsets"));
  if (!dtype.is_string()) return absl::InvalidArgumentError("it has no dtype");
  if (!shape) return absl::InvalidArgumentError("its shape is not a list of sizes");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return absl::InvalidArgumentError("its data_offsets are not a start and an end");
  }
  TensorInFile tensor{name, dtype.get<std::string>(), *shape,
                      static_cast<uint64_t>(offsets->front()),
                      static_cast<uint64_t>(offsets->back())};
  const uint32_t bits = DTypeBits(tensor.dtype);
  if (bits == 0) return Error(Code::kInvalidArgument, "unknown dtype ", Quote(tensor.dtype));
  ASSIGN_OR_RETURN(const uint64_t bytes, TensorBytes(tensor.shape, bits));
  if (bytes == tensor.end - tensor.begin) return tensor;
  return Error(Code::kInvalidArgument, tensor.dtype, " ", FormatShape(tensor.shape), " takes ",
               bytes, " bytes, and its data_offsets span ", tensor.end - tensor.begin);
}

// What a file that is not safetensors probably is.
const char* Guess(absl::string_view file) {
  if (absl::StartsWith(file, "version https://git-lfs")) {
    return "; it is a Git LFS pointer, so run \"git lfs pull\"";
  }
  if (absl::StartsWith(file, "PK\x03\x04")) return "; it is a zip archive, as torch.save writes";
  return absl::StartsWith(file, "GGUF") ? "; it is GGUF" : "";
}

Safetensors ArrangeUnder(Json json, std::vector<TensorInFile> tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorInFile& one) { return DTypeBits(one.dtype); });
  uint64_t end = 0;
  for (TensorInFile& tensor : tensors) {
    tensor.end = end + (tensor.end - tensor.begin);
    tensor.begin = std::exchange(end, tensor.end);
    json[tensor.name] = {{"dtype", tensor.dtype},
                         {"shape", tensor.shape},
                         {"data_offsets", {tensor.begin, tensor.end}}};
  }
  std::string header = json.dump();
  header.resize(RoundUp(header.size(), sizeof(uint64_t)), ' ');
  return {.header = std::move(header), .tensors = std::move(tensors)};
}

}  // namespace

absl::StatusOr<Safetensors> Safetensors::FromHeader(std::string header) {
  const absl::StatusOr<Json> json = ParseJsonObject(header);
  if (!json.ok()) return Annotate(json.status(), "its header is broken");
  if (!IsUtf8(header)) return absl::InvalidArgumentError("its header is not UTF-8");
  // The parser lets these pass, and other readers of the format do not.
  if (absl::StartsWith(header, "\xef") || absl::StrContains(header, '\0')) {
    return absl::InvalidArgumentError("its header has a byte-order mark or a NUL byte");
  }
  const Json& metadata = Member(*json, kMetadataKey);
  if (!metadata.is_null() &&
      !(metadata.is_object() && std::ranges::all_of(metadata, &Json::is_string))) {
    return Error(Code::kInvalidArgument, "its ", kMetadataKey, " is not a map of strings");
  }
  Safetensors parsed{.header = std::move(header)};
  for (const auto& [name, fields] : json->items()) {
    if (name == kMetadataKey) continue;
    absl::StatusOr<TensorInFile> tensor = ParseTensor(name, fields);
    if (!tensor.ok()) return Annotate(tensor.status(), "the tensor " + Quote(name));
    parsed.tensors.push_back(*std::move(tensor));
  }
  std::ranges::stable_sort(parsed.tensors, {},
                           [](const TensorInFile& one) { return std::pair(one.begin, one.end); });
  uint64_t end = 0;
  for (const TensorInFile& tensor : parsed.tensors) {
    if (tensor.begin != end) {
      return Error(Code::kInvalidArgument, "the tensor ", Quote(tensor.name),
                   tensor.begin < end ? " overlaps the one before it"
                                      : " comes after a gap, or after a name that is used twice");
    }
    end = tensor.end;
  }
  return parsed;
}

absl::StatusOr<Safetensors> Safetensors::FromFile(absl::string_view file) {
  uint64_t length = 0;
  if (file.size() < sizeof(length)) {
    return Error(Code::kInvalidArgument, "it has ", file.size(), " bytes, too few for safetensors");
  }
  std::memcpy(&length, file.data(), sizeof(length));
  if (length > kMaxHeaderBytes) {
    return Error(Code::kInvalidArgument, "it is not safetensors: its header would have ", length,
                 " bytes", Guess(file));
  }
  if (length > file.size() - sizeof(length)) {
    return absl::InvalidArgumentError("it is truncated within its header");
  }
  ASSIGN_OR_RETURN(Safetensors parsed,
                   FromHeader(std::string(file.substr(sizeof(length), length))));
  if (parsed.file_size() == file.size()) return parsed;
  return Error(Code::kInvalidArgument,
               parsed.file_size() > file.size() ? "it is truncated" : "it has trailing bytes",
               ": its header describes ", parsed.file_size(), " bytes, and it has ", file.size());
}

Safetensors Safetensors::Arrange(std::vector<TensorInFile> tensors) {
  // Without this, transformers refuses the file.
  return ArrangeUnder({{kMetadataKey, {{"format", "pt"}}}}, std::move(tensors));
}

Safetensors Safetensors::With(std::vector<TensorInFile> others) const {
  Json kept = Json::object();
  if (const absl::StatusOr<Json> all = ParseJsonObject(header);
      all.ok() && all->contains(kMetadataKey)) {
    kept[kMetadataKey] = all->at(kMetadataKey);
  }
  return ArrangeUnder(std::move(kept), std::move(others));
}

std::string Safetensors::Preamble() const {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

}  // namespace ckptd::client
