#include "client/process/proc_files.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace ckptd::client {
namespace {

std::vector<int> NumbersIn(const std::string& folder) {
  std::vector<int> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (int number = 0; absl::SimpleAtoi(entry->path().filename().string(), &number))
      numbers.push_back(number);
  }
  return numbers;
}

}  // namespace

std::string ReadProc(pid_t pid, const char* file) {
  std::ifstream in(absl::StrCat("/proc/", pid, "/", file));
  std::string text;
  std::getline(in, text, '\0');
  return text;
}

std::string StatusOf(pid_t pid, absl::string_view key) {
  for (absl::string_view line : absl::StrSplit(ReadProc(pid, "status"), '\n')) {
    if (absl::ConsumePrefix(&line, key)) return std::string(line.substr(line.rfind('\t') + 1));
  }
  return "";
}

std::map<int, std::string> DescriptorsOf(pid_t pid) {
  const std::string folder = absl::StrCat("/proc/", pid, "/fd/");
  std::map<int, std::string> descriptors;
  for (const int fd : NumbersIn(folder)) {
    std::error_code closed;
    descriptors[fd] = std::filesystem::read_symlink(absl::StrCat(folder, fd), closed);
  }
  return descriptors;
}

std::string LocalSocketOf(pid_t pid, absl::string_view prefix) {
  constexpr size_t kInode = 6;  // Its column, which the name follows.
  const std::map<int, std::string> descriptors = DescriptorsOf(pid);
  std::ifstream table(absl::StrCat("/proc/", pid, "/net/unix"));
  for (std::string line; std::getline(table, line);) {
    if (!absl::StrContains(line, prefix)) continue;
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words.size() != kInode + 2 || !words.back().starts_with(absl::StrCat("@", prefix)))
      continue;
    const std::string socket = "socket:[" + words[kInode] + "]";
    if (std::ranges::any_of(descriptors, [&](const auto& open) { return open.second == socket; }))
      return words.back().substr(1);
  }
  return "";
}

std::vector<pid_t> TreeOf(pid_t root) {
  std::multimap<pid_t, pid_t> children;
  for (const pid_t pid : NumbersIn("/proc")) {
    if (pid_t parent = 0; absl::SimpleAtoi(StatusOf(pid, "PPid:"), &parent))
      children.emplace(parent, pid);
  }
  std::vector<pid_t> tree = {root};
  for (size_t at = 0; at < tree.size(); ++at) {
    while (const auto child = children.extract(tree[at])) tree.push_back(child.mapped());
  }
  return tree;
}

}  // namespace ckptd::client
