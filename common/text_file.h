// Reading text that people wrote, with any editor.
#ifndef CKPTD_COMMON_TEXT_FILE_H_
#define CKPTD_COMMON_TEXT_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ckptd {

// Takes UTF-8, with or without a byte order mark, and UTF-16 with one. Gives UTF-8 without.
std::string DecodeText(absl::string_view bytes);

// A file of up to 16 MiB, decoded. A failure names the file. It is Unavailable if it may pass, as a
// lack of descriptors does, and otherwise InvalidArgument.
absl::StatusOr<std::string> ReadTextFile(const std::string& path);

}  // namespace ckptd

#endif  // CKPTD_COMMON_TEXT_FILE_H_
