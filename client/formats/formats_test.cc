#include <sys/stat.h>

#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/formats/folder_plan.h"
#include "client/formats/model_config.h"
#include "client/formats/model_index.h"
#include "client/formats/model_reader.h"
#include "client/formats/new_folder.h"
#include "client/formats/quantized.h"
#include "common/status.h"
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
           {SafetensorsFile("{\n \"w\": NaN}", ""), "line 2, column 7"},
           {one(R"(["U8"])", "[4]", "[0,4]"), "no dtype"},
           {one(R"("U8")", "[[4]]", "[0,4]"), "not a list of sizes"},
           {one(R"("U8")", R"({"n":4})", "[0,4]"), "not a list of sizes"},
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

TEST(SafetensorsTest, ANewLayoutKeepsTheMetadataAsItWasWritten) {
  const Safetensors file = Must(Safetensors::FromHeader(
      R"({"w\"":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}, "__metadata__" : {"a": "}\""} })"));
  EXPECT_THAT(
      file.With(file.tensors).header,
      testing::StartsWith(
          R"({"__metadata__":{"a": "}\""},"w\"":{"data_offsets":[0,2],"dtype":"U8","shape":[2]}})"));
}

TEST(LayoutTest, ReadsBackAndNamesWhatIsBroken) {
  const LaidOutFile file{
      "d/\"é", Must(Safetensors::FromFile(SafetensorsFile({"a", "b"}, 1, 1))), "d/", {"b"}};
  const std::string blob = EncodeLayout({file, file});
  EXPECT_EQ(nlohmann::json::parse(blob).dump(), blob);
  const LaidOutFile read = Must(DecodeLayout(blob)).at(1);
  EXPECT_EQ(std::tie(read.path, read.content.header, read.prefix, read.unlisted),
            std::tie(file.path, file.content.header, file.prefix, file.unlisted));
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {R"({"files": 7, "version": 2})", "newer ckpt"},
           {R"({"version": 1})", "no list of files"},
           {R"({"files": [{}], "version": 1})", "malformed at entry 0"},
           {R"({"files": [{"header": "[]"}], "version": 1})", "header is broken"}}) {
    EXPECT_FAILS(DecodeLayout(text), Code::kInvalidArgument, cause);
  }
}

class ModelReaderTest : public testing::Test {
 protected:
  void Write(const std::string& path, const std::string& bytes) {
    test::WriteFile(root_ / path, bytes);
  }

