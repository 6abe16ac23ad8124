// Safetensors files for tests, written without the product's code.
#ifndef CKPTD_TESTS_SUPPORT_SAFETENSORS_FILE_H_
#define CKPTD_TESTS_SUPPORT_SAFETENSORS_FILE_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/checks.h"

namespace ckptd::test {

inline std::string SafetensorsFile(const std::string& header, const std::string& data) {
  std::string file;
  for (int i = 0; i < 8; ++i) file += static_cast<char>(header.size() >> 8 * i);
  return file + header + data;
}

// U8 tensors of `size` random bytes each.
inline std::string SafetensorsFile(const std::vector<std::string>& names, size_t size,
                                   uint64_t seed) {
  std::string header;
  for (size_t i = 0; i < names.size(); ++i) {
    absl::StrAppend(&header, i == 0 ? "{\"" : ",\"", names[i], R"(":{"dtype":"U8","shape":[)", size,
                    R"(],"data_offsets":[)", i * size, ",", (i + 1) * size, "]}");
  }
  return SafetensorsFile(header + "}", RandomBytes(names.size() * size, seed));
}

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_SAFETENSORS_FILE_H_
