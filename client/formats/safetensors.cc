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
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "client/formats/json.h"
#include "common/layout/box.h"
#include "common/layout/dtype.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

// A tensor's entry in a header. A field that is absent or of the wrong kind has no value.
struct TensorFields {
  std::optional<std::string> dtype;
  std::optional<Shape> shape;
  std::optional<Shape> offsets;
};

absl::StatusOr<TensorInFile> ParseTensor(const std::string& name, const TensorFields& fields) {
  RETURN_IF_ERROR(CheckEntryName(name));
  const auto& [dtype, shape, offsets] = fields;
  if (!dtype) return absl::InvalidArgumentError("it has no dtype");
  if (!shape) return absl::InvalidArgumentError("its shape is not a list of sizes");
  if (shape->size() > kMaxDimensions) {
    return Error(Code::kInvalidArgument, "it has more than ", kMaxDimensions, " dimensions");
  }
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return absl::InvalidArgumentError("its data_offsets are not a start and an end");
  }
  TensorInFile tensor{name, *dtype, *shape, static_cast<uint64_t>(offsets->front()),
                      static_cast<uint64_t>(offsets->back())};
  const uint32_t bits = DTypeBits(tensor.dtype);
  if (bits == 0) return Error(Code::kInvalidArgument, "unknown dtype ", Quote(tensor.dtype));
  ASSIGN_OR_RETURN(const uint64_t bytes, TensorBytes(tensor.shape, bits));
  if (bytes == tensor.end - tensor.begin) return tensor;
  return Error(Code::kInvalidArgument, tensor.dtype, " ", FormatShape(tensor.shape), " takes ",
               bytes, " bytes, and its data_offsets span ", tensor.end - tensor.begin);
}

// Keeps only what a valid header gives, so that memory does not grow with anything else in it.
class HeaderReader {
 public:
  explicit HeaderReader(Safetensors& parsed) : parsed_(parsed) {}

  absl::Status Visit(const JsonToken& part) {
    const std::string& name = part.path[0];
    if (name == Safetensors::kMetadataKey) return VisitMetadata(part);
    if (part.path.size() > 1) {
      if (part.kind != JsonToken::kEnd) VisitField(part);
      return absl::OkStatus();
    }
    if (part.kind == JsonToken::kObject) return absl::OkStatus();
    absl::StatusOr<TensorInFile> tensor = ParseTensor(name, std::exchange(fields_, {}));
    if (!tensor.ok()) return Annotate(tensor.status(), "the tensor " + Quote(name));
    parsed_.tensors.push_back(*std::move(tensor));
    return absl::OkStatus();
  }

 private:
  absl::Status VisitMetadata(const JsonToken& part) {
    if (part.path.size() > 1 && part.kind == JsonToken::kString) return absl::OkStatus();
    if (part.path.size() > 1 || (part.kind != JsonToken::kObject && part.kind != JsonToken::kEnd &&
                                 part.kind != JsonToken::kNull)) {
      return Error(Code::kInvalidArgument, "its ", Safetensors::kMetadataKey,
                   " is not a map of strings");
    }
    parsed_.metadata_begin = part.begin;
    parsed_.metadata_end = part.end;
    return absl::OkStatus();
  }

  void VisitField(const JsonToken& part) {
    const std::string& field = part.path[1];
    const bool whole = part.path.size() == 2;
    if (field == "dtype") {
      fields_.dtype.reset();
      if (whole && part.kind == JsonToken::kString)
        fields_.dtype.emplace(part.text.substr(0, kKiB));
    } else if (field == "shape" || field == "data_offsets") {
      std::optional<Shape>& list = field == "shape" ? fields_.shape : fields_.offsets;
      if (whole && part.kind == JsonToken::kArray) {
        list.emplace();
      } else if (whole || part.kind != JsonToken::kCount || part.count > INT64_MAX) {
        list.reset();
      } else if (list && list->size() <= kMaxDimensions) {
        list->push_back(static_cast<int64_t>(part.count));
      }
    }
  }

