// Replays the inputs that the fuzzers have found.
#include <filesystem>

#include "gtest/gtest.h"
#include "tests/fuzz/targets.h"
#include "tests/support/checks.h"
#include "tests/support/process.h"

namespace ckptd::test {
namespace {

TEST(Corpus, BreaksNoPromise) {
  for (const auto& [name, target] : kFuzzTargets) {
    const TempDir folder;
    ASSERT_EQ(Process({"/bin/tar", "--no-same-owner", "-xzf",
                       "tests/fuzz/corpus/" + name + ".tar.gz", "-C", folder.path()})
                  .Wait(),
              0);
    int inputs = 0;
    for (const auto& file : std::filesystem::directory_iterator(folder.path())) {
      target(ReadFile(file.path()));
      ++inputs;
    }
    EXPECT_GT(inputs, 50) << name;
  }
}

}  // namespace
}  // namespace ckptd::test
