#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/support/floats.h"
#include "tests/support/test_cluster.h"

namespace ckptd::test {
namespace {

// Tensors of awkward sizes, back to back from an odd address, with a byte to spare at each end.
ckpt::State Awkward(std::byte* memory, const std::vector<int64_t>& sizes) {
  ckpt::State state;
  std::byte* at = memory + 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    state.Add(absl::StrCat("t", i), {.data = at, .dtype = ckpt::DType::kU8, .shape = {sizes[i]}});
    at += sizes[i];
  }
  return state;
}

TEST_P(PathSuite, RestoresAfterARestartWhatWasSaved) {
  std::vector<int64_t> sizes = {0, 3, 65535, 65536, 65537, 9 * kMiB + 11, 4096};
  for (int64_t i = 0; i < 600; ++i) sizes.push_back(17 + i);
  const auto total = static_cast<uint64_t>(std::accumulate(sizes.begin(), sizes.end(), int64_t{0}));
  const std::string bytes = '\0' + RandomBytes(total, 1) + '\0';
  // Managed memory is the one kind that no NIC can reach.
  const bool direct = kind().on_host || transport() == "shm" ||
                      (transport() == "rdma" && std::string(kind().name) != "managed");
  {
    const auto source = kind().allocate(bytes.size());
    source->Write(bytes);
    ckpt::Run run = Open();
    const ckpt::Report saved = Must(
        SaveState(run, 7, Awkward(source->data(), sizes), {.gpu_budget = 0, .host_budget = 0}));
    EXPECT_EQ(saved.transport, transport());
    EXPECT_EQ(saved.bytes_sent, total);
    EXPECT_EQ(saved.bytes_staged, direct ? 0 : total) << saved.fallback;
  }
  server().Restart();
  const auto target = kind().allocate(bytes.size());
  const ckpt::Report restored = Must(Must(Open().Find()).Restore(Awkward(target->data(), sizes)));
  EXPECT_EQ(restored.step, 7);
  EXPECT_EQ(restored.transport, transport());
  EXPECT_EQ(restored.bytes_staged, direct ? 0 : total) << restored.fallback;
  EXPECT_TRUE(target->Read() == bytes);
}

TEST_P(PathSuite, SavesAStridedViewAndRestoresAnyBoxOfIt) {
  constexpr int64_t kRows = 1100;
  constexpr int64_t kColumns = 1300;
  const std::string bytes = RandomBytes(kRows * kColumns * 4, 2);
  const auto source = kind().allocate(bytes.size());
  source->Write(bytes);
  ckpt::State transposed;
  transposed.Add("w", {.data = source->data(),
                       .dtype = ckpt::DType::kF32,
                       .shape = {kRows, kColumns},
                       .strides = {1, kRows}});
  ckpt::Run run = Open();
  ASSERT_OK(SaveState(run, 0, transposed));

  for (const auto [row, column, rows, columns] : {std::array<int64_t, 4>{0, 0, kRows, kColumns},
                                                  {500, 0, 600, kColumns},
                                                  {3, 700, 1090, 33}}) {
    std::string expected;
    for (int64_t i = 0; i < rows * columns; ++i) {
      expected += bytes.substr(((column + i % columns) * kRows + row + i / columns) * 4, 4);
    }
    const auto target = kind().allocate(expected.size());
    ckpt::State part;
    part.Add("w", {.data = target->data(),
                   .dtype = ckpt::DType::kF32,
                   .shape = {rows, columns},
                   .global_shape = {kRows, kColumns},
                   .offset = {row, column}});
    EXPECT_EQ(Must(Must(run.Find()).Restore(part)).bytes_sent, expected.size());
    EXPECT_TRUE(target->Read() == expected);
  }

  source->Write(std::string(bytes.size(), '\0'));
  ASSERT_OK(Must(run.Find()).Restore(transposed));
  EXPECT_TRUE(source->Read() == bytes);
}

TEST_P(PathSuite, MovesBlocksCompressedAndRestoresAnyBoxOfThem) {
  constexpr int64_t kRows = 7100;
  constexpr int64_t kColumns = 1204;
  const std::string bytes = MixedBytes(kRows * kColumns + 10'000, 5);
  const auto memory = kind().allocate(bytes.size());
  memory->Write(bytes);
  ckpt::State state = Awkward(memory->data() + kRows * kColumns - 1, {4000, 3, 5997});
  state.Add("w", {.data = memory->data(), .dtype = ckpt::DType::kU8, .shape = {kRows, kColumns}});
  ckpt::Run run = server().Open({.transport = transport(), .compression = "on"});
  const ckpt::Report saved = Must(SaveState(run, 0, state, {.gpu_budget = 0, .host_budget = 0}));
  memory->Write(std::string(bytes.size(), '\1'));
  const ckpt::Report restored = Must(Must(run.Find()).Restore(state));
  EXPECT_TRUE(memory->Read() == bytes);
  for (const ckpt::Report& report : {saved, restored}) {
    EXPECT_EQ(report.bytes_sent, bytes.size());
    EXPECT_EQ(report.bytes_on_link, Must(run.Find()).info().stored_bytes);
    EXPECT_LT(report.bytes_on_link, bytes.size() * 0.8);
    if (transport() == "shm" || (transport() == "rdma" && std::string(kind().name) != "managed")) {
      EXPECT_EQ(report.bytes_staged, 0) << report.fallback;
    }
  }
  EXPECT_LT(server().PackBytes(), bytes.size() * 0.8);

  for (const auto [row, column, rows, columns, step] :
       {std::array<int64_t, 5>{777, 0, 1000, kColumns, 1},
        {3, 700, 7000, 33, 1},
        {9, 0, 300, kColumns, 2}}) {
    std::string expected(rows * columns * step, '\0');
    for (int64_t i = 0; i < rows * columns; ++i)
      expected[i * step] = bytes[(row + i / columns) * kColumns + column + i % columns];
    const auto target = kind().allocate(expected.size());
    ckpt::State part;
    part.Add("w", {.data = target->data(),
                   .dtype = ckpt::DType::kU8,
                   .shape = {rows, columns},
                   .strides = {columns * step, step},
                   .global_shape = {kRows, kColumns},
                   .offset = {row, column}});
    EXPECT_EQ(Must(Must(run.Find()).Restore(part, {.strict = false})).bytes_sent, rows * columns);
    EXPECT_TRUE(target->Read() == expected);
  }
}

TEST_P(PathSuite, SavesDifferencesAndAppliesThemToAnyBox) {
  // More than a segment, and then tensors that have odd addresses and lengths.
  constexpr int64_t kRows = 14'100;
  constexpr int64_t kColumns = 1204;
  constexpr int64_t kMatrix = kRows * kColumns;
  std::string bytes = BytesOfKind(BlockKind::kBf16, kMatrix + 80'000, 5);
  const auto state_in = [](Buffer& memory) {
    ckpt::State state = Awkward(memory.data() + kMatrix - 1, {3, 70'001, 9996});
    state.Add("w", {.data = memory.data(), .dtype = ckpt::DType::kU8, .shape = {kRows, kColumns}});
    return state;
  };
  const auto source = kind().allocate(bytes.size());
  const auto follower = kind().allocate(bytes.size());
  const auto part = kind().allocate(300 * 33 * 2);
  ckpt::State box;
  box.Add("w", {.data = part->data(),
                .dtype = ckpt::DType::kU8,
                .shape = {300, 33},
                .strides = {2, 600},
                .global_shape = {kRows, kColumns},
                .offset = {13'750, 701}});
  const auto in_box = [&] {
    std::string expected(300 * 33 * 2, '\0');
    for (int64_t i = 0; i < 300 * 33; ++i)
      expected[i / 33 * 2 + i % 33 * 600] = bytes[(13'750 + i / 33) * kColumns + 701 + i % 33];
    return expected;
  };

  ckpt::Run run = server().Open({.transport = transport(), .deltas = true});
  ckpt::Run reader = Open();
  // The second step reads back into its reference, the third has that, and the last has no room.
  for (int64_t step = 0; const int64_t budget : {0, 64 << 20, 64 << 20, 0}) {
    bytes = Nudged(std::move(bytes), 0.01, step);
    bytes.replace(step * 100'000, 70'000, RandomBytes(70'000, step));
    source->Write(bytes);
    const ckpt::Report saved = Must(
        SaveState(run, step, state_in(*source), {.gpu_budget = budget, .host_budget = budget}));
    const ckpt::Checkpoint found = Must(reader.Find());
    const ckpt::Report applied = Must(Must(found.Fetch(state_in(*follower))).Apply());
    const ckpt::Report of_box = Must(Must(found.Fetch(box, {.strict = false})).Apply());
    EXPECT_TRUE(follower->Read() == bytes && part->Read() == in_box()) << step;
    if (step++ == 0) continue;
    EXPECT_LT(saved.bytes_sent, bytes.size() / 50) << saved.fallback;
    EXPECT_EQ(applied.bytes_sent, saved.bytes_sent);
    EXPECT_EQ(of_box.bytes_copied_on_gpu + of_box.bytes_copied_to_host, 0);
  }
  source->Write(std::string(bytes.size(), '\1'));
  part->Write(std::string(300 * 33 * 2, '\0'));
  ASSERT_OK(Must(reader.Find()).Restore(state_in(*source)));
  ASSERT_OK(Must(reader.Find()).Restore(box, {.strict = false}));
  EXPECT_TRUE(source->Read() == bytes && part->Read() == in_box());
}

TEST_P(PathSuite, MemoryMayChangeOnceCapturedAndNotBefore) {
  const std::string bytes = RandomBytes(kMiB, 3);
  const auto memory = kind().allocate(kMiB + 1);
  const ckpt::State state = Awkward(memory->data(), {kMiB - 1});
  ckpt::Run run = Open();
  memory->Write(bytes);
  ckpt::Save first = Must(run.StartSave(1, state));
  ASSERT_OK(first.WaitCaptured());
  memory->Write("changed");
  ASSERT_OK(first.WaitDurable());

  Gate gate;
  ckpt::Save second = Must(
      run.StartSave(2, state, {.progress = gate.progress(), .gpu_budget = 0, .host_budget = 0}));
  memory->Write("too early");
  gate.Open();
  EXPECT_FAILS(second.WaitCaptured(), ckpt::Code::kAborted,
               R"("t0" changed before it was captured)");

  EXPECT_THAT(Steps(run), testing::ElementsAre(1));
  ASSERT_OK(Must(run.Find()).Restore(state));
  EXPECT_TRUE(memory->Read().substr(1, kMiB - 1) == bytes.substr(1));
}

TEST_P(PathSuite, CopiesWhatFitsAndReadsTheRestInPlace) {
  const std::vector<int64_t> sizes = {3 * kMiB + 1, 2 * kMiB + 3, kMiB + 5};
  const int64_t total = sizes[0] + sizes[1] + sizes[2];
  const auto memory = kind().allocate(total + 2);
  const ckpt::State state = Awkward(memory->data(), sizes);
  const int64_t on_gpu = kind().on_host ? 0 : sizes[0];
  ckpt::Run run = Open();
  for (const int64_t step : {1, 2}) {
    const bool all_fits = step == 2;
    const std::string bytes = '\0' + RandomBytes(total, step) + '\0';
    memory->Write(bytes);
    Gate gate;
    ckpt::Save save =
        Must(run.StartSave(step, state,
                           {.progress = gate.progress(),
                            .gpu_budget = sizes[0] + 100,
                            .host_budget = total - on_gpu - (all_fits ? 0 : sizes[2]) + 200}));
    if (!all_fits) gate.Open();  // Otherwise it is captured with nothing sent.
    ASSERT_OK(save.WaitCaptured());
    memory->Write(std::string(bytes.size(), '\0'));
    if (all_fits) gate.Open();
    const ckpt::Report report = Must(save.WaitDurable());
    EXPECT_EQ(report.bytes_sent, total);
    EXPECT_EQ(report.bytes_copied_on_gpu, on_gpu);
    EXPECT_EQ(report.bytes_copied_to_host, total - on_gpu - (all_fits ? 0 : sizes[2]));
    if (transport() == "rdma") {
      EXPECT_EQ(report.bytes_staged, report.bytes_copied_to_host) << report.fallback;
    }
    ASSERT_OK(Must(run.Find()).Restore(state));
    EXPECT_TRUE(memory->Read() == bytes);
  }
}

TEST_P(PathSuite, MixesWithHostBlobsAndSendsTiedTensorsOnce) {
  const std::string bytes = RandomBytes(100000, 4);
  const auto first = kind().allocate(bytes.size());
  const auto second = kind().allocate(bytes.size());
  first->Write(bytes);
  std::string blob = "position 12";
  const auto state = [&](Buffer& head) {
    ckpt::State made;
    made.Add("embed", {.data = first->data(), .dtype = ckpt::DType::kBF16, .shape = {500, 100}});
    made.Add("head", {.data = head.data(), .dtype = ckpt::DType::kBF16, .shape = {100, 500}});
    made.AddBlob("data", &blob);
    return made;
  };
  ckpt::Run run = Open();
  const ckpt::Report saved = Must(SaveState(run, 0, state(*first)));
  EXPECT_EQ(saved.bytes, 200011);
  EXPECT_EQ(saved.bytes_sent, 100011);
  blob.clear();
  ASSERT_OK(Must(run.Find()).Restore(state(*second)));
  EXPECT_TRUE(second->Read() == bytes);
  EXPECT_EQ(blob, "position 12");
  EXPECT_EQ(Must(Must(run.Find()).Restore(state(*first))).bytes_sent, 100011);

  second->Write("untied");
  ASSERT_OK(SaveState(run, 1, state(*second)));
  EXPECT_FAILS(Must(run.Find()).Restore(state(*first)), ckpt::Code::kMismatch,
               "share their memory in the state");
  EXPECT_TRUE(first->Read() == bytes);
}

TEST_P(PathSuite, GoesStraightToEachNodeOfAClusterAndAroundOneThatStopsMidway) {
  TestCluster cluster(3, {.cluster = {.node_timeout = absl::Minutes(1)}}, transport());
  const std::string bytes = RandomBytes(13 * kMiB, 1);
  const std::unique_ptr<Buffer> memory = kind().allocate(bytes.size());
  memory->Write(bytes);
  ckpt::State state;
  state.AddBlob("w", memory->data(), bytes.size());
  ckpt::Run run = cluster.Open({.transport = transport()});
  EXPECT_EQ(Must(SaveState(run, 0, state, {.gpu_budget = 0, .host_budget = 0})).transport,
            transport());
  for (const TestServer& node : cluster.nodes()) EXPECT_GT(node.PackBytes(), 0);

  memory->Write(std::string(bytes.size(), '\0'));
  const ckpt::Progress stop = [&](uint64_t /*done*/, uint64_t total) {
    if (total > 0) cluster[0].Stop();
    return true;
  };
  EXPECT_OK(Must(run.Find()).Restore(state, {.progress = stop}));
  EXPECT_TRUE(memory->Read() == bytes);
}

}  // namespace
}  // namespace ckptd::test
