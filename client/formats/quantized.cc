#include "client/formats/quantized.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "client/formats/floats.h"

namespace ckptd::client {
namespace {

// A tensor's name in lower case, cut after its last dot or slash.
struct CutName {
  explicit CutName(const Item& tensor) : whole(absl::AsciiStrToLower(tensor.name)) {
    const size_t cut = whole.find_last_of("./") + 1;
    layer = whole.substr(0, cut);
    last = whole.substr(cut);
  }

  bool Has(std::initializer_list<const char*> words) const {
    return std::ranges::any_of(words,
                               [&](const char* word) { return absl::StrContains(last, word); });
  }

  std::string whole;
  std::string layer;
  std::string last;
};

// Names that only quantizers give. The dtype may be any: bitsandbytes can pack its codes in BF16.
bool HasQuantizersName(const CutName& name) {
  return name.Has({"qweight", "qzeros", "weight_packed", "weight_scale", "scale_weight",
                   "zero_point", "quant_map", "bitsandbytes__"}) ||
         name.last == "scb";
}

// Quantized weights are stored in integers of up to 32 bits, or in floats of up to 8.
bool MayHoldCodes(const Item& tensor, const CutName& name) {
  if (IsConvertible(tensor.dtype) || tensor.dtype == "BOOL" || tensor.dtype.ends_with("64")) {
    return false;
  }
  // GPT-2 and its like call their attention mask "bias".
  return !name.Has({"mask", "position", "_ids", "index", "indices"}) && name.last != "bias";
}

}  // namespace

const Item* FindQuantized(const std::vector<const Item*>& tensors) {
  std::set<std::string> scales;
  std::set<std::string> layers_with_scales;
  for (const Item* tensor : tensors) {
    const CutName name(*tensor);
    if (!name.Has({"scale", "absmax", "codebook"})) continue;
    scales.insert(name.whole);
    layers_with_scales.insert(name.layer);
  }
  const auto found = std::ranges::find_if(tensors, [&](const Item* tensor) {
    const CutName name(*tensor);
    if (HasQuantizersName(name)) return true;
    if (!MayHoldCodes(*tensor, name)) return false;
    // Such as "w" with "w_scale" or "w.absmax".
    for (const char* joint : {"_", ".", "/"}) {
      const auto next = scales.lower_bound(name.whole + joint);
      if (next != scales.end() && next->starts_with(name.whole + joint)) return true;
    }
    if (tensor->shape.size() < 2) {
      return name.Has({"weight", "values"}) && layers_with_scales.contains(name.layer);
    }
    return absl::StrContains(name.layer, "weight.") || tensor->dtype == "I8" ||
           tensor->dtype.starts_with('F') || name.Has({"weight", "kernel", "trellis"}) ||
           layers_with_scales.contains(name.layer);
  });
  return found == tensors.end() ? nullptr : *found;
}

}  // namespace ckptd::client
