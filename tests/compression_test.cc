// Compressed checkpoints: when they are made, and that all else treats them as it does raw ones.

#include <algorithm>
#include <future>
#include <string>
#include <vector>

#include "client/run/measuring_planner.h"
#include "common/pages.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/data/slot_job.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/floats.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using ckpt::Code;

class Compression : public testing::Test {
 protected:
  static constexpr int64_t kRows = 1024;
  static constexpr int64_t kColumns = 2048;

  static ckpt::State Columns(std::string& bytes, int64_t first) {
    ckpt::State state;
    state.Add("w", {.data = bytes.data(),
                    .dtype = ckpt::DType::kU8,
                    .shape = {kRows, std::ssize(bytes) / kRows},
                    .global_shape = {kRows, kColumns},
                    .offset = {0, first}});
    return state;
  }

  // The share of its size that a save of new weights takes on the link.
  double Shrinks(const std::string& compression, const MemoryKind& kind) {
    const auto memory = kind.allocate(kMiB);
    memory->Write(BytesOfKind(BlockKind::kBf16, kMiB, ++seed_ << 32));
    ckpt::State state;
    state.AddBlob("w", memory->data(), kMiB);
    ckpt::Run run = server_.Open({.compression = compression});
    const ckpt::Report report =
        Must(SaveState(run, ckpt::kNext, state, {.gpu_budget = 0, .host_budget = 0}));
    return static_cast<double>(report.bytes_on_link) / kMiB;
  }

  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_};
  ckpt::Run run_ = server_.Open();
  std::string bytes_ = BytesOfKind(BlockKind::kBf16, kRows* kColumns, 1);
  uint64_t seed_ = 0;
};

TEST_F(Compression, IsOnByDefaultUnlessItWouldBeSlower) {
  for (const MemoryKind& kind : {HostKind(), FakeGpuKind()}) {
    EXPECT_LT(Shrinks("auto", kind), 0.72);
    EXPECT_LT(Shrinks("on", kind), 0.72);
    EXPECT_EQ(Shrinks("off", kind), 1);
  }
  const auto pays = [](bool on_host, bool store_in_memory, int links, double each) {
    return client::CompressionPays(on_host, store_in_memory,
                                   {.bytes_on_links = links * each, .bytes_on_each_link = each});
  };
  EXPECT_FALSE(pays(/*on_host=*/true, /*store_in_memory=*/true, 1, 0));
  EXPECT_FALSE(pays(/*on_host=*/true, /*store_in_memory=*/false, 1, 2e9));
  EXPECT_FALSE(pays(/*on_host=*/true, /*store_in_memory=*/false, 8, 0.4e9));
  EXPECT_TRUE(pays(/*on_host=*/false, /*store_in_memory=*/true, 8, 2e9));
  EXPECT_FALSE(pays(/*on_host=*/false, /*store_in_memory=*/false, 8, 10e9));
  EXPECT_FAILS(ckpt::Run::Open(server_.Url(), {.compression = "zstd"}), Code::kInvalidArgument,
               R"(unknown compression "zstd"; use auto, on or off)");
}

TEST_F(Compression, NoiseIsStoredAsItIsAndZeroesTakeNextToNoRoom) {
  const std::string noise = RandomBytes(kMiB, 1);
  EXPECT_EQ(Must(SaveBytes(run_, 0, noise)).bytes_on_link, kMiB);
  EXPECT_TRUE(disk_.Contents(disk_.Paths(".pack")[0]) == noise);
  const std::string zeroes(80 * kMiB, '\0');
  EXPECT_EQ(Must(SaveBytes(run_, 1, zeroes)).bytes_on_link, zeroes.size() / 4096);
  EXPECT_TRUE(Must(RestoreBytes(run_.Find())) == zeroes);
  EXPECT_OK(Must(run_.Find()).Verify());
}

TEST_F(Compression, ALaterSaveRefersToTheBlocksInWhicheverFormTheyHave) {
  const uint64_t stored = Must(SaveBytes(run_, 0, bytes_)).bytes_on_link;
  ckpt::Run raw = server_.Open({.keep_last = 1, .compression = "off"});
  EXPECT_EQ(Must(SaveBytes(raw, 1, bytes_)).bytes_sent, 0);
  server_.Restart();
  EXPECT_EQ(Must(raw.Find()).info().stored_bytes, stored);
  EXPECT_TRUE(Must(RestoreBytes(raw.Find())) == bytes_);
}

