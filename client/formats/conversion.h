// What makes a model right after its tensors get another dtype: its configs and indexes must say
// so, and it must not be quantized.
#ifndef CKPTD_CLIENT_FORMATS_CONVERSION_H_
#define CKPTD_CLIENT_FORMATS_CONVERSION_H_

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "client/formats/excerpt.h"

namespace ckptd::client {

using BlobReader = std::function<std::string(const Item& stored)>;

// `excerpt` was taken with this dtype. Fills its `rewritten`, and gives those items their new
// sizes. FailedPrecondition if the model is quantized, or a config cannot be updated.
absl::Status CompleteConversion(const std::string& dtype, const BlobReader& read, Excerpt& excerpt);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_CONVERSION_H_
