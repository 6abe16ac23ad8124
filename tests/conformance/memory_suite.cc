#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "client/memory/memory_map.h"
#include "common/codec/codec.h"
#include "common/digest.h"
#include "common/limits.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/support/floats.h"

namespace ckptd::test {
namespace {

using client::Pattern;
using client::Region;
using client::Span;

// By libxxhash.
std::vector<Digest> Expected(const std::string& bytes) {
  std::vector<Digest> digests;
  HashBlocks(std::as_bytes(std::span(bytes)), digests);
  return digests;
}

std::vector<Digest> HashAll(client::Memory& memory, const std::vector<Span>& spans) {
  const std::unique_ptr<client::Hashing> hashing = Must(memory.StartHashing(spans, nullptr));
  const auto digests = Must(hashing->Await(CountBlocks(spans), absl::Minutes(5)));
  return {digests.begin(), digests.end()};
}

// Every length up to a block on a GPU, and on the host those around each change of algorithm.
TEST_P(MemorySuite, HashesLikeLibxxhashAtEveryLengthAndAlignment) {
  const std::string bytes = RandomBytes(4 * kBlockBytes, 1);
  const auto buffer = GetParam().allocate(bytes.size());
  buffer->Write(bytes);
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(buffer->data())).memory;
  EXPECT_EQ(memory.on_host(), GetParam().on_host);

  const Region region{buffer->data(), {.run = bytes.size()}};
  const bool exhaustive =
      std::string(GetParam().name) == "cudaMalloc" && std::getenv("CKPT_TEST_BRIEF") == nullptr;
  for (uint64_t offset = 0; offset < 16; ++offset) {
    std::vector<Span> spans;
    std::vector<Digest> expected;
    for (uint64_t length = 1; length < 3 * kBlockBytes;
         length += length < 1100 || (exhaustive && length <= kBlockBytes + 300) ? 1 : 4099) {
      spans.push_back({&region, offset, length});
      HashBlocks(std::as_bytes(std::span(bytes)).subspan(offset, length), expected);
    }
    ASSERT_TRUE(HashAll(memory, spans) == expected) << "at offset " << offset;
  }
}

TEST_P(MemorySuite, HashesAndCopiesStridedMemory) {
  const std::string bytes = RandomBytes(2 * kMiB, 2);
  client::MemoryMap memories;
  const std::vector<Pattern> patterns = {
      {.start = 3, .run = 1, .axes = {{400, 700}, {500, 1}}},
      {.start = 0, .run = 2, .axes = {{300, 1000}, {500, 2}}},
      {.start = 4, .run = 4, .axes = {{7, 8}, {50, 64}, {300, 4096}}},
      {.start = 1 << 20, .run = 4096, .axes = {{100, -8192}}},
      {.start = 1, .run = 70001, .axes = {{5, 100003}}},
      {.start = 5, .run = 300000}};
  for (const Pattern& pattern : patterns) {
    for (const uint64_t skip : {0, 8, 13}) {
      const auto source = GetParam().allocate(bytes.size());
      const auto target = GetParam().allocate(bytes.size());
      source->Write(bytes);
      const uint64_t length = pattern.bytes() - 2 * skip;
      std::string dense;
      std::string scattered(bytes.size(), '\0');
      for (uint64_t at = skip; at < skip + length; ++at) {
        dense += scattered[pattern.OffsetOf(at)] = bytes[pattern.OffsetOf(at)];
      }

      client::Memory& memory = *Must(memories.Find(source->data())).memory;
      const Region from{source->data(), pattern};
      const Region to{target->data(), pattern};
      EXPECT_TRUE(HashAll(memory, {{&from, skip, length}}) == Expected(dense));

      const auto queue = Must(memories.Borrow(memory));
      std::byte* staging = Must(queue->Buffer()).data() + skip;
      ASSERT_OK(queue->CopyOut({&from, skip, length}, staging));
      ASSERT_OK(queue->Wait());
      EXPECT_EQ(std::memcmp(staging, dense.data(), length), 0);
      const Span landed{&to, skip, length};
      ASSERT_OK(queue->CopyIn(staging, landed));
      ASSERT_OK(queue->StartHashing({&landed, 1}));
      EXPECT_TRUE(Must(queue->AwaitDigests()) == Expected(dense));
      EXPECT_TRUE(target->Read() == scattered);
    }
  }
}

TEST_P(MemorySuite, CopiesSpansOfAnyLengthAndAlignment) {
  const std::string bytes = RandomBytes(kMiB, 3);
  const auto buffer = GetParam().allocate(bytes.size());
  buffer->Write(bytes);
  const Region dense{buffer->data(), {.run = bytes.size()}};
  const Region strided{buffer->data(), {.start = 2, .run = 2, .axes = {{300, 1000}, {500, 2}}}};
  std::vector<Span> spans = {Span::Whole(dense), Span::Whole(strided)};
  for (uint64_t i = 1; i < 300; ++i) spans.push_back({&dense, i % 19, i < 200 ? i : i * 701});
  const std::vector<uint64_t> offsets = client::SnapshotOffsets(spans);

  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(buffer->data())).memory;
  using enum client::CopyPlace;
  for (const client::CopyPlace place : {kGpu, kGpuForPeermem, kHost}) {
    const auto snapshot = Must(memory.StartCopying(spans, place, nullptr));
    ASSERT_TRUE(Must(snapshot->Await(absl::Minutes(5))));
    const Region copy{snapshot->data(), {.run = offsets.back()}};
    std::vector<Span> copies;
    copies.reserve(spans.size());
    for (size_t i = 0; i < spans.size(); ++i)
      copies.push_back({&copy, offsets[i], spans[i].length});
    EXPECT_TRUE(HashAll(place == kHost ? memories.host() : memory, copies) ==
                HashAll(memory, spans));
  }
}

