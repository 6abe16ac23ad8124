#include "client/formats/json.h"

#include <algorithm>
#include <cstdint>
#include <istream>
#include <nlohmann/json.hpp>
#include <streambuf>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

constexpr int kMaxDepth = 100;
constexpr uint64_t kMaxJsonFileBytes = 100'000'000;

bool IsTooDeep(absl::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (size_t at = 0; at < text.size() && depth <= kMaxDepth; ++at) {
    const char c = text[at];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++at;
    if (!quoted && (c == '[' || c == '{')) ++depth;
    if (!quoted && (c == ']' || c == '}')) --depth;
  }
  return depth > kMaxDepth;
}

// Gives the parser a character at a time, so that its place is known. Line breaks and tabs become
// spaces, since the parser's error message would spend 8 bytes on each.
class JsonSource : public std::streambuf {
 public:
  JsonSource(absl::string_view text, JsonDialect dialect) : text_(text), dialect_(dialect) {}

  size_t given() const { return at_; }

 private:
  int_type uflow() override {
    return at_ == text_.size() ? traits_type::eof() : traits_type::to_int_type(Next());
  }

  char Next() {
    const char c = text_[at_++];
    if (std::exchange(escaped_, false)) return c;
    if (c == '"') quoted_ = !quoted_;
    if (quoted_) {
      escaped_ = c == '\\';
      return c;
    }
    if (dialect_ == JsonDialect::kPython && number_.empty()) {
      if (absl::StartsWith(text_.substr(at_ - 1), "NaN")) number_ = "0.0";
      if (absl::StartsWith(text_.substr(at_ - 1), "Infinity")) number_ = "0.000000";
    }
    if (!number_.empty()) return std::exchange(number_, number_.substr(1))[0];
    return c == '\n' || c == '\r' || c == '\t' ? ' ' : c;
  }

  const absl::string_view text_;
  const JsonDialect dialect_;
  size_t at_ = 0;
  bool quoted_ = false;
  bool escaped_ = false;
  absl::string_view number_;  // The rest of what stands in for NaN or Infinity.
};

class JsonWalk final : public nlohmann::json::json_sax_t {
 public:
  JsonWalk(absl::string_view text, JsonDialect dialect, const JsonVisitor& visit)
      : text_(text), source_(text, dialect), visit_(visit) {}

  absl::Status Run() {
    std::istream stream(&source_);
    nlohmann::json::sax_parse(stream, this);
    return status_;
  }

  bool null() override { return Visit({.kind = JsonToken::kNull}); }
  bool boolean(bool /*value*/) override { return Visit({.kind = JsonToken::kOther}); }
  bool binary(binary_t& /*value*/) override { return Visit({.kind = JsonToken::kOther}); }
  bool string(string_t& text) override { return Visit({.kind = JsonToken::kString, .text = text}); }
  // The parser has read one character past a number.
  bool number_integer(number_integer_t /*value*/) override {
    return Visit({.kind = JsonToken::kOther}, 1);
  }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return Visit({.kind = JsonToken::kOther}, 1);
  }
  bool number_unsigned(number_unsigned_t count) override {
    return Visit({.kind = JsonToken::kCount, .count = count}, 1);
  }
  bool start_object(size_t /*size*/) override { return Enter(JsonToken::kObject); }
  bool start_array(size_t /*size*/) override { return Enter(JsonToken::kArray); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool key(string_t& text) override {
    path_.back() = std::move(text);
    last_end_ = source_.given();
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The library's message starts with its own error id, and a place that counts no lines.
    absl::string_view why = error.what();
    why.remove_prefix(why.find("] ") + 2);
    if (absl::StartsWith(why, "parse error at")) why.remove_prefix(why.find(": ") + 2);
    const absl::string_view before = text_.substr(0, std::max<size_t>(position, 1) - 1);
    status_ =
        Error(Code::kInvalidArgument, "it is not JSON: line ", std::ranges::count(before, '\n') + 1,
              ", column ", before.size() - before.rfind('\n'), ": ", Printable(why.substr(0, 200)));
    return false;
  }

 private:
  bool Visit(JsonToken part, size_t read_ahead = 0) {
    part.path = path_;
    if (part.kind != JsonToken::kEnd) part.begin = text_.find_first_not_of(" \t\r\n:,", last_end_);
    part.end = last_end_ = source_.given() - read_ahead;
    if (!path_.empty()) {
      status_ = visit_(part);
    } else if (part.kind != JsonToken::kObject && part.kind != JsonToken::kEnd) {
      status_ = absl::InvalidArgumentError("it is not a JSON object");
    }
    return status_.ok();
  }

  bool Enter(JsonToken::Kind kind) {
    if (!Visit({.kind = kind})) return false;
    path_.emplace_back();
    begins_.push_back(last_end_ - 1);
    return true;
  }

  bool Leave() {
    const size_t begin = begins_.back();
    begins_.pop_back();
    path_.pop_back();
    return Visit({.kind = JsonToken::kEnd, .begin = begin});
  }

  const absl::string_view text_;
  JsonSource source_;
  const JsonVisitor& visit_;
  std::vector<std::string> path_;
  std::vector<size_t> begins_;  // Of the objects and arrays on the path.
  size_t last_end_ = 0;
  absl::Status status_;
};

}  // namespace

absl::Status WalkJsonObject(absl::string_view text, JsonDialect dialect, const JsonVisitor& visit) {
  if (IsTooDeep(text)) {
    return Error(Code::kInvalidArgument, "it is nested over ", kMaxDepth, " deep");
  }
  return JsonWalk(text, dialect, visit).Run();
}

absl::Status CheckJsonFileSize(uint64_t bytes) {
  if (bytes <= kMaxJsonFileBytes) return absl::OkStatus();
  return Error(Code::kInvalidArgument, "it has ", bytes, " bytes; the limit for such a file is ",
               kMaxJsonFileBytes / 1'000'000, " MB");
}

std::string JsonString(const std::string& text) { return nlohmann::json(text).dump(); }

}  // namespace ckptd::client
