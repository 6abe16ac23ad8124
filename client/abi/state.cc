// The C functions that describe memory and need no server.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "client/abi/boundary.h"
#include "common/layout/dtype.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

const DType& RowOf(ckpt_dtype dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kDTypes[index < kDTypes.size() ? index : 0];
}

absl::Status Describe(const ckpt_view& given, v1::Shard& shard, View& view) {
  constexpr uint32_t kFlags = CKPT_VIEW_BLOB | CKPT_VIEW_PER_RANK | CKPT_VIEW_OF_RANK |
                              CKPT_VIEW_MAY_DIFFER | CKPT_VIEW_COPY;
  if (given.ndim > kMaxDimensions) {
    return Error(Code::kInvalidArgument, "it has ", given.ndim, " dimensions; the limit is ",
                 kMaxDimensions);
  }
  if (given.ndim > 0) RETURN_IF_ERROR(NotNull(given.shape));
  if (RowOf(given.dtype).bits == 0) return absl::InvalidArgumentError("it has no known dtype");
  if ((given.flags & ~kFlags) != 0) return absl::InvalidArgumentError("it has unknown flags");

  shard.set_dtype(std::string(RowOf(given.dtype).name));
  shard.set_blob((given.flags & CKPT_VIEW_BLOB) != 0);
  if ((given.flags & CKPT_VIEW_PER_RANK) != 0) shard.set_rank(0);
  if ((given.flags & CKPT_VIEW_OF_RANK) != 0) {
    if (!shard.has_rank() || given.of_rank < 0 || given.of_rank >= kMaxWorldSize) {
      return absl::InvalidArgumentError("of_rank needs a per-rank view and a valid rank");
    }
    view.of_rank = given.of_rank;
  }
  for (size_t axis = 0; axis < given.ndim; ++axis) {
    shard.add_size(given.shape[axis]);
    shard.add_shape((given.global_shape != nullptr ? given.global_shape : given.shape)[axis]);
    shard.add_offset(given.offset != nullptr ? given.offset[axis] : 0);
    if (given.strides != nullptr) view.strides.push_back(given.strides[axis]);
  }
  view.may_differ = (given.flags & CKPT_VIEW_MAY_DIFFER) != 0;
  view.copy = (given.flags & CKPT_VIEW_COPY) != 0;
  view.data = static_cast<std::byte*>(given.data);
  return absl::OkStatus();
}

absl::Status Add(ckpt_state* state, const ckpt_view* sized) {
  RETURN_IF_ERROR(NotNull(sized));
  ASSIGN_OR_RETURN(const ckpt_view given, ReadSized(sized));
  View view;
  if (given.release != nullptr) {
    view.keep_alive = std::shared_ptr<void>(given.release_context, given.release);
  }
  RETURN_IF_ERROR(NotNull(state));
  if (state->arena == nullptr) state->arena = std::make_shared<google::protobuf::Arena>();
  auto* shard = google::protobuf::Arena::CreateMessage<v1::Shard>(state->arena.get());
  view.shard = {state->arena, shard};
  if (given.name_length > 0) {
    RETURN_IF_ERROR(NotNull(given.name));
    shard->set_name(given.name, given.name_length);
  }
  if (const absl::Status described = Describe(given, *shard, view); !described.ok()) {
    return Annotate(described, Quote(view.shard->name()));
  }
  RETURN_IF_ERROR(CheckView(view));
  state->views.push_back(std::move(view));
  return absl::OkStatus();
}

}  // namespace
}  // namespace ckptd::client

namespace client = ckptd::client;

const char* ckpt_version() { return ckptd::kVersion; }

int ckpt_has_gpu_support() { return client::HasCudaSupport() ? 1 : 0; }

// The table's names are literals.
const char* ckpt_dtype_name(ckpt_dtype dtype) { return client::RowOf(dtype).name.data(); }

ckpt_dtype ckpt_dtype_from_name(const char* name) {
  return static_cast<ckpt_dtype>(name == nullptr ? 0 : ckptd::DTypeIndex(name));
}

uint32_t ckpt_dtype_bits(ckpt_dtype dtype) { return client::RowOf(dtype).bits; }

void ckpt_new_attempt(ckpt_id* attempt) {
  std::ranges::copy(ckptd::Id::Random().bytes, attempt->bytes);
}

ckpt_state* ckpt_state_new() { return new (std::nothrow) ckpt_state(); }

ckpt_state* ckpt_state_copy(const ckpt_state* state) {
  try {
    return state == nullptr ? nullptr : new ckpt_state{nullptr, state->views};
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

ckpt_error* ckpt_state_add(ckpt_state* state, const ckpt_view* view) {
  return client::Guarded([&] { return client::Add(state, view); });
}

void ckpt_state_free(ckpt_state* state) { delete state; }
