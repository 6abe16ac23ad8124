#include "server/store/disk/atomic_file.h"

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/fake_disk.h"

namespace ckptd::server {
namespace {

absl::Status ReplaceWith(Disk& disk, const std::string& text) {
  ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(disk, "/a/f.new"));
  RETURN_IF_ERROR(WriteString(*file->file(), 0, text));
  return file->Publish("/a/f");
}

TEST(AtomicFileTest, APowerCutLeavesTheOldFileOrTheNewOne) {
  test::FakeDisk disk({"/a"});
  ASSERT_OK(ReplaceWith(disk, "old"));
  std::vector<std::string> found;
  disk.SetHook([&](const std::string& /*change*/, const std::string& /*path*/) {
    for (uint64_t luck = 0; luck < disk.power_cuts(); ++luck)
      found.push_back(disk.AfterPowerCut(luck)->Contents("/a/f"));
    return absl::OkStatus();
  });
  ASSERT_OK(ReplaceWith(disk, "newer"));
  EXPECT_THAT(found, testing::AllOf(testing::Each(testing::AnyOf("old", "newer")),
                                    testing::Contains("newer")));
  EXPECT_EQ(disk.AfterPowerCut()->Contents("/a/f"), "newer");
}

TEST(AtomicFileTest, AFileWhoseSyncFailedIsNeverPublished) {
  test::FakeDisk disk({"/a"});
  auto file = test::Must(AtomicFile::Create(disk, "/a/f.new"));
  disk.SetHook(
      [](const auto& /*change*/, const auto& /*path*/) { return absl::DataLossError("EIO"); });
  EXPECT_FAILS(file->Sync(), Code::kDataLoss, "EIO");
  disk.SetHook(nullptr);
  EXPECT_FAILS(file->Publish("/a/f"), Code::kDataLoss, "EIO");
  file.reset();
  EXPECT_THAT(disk.Paths("f.new"), testing::IsEmpty());
  EXPECT_THAT(disk.Paths("/f"), testing::IsEmpty());
}

}  // namespace

}  // namespace ckptd::server
