// The part of a checkpoint that a pull asks for, as if it were a checkpoint of its own.
#ifndef CKPTD_CLIENT_FORMATS_EXCERPT_H_
#define CKPTD_CLIENT_FORMATS_EXCERPT_H_

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/formats/layout.h"

namespace ckptd::client {

struct Wanted {
  std::string select;  // A name, or a folder of them, which is then taken off their front.
  bool no_tensors = false;
  std::string dtype;  // For the tensors that can be converted. Empty: as they are.
};

struct Excerpt {
  using Key = std::pair<std::string, std::optional<int>>;  // An item's name and rank.

  std::vector<Item> items;
  std::vector<LaidOutFile> layout;
  std::map<Key, Item> stored;
  std::map<Key, std::string> rewritten;  // Blobs that get this text in place of the stored bytes.
  std::vector<std::string> notes;
};

// FailedPrecondition if `select` matches nothing, or the layout lists what the items lack.
// With a dtype, CompleteConversion must follow.
absl::StatusOr<Excerpt> TakeExcerpt(const std::vector<Item>& items,
                                    const std::vector<LaidOutFile>& layout, const Wanted& wanted);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_EXCERPT_H_
