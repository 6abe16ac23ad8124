#include "server/store/volumes/directories.h"

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "server/store/disk/posix_disk.h"
#include "server/store/volumes/known_directories.h"
#include "tests/support/checks.h"

namespace ckptd::server {
namespace {

class DirectoriesTest : public testing::Test {
 protected:
  DirectoriesTest() {
    for (const char* name : {"a", "b", "c", "d"}) std::filesystem::create_directory(root_ / name);
    test::Must(Open({"a", "b"}));
  }

  absl::StatusOr<std::unique_ptr<Directories>> Open(std::vector<std::string> names,
                                                    const DiscoveryOptions& options = {}) {
    for (std::string& name : names) name = root_ / name;
    return Directories::Open(*disk_, names, options);
  }
  void Move(const char* from, const char* to) const {
    std::filesystem::rename(root_ / from, root_ / to);
  }

  const test::TempDir root_;
  const std::unique_ptr<Disk> disk_ = NewPosixDisk(IoEngine::kThreads);
  const DiscoveryOptions remembering_{KnownDirectories(*disk_, root_ / "state")};
};

TEST_F(DirectoriesTest, OpensInAnyOrder) {
  EXPECT_EQ(test::Must(Open({"b", "a"}))->manifests().path(), root_ / "a/manifests");
}

TEST_F(DirectoriesTest, RefusesANewForeignOrRepeatedDirectory) {
  EXPECT_FAILS(Open({"c", "a", "b"}), Code::kInvalidArgument, "ckpt disks URL --add");
  EXPECT_TRUE(std::filesystem::is_empty(root_ / "c"));
  EXPECT_FAILS(Open({"a", "none"}), Code::kUnavailable, "No such file");
  EXPECT_FAILS(Open({"a", "b", "a"}), Code::kInternal, "listed twice");
  std::filesystem::copy(root_ / "b", root_ / "copy");
  EXPECT_FAILS(Open({"a", "b", "copy"}), Code::kInvalidArgument, "is a copy of");
  ASSERT_OK(Open({"c", "d"}));
  EXPECT_FAILS(Open({"a", "d"}), Code::kInvalidArgument, "different stores");
}

TEST_F(DirectoriesTest, AStoreThatHasMovedIsNotJoinedWithWhatIsAtItsOldPaths) {
  Move("a", "moved");
  EXPECT_FAILS(Open({"moved"}), Code::kInvalidArgument, "/b is not among those given");
  EXPECT_FAILS(Open({"moved", "c"}), Code::kUnavailable, "is its disk mounted?");
  EXPECT_FAILS(Open({"a", "b"}), Code::kUnavailable, "no directory that has the manifests");
  ASSERT_OK(test::Must(Open({"moved", "b"}))->RecordPaths());
  EXPECT_EQ(test::Must(Open({"b"}))->list()[0].path, root_ / "moved");
}

TEST_F(DirectoriesTest, ADiskThatHasBeenAwayDoesNotGoOnAlone) {
  ASSERT_OK(test::Must(Open({"a", "b"}, remembering_))->AddManifests(1));
  Move("b", "away");
  ASSERT_OK(Open({"a", "b"}, remembering_));
  Move("away", "b");
  Move("a", "away");
  EXPECT_FAILS(Open({"a", "b"}, remembering_), Code::kUnavailable, "has gone on without");
  EXPECT_OK(Open({"a", "b"}, {remembering_.known, true}));
}

TEST_F(DirectoriesTest, APathThatWasEmptiedGetsNoNewStoreWhileTheRestIsThere) {
  ASSERT_OK(Open({"a", "b"}, remembering_));
  std::filesystem::remove_all(root_ / "a");
  std::filesystem::create_directory(root_ / "a");
  EXPECT_FAILS(Open({"a"}, remembering_), Code::kInvalidArgument, "still in " + root_ / "b");
  std::filesystem::remove_all(root_ / "b");
  EXPECT_OK(Open({"a"}, remembering_));
}

TEST_F(DirectoriesTest, RefusesOtherPeoplesFilesAndNewerFormats) {
  test::WriteFile(root_ / "c/thesis.tex", "");
  EXPECT_FAILS(Open({"c"}), Code::kInvalidArgument, "thesis.tex");
  test::WriteFile(root_ / "a/ckptd.json", R"({"format_version": 99})");
  EXPECT_FAILS(Open({"a", "b"}), Code::kUnimplemented, "use a newer ckptd");
}

TEST_F(DirectoriesTest, APathThatHeldAStoreGetsANewOneOnlyOnTheSameFileSystem) {
  const KnownDirectories known(*disk_, root_ / "state");
  std::filesystem::create_directory_symlink(root_ / "c", root_ / "data");
  EXPECT_OK(known.Check({root_ / "data"}, ""));
  Roster roster;
  roster.set_store("id");
  ASSERT_OK(known.Remember({root_ / "data"}, roster));
  EXPECT_OK(known.Check({root_ / "data"}, ""));
  std::filesystem::remove(root_ / "data");
  std::filesystem::create_directory_symlink("/proc", root_ / "data");
  EXPECT_FAILS(known.Check({root_ / "d", root_ / "./data/"}, ""), Code::kUnavailable,
               "--new-store");
  EXPECT_FAILS(known.Check({root_ / "data"}, "other"), Code::kUnavailable, "held another store");
  EXPECT_OK(known.Check({root_ / "data"}, "id"));
}

}  // namespace
}  // namespace ckptd::server