TEST_P(MemorySuite, EncodesAndDecodesAsTheCpuDoesAtAnyAlignment) {
  const std::string mixed = MixedBytes(2 * kMiB, 4);
  client::MemoryMap memories;
  for (const uint64_t skip : {0, 4, 7}) {
    const std::string bytes = std::string(skip, '\0') + mixed;
    const auto source = GetParam().allocate(bytes.size());
    source->Write(bytes);
    const auto queue = Must(memories.Borrow(*Must(memories.Find(source->data())).memory));
    const Region region{source->data(), {.run = bytes.size()}};
    std::vector<Span> spans = {{&region, skip, kMiB + 1000}};
    for (uint64_t i = 1; i < 200; ++i) spans.push_back({&region, skip + kMiB + i * 5008, i * 23});
    const std::vector<BlockForm> forms = Must(queue->Measure(spans));

    std::vector<PlacedBlock> blocks;
    std::string expected(kSlotBytes, '\0');
    std::string landed(bytes.size(), '\0');
    uint32_t end = 0;
    for (const Span& span : spans) {
      for (uint64_t at = span.offset; at < span.offset + span.length; at += kBlockBytes) {
        const std::span<const std::byte> block =
            std::as_bytes(std::span(bytes))
                .subspan(at, std::min(kBlockBytes, span.offset + span.length - at));
        const BlockForm form = forms.at(blocks.size());
        ASSERT_EQ(form, MeasureBlock(block)) << at;
        blocks.push_back({region.At(at), static_cast<uint32_t>(block.size()), end, form});
        EncodeBlock(block, form, reinterpret_cast<std::byte*>(&expected[end]));
        landed.replace(at, block.size(), bytes, at, block.size());
        end = RoundUp(end + form.size, kBlockHeaderBytes);
      }
    }
    const std::span<std::byte> on_host = Must(queue->Buffer());
    for (const std::span<std::byte> stored : {on_host, Must(queue->OwnBuffer())}) {
      source->Write(bytes);
      ASSERT_OK(queue->Encode(blocks, stored.data()));
      ASSERT_OK(queue->Wait());
      for (const PlacedBlock& block : stored.data() == on_host.data() ? blocks : decltype(blocks)())
        ASSERT_EQ(std::memcmp(&stored[block.offset], &expected[block.offset], block.form.size), 0);
      source->Write(std::string(bytes.size(), '\0'));
      ASSERT_OK(queue->Decode(stored.data(), blocks));
      ASSERT_OK(queue->Wait());
      EXPECT_TRUE(source->Read() == landed);
    }
  }
}

TEST_P(MemorySuite, DecodesNoiseWithoutWritingOutsideItsBlocks) {
  constexpr uint32_t kBlocks = 60;
  constexpr uint32_t kApart = kBlockBytes + 16;
  const auto target = GetParam().allocate(kBlocks * kApart);
  client::MemoryMap memories;
  const auto queue = Must(memories.Borrow(*Must(memories.Find(target->data())).memory));
  const std::span<std::byte> stored = Must(queue->Buffer());
  std::memcpy(stored.data(), RandomBytes(stored.size(), 5).data(), stored.size());
  std::vector<PlacedBlock> blocks;
  for (uint32_t i = 0; i < kBlocks; ++i) {
    const uint32_t size = 16 + i * 1088;
    const auto offset = static_cast<uint32_t>(kSlotBytes - i * kBlockBytes - size);
    std::memset(&stored[offset], 0, kBlockHeaderBytes);
    stored[offset] = static_cast<std::byte>(i % 5);
    blocks.push_back(
        {target->data() + uint64_t{i} * kApart, uint32_t{kBlockBytes} - i, offset, {size}});
  }
  ASSERT_OK(queue->Decode(stored.data(), blocks));
  ASSERT_OK(queue->Wait());
  const std::string after = target->Read();
  for (size_t i = 0; i < kBlocks; ++i)
    EXPECT_EQ(after.substr(i * kApart + kBlockBytes - i, 16 + i), std::string(16 + i, '\0'));
}

TEST_P(MemorySuite, EnclosesWhatItIsAskedAbout) {
  const auto buffer = GetParam().allocate(9 * kMiB);
  client::MemoryMap memories;
  const std::span<std::byte> inner(buffer->data() + 4097, 8 * kMiB);
  const std::span<std::byte> outer = Must(memories.Find(buffer->data())).memory->Enclose(inner);
  EXPECT_LE(outer.data(), inner.data());
  EXPECT_GE(outer.data() + outer.size(), inner.data() + inner.size());
}

}  // namespace
}  // namespace ckptd::test
