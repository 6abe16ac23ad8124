#include <sys/stat.h>

#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/formats/folder_plan.h"
#include "client/formats/json.h"
#include "client/formats/model_reader.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/safetensors_file.h"

namespace ckptd::client {
namespace {

namespace fs = std::filesystem;
using test::Must;
using test::SafetensorsFile;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

TEST(SafetensorsTest, ReadsAnyValidHeader) {
  const Safetensors file = Must(Safetensors::FromFile(SafetensorsFile(
      R"( {"z\u00e9\n":{"shape":[],"data_offsets":[3,5],"dtype":"BF16","extra":1},
           "":{"dtype":"F6_E2M3","shape":[4],"data_offsets":[0,3]}, "__metadata__":null,
           "none":{"dtype":"F64","shape":[0,7],"data_offsets":[3,3]}}   )",
      "abcde")));
  ASSERT_EQ(file.tensors.size(), 3);
  EXPECT_EQ(file.tensors[0].name, "");
  EXPECT_EQ(file.tensors[1].name, "none");
  EXPECT_EQ(file.tensors[2].name, "zé\n");
  EXPECT_OK(Safetensors::FromFile(SafetensorsFile("{}", "")));
}

TEST(SafetensorsTest, NamesWhatIsBroken) {
  const auto one = [](const std::string& dtype, const std::string& shape,
                      const std::string& offsets) {
    return SafetensorsFile(absl::StrCat(R"({"w":{"dtype":)", dtype, R"(,"shape":)", shape,
                                        R"(,"data_offsets":)", offsets, "}}"),
                           "1234");
  };
  const std::string good = one(R"("U8")", "[4]", "[0,4]");
  for (const auto& [file, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "0 bytes"},
           {good.substr(0, 20), "truncated within its header"},
           {good.substr(0, good.size() - 1), "truncated"},
           {good + "x", "trailing bytes"},
           {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
           {SafetensorsFile("[]", ""), "not a JSON object"},
           {SafetensorsFile("{\"\xff\":1}", ""), "not JSON"},
           {SafetensorsFile(std::string(100000, '['), ""), "nested over 100 deep"},
           {SafetensorsFile(std::string("{}\0x", 4), ""), "NUL byte"},
           {SafetensorsFile(R"({"__metadata__":{"a":1}})", ""), "not a map of strings"},
           {SafetensorsFile(R"({"w":3})", ""), "no dtype"},
           {one(R"("Q4")", "[4]", "[0,4]"), R"(unknown dtype "Q4")"},
           {one(R"("U8")", "[-4]", "[0,4]"), "not a list of sizes"},
           {one(R"("U8")", "[4.0]", "[0,4]"), "not a list of sizes"},
           {one(R"("U8")", "[4294967296,4294967296]", "[0,4]"), "larger than the limit"},
           {one(R"("F32")", "[4]", "[0,4]"), "takes 16 bytes"},
           {one(R"("F4")", "[7]", "[0,4]"), "ends within a byte"},
           {one(R"("U8")", "[4]", "[4,0]"), "not a start and an end"},
           {one(R"("U8")", "[3]", "[1,4]"), "after a gap"},
           {SafetensorsFile({"w", "w"}, 4, 1), "used twice"}}) {
    EXPECT_FAILS(Safetensors::FromFile(file), Code::kInvalidArgument, cause);
  }
}

class ModelReaderTest : public testing::Test {
 protected:
  void Write(const std::string& path, const std::string& bytes) {
    test::WriteFile(root_ / path, bytes);
  }

  std::vector<std::string> Names(bool blobs, const std::string& path = "") {
    std::vector<std::string> names;
    for (const Model::Part& part : Must(ReadModel(root_ / path)).parts) {
      if (part.item.blob == blobs && part.item.name != kLayoutBlob) names.push_back(part.item.name);
    }
    return names;
  }

  const test::TempDir root_;
};

