// What to save, or where to restore it: named views of the caller's memory.
#ifndef CKPT_STATE_HPP_
#define CKPT_STATE_HPP_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/ckpt.h"
#include "ckpt/result.hpp"

namespace ckpt {

enum class DType {
  kUnknown = CKPT_DTYPE_UNKNOWN,
  kBool = CKPT_DTYPE_BOOL,
  kU8 = CKPT_DTYPE_U8,
  kI8 = CKPT_DTYPE_I8,
  kU16 = CKPT_DTYPE_U16,
  kI16 = CKPT_DTYPE_I16,
  kU32 = CKPT_DTYPE_U32,
  kI32 = CKPT_DTYPE_I32,
  kU64 = CKPT_DTYPE_U64,
  kI64 = CKPT_DTYPE_I64,
  kF16 = CKPT_DTYPE_F16,
  kBF16 = CKPT_DTYPE_BF16,
  kF32 = CKPT_DTYPE_F32,
  kF64 = CKPT_DTYPE_F64,
  kC64 = CKPT_DTYPE_C64,
  kF8E4M3 = CKPT_DTYPE_F8_E4M3,
  kF8E5M2 = CKPT_DTYPE_F8_E5M2,
  kF8E8M0 = CKPT_DTYPE_F8_E8M0,
  kF8E4M3Fnuz = CKPT_DTYPE_F8_E4M3FNUZ,
  kF8E5M2Fnuz = CKPT_DTYPE_F8_E5M2FNUZ,
  kF6E2M3 = CKPT_DTYPE_F6_E2M3,
  kF6E3M2 = CKPT_DTYPE_F6_E3M2,
  kF4 = CKPT_DTYPE_F4,
};

inline const char* DTypeName(DType dtype) {
  return ckpt_dtype_name(static_cast<ckpt_dtype>(dtype));
}
inline DType DTypeFromName(const std::string& name) {
  if (name.find('\0') != std::string::npos) return DType::kUnknown;
  return static_cast<DType>(ckpt_dtype_from_name(name.c_str()));
}
inline uint32_t DTypeBits(DType dtype) { return ckpt_dtype_bits(static_cast<ckpt_dtype>(dtype)); }

// A tensor, or this rank's part of one, in host or GPU memory.
struct TensorView {
  void* data = nullptr;  // A save only reads it.
  DType dtype = DType::kUnknown;
  std::vector<int64_t> shape{};         // Of this part. Empty: a scalar.
  std::vector<int64_t> strides{};       // In elements. Empty: dense, row-major.
  std::vector<int64_t> global_shape{};  // Empty: `shape`.
  std::vector<int64_t> offset{};        // Of this part in the whole. Empty: zeroes.
  bool per_rank = false;
  std::optional<int> of_rank{};  // In a restore: read that rank's value. Implies per_rank.
  std::shared_ptr<const void> keep_alive{};  // Held until a save has captured the memory.
  bool may_differ = false;                   // Between ranks: the lowest rank's copy is saved.
  bool copy = false;  // A save always copies it at the call, so it may change at once.
};

struct BlobOptions {
  bool per_rank = false;
  std::optional<int> of_rank{};
  std::shared_ptr<const void> keep_alive{};
};

// Holds no data, so one State serves every save of a job, and is described only once. A bad view
// fails the calls that use the State, which name it.
class State {
 public:
  void Add(std::string name, TensorView view) { Describe({std::move(name), std::move(view)}); }

  // A save copies the string at the call. A restore resizes it.
  void AddBlob(std::string name, std::string* bytes, BlobOptions options = {}) {
    Item item = BlobItem(std::move(name), nullptr, 0, std::move(options));
    if (bytes == nullptr) return Describe(item);
    item.string = bytes;
    strings_.push_back(std::move(item));
  }

  // Bytes that are read or filled in place, like a tensor's. A restore needs the stored size.
  void AddBlob(std::string name, void* data, size_t size, BlobOptions options = {}) {
    Describe(BlobItem(std::move(name), data, size, std::move(options)));
  }

 private:
  friend class Checkpoint;
  friend class Run;

  struct Item {
    std::string name;
    TensorView view;
    bool blob = false;
    std::string* string = nullptr;
  };
  using Handle = std::shared_ptr<ckpt_state>;

  static Item BlobItem(std::string name, void* data, size_t size, BlobOptions options) {
    return {std::move(name),
            {.data = data,
             .dtype = DType::kU8,
             .shape = {static_cast<int64_t>(size)},
             .per_rank = options.per_rank,
             .of_rank = options.of_rank,
             .keep_alive = std::move(options.keep_alive)},
            true};
  }

  Handle CopyOfViews() const {
    return {views_ ? ckpt_state_copy(views_.get()) : ckpt_state_new(), ckpt_state_free};
  }

  void Describe(const Item& item) {
    if (!failure_.ok()) return;
    if (views_.use_count() != 1) views_ = CopyOfViews();
    failure_ = AddTo(views_.get(), item, item.view);
  }

  // Gives the C state. `stand_in(item)` gives the string to use in place of the caller's.
  template <typename StandIn>
  Result<Handle> Build(const StandIn& stand_in) const {
    if (!failure_.ok()) return failure_;
    Handle state = views_ && strings_.empty() ? views_ : CopyOfViews();
    for (const Item& item : strings_) {
      const std::shared_ptr<std::string> bytes = stand_in(item);
      TensorView view = item.view;
      view.data = bytes->data();
      view.shape = {static_cast<int64_t>(bytes->size())};
      view.keep_alive = bytes;
      if (Status added = AddTo(state.get(), item, view); !added.ok()) return added;
    }
    return state;
  }

  static Status AddTo(ckpt_state* state, const Item& item, const TensorView& view) {
    for (const auto* list : {&view.strides, &view.global_shape, &view.offset}) {
      if (!list->empty() && list->size() != view.shape.size()) {
        return {Code::kInvalidArgument, "\"" + item.name +
                                            "\": strides, global_shape and offset must each be "
                                            "empty or as long as shape"};
      }
    }
    const auto or_null = [](const std::vector<int64_t>& list) {
      return list.empty() ? nullptr : list.data();
    };
    using Owner = std::shared_ptr<const void>;
    ckpt_view c{};
    c.struct_size = sizeof(c);
    c.name = item.name.data();
    c.name_length = item.name.size();
    c.data = view.data;
    c.dtype = static_cast<ckpt_dtype>(view.dtype);
    c.flags = (item.blob ? CKPT_VIEW_BLOB : 0) | (view.per_rank ? CKPT_VIEW_PER_RANK : 0) |
              (view.of_rank ? CKPT_VIEW_PER_RANK | CKPT_VIEW_OF_RANK : 0) |
              (view.may_differ ? CKPT_VIEW_MAY_DIFFER : 0) | (view.copy ? CKPT_VIEW_COPY : 0);
    c.ndim = view.shape.size();
    c.shape = view.shape.data();
    c.strides = or_null(view.strides);
    c.global_shape = or_null(view.global_shape);
    c.offset = or_null(view.offset);
    c.of_rank = view.of_rank.value_or(0);
    if (view.keep_alive != nullptr) {
      c.release = [](void* owner) { delete static_cast<Owner*>(owner); };
      c.release_context = new Owner(view.keep_alive);
    }
    return Status::From(ckpt_state_add(state, &c));
  }

  Handle views_;    // All but the strings. Copies of a State share it until one adds a view.
  Status failure_;  // Of the first bad view.
  std::vector<Item> strings_;
};

}  // namespace ckpt

#endif  // CKPT_STATE_HPP_
