#include "server/store/packs/pack_store.h"

#include <memory>
#include <string>
#include <vector>

#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/store/packs/pack_writer.h"
#include "tests/support/checks.h"
#include "tests/support/fake_disk.h"

namespace ckptd::server {
namespace {

class PackStoreTest : public testing::Test {
 protected:
  PackStoreTest() { disk_.SetInMemory(); }  // So that a pack may have any length.

  PackHold Install(const std::string& text) {
    return test::Must(packs_->Install(Id::Random(), text.size(), text.size(),
                                      [&](File& file) { return WriteString(file, 0, text); }));
  }

  absl::StatusOr<std::string> Read(const Id& id) {
    ASSIGN_OR_RETURN(const std::shared_ptr<File> file, packs_->Open(id, Disk::Mode::kBuffered));
    return ReadString(*file, 0, *file->Size());
  }

  test::FakeDisk disk_{{"/a", "/b"}};
  const std::unique_ptr<PackStore> packs_ = test::Must(PackStore::Load(disk_, {"/a"}));
};

TEST_F(PackStoreTest, APackIsMissingWhileItsVolumeIsAwayAndItsHoldOutlastsThat) {
  PackHold hold = Install("bytes");
  const Id id = hold->id;
  ASSERT_OK(packs_->AddVolume("/b"));
  ASSERT_OK(packs_->RemoveVolume("/a"));
  EXPECT_FALSE(hold->present);
  EXPECT_FAILS(Read(id), Code::kDataLoss, "no data directory has");

  hold = packs_->Hold(id);
  EXPECT_TRUE(packs_->Collect());
  ASSERT_OK(packs_->AddVolume("/a"));
  EXPECT_TRUE(packs_->Collect());
  EXPECT_TRUE(hold->present);
  EXPECT_EQ(test::Must(Read(id)), "bytes");

  hold.reset();
  EXPECT_TRUE(packs_->Collect());
  EXPECT_THAT(disk_.Paths(".pack"), testing::IsEmpty());
}

TEST_F(PackStoreTest, NothingIsDeletedOnAVolumeThatHasLeftOrJustArrived) {
  Install("bytes");
  ASSERT_OK(packs_->AddVolume("/b"));
  ASSERT_OK(packs_->RemoveVolume("/a"));
  EXPECT_TRUE(packs_->Collect());
  EXPECT_EQ(disk_.Paths(".pack").size(), 1);
  ASSERT_OK(packs_->AddVolume("/a"));
  EXPECT_TRUE(packs_->Collect());
  EXPECT_THAT(packs_->PathsSetAside(),
              testing::AllOf(testing::SizeIs(1), testing::Eq(disk_.Paths(".aside"))));
}

TEST_F(PackStoreTest, ASaveAvoidsAVolumeThatHasLeftAndFailsIfItHasWrittenThere) {
  ASSERT_OK(packs_->AddVolume("/b"));
  PackWriter early(*packs_, Id::Random);
  PackWriter late(*packs_, Id::Random);
  for (int slot = 0; slot < 2; ++slot) ASSERT_OK(early.Allocate(kDiskAlignment, 0));
  ASSERT_OK(packs_->RemoveVolume("/a"));
  for (int slot = 0; slot < 2; ++slot) {
    EXPECT_THAT(packs_->NameOf(test::Must(late.Allocate(kDiskAlignment, 0)).id),
                testing::StartsWith("/b/"));
  }
  EXPECT_OK(late.Finish());
  EXPECT_FAILS(early.Finish(), Code::kUnavailable, "/a has left the store");
}

TEST_F(PackStoreTest, RefusesAVolumeTwiceAnUnknownOneAndRemovingTheLast) {
  EXPECT_FAILS(packs_->AddVolume("/a"), Code::kAlreadyExists, "already");
  EXPECT_FAILS(packs_->RemoveVolume("/b"), Code::kNotFound, "is not a volume");
  EXPECT_FAILS(packs_->RemoveVolume("/a"), Code::kInvalidArgument, "last volume");
}

}  // namespace

}  // namespace ckptd::server
