#include "server/control/parsed_size.h"

#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"

namespace ckptd::server {
namespace {

using google::protobuf::internal::WireFormatLite;

// Lists double as they grow, and an arena keeps what they outgrew.
constexpr uint64_t kBytesPerMessage = 200;
constexpr uint64_t kBytesPerString = 96;
constexpr uint64_t kBytesPerUnknownField = 48;
constexpr uint64_t kBytesPerNumber = 32;

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the types, none of which contains itself.
std::optional<uint64_t> EstimateParsedBytes(absl::string_view bytes,
                                            const google::protobuf::Descriptor& type) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  uint64_t weight = kBytesPerMessage;
  while (const uint32_t tag = input.ReadTag()) {
    const WireFormatLite::WireType wire = WireFormatLite::GetTagWireType(tag);
    if (wire != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (wire == WireFormatLite::WIRETYPE_START_GROUP || !WireFormatLite::SkipField(&input, tag)) {
        return std::nullopt;
      }
      weight += kBytesPerUnknownField;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length) || !input.Skip(length)) return std::nullopt;
    const auto* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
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
