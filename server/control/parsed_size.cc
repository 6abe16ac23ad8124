#include "server/control/parsed_size.h"

#include "google/protobuf/io/coded_stream.h"

namespace ckptd::server {
namespace {

using google::protobuf::io::CodedInputStream;

// A tag's low bits. The others are the field's number.
enum WireType : uint32_t { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };
constexpr int kWireTypeBits = 3;

// Lists double as they grow, and an arena keeps what they outgrew.
constexpr uint64_t kBytesPerMessage = 200;
constexpr uint64_t kBytesPerString = 96;
constexpr uint64_t kBytesPerUnknownField = 48;
constexpr uint64_t kBytesPerNumber = 32;

bool SkipNumber(CodedInputStream& input, uint32_t wire) {
  uint64_t unused = 0;
  if (wire == kVarint) return input.ReadVarint64(&unused);
  return (wire == kFixed64 || wire == kFixed32) && input.Skip(wire == kFixed64 ? 8 : 4);
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the types, none of which contains itself.
std::optional<uint64_t> EstimateParsedBytes(absl::string_view bytes,
                                            const google::protobuf::Descriptor& type) {
  CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                         static_cast<int>(bytes.size()));
  uint64_t weight = kBytesPerMessage;
  while (const uint32_t tag = input.ReadTag()) {
    const uint32_t wire = tag % (1 << kWireTypeBits);
    if (wire != kLengthDelimited) {
      if (!SkipNumber(input, wire)) return std::nullopt;
      weight += kBytesPerUnknownField;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length) || !input.Skip(length)) return std::nullopt;
    const auto* field = type.FindFieldByNumber(static_cast<int>(tag >> kWireTypeBits));
    if (field != nullptr && field->message_type() != nullptr) {
      const std::optional<uint64_t> inner = EstimateParsedBytes(
          bytes.substr(input.CurrentPosition() - length, length), *field->message_type());
      if (!inner) return std::nullopt;
      weight += *inner;
    } else if (field != nullptr && field->is_packable()) {
      weight += kBytesPerNumber * length;
    } else {
      weight += kBytesPerString + length;
    }
  }
  return weight;
}

}  // namespace ckptd::server
