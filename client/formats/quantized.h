// Telling a quantized model by its tensors, since not every such model has a config that says so.
#ifndef CKPTD_CLIENT_FORMATS_QUANTIZED_H_
#define CKPTD_CLIENT_FORMATS_QUANTIZED_H_

#include <vector>

#include "client/formats/layout.h"

namespace ckptd::client {

// A tensor that holds quantized weights or their parameters, or null. Counters, indices and masks,
// which plain models have too, are not such tensors.
const Item* FindQuantized(const std::vector<const Item*>& tensors);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_QUANTIZED_H_
