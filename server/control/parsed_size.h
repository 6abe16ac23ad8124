// How much memory a request would take once parsed. Two bytes on the wire can be a whole object.
#ifndef CKPTD_SERVER_CONTROL_PARSED_SIZE_H_
#define CKPTD_SERVER_CONTROL_PARSED_SIZE_H_

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"
#include "google/protobuf/descriptor.h"

namespace ckptd::server {

// An estimate from above, made without allocating. Nothing if the bytes are malformed. `type` must
// not contain itself.
std::optional<uint64_t> EstimateParsedBytes(absl::string_view bytes,
                                            const google::protobuf::Descriptor& type);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_PARSED_SIZE_H_
