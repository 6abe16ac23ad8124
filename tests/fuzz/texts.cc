// The targets that read text: URLs, token files, and a model's headers, layout, index and config.
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "client/formats/conversion.h"
#include "client/formats/excerpt.h"
#include "client/formats/folder_plan.h"
#include "client/formats/layout.h"
#include "client/formats/model_config.h"
#include "client/formats/model_index.h"
#include "client/formats/safetensors.h"
#include "common/names.h"
#include "common/text.h"
#include "common/text_file.h"
#include "server/control/token_file.h"
#include "tests/fuzz/targets.h"

namespace ckptd::test {
namespace {

void RequireText(const std::string& text) {
  Require(IsUtf8(text) &&
              std::ranges::none_of(text, [](uint8_t byte) { return byte < 0x20 || byte == 0x7f; }),
          "what is printed is plain text");
}

// As a pull would, of a checkpoint that has what the layout says and these blobs.
void PlanPull(const std::vector<client::LaidOutFile>& layout, const client::Wanted& wanted) {
  std::map<std::string, client::Item> stored;
  for (const client::LaidOutFile& file : layout) {
    for (const client::TensorInFile& tensor : file.content.tensors)
      stored.emplace(file.StoredName(tensor.name), client::ItemOf(file, tensor));
    stored.emplace(file.path, client::Item{.name = file.path, .blob = true, .bytes = 1});
  }
  std::vector<client::Item> items;
  items.reserve(stored.size());
  for (const auto& [name, item] : stored) items.push_back(item);
  absl::StatusOr<client::Excerpt> excerpt = client::TakeExcerpt(items, layout, wanted);
  if (!excerpt.ok()) return;
  const auto read = [](const client::Item& blob) { return std::string(blob.bytes, ' '); };
  if (!wanted.dtype.empty() && !client::CompleteConversion(wanted.dtype, read, *excerpt).ok())
    return;
  std::set<std::string> paths;
  for (const client::FolderPlan::File& file :
       client::PlanFolder(excerpt->items, excerpt->layout).files) {
    Require(paths.insert(file.path).second, "no two files have one path");
    RequireText(file.path);
    for (const absl::string_view part : absl::StrSplit(file.path, '/')) {
      Require(!part.empty() && part != "." && part != ".." && !absl::StrContains(part, '\0'),
              "a pull stays in its folder");
    }
    for (const auto& [item, offset] : file.items) {
      Require(
          offset >= file.preamble.size() && offset <= file.size && item.bytes <= file.size - offset,
          "an item lies within its file");
    }
  }
}

void RewriteAsConfigAndIndex(absl::string_view input) {
  if (const auto config = client::ConvertConfig(input, "BF16"); config.ok()) {
    const auto again = client::ConvertConfig(config->text, "BF16");
    Require(again.ok() && again->text.empty(), "a converted config has nothing left to convert");
  }
  const auto read = [](absl::string_view bytes) {
    return client::ReadModelIndex("index", bytes, [](const std::string&) { return true; });
  };
  if (const auto index = read(input); index.ok()) {
    const auto again = read(client::WithTotalSize(input, 7).value_or(""));
    Require(again.ok() && again->tensors == index->tensors, "a new total size changes no tensor");
  }
}

}  // namespace

void FuzzUrl(absl::string_view input) {
  RequireText(Printable(input));
  RequireText(Quote(input));
  ParseTime(std::string(input)).IgnoreError();
  const absl::StatusOr<Url> url = ParseUrl(input);
  if (!url.ok()) return RequireText(std::string(url.status().message()));
  RequireText(url->ToString());
  const absl::StatusOr<Url> again = ParseUrl(url->ToString());
  Require(again.ok() && again->servers == url->servers && again->run == url->run &&
              again->step == url->step,
          "a URL reads back as it was written");
  Require(url->step.value_or(0) >= 0 && (url->run.empty() || CheckRunName(url->run).ok()),
          "its parts are valid");
}

void FuzzTokens(absl::string_view input) {
  const auto entries = server::ParseTokenFile(DecodeText(input));
  if (!entries.ok())
    return Require(!absl::StrContains(entries.status().message(), "secret"),
                   "an error repeats no text");
  for (const auto& caller : entries->callers) {
    RequireText(caller->name);
    const bool all = std::ranges::count(caller->writes, "") > 0;
    Require(caller->CheckWrite("").ok() == all &&
                (!all || absl::StrContains(DecodeText(input), "write=/")),
            "only / gives every right");
  }
}

void FuzzSafetensors(absl::string_view input) {
  RewriteAsConfigAndIndex(input);
  if (const auto file = client::Safetensors::FromFile(input); file.ok()) {
    Require(file->file_size() == input.size(), "a file is covered exactly");
  }
  std::vector<client::LaidOutFile> layout =
      client::DecodeLayout(input).value_or(std::vector<client::LaidOutFile>());
  if (const auto content = client::Safetensors::FromHeader(input); content.ok()) {
    uint64_t end = 0;
    for (const client::TensorInFile& tensor : content->tensors) {
      Require(tensor.begin == std::exchange(end, tensor.end) && tensor.end >= tensor.begin,
              "tensors follow each other");
    }
    const auto again = client::Safetensors::FromHeader(content->With(content->tensors).header);
    Require(again.ok() && again->tensors.size() == content->tensors.size(),
            "a header that is laid out again is valid");
    layout = {{.path = "model.safetensors", .content = *content}};
  }
  if (layout.empty()) return;
  PlanPull(layout, {});
  PlanPull(layout, {.select = "a", .dtype = "F32"});
}

}  // namespace ckptd::test
