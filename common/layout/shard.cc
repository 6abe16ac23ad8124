#include "common/layout/shard.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/layout/dtype.h"
#include "common/limits.h"
#include "common/names.h"
#include "common/text.h"

namespace ckptd {
namespace {

uint64_t BytesOf(const google::protobuf::RepeatedField<int64_t>& sizes, const std::string& dtype) {
  uint64_t bits = DTypeBits(dtype);
  for (const int64_t size : sizes) bits *= size;
  return bits / 8;
}

absl::Status CheckFields(const v1::Shard& shard) {
  RETURN_IF_ERROR(CheckEntryName(shard.name()));
  const uint32_t bits = DTypeBits(shard.dtype());
  if (bits == 0) return Error(Code::kInvalidArgument, "unknown dtype ", Quote(shard.dtype()));
  if (shard.has_rank() && shard.rank() < 0) return absl::InvalidArgumentError("negative rank");
  const Box box = BoxOf(shard);
  const Shape shape = ShapeOf(shard);
  if (shard.blob() && (shard.dtype() != "U8" || shape.size() != 1 || box.size != shape)) {
    return absl::InvalidArgumentError("a blob must be whole, of dtype U8 and of one dimension");
  }
  return CheckBox(box, shape, bits);
}

}  // namespace

Shape ShapeOf(const v1::Shard& shard) { return {shard.shape().begin(), shard.shape().end()}; }

Box BoxOf(const v1::Shard& shard) {
  return {.offset = {shard.offset().begin(), shard.offset().end()},
          .size = {shard.size().begin(), shard.size().end()}};
}

std::string PlaceOf(const v1::Shard& shard) {
  return absl::StrCat(RankOf(shard), " ", shard.dtype(), " ", absl::StrJoin(shard.offset(), ","),
                      " ", absl::StrJoin(shard.size(), ","), " ", shard.name());
}

std::string NameOf(const v1::Shard& shard) {
  return shard.has_rank() ? absl::StrCat(Quote(shard.name()), " of rank ", shard.rank())
                          : Quote(shard.name());
}

std::string TypeOf(const v1::Shard& shard) {
  return shard.blob() ? absl::StrCat("a blob of ", EntryBytes(shard), " bytes")
                      : absl::StrCat(shard.dtype(), " ", FormatShape(ShapeOf(shard)));
}

bool SameType(const v1::Shard& a, const v1::Shard& b) {
  return a.blob() == b.blob() && a.dtype() == b.dtype() && std::ranges::equal(a.shape(), b.shape());
}

absl::Status CheckShard(const v1::Shard& shard) {
  const absl::Status status = CheckFields(shard);
  return status.ok() ? status : Annotate(status, NameOf(shard));
}

uint64_t ShardBytes(const v1::Shard& shard) { return BytesOf(shard.size(), shard.dtype()); }
uint64_t EntryBytes(const v1::Shard& shard) { return BytesOf(shard.shape(), shard.dtype()); }

}  // namespace ckptd
