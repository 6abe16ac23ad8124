// The conformance suites on what every machine has, and the capture on the fake GPU.

#include "tests/conformance/suites.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

using testing::Pair;
using testing::Values;

INSTANTIATE_TEST_SUITE_P(Here, MemorySuite, Values(HostKind(), FakeGpuKind()));
INSTANTIATE_TEST_SUITE_P(Tcp, LinkSuite, Values("tcp"));
INSTANTIATE_TEST_SUITE_P(Tcp, PathSuite,
                         testing::Combine(Values("tcp"), Values(HostKind(), FakeGpuKind())));

class DefaultCapture : public testing::Test {
 protected:
  void TearDown() override { TheFakeGpu().Reset(); }

  // The bytes that a save copied on the GPU, and to the host.
  std::pair<uint64_t, uint64_t> Copied(int64_t step, const ckpt::SaveOptions& options = {}) {
    ckpt::State state;
    state.Add("w", {.data = gpu_->data(), .dtype = ckpt::DType::kU8, .shape = {1000}});
    state.Add("mean",
              {.data = gpu_->data(), .dtype = ckpt::DType::kU8, .shape = {10}, .copy = true});
    state.AddBlob("position", &blob_);
    const ckpt::Report report = Must(SaveState(run_, step, state, options));
    return {report.bytes_copied_on_gpu, report.bytes_copied_to_host};
  }

  const std::unique_ptr<Buffer> gpu_ = FakeGpuKind().allocate(1000);
  std::string blob_ = "7";
  const TestServer server_;
  ckpt::Run run_ = server_.Open();
};

TEST_F(DefaultCapture, TakesOnlySpareMemoryAndDoesWithoutIt) {
  TheFakeGpu().spare_bytes = kMiB;
  EXPECT_THAT(Copied(0), Pair(0, 1011));
  EXPECT_THAT(Copied(1), Pair(1010, 1));
  EXPECT_THAT(Copied(2, {.gpu_budget = 0, .host_budget = 0}), Pair(0, 10));
  TheFakeGpu().spare_bytes = 500;
  EXPECT_THAT(Copied(3), Pair(10, 1001));
  TheFakeGpu().full = true;
  EXPECT_THAT(Copied(4), Pair(0, 1011));
}

}  // namespace
}  // namespace ckptd::test