TEST_F(ModelReaderTest, TheIndexDecidesWhatCountsHoweverItWasSaved) {
  Write("1.safetensors", SafetensorsFile({"a", "b"}, 4, 1));
  Write("2.safetensors", SafetensorsFile({"b"}, 4, 2));
  Write("consolidated.safetensors", "not even valid");
  const std::string index =
      "{\"weight_map\":\r\n{\"a\": \"1.safetensors\", \"b\": \"./2.safetensors\"}}\r\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : index) utf16 += std::string{c, '\0'};
  for (const std::string& saved : {index, "\xef\xbb\xbf" + index, utf16}) {
    Write("model.safetensors.index.json", saved);
    EXPECT_THAT(Names(false), ElementsAre("a", "b"));
    EXPECT_THAT(Names(true),
                ElementsAre(".ckpt/unlisted/1.safetensors/b", "consolidated.safetensors",
                            "model.safetensors.index.json"));
  }
}

TEST_F(ModelReaderTest, ABadIndexIsNamed) {
  Write("m/1.safetensors", SafetensorsFile({"a"}, 4, 1));
  Write("outside.safetensors", SafetensorsFile({"a"}, 4, 1));
  for (const auto& [index, cause] : std::vector<std::pair<std::string, std::string>>{
           {"{", "not JSON"},
           {"{}", "no weight_map"},
           {R"({"weight_map": {"a": "2.safetensors"}})", R"("2.safetensors", which is missing)"},
           {R"({"weight_map": {"a": "../outside.safetensors"}})", "missing from the folder"},
           {R"({"weight_map": {"b": "1.safetensors"}})", R"(lacks "b")"}}) {
    Write("m/model.safetensors.index.json", index);
    EXPECT_FAILS(ReadModel(root_ / "m"), Code::kInvalidArgument, cause);
  }
}

TEST_F(ModelReaderTest, IndexesMayShareAFileOrBeAnotherVariants) {
  Write("s.safetensors", SafetensorsFile({"a", "b"}, 4, 1));
  Write("model.safetensors.index.json", R"({"weight_map": {"a": "gone.safetensors"}})");
  Write("model.safetensors.index.fp16.json", R"({"weight_map": {"a": "s.safetensors"}})");
  Write("x.safetensors.index.json", R"({"weight_map": {"b": "s.safetensors"}})");
  EXPECT_THAT(Names(false), ElementsAre("a", "b"));
  Write("x.safetensors.index.json", R"({"weight_map": {"b": "s.safetensors", "c": "gone"}})");
  EXPECT_FAILS(ReadModel(root_.path()), Code::kInvalidArgument, R"("gone", which is missing)");
}

TEST_F(ModelReaderTest, NumberedFilesWithoutAnIndexMustAllBeThere) {
  Write("m-00001-of-00003.safetensors", SafetensorsFile({"a"}, 4, 1));
  Write("m-00003-of-00003.safetensors", SafetensorsFile({"c"}, 4, 1));
  EXPECT_FAILS(ReadModel(root_.path()), Code::kInvalidArgument, "m-00002-of-00003.safetensors");
  Write("m-00002-of-00003.safetensors", SafetensorsFile({"b"}, 4, 1));
  EXPECT_THAT(Names(false), ElementsAre("a", "b", "c"));
}

TEST_F(ModelReaderTest, NoTensorTakesAReservedNameOrAnothers) {
  Write("model.safetensors", SafetensorsFile({"s/a", "s/m.safetensors/a"}, 4, 1));
  Write("r.safetensors", SafetensorsFile({kLayoutBlob}, 4, 1));
  Write("s/m.safetensors", SafetensorsFile({"a"}, 4, 1));
  EXPECT_THAT(Names(false), ElementsAre("s/a", "s/m.safetensors/a",
                                        "r.safetensors/.ckpt/layout.json", "_s/m.safetensors/a"));
}

TEST_F(ModelReaderTest, KeepsEqualNamesApart) {
  for (const char* path :
       {"model.fp16.safetensors", "model.safetensors", "vae/model.safetensors"}) {
    Write(path, SafetensorsFile({"w", "notes"}, 4, 1));
  }
  Write("notes", "text");
  Write("._model.safetensors", "a macOS twin");
  Write(".git/lfs/object", "a second copy");
  EXPECT_THAT(Names(false),
              UnorderedElementsAre("w", "notes", "model.fp16.safetensors/w",
                                   "model.fp16.safetensors/notes", "vae/w", "vae/notes"));
  EXPECT_THAT(Names(true), ElementsAre("._model.safetensors", ".ckpt/files/notes"));
}

