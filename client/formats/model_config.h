// A model's config.json, when its tensors get another dtype.
#ifndef CKPTD_CLIENT_FORMATS_MODEL_CONFIG_H_
#define CKPTD_CLIENT_FORMATS_MODEL_CONFIG_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ckptd::client {

struct ConvertedConfig {
  // With the new dtype in the config and in all its sub-configs, and nothing else changed but the
  // encoding, which becomes UTF-8. Empty if there is nothing to change.
  std::string text;
  std::string quantization_key;  // The setting that says that the model is quantized, if any does.
};

// `dtype` is one that ParseFloatType gives. Bytes that are not JSON are an error only if they seem
// to state a dtype or a quantization.
absl::StatusOr<ConvertedConfig> ConvertConfig(absl::string_view bytes, const std::string& dtype);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_MODEL_CONFIG_H_
