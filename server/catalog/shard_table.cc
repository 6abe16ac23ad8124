#include "server/catalog/shard_table.h"

#include <algorithm>
#include <iterator>

#include "common/layout/dtype.h"
#include "common/layout/shard.h"
#include "common/parallel.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

using Row = ShardTable::Row;

enum class RowList { kShape, kOffset, kSize };

std::span<const int64_t> ListOf(const Row& row, RowList list) {
  const size_t dimensions = row.numbers.size() / 3;
  return row.numbers.subspan(static_cast<size_t>(list) * dimensions, dimensions);
}

Box BoxOfRow(const Row& row) {
  const std::span<const int64_t> offset = ListOf(row, RowList::kOffset);
  const std::span<const int64_t> size = ListOf(row, RowList::kSize);
  return {{offset.begin(), offset.end()}, {size.begin(), size.end()}};
}

absl::Status CheckAgree(const Row& row, const v1::Shard& shard, int32_t declarer) {
  if ((row.rank != kShared) != shard.has_rank()) {
    return Error(Code::kFailedPrecondition, Quote(shard.name()), " is per-rank on rank ",
                 shard.has_rank() ? declarer : row.declarer, " and shared on rank ",
                 shard.has_rank() ? row.declarer : declarer);
  }
  const bool same_type =
      row.blob == shard.blob() &&
      (row.blob || (row.dtype == DTypeIndex(shard.dtype()) &&
                    std::ranges::equal(ListOf(row, RowList::kShape), shard.shape())));
  if (same_type || row.rank != RankOf(shard)) return absl::OkStatus();
  return Error(Code::kFailedPrecondition, NameOf(shard), " is ", TypeOf(ShardTable::Described(row)),
               " on rank ", row.declarer, " and ", TypeOf(shard), " on rank ", declarer);
}

// Of the rows of one tensor or blob.
absl::Status CheckAndCount(std::span<const Row* const> rows, v1::Summary& summary) {
  const Row& entry = *rows[0];
  const std::span<const int64_t> shape = ListOf(entry, RowList::kShape);
  if (rows.size() > 1 || !std::ranges::equal(shape, ListOf(entry, RowList::kSize))) {
    std::vector<Box> boxes;
    for (const Row* row : rows) boxes.push_back(BoxOfRow(*row));
    const absl::Status cover = CheckCover(std::move(boxes), {shape.begin(), shape.end()});
    if (!cover.ok()) return Annotate(cover, NameOf(ShardTable::Described(entry)));
  }
  ASSIGN_OR_RETURN(const uint64_t bytes, TensorBytes(shape, kDTypes[entry.dtype].bits));
  summary.set_bytes(summary.bytes() + bytes);
  summary.set_blobs(summary.blobs() + (entry.blob ? 1 : 0));
  summary.set_tensors(summary.tensors() + (entry.blob ? 0 : 1));
  return absl::OkStatus();
}

}  // namespace

std::span<const int64_t> ShardTable::KeepNumbers(const v1::Shard& shard) {
  auto* const first =
      std::pmr::polymorphic_allocator<int64_t>(&memory_).allocate(3 * shard.shape().size());
  int64_t* end = first;
  for (const auto* list : {&shard.shape(), &shard.offset(), &shard.size()})
    end = std::copy(list->begin(), list->end(), end);
  return {first, end};
}

Row* ShardTable::Append(const v1::Shard& shard, int32_t declarer) {
  char* const name = std::pmr::polymorphic_allocator<char>(&memory_).allocate(shard.name().size());
  return &rows_.emplace_back(Row{.name = {name, shard.name().copy(name, shard.name().size())},
                                 .numbers = KeepNumbers(shard),
                                 .rank = RankOf(shard),
                                 .dtype = static_cast<uint8_t>(DTypeIndex(shard.dtype())),
                                 .blob = shard.blob(),
                                 .declarer = declarer});
}

