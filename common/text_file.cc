#include "common/text_file.h"

#include <fcntl.h>
#include <iconv.h>
#include <unistd.h>
#include <cerrno>
#include <cstdint>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd {
namespace {

constexpr uint64_t kMaxTextBytes = 16 * kMiB;

bool ReadMayPass(int error) {
  return error == EMFILE || error == ENFILE || error == ENOMEM || error == EIO || error == ESTALE;
}

// Stops at the first fault, which whoever parses the text then finds.
std::string FromUtf16(std::string text) {
  std::string converted(2 * text.size(), '\0');
  char* in = text.data();
  char* out = converted.data();
  size_t in_left = text.size();
  size_t out_left = converted.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return text;
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  converted.resize(converted.size() - out_left);
  return converted;
}

}  // namespace

std::string DecodeText(absl::string_view bytes) {
  if (absl::StartsWith(bytes, "\xff\xfe") || absl::StartsWith(bytes, "\xfe\xff")) {
    return FromUtf16(std::string(bytes));
  }
  return std::string(absl::StripPrefix(bytes, "\xef\xbb\xbf"));
}

absl::StatusOr<std::string> ReadTextFile(const std::string& path) {
  const auto failed = [&] {
    const int error = errno;
    return Error(ReadMayPass(error) ? Code::kUnavailable : Code::kInvalidArgument,
                 ErrnoError(error, "cannot read " + Quote(path)).message());
  };
  const Fd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd.valid()) return failed();
  std::string bytes;
  for (std::string piece(16 * kKiB, '\0'); bytes.size() <= kMaxTextBytes;) {
    const ssize_t count = read(fd.get(), piece.data(), piece.size());
    if (count == 0) return DecodeText(bytes);
    if (count < 0 && errno != EINTR) return failed();
    if (count > 0) bytes.append(piece, 0, count);
  }
  return Error(Code::kInvalidArgument, Quote(path), " is larger than ", FormatBytes(kMaxTextBytes));
}

}  // namespace ckptd
