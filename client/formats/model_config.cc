#include "client/formats/model_config.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/formats/floats.h"
#include "client/formats/json.h"
#include "common/text_file.h"

namespace ckptd::client {
namespace {

bool IsDTypeKey(const std::string& key) { return key == "dtype" || key == "torch_dtype"; }

bool IsQuantizationKey(const std::string& key) {
  return key == "quantization_config" || key == "compression_config" || key == "quantization";
}

// `dtype` in the style of `old`, such as "torch.float16" or "fp16". Empty if `old` need not change.
std::string Respelled(absl::string_view old, const std::string& dtype) {
  const char* module = absl::ConsumePrefix(&old, "torch.") ? "torch." : "";
  const std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(old));
  const std::string was = ParseFloatType(name);
  const bool other_float = name == "float" || name == "float64" || name == "double";
  if (was == dtype || (was.empty() && !other_float)) return "";
  if (name == "bf16" || name.starts_with("fp")) {
    return dtype == "BF16" ? "bf16" : "fp" + dtype.substr(1);
  }
  return absl::StrCat(module, dtype == "BF16" ? "bfloat16" : "float" + dtype.substr(1));
}

}  // namespace

absl::StatusOr<ConvertedConfig> ConvertConfig(absl::string_view bytes, const std::string& dtype) {
  const std::string text = DecodeText(bytes);
  ConvertedConfig config;
  size_t copied = 0;
  absl::Status walked = WalkJsonObject(text, JsonDialect::kPython, [&](const JsonToken& part) {
    const std::string above = part.path.size() > 1 ? part.path.rbegin()[1].substr(0, 32) : "";
    if (IsQuantizationKey(above) && part.kind != JsonToken::kNull) config.quantization_key = above;
    // A dtype may also be an object, which has one for each sub-model.
    if (part.kind == JsonToken::kString && (IsDTypeKey(part.path.back()) || IsDTypeKey(above))) {
      if (const std::string name = Respelled(part.text, dtype); !name.empty()) {
        config.text.append(text, copied, part.begin - copied).append(JsonString(name));
        copied = part.end;
      }
    }
    return absl::OkStatus();
  });
  if (!walked.ok()) {
    if (absl::StrContains(text, "dtype") || absl::StrContains(text, "quantization")) return walked;
    return ConvertedConfig();
  }
  if (copied > 0) config.text.append(text, copied);
  return config;
}

}  // namespace ckptd::client
