// The codec: any bytes as a stored block, and any bytes as a block to store.

#include "common/codec/codec.h"

#include <algorithm>
#include <vector>

#include "tests/fuzz/targets.h"

namespace ckptd::test {
namespace {

// Its buffers have just the right size, so that ASan sees a byte too many.
void DecodeWithEachCoder(std::span<const std::byte> input, size_t length) {
  const std::vector<std::byte> stored(input.begin(), input.end());
  std::vector<std::byte> portable(length);
  std::vector<std::byte> fastest(length);
  const bool sound = DecodeBlock(stored, portable, PortableCoder());
  Require(DecodeBlock(stored, fastest) == sound, "the coders refuse the same blocks");
  Require(!sound || portable == fastest, "the coders decode alike");
}

void EncodeAndDecode(std::span<const std::byte> input) {
  const std::vector<std::byte> block(input.begin(), input.end());
  const BlockForm form = MeasureBlock(block);
  Require(IsStoredSize(form.size, block.size()), "a block never grows");
  std::vector<std::byte> stored(form.size);
  std::vector<std::byte> back(block.size());
  EncodeBlock(block, form, stored.data());
  Require(DecodeBlock(stored, back) && back == block, "a block comes back as it was");
  DecodeWithEachCoder(stored, block.size());
}

}  // namespace

// Two bytes give the block's length, less one. A third says how many bytes of zeroes to add to the
// rest, in units of 256, so that a short input can stand for a long block.
void FuzzCodec(absl::string_view input) {
  if (input.size() < 4) return;
  const auto number = [&](size_t at) -> size_t { return static_cast<uint8_t>(input[at]); };
  const size_t length = 1 + number(0) + 256 * number(1);
  const std::span<const std::byte> given = std::as_bytes(std::span(input.data(), input.size()));
  std::vector<std::byte> bytes(given.begin() + 3, given.end());
  bytes.resize(std::min(bytes.size() + 256 * number(2), kBlockBytes));
  EncodeAndDecode(bytes);
  const size_t size = std::min(length, RoundDown(bytes.size(), kBlockHeaderBytes));
  if (IsStoredSize(size, length)) DecodeWithEachCoder(std::span(bytes).first(size), length);
}

}  // namespace ckptd::test
