#include "client/formats/layout.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "client/formats/file_names.h"
#include "client/formats/json.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr uint64_t kLayoutVersion = 1;
constexpr uint64_t kMaxLayoutBytes = 512 * kMiB;
// No header has more tensors, since an entry takes 50 bytes or more.
constexpr size_t kMaxTensorsInFile = Safetensors::kMaxHeaderBytes / 50;

// Reads the list of files.
class LayoutReader {
 public:
  absl::Status Visit(const JsonToken& part) {
    switch (part.path.size()) {
      case 1:
        return Expect(part.kind == JsonToken::kArray || part.kind == JsonToken::kEnd);
      case 2:
        if (part.kind != JsonToken::kEnd) return Expect(part.kind == JsonToken::kObject);
        RETURN_IF_ERROR(Expect(std::exchange(seen_, {}).size() == 4 &&
                               file_.unlisted.size() <= file_.content.tensors.size()));
        files_.push_back(std::exchange(file_, {}));
        return absl::OkStatus();
      default:
        return VisitField(part.path[2], part);
    }
  }

  std::vector<LaidOutFile> Finish() { return std::move(files_); }

 private:
  absl::Status Expect(bool right) const {
    if (right) return absl::OkStatus();
    return Error(Code::kInvalidArgument, "its list of files is malformed at entry ", files_.size());
  }

  absl::Status VisitField(const std::string& field, const JsonToken& part) {
    if (field != "header" && field != "path" && field != "prefix" && field != "unlisted") {
      return absl::OkStatus();
    }
    seen_.insert(field);
    if (field == "unlisted" && part.path.size() == 3) {
      return Expect(part.kind == JsonToken::kArray || part.kind == JsonToken::kEnd);
    }
    RETURN_IF_ERROR(Expect(part.kind == JsonToken::kString));
    if (field == "header") {
      ASSIGN_OR_RETURN(file_.content, Safetensors::FromHeader(part.text));
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(CheckEntryName(part.text));
    if (field == "path") file_.path = std::string(part.text);
    if (field == "prefix") file_.prefix = std::string(part.text);
    if (field == "unlisted") file_.unlisted.emplace(part.text);
    return Expect(file_.unlisted.size() <= kMaxTensorsInFile);
  }

  std::vector<LaidOutFile> files_;
  LaidOutFile file_;
  std::set<std::string> seen_;  // Its fields so far.
};

}  // namespace

absl::Status CheckLayoutSize(uint64_t bytes) {
  if (bytes <= kMaxLayoutBytes) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "the safetensors headers take ", FormatBytes(bytes),
               " together; the limit is ", FormatBytes(kMaxLayoutBytes));
}

std::string EncodeLayout(const std::vector<LaidOutFile>& files) {
  const auto add_name = [](std::string* out, const std::string& name) { *out += JsonString(name); };
  const auto add_file = [&](std::string* out, const LaidOutFile& file) {
    absl::StrAppend(out, R"({"header":)", JsonString(file.content.header), R"(,"path":)",
                    JsonString(file.path), R"(,"prefix":)", JsonString(file.prefix),
                    R"(,"unlisted":[)", absl::StrJoin(file.unlisted, ",", add_name), "]}");
  };
  return absl::StrCat(R"({"files":[)", absl::StrJoin(files, ",", add_file), R"(],"version":)",
                      kLayoutVersion, "}");
}

absl::StatusOr<std::vector<LaidOutFile>> DecodeLayout(absl::string_view blob) {
  LayoutReader reader;
  bool known_version = false;
  bool has_files = false;
  absl::Status files;  // A fault in them may be explained by the version, which comes later.
  RETURN_IF_ERROR(WalkJsonObject(blob, JsonDialect::kStrict, [&](const JsonToken& part) {
    if (part.path[0] == "version") known_version = part.count == kLayoutVersion;
    if (part.path[0] == "files" && files.ok()) {
      has_files = true;
      files = reader.Visit(part);
    }
    return absl::OkStatus();
  }));
  if (!known_version) {
    return absl::InvalidArgumentError("it is of another version; use a newer ckpt");
  }
  if (!has_files) return absl::InvalidArgumentError("it has no list of files");
  RETURN_IF_ERROR(files);
  return reader.Finish();
}

bool IsWeightsFile(const Item& item) {
  constexpr uint64_t kLarge = 16 * kMiB;  // Small files of those types are as often settings.
  return item.blob && (item.name.ends_with(".safetensors") ||
                       (item.bytes >= kLarge && HasWeightsEnding(item.name)));
}

Item ItemOf(const LaidOutFile& file, const TensorInFile& tensor) {
  return {.name = file.StoredName(tensor.name),
          .blob = file.unlisted.contains(tensor.name),
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .bytes = tensor.end - tensor.begin};
}

}  // namespace ckptd::client
