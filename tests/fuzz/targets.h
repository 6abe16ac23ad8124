// What the fuzzers feed. Each target takes any bytes, and aborts if the product breaks a promise.
#ifndef CKPTD_TESTS_FUZZ_TARGETS_H_
#define CKPTD_TESTS_FUZZ_TARGETS_H_

#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace ckptd::test {

void FuzzCodec(absl::string_view input);
void FuzzControl(absl::string_view input);
void FuzzDifferences(absl::string_view input);
void FuzzLink(absl::string_view input);
void FuzzManifest(absl::string_view input);
void FuzzSafetensors(absl::string_view input);
void FuzzTokens(absl::string_view input);
void FuzzUrl(absl::string_view input);

inline const std::map<std::string, void (*)(absl::string_view)> kFuzzTargets = {
    {"codec", FuzzCodec},
    {"control", FuzzControl},
    {"differences", FuzzDifferences},
    {"link", FuzzLink},
    {"manifest", FuzzManifest},
    {"safetensors", FuzzSafetensors},
    {"tokens", FuzzTokens},
    {"url", FuzzUrl}};

inline void Require(bool holds, absl::string_view promise) {
  if (holds) return;
  std::cerr << "broken: " << promise << "\n";
  std::abort();
}

// An input as a series of messages, each after two bytes: its kind, and its length.
class Messages {
 public:
  struct Message {
    uint8_t kind;
    std::string bytes;
  };

  explicit Messages(absl::string_view input) : left_(input) {}

  std::optional<Message> Next() {
    if (left_.size() < 2) return std::nullopt;
    Message message{static_cast<uint8_t>(left_[0]),
                    std::string(left_.substr(2, static_cast<uint8_t>(left_[1])))};
    left_.remove_prefix(2 + message.bytes.size());
    return message;
  }

 private:
  absl::string_view left_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_FUZZ_TARGETS_H_
