// Finding and opening the files that a push stores, and deciding which links it may follow.
#ifndef CKPTD_CLIENT_FORMATS_MODEL_FILES_H_
#define CKPTD_CLIENT_FORMATS_MODEL_FILES_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/file_bytes.h"

namespace ckptd::client {

// What may be stored from outside the folder, through symbolic links.
enum class OutsideFiles {
  kWeights,  // Also the blobs of a Hugging Face snapshot's own repository. Any other is an error.
  kAll,
};

struct ModelFiles {
  std::filesystem::path root;
  std::map<std::string, std::shared_ptr<FileBytes>> files;  // By path within the root.
  std::vector<std::string> notes;                           // What was left out.
  bool is_folder = false;                                   // Otherwise there is one file.
};

// `path` is a file, a folder, or a repository in the Hugging Face cache.
absl::StatusOr<ModelFiles> OpenModelFiles(const std::filesystem::path& path, OutsideFiles outside);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_MODEL_FILES_H_