  Safetensors& parsed_;
  TensorFields fields_;
};

// What a file that is not safetensors probably is.
const char* Guess(absl::string_view file) {
  if (absl::StartsWith(file, "version https://git-lfs")) {
    return "; it is a Git LFS pointer, so run \"git lfs pull\"";
  }
  if (absl::StartsWith(file, "PK\x03\x04")) return "; it is a zip archive, as torch.save writes";
  return absl::StartsWith(file, "GGUF") ? "; it is GGUF" : "";
}

// `metadata` is JSON, or empty.
Safetensors ArrangeUnder(absl::string_view metadata, std::vector<TensorInFile> tensors) {
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const TensorInFile& one) { return DTypeBits(one.dtype); });
  Safetensors arranged{.header = "{", .tensors = std::move(tensors)};
  std::string& header = arranged.header;
  if (!metadata.empty()) {
    absl::StrAppend(&header, JsonString(Safetensors::kMetadataKey), ":", metadata);
    arranged.metadata_begin = header.size() - metadata.size();
    arranged.metadata_end = header.size();
  }
  uint64_t end = 0;
  for (TensorInFile& tensor : arranged.tensors) {
    tensor.end = end + (tensor.end - tensor.begin);
    tensor.begin = std::exchange(end, tensor.end);
    absl::StrAppend(&header, header.size() > 1 ? "," : "", JsonString(tensor.name),
                    R"(:{"data_offsets":[)", tensor.begin, ",", tensor.end, R"(],"dtype":)",
                    JsonString(tensor.dtype), R"(,"shape":[)", absl::StrJoin(tensor.shape, ","),
                    "]}");
  }
  header += '}';
  header.resize(RoundUp(header.size(), sizeof(uint64_t)), ' ');
  return arranged;
}

}  // namespace

absl::StatusOr<Safetensors> Safetensors::FromHeader(absl::string_view header) {
  if (header.size() > kMaxHeaderBytes) {
    return Error(Code::kInvalidArgument, "its header has more than ", kMaxHeaderBytes, " bytes");
  }
  // The parser lets these pass, and other readers of the format do not.
  if (absl::StartsWith(header, "\xef") || absl::StrContains(header, '\0')) {
    return absl::InvalidArgumentError("its header has a byte-order mark or a NUL byte");
  }
  Safetensors parsed;
  HeaderReader reader(parsed);
  const auto visit = [&](const JsonToken& part) { return reader.Visit(part); };
  RETURN_IF_ERROR(
      Annotate(WalkJsonObject(header, JsonDialect::kStrict, visit), "its header is broken"));
  // Of two entries with one name, the later counts.
  std::vector<TensorInFile>& tensors = parsed.tensors;
  std::ranges::reverse(tensors);
  std::ranges::stable_sort(tensors, {}, &TensorInFile::name);
  tensors.erase(std::ranges::unique(tensors, {}, &TensorInFile::name).begin(), tensors.end());
  std::ranges::stable_sort(tensors, {},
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
  parsed.header = std::string(header);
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
  ASSIGN_OR_RETURN(Safetensors parsed, FromHeader(file.substr(sizeof(length), length)));
  if (parsed.file_size() == file.size()) return parsed;
  return Error(Code::kInvalidArgument,
               parsed.file_size() > file.size() ? "it is truncated" : "it has trailing bytes",
               ": its header describes ", parsed.file_size(), " bytes, and it has ", file.size());
}

Safetensors Safetensors::Arrange(std::vector<TensorInFile> tensors) {
  // Without this, transformers refuses the file.
  return ArrangeUnder(R"({"format":"pt"})", std::move(tensors));
}

Safetensors Safetensors::With(std::vector<TensorInFile> others) const {
  const absl::string_view all = header;
  return ArrangeUnder(all.substr(metadata_begin, metadata_end - metadata_begin), std::move(others));
}

std::string Safetensors::Preamble() const {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

}  // namespace ckptd::client
