#include "client/cli/converter.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "client/cli/command.h"
#include "client/formats/floats.h"
#include "common/layout/dtype.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/text.h"

namespace ckptd::cli {
namespace {

constexpr uint64_t kBufferBytes = 256 * kMiB;
constexpr uint64_t kLargestPart = kBufferBytes / 4;

}  // namespace

void Converter::Add(const client::Item& stored, const std::string& dtype, std::byte* to) {
  const uint64_t size = DTypeBits(stored.dtype) / 8;
  for (const Box& box : SplitInOrder(stored.shape, kLargestPart / size)) {
    chunks_.push_back({stored, box, box.Elements() * size, dtype, to});
    to += box.Elements() * DTypeBits(dtype) / 8;
  }
  bytes_ += stored.bytes;
}

void Converter::Run(const ckpt::Checkpoint& checkpoint, const ckpt::Progress& progress,
                    ckpt::Report& report) const {
  if (chunks_.empty()) return;
  const Pages buffer = Must(Pages::Allocate(std::min(bytes_, kBufferBytes)));
  const uint64_t total = report.bytes + bytes_;
  const auto overall = [&](uint64_t done, uint64_t) {
    return progress(report.bytes + done, total);
  };
  const auto numbers = [](const Shape& shape) { return std::vector(shape.begin(), shape.end()); };
  for (auto next = chunks_.begin(); next != chunks_.end();) {
    const auto first = next;
    ckpt::State state;
    for (uint64_t used = 0; next != chunks_.end() && next->bytes <= kBufferBytes - used; ++next) {
      state.Add(next->stored.name, {.data = &buffer.bytes()[used],
                                    .dtype = ckpt::DTypeFromName(next->stored.dtype),
                                    .shape = numbers(next->box.size),
                                    .global_shape = numbers(next->stored.shape),
                                    .offset = numbers(next->box.offset),
                                    .of_rank = next->stored.rank});
      used += next->bytes;
    }
    const ckpt::Report read =
        Must(checkpoint.Restore(state, {.strict = false, .progress = overall}));
    if (report.bytes_sent == 0) report.transport = read.transport;
    if (report.nics.empty()) report.nics = read.nics;
    if (report.fallback.empty()) report.fallback = read.fallback;
    report.bytes += read.bytes;
    report.bytes_sent += read.bytes_sent;
    report.bytes_on_link += read.bytes_on_link;
    report.bytes_staged += read.bytes_staged;

    std::span<const std::byte> rest = buffer.bytes();
    for (const Chunk& chunk : std::span(first, next)) {
      if (client::ConvertFloats(chunk.stored.dtype, rest.first(chunk.bytes), chunk.dtype,
                                chunk.to) > 0) {
        throw Failure(
            ckpt::Code::kMismatch,
            absl::StrCat("the tensor ", Quote(chunk.stored.name), " has values too large for ",
                         chunk.dtype, ", which would become infinite; ",
                         chunk.dtype == "F16" ? "try --dtype bf16, or " : "",
                         "pull without --dtype"));
      }
      rest = rest.subspan(chunk.bytes);
    }
  }
}

}  // namespace ckptd::cli