absl::StatusOr<std::pair<Row*, bool>> ShardTable::Place(const v1::Shard& shard, int32_t declarer) {
  const Name name{shard.name()};
  const auto named = first_by_name_.find(name);
  if (named == first_by_name_.end()) {
    Row* const row = Append(shard, declarer);
    row->first_of_name = true;
    first_by_name_.emplace(Name{row->name, name.hash}, row);
    return std::pair(row, true);
  }
  Row* const first = named->second;
  const auto key_of = [&](int32_t rank, Box box) {
    return Key(first, rank, std::move(box.offset), std::move(box.size));
  };
  if (!std::exchange(first->has_namesakes, true))
    namesakes_[key_of(first->rank, first->blob ? Box() : BoxOfRow(*first))] = first;
  Key key = key_of(RankOf(shard), shard.blob() ? Box() : BoxOf(shard));
  const auto at = namesakes_.lower_bound(key);
  // Those already there agree with each other, so the neighbours stand for all.
  for (const auto other : {at == namesakes_.begin() ? at : std::prev(at), at}) {
    if (other != namesakes_.end() && std::get<const Row*>(other->first) == first)
      RETURN_IF_ERROR(CheckAgree(*other->second, shard, declarer));
  }
  if (at != namesakes_.end() && at->first == key) return std::pair(at->second, false);
  return std::pair(namesakes_.emplace_hint(at, std::move(key), Append(shard, declarer))->second,
                   true);
}

void ShardTable::Order() {
  using Named = std::pair<absl::string_view, const Row*>;
  std::vector<Named> names;
  names.reserve(first_by_name_.size());
  for (const Row& row : rows_) {
    if (row.first_of_name) names.emplace_back(row.name, &row);
  }
  const auto by_name = [](const Named& a, const Named& b) { return a.first < b.first; };
  // A merge sort, whose runs double in length.
  for (size_t sorted = 0; sorted < names.size(); sorted = std::max(2 * sorted, kTensorsAtOnce)) {
    InParallel(names.size(), std::max(2 * sorted, kTensorsAtOnce), [&](size_t begin, size_t end) {
      Named* const all = names.data();
      if (sorted == 0) {
        std::sort(all + begin, all + end, by_name);
      } else {
        std::inplace_merge(all + begin, all + std::min(begin + sorted, end), all + end, by_name);
      }
      return absl::OkStatus();
    }).IgnoreError();
  }
  ordered_.reserve(rows_.size());
  for (const auto& [name, first] : names) {
    if (!first->has_namesakes) {
      ordered_.push_back(first);
      continue;
    }
    for (auto at = namesakes_.lower_bound({first, kShared, {}, {}});
         at != namesakes_.end() && std::get<const Row*>(at->first) == first; ++at) {
      ordered_.push_back(at->second);
    }
  }
}

absl::Status ShardTable::Close(v1::Summary& summary) {
  Order();
  for (auto at = ordered_.begin(); at != ordered_.end();) {
    const auto end = std::find_if(at + 1, ordered_.end(), [&entry = **at](const Row* row) {
      return row->rank != entry.rank || row->name != entry.name;
    });
    RETURN_IF_ERROR(CheckAndCount({std::exchange(at, end), end}, summary));
  }
  return absl::OkStatus();
}

void ShardTable::Describe(const Row& row, v1::Shard& shard) {
  shard.set_name(row.name.data(), row.name.size());
  if (row.rank != kShared) shard.set_rank(row.rank);
  shard.set_blob(row.blob);
  shard.set_dtype(kDTypes[row.dtype].name.data(), kDTypes[row.dtype].name.size());
  for (const int64_t number : ListOf(row, RowList::kShape)) shard.add_shape(number);
  for (const int64_t number : ListOf(row, RowList::kOffset)) shard.add_offset(number);
  for (const int64_t number : ListOf(row, RowList::kSize)) shard.add_size(number);
}

v1::Shard ShardTable::Described(const Row& row) {
  v1::Shard shard;
  Describe(row, shard);
  return shard;
}

}  // namespace ckptd::server
