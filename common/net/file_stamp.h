// Telling that a file has changed, without opening it.
#ifndef CKPTD_COMMON_NET_FILE_STAMP_H_
#define CKPTD_COMMON_NET_FILE_STAMP_H_

#include <sys/stat.h>

#include <array>
#include <cstdint>
#include <string>

namespace ckptd {

using FileStamp = std::array<int64_t, 4>;

// All zeros if there is no regular file. A pipe could not be read a second time.
inline FileStamp StampOf(const std::string& path) {
  struct stat file{};
  if (stat(path.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) return {};
  return {static_cast<int64_t>(file.st_ino), file.st_size, file.st_ctim.tv_sec,
          file.st_ctim.tv_nsec};
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_FILE_STAMP_H_
