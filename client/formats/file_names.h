// What the name of a file in a model folder says about it.
#ifndef CKPTD_CLIENT_FORMATS_FILE_NAMES_H_
#define CKPTD_CLIENT_FORMATS_FILE_NAMES_H_

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace ckptd::client {

// Empty, or with its final slash.
inline std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

inline std::string LowerName(const std::string& path) {
  return absl::AsciiStrToLower(path.substr(path.rfind('/') + 1));
}

// macOS leaves a "._" twin beside each file on foreign file systems.
inline bool IsSafetensors(const std::string& path) {
  return LowerName(path).ends_with(".safetensors") && !LowerName(path).starts_with("._");
}

// Also with a variant in it, as in model.safetensors.index.fp16.json.
inline bool IsIndex(const std::string& path) {
  const std::string name = LowerName(path);
  return absl::StrContains(name, ".safetensors.index.") && name.ends_with(".json") &&
         !name.starts_with("._");
}

// The file that has the same model unsharded, such as model.fp16.safetensors for that index.
inline std::string UnshardedFile(const std::string& index) {
  constexpr std::string_view kMiddle = ".safetensors.index";
  const size_t middle = absl::AsciiStrToLower(index).rfind(kMiddle);
  const size_t variant = middle + kMiddle.size();
  return index.substr(0, middle) + index.substr(variant, index.rfind('.') - variant) +
         ".safetensors";
}

inline bool IsModelConfig(const std::string& path) { return LowerName(path) == "config.json"; }

// A format of weights other than safetensors. Some of these endings are used for other files too.
inline bool HasWeightsEnding(const std::string& path) {
  constexpr std::array kEndings = {".bin",  ".ckpt", ".gguf", ".h5",  ".msgpack",
                                   ".onnx", ".ot",   ".pt",   ".pth", ".tflite"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return path.ends_with(ending); });
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_FILE_NAMES_H_