TEST_F(Compression, DamageInAnySectionOfABlockIsFoundByEveryReader) {
  ASSERT_OK(SaveState(run_, 0, Columns(bytes_, 0)));
  const std::string pack = disk_.Paths(".pack")[0];
  std::string part(kRows * 16, '\0');
  // The kind, the base, the rest of the header, a fraction, a code and an escape.
  for (const int64_t offset : {0, 1, 9, 5000, 40'000, 45'080}) {
    disk_.FlipBit(pack, offset);
    EXPECT_FAILS(Must(run_.Find()).Verify(), Code::kCorrupt, "damaged: \"w\"");
    EXPECT_FAILS(Must(run_.Find()).Restore(Columns(part, 100)), Code::kCorrupt, "\"w\" is damaged");
    std::string whole(bytes_.size(), '\0');
    const ckpt::Result<ckpt::Report> restored = Must(run_.Find()).Restore(Columns(whole, 0));
    EXPECT_TRUE(restored.ok() ? whole == bytes_ : restored.status().code() == Code::kCorrupt);
    disk_.FlipBit(pack, offset);
  }
}

TEST_F(Compression, ASaveFitsAQuotaThatItWouldExceedUncompressed) {
  server_.options().quotas = {{"run", 12 * kMiB}};
  server_.Restart();
  EXPECT_OK(SaveBytes(run_, 0, std::string(80 * kMiB, '\0')));
}

TEST(MalformedBlock, IsRefusedWhateverDigestItsWriterClaims) {
  const Pages slot = Must(Pages::Allocate(kSlotBytes));
  std::ranges::fill(slot.bytes().first(kBlockHeaderBytes), std::byte{9});
  v1::Request request;
  request.set_kind(v1::Request::PUT);
  request.add_pieces()->set_length(kBlockBytes);
  request.mutable_pieces(0)->add_block_sizes(kBlockHeaderBytes);
  request.set_digests(AsBytes(kNoDigest));
  server::SlotDigests pieces = Must(server::LayOut(request, slot.bytes()));
  const auto job = server::NewPutJob({nullptr, 0, request, slot.bytes(), std::move(pieces)});
  server::Answer answer;
  ASSERT_OK(job->Start());
  ASSERT_OK(job->Finish({}, answer));
  EXPECT_EQ(answer.reply.bad_pieces_size(), 1);
}

TEST_F(Compression, TheScrubberFindsDamage) {
  ASSERT_OK(SaveBytes(run_, 0, bytes_));
  disk_.FlipBit(disk_.Paths(".pack")[0], kMiB);
  server_.options().scrub.interval = absl::Milliseconds(50);
  server_.Restart();
  EXPECT_TRUE(Eventually([&] { return Must(run_.List())[0].damaged; }));
}

TEST_F(Compression, MemoryThatChangesBeforeItIsEncodedFailsTheSave) {
  Gate gate;
  ckpt::Save save = Must(run_.StartSave(0, StateOf(bytes_), {.progress = gate.progress()}));
  bytes_[kMiB] ^= 1;
  gate.Open();
  EXPECT_FAILS(save.WaitDurable(), Code::kAborted, "changed before it was captured");
}

TEST_F(Compression, ReadersOfColumnsShareTheWorkOnTheirBlocks) {
  constexpr int64_t kReaders = 4;
  constexpr int64_t kEach = kColumns / kReaders;
  disk_.SetInMemory();
  for (const char* compression : {"on", "off"}) {
    ckpt::Run run = server_.Open({.compression = compression}, compression);
    ASSERT_OK(SaveState(run, 0, Columns(bytes_, 0)));
    std::vector<ckpt::Checkpoint> found;
    while (std::ssize(found) < kReaders) found.push_back(Must(run.Find()));
    std::atomic<uint64_t> reads = 0;
    disk_.SetReadHook([&] { ++reads; });
    std::vector<std::future<void>> readers;
    readers.reserve(kReaders);
    for (int64_t reader = 0; reader < kReaders; ++reader) {
      readers.push_back(std::async(std::launch::async, [&, reader] {
        std::string part(kRows * kEach, '\0');
        ASSERT_OK(found[reader].Restore(Columns(part, reader * kEach)));
        for (int64_t row = 0; row < kRows; ++row)
          ASSERT_TRUE(part.substr(row * kEach, kEach) ==
                      bytes_.substr(row * kColumns + reader * kEach, kEach));
      }));
    }
    readers.clear();
    disk_.SetReadHook({});
    EXPECT_EQ(reads, BlockCount(bytes_.size())) << compression;
  }
}

}  // namespace
}  // namespace ckptd::test