TEST_F(ModelReaderTest, FollowsACachesLinksAndNamesBadOnes) {
  Write("blobs/123", SafetensorsFile({"w"}, 4, 1));
  Write("refs/main", "abc\n");
  const fs::path snapshot = root_ / "snapshots/abc";
  fs::create_directories(snapshot);
  EXPECT_FAILS(ReadModel(snapshot), Code::kInvalidArgument, "holds no safetensors file");
  fs::create_symlink("../../blobs/123", snapshot / "model.safetensors");
  EXPECT_THAT(Names(false), ElementsAre("w"));
  EXPECT_THAT(Names(false, "snapshots/abc"), ElementsAre("w"));
  fs::remove(root_ / "refs/main");
  EXPECT_THAT(Names(false), ElementsAre("w"));
  fs::create_directory(root_ / "snapshots/def");
  EXPECT_FAILS(ReadModel(root_.path()), Code::kInvalidArgument, "2 snapshots and no main branch");

  const auto with = [&](const std::function<void(const fs::path&)>& make) {
    make(snapshot / "odd");
    const absl::Status status = ReadModel(snapshot).status();
    fs::remove(snapshot / "odd");
    return status;
  };
  EXPECT_FAILS(with([](const auto& path) { fs::create_symlink("gone", path); }),
               Code::kInvalidArgument, "broken");
  EXPECT_FAILS(with([](const auto& path) { fs::create_symlink(".", path); }),
               Code::kInvalidArgument, "contains it");
  EXPECT_FAILS(with([](const auto& path) { mkfifo(path.c_str(), 0600); }), Code::kInvalidArgument,
               "regular file");
}

TEST(FolderPlanTest, NoNameLeavesTheFolderOrTakesAnothersPlace) {
  std::vector<Item> items = {{.name = "w", .dtype = "U8", .shape = {1}, .bytes = 1}};
  for (const std::string& name :
       {std::string("../up"), std::string("/etc/x"), std::string(), std::string("a"),
        std::string("a/b"), std::string("c/d"), std::string("c"), std::string("_c"),
        std::string("n\0l", 3), std::string("model.safetensors"), std::string(".ckpt/files/../x"),
        std::string(300, 'x')}) {
    items.push_back({.name = name, .blob = true});
  }
  std::vector<std::string> paths;
  for (const FolderPlan::File& file : PlanFolder(items, {}).files) paths.push_back(file.path);
  EXPECT_THAT(paths, ElementsAre("model.safetensors", "_..%2Fup", "_%2Fetc%2Fx", "_", "a", "_a%2Fb",
                                 "c/d", "_c", "__c", "_n%00l", "_model.safetensors", "_..%2Fx",
                                 "_" + std::string(223, 'x')));
  EXPECT_EQ(PlanFolder({}, {{.path = "../model.safetensors"}}).files[0].path,
            "_..%2Fmodel.safetensors");
}

TEST(FolderPlanTest, ShardsLargeCheckpointsWithAnIndex) {
  const FolderPlan plan = PlanFolder({{"a", false, "U8", {3}, 3},
                                      {"b", false, "F32", {1}, 4},
                                      {"c", false, "U8", {9}, 9},
                                      {"rng", false, "U8", {1}, 1, 2}},
                                     {}, 8);
  ASSERT_EQ(plan.files.size(), 4);
  const Safetensors first = Must(Safetensors::FromFile(plan.files[0].preamble + "bbbbaaa"));
  EXPECT_EQ(first.tensors[0].name, "b");
  EXPECT_EQ(first.data_start() % 8, 0);
  EXPECT_EQ(plan.files[2].path, "model.safetensors.index.json");
  EXPECT_EQ(Json::parse(plan.files[2].preamble)["weight_map"]["c"],
            "model-00002-of-00002.safetensors");
  EXPECT_EQ(plan.files[3].path, "rank-2/model.safetensors");
}

}  // namespace
}  // namespace ckptd::client