  std::vector<std::string> Names(bool blobs, const std::string& path = "") {
    std::vector<std::string> names;
    for (const Model::Entry& part : Must(ReadModel(root_ / path)).entries) {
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
           {R"({"weight_map": ["1.safetensors"]})", "not a JSON object"},
           {R"({"weight_map": {"a": 1}})", R"(no file name for "a")"},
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

TEST_F(ModelReaderTest, AnUnshardedFileWinsOverAnIndexThatHasLostFiles) {
  const std::string index =
      R"({"weight_map": {"a": "m-00001-of-00002.safetensors", "b": "gone.safetensors"}})";
  for (const std::string variant : {"", ".fp16"}) {
    const std::string folder = "m" + variant + "/";
    Write(absl::StrCat(folder, "model.safetensors.index", variant, ".json"), index);
    EXPECT_FAILS(ReadModel(root_ / folder), Code::kInvalidArgument, "which is missing");
    Write(absl::StrCat(folder, "model", variant, ".safetensors"), SafetensorsFile({"new"}, 4, 1));
    EXPECT_THAT(Names(false, folder), ElementsAre("new"));
    Write(folder + "m-00001-of-00002.safetensors", SafetensorsFile({"a"}, 4, 1));
    EXPECT_THAT(Names(false, folder), ElementsAre("new"));
    EXPECT_EQ(Names(true, folder).size(), 2);
  }
}

TEST_F(ModelReaderTest, PointsToImportForPyTorchsFiles) {
  Write("m/last.ckpt", "PK\x03\x04 and so on");
  for (const char* path : {"m", "m/last.ckpt"})
    EXPECT_FAILS(ReadModel(root_ / path), Code::kInvalidArgument, "python -m ckptd import");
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

// A model in "m", and files beside it.
class LinkTest : public ModelReaderTest {
 protected:
  LinkTest() {
    Write("m/model.safetensors", SafetensorsFile({"w"}, 4, 1));
    Write("private/key", "secret");
  }

  void Link(const std::string& path, const std::string& target) {
    fs::create_directories(fs::path(root_ / path).parent_path());
    fs::create_symlink(target, root_ / path);
  }

  void ExpectRefused(const std::string& folder, const std::string& link) {
    const absl::StatusOr<Model> model = ReadModel(root_ / folder);
    EXPECT_FAILS(model, Code::kInvalidArgument, absl::StrCat("\"", link, "\" -> "));
    EXPECT_FAILS(model, Code::kInvalidArgument, "--follow-links");
    EXPECT_OK(ReadModel(root_ / folder, OutsideFiles::kAll));
  }
};

TEST_F(LinkTest, EveryLinkThatLeadsOutIsNamed) {
  Write("m2/notes", "its folder's name starts like the model's");
  Write("m/.git/config", "a token");
  Write("private/archive", std::string("PK\x03\x04") + std::string(40, '\0'));
  Write("private/empty", SafetensorsFile("{}", ""));
  Link("hop", "private/key");
  const std::vector<std::pair<std::string, std::string>> links = {
      {"absolute", root_ / "private/key"},
      {"chain", "../hop"},
      {"folder", "../private"},
      {"sub/notes", "../../m2/notes"},
      {"git", ".git/config"},
      {"key.bin", "../private/archive"},
      {"key.gguf", "../private/key"},
      {"empty.safetensors", "../private/empty"}};
  for (const auto& [link, target] : links) Link("m/" + link, target);
  for (const auto& [link, target] : links) ExpectRefused("m", link);
}

TEST_F(LinkTest, AFileThatTheIndexPassesOverMustStillBeWeights) {
  Write("m/model.safetensors.index.json", R"({"weight_map": {"w": "model.safetensors"}})");
  Link("m/key.safetensors", "../private/key");
  ExpectRefused("m", "key.safetensors");
}

TEST_F(LinkTest, WeightsAndLinksWithinTheFolderAreFollowed) {
  Write("vae/model.safetensors", SafetensorsFile({"v"}, 4, 1));
  Write("q", std::string("GGUF\x03") + std::string(19, '\0'));
  Write("m/notes", "text");
  Write("m/.git/annex/objects/1", "text");
  Link("m/vae", "../vae");
  Link("m/q.gguf", "../q");
  Link("m/same", "../m/notes");
  Link("m/annexed", ".git/annex/objects/1");
  Link("alias", "m");
  EXPECT_THAT(Names(false, "alias"), ElementsAre("w", "vae/v"));
  EXPECT_THAT(Names(true, "alias"), ElementsAre("annexed", "notes", "q.gguf", "same"));
}

TEST_F(LinkTest, ASnapshotMayUseOnlyItsOwnCachesBlobs) {
  const std::string snapshot = "hub/models--a/snapshots/1";
  Write("hub/models--a/refs/main", "1");
  Write("hub/models--a/blobs/c", "{}");
  Write("hub/models--b/blobs/c", "{}");
  Write("hub/blobs/.huggingface-shared-blobs", "1\n");
  Write("hub/blobs/ab/abcd", "shared between repositories");
  Write(snapshot + "/vae/model.safetensors", SafetensorsFile({"w"}, 4, 1));
  Link("hub/models--a/blobs/t", "../../blobs/ab/abcd");
  Link(snapshot + "/vae/config.json", "../../../blobs/c");
  Link(snapshot + "/vae/vocab", "../../../blobs/t");
  EXPECT_THAT(Names(true, snapshot + "/vae"), ElementsAre("config.json", "vocab"));
  EXPECT_THAT(Names(true, "hub/models--a"), ElementsAre("vae/config.json", "vae/vocab"));

  Link("hub/models--a/blobs/k", root_ / "private/key");
  Link(snapshot + "/key", "../../blobs/k");
  Link(snapshot + "/other", "../../../models--b/blobs/c");
  for (const std::string& folder : {snapshot, std::string("hub/models--a")}) {
    for (const char* link : {"key", "other"}) ExpectRefused(folder, link);
  }
}

TEST_F(LinkTest, ACachesMainBranchCannotLeadOut) {
  Write("m/notes", "secret");
  Link("repo/snapshots/1", "../../m");
  Write("repo/refs/main", "1");
  ExpectRefused("repo", ".");
  Write("repo/refs/main", "../../m");
  EXPECT_FAILS(ReadModel(root_ / "repo"), Code::kInvalidArgument, "names none of the snapshots");
}

TEST_F(LinkTest, LinksCannotMultiplyAFolderWithoutEnd) {
  for (int level = 0; level < 30; ++level) {
    for (const char* name : {"/a", "/b"}) {
      Link(absl::StrCat("m/", level, name), absl::StrCat("../", level + 1));
    }
  }
  fs::create_directory(root_ / "m/30");
  EXPECT_FAILS(ReadModel(root_ / "m"), Code::kInvalidArgument, "more than 100 ways");
}

TEST(ModelConfigTest, OnlyTheDTypesChange) {
  const auto config = [](const char* a, const char* b, const char* c) {
    return absl::StrCat("{\r\n\t\"limit\": [0.10, -Infinity, NaN], \"torch_dtype\" : \"", a,
                        R"(", "name": "float32", "cache_dtype": "float32", "vision": {"dtype":")",
                        b, R"("}, "heads": [{"dtype": "int8"}, {"dtype": null}, {"dtype": {"": ")",
                        c, R"("}}], "quantization_config": null} )");
  };
  const std::string after = config("bfloat16", "torch.bfloat16", "bf16");
  const ConvertedConfig converted =
      Must(ConvertConfig("\xef\xbb\xbf" + config("float64", "torch.float16", "fp32"), "BF16"));
  EXPECT_EQ(converted.text, after);
  EXPECT_EQ(converted.quantization_key, "");
  EXPECT_EQ(Must(ConvertConfig(after, "F16")).text, config("float16", "torch.float16", "fp16"));
  EXPECT_EQ(Must(ConvertConfig(after, "BF16")).text, "");
  EXPECT_EQ(Must(ConvertConfig(R"({"text": {"quantization_config": {"bits": 4}}})", "F16"))
                .quantization_key,
            "quantization_config");
  EXPECT_FAILS(ConvertConfig("{\"dtype\": \"float32\",\n}", "F16"), Code::kInvalidArgument,
               "line 2");
}

TEST(ModelIndexTest, OnlyTheTotalSizeChanges) {
  for (const char* size : {"1024", "1.5e3", R"("1024")"}) {
    EXPECT_EQ(
        Must(WithTotalSize(
            absl::StrCat(R"({"metadata": {"total_size": )", size, R"(}, "total_size": 1})"), 7)),
        R"({"metadata": {"total_size": 7}, "total_size": 1})");
  }
  EXPECT_EQ(Must(WithTotalSize("{ }", 7)), "{ }");
}

// Each tensor is given as its name, its dtype and how many dimensions it has.
using TensorList = std::vector<std::tuple<std::string, std::string, size_t>>;

bool IsQuantized(const TensorList& list) {
  std::deque<Item> items;
  std::vector<const Item*> tensors;
  for (const auto& [name, dtype, dimensions] : list) {
    items.push_back({.name = name, .dtype = dtype, .shape = Shape(dimensions, 8)});
    tensors.push_back(&items.back());
  }
  return FindQuantized(tensors) != nullptr;
}

TEST(QuantizedTest, KnowsEachSchemeByItsTensors) {
  for (const auto& [scheme, tensors] : std::map<std::string, TensorList>{
           {"GPTQ, AWQ", {{"fc.qweight", "I32", 2}, {"fc.scales", "F16", 2}}},
           {"bitsandbytes, 8 bits", {{"fc.weight", "I8", 2}, {"fc.SCB", "F32", 1}}},
           {"bitsandbytes, 4 bits in floats",
            {{"fc.weight", "BF16", 2}, {"fc.weight.quant_map", "F32", 1}}},
           {"fp8", {{"fc.weight", "F8_E4M3", 2}, {"fc.weight_scale_inv", "F32", 2}}},
           {"fp8, other names", {{"w1", "F8_E4M3", 3}, {"s1", "F32", 1}}},
           {"compressed-tensors", {{"fc.weight_packed", "I32", 2}}},
           {"mxfp4", {{"moe.up_blocks", "U8", 4}, {"moe.up_scales", "U8", 3}}},
           {"MLX", {{"fc.weight", "U32", 2}, {"fc.biases", "F16", 2}}},
           {"HQQ", {{"fc.W_q", "U8", 2}, {"fc.scale", "F16", 2}}},
           {"quanto, 4 bits", {{"fc.weight._data._data", "U8", 2}, {"fc.weight._scale", "F16", 2}}},
           {"AQLM", {{"fc.codes", "I16", 3}, {"fc.codebooks", "F16", 4}}},
           {"PyTorch", {{"fc/w/values", "U8", 1}, {"fc/w/scale", "F64", 1}}},
           {"flat", {{"w", "U8", 1}, {"w_scale", "F32", 0}}}}) {
    EXPECT_TRUE(IsQuantized(tensors)) << scheme;
  }
}

TEST(QuantizedTest, BuffersOfAPlainModelAreNoSign) {
  EXPECT_FALSE(IsQuantized({{"embeddings.position_ids", "I32", 2},
                            {"embeddings.scale", "F32", 0},
                            {"bn.num_batches_tracked", "I64", 0},
                            {"attn.bias", "U8", 4},
                            {"attn.causal_mask", "I8", 2},
                            {"attn.seen", "BOOL", 2},
                            {"attn.relative_position_index", "I64", 2},
                            {"attn.logit_scale", "F32", 3},
                            {"data/picture", "U8", 3},
                            {"rng", "U8", 1},
                            {"loss_scale", "F32", 0}}));
}

TEST(NewFolderTest, ReplacesNothingThatAppearedMeanwhile) {
  const test::TempDir root;
  {
    const std::unique_ptr<NewFolder> folder = Must(NewFolder::Create(root.path()));
    for (const char* name : {"a/b/c", "a.txt", "z"}) ASSERT_OK(folder->Add(name, 1));
    test::WriteFile(root / "z", "the user's");
    EXPECT_FAILS(folder->Publish(), Code::kInvalidArgument, "made by something else");
  }
  EXPECT_THAT(std::vector<fs::path>(fs::directory_iterator(root.path()), {}),
              ElementsAre(root / "z"));
  EXPECT_EQ(test::ReadFile(root / "z"), "the user's");
}

TEST(FolderPlanTest, NoNameControlsATerminalOrMakesARepository) {
  std::vector<Item> items;
  for (const char* name :
       {"a\nb", "\x1b[2J", "\xc2\x9b", ".git/config", "d/.GIT", ".hg/hgrc", ".gitignore", "é x"}) {
    items.push_back({.name = name, .blob = true});
  }
  std::vector<std::string> paths;
  for (const FolderPlan::File& file : PlanFolder(items, {}).files) paths.push_back(file.path);
  EXPECT_THAT(paths, ElementsAre("_a%0Ab", "_%1B%5B2J", "_%C2%9B", "_.git%2Fconfig", "_d%2F.GIT",
                                 "_.hg%2Fhgrc", ".gitignore", "é x"));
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
  EXPECT_EQ(nlohmann::json::parse(plan.files[2].preamble)["weight_map"]["c"],
            "model-00002-of-00002.safetensors");
  EXPECT_EQ(plan.files[3].path, "rank-2/model.safetensors");
}

}  // namespace
}  // namespace ckptd::client
