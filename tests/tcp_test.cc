// The conformance suites, on what every machine has.

#include "tests/conformance/suites.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

using testing::Values;

INSTANTIATE_TEST_SUITE_P(Here, MemorySuite, Values(HostKind(), FakeGpuKind()));
INSTANTIATE_TEST_SUITE_P(Tcp, LinkSuite, Values("tcp"));
INSTANTIATE_TEST_SUITE_P(Tcp, PathSuite,
                         testing::Combine(Values("tcp"), Values(HostKind(), FakeGpuKind())));

}  // namespace
}  // namespace ckptd::test
