#include "client/memory/cuda/launcher.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "common/digest.h"
#include "common/limits.h"
#include "common/status.h"

// The fat binary of kernels.cu.
extern "C" unsigned long long ckptd_kernels[];  // NOLINT: as bin2c declares it.

namespace ckptd::client {
namespace {

constexpr uint64_t kWarp = 32;

// The unit also divides `also`.
StridedSpan Describe(const Span& span, uint64_t also) {
  const Pattern& pattern = span.region->pattern;
  StridedSpan described{.address = AsDevice(span.region->At(0)),
                        .run = pattern.run,
                        .offset = span.offset,
                        .length = span.length};
  uint64_t multiples = sizeof(uint64_t) | also | described.address | pattern.run | span.offset;
  for (const Pattern::Axis& axis : pattern.axes) {
    described.counts[described.axes] = axis.count;
    described.strides[described.axes++] = axis.stride;
    multiples |= static_cast<uint64_t>(axis.stride);
  }
  described.unit = 1U << std::countr_zero(multiples);
  return described;
}

// The contiguous spans at the start, as many as one launch takes.
DenseSpans FirstDense(std::span<const Span> spans) {
  DenseSpans all{};
  for (const Span& span : spans) {
    if (!span.contiguous() || all.count == DenseSpans::kMax) break;
    all.spans[all.count++] = {AsDevice(span.bytes().data()), span.length, all.blocks};
    all.blocks += BlockCount(span.length);
  }
  return all;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Launcher>> Launcher::Load(const Gpu& gpu) {
  const Driver& cu = gpu.cu;
  std::unique_ptr<Launcher> launcher(new Launcher(cu));
  CUmodule module = nullptr;
  RETURN_IF_ERROR(cu.Check(cu.cuModuleLoadData(&module, ckptd_kernels),
                           absl::StrCat("load kernels built with CUDA ", CUDA_VERSION / 1000)));
  launcher->module_ = Own(gpu, module, cu.cuModuleUnload);
  for (const auto& [kernel, name] : {std::pair(&launcher->hash_dense_, "HashDense"),
                                     std::pair(&launcher->hash_strided_, "HashStrided"),
                                     std::pair(&launcher->copy_dense_, "CopyDense"),
                                     std::pair(&launcher->copy_strided_, "CopyStrided"),
                                     std::pair(&launcher->measure_, "MeasureDense"),
                                     std::pair(&launcher->encode_, "EncodeBlocks"),
                                     std::pair(&launcher->decode_, "DecodeBlocks"),
                                     std::pair(&launcher->count_changes_, "CountChanges"),
                                     std::pair(&launcher->encode_changes_, "EncodeChanges"),
                                     std::pair(&launcher->apply_patches_, "ApplyPatches")}) {
    RETURN_IF_ERROR(cu.Check(cu.cuModuleGetFunction(kernel, module, name), "find a kernel"));
  }
  CopyDefaultSecret(launcher->secret_.bytes);
  return launcher;
}

template <unsigned Threads, typename... Arguments>
absl::Status Launcher::Launch(CUfunction kernel, uint64_t threads, CUstream stream,
                              const Arguments&... arguments) const {
  std::array<void*, sizeof...(arguments)> pointers = {const_cast<Arguments*>(&arguments)...};
  const auto groups = static_cast<unsigned>(RoundUp(threads, Threads) / Threads);
  return cu_.Check(
      cu_.cuLaunchKernel(kernel, groups, 1, 1, Threads, 1, 1, 0, stream, pointers.data(), nullptr),
      "launch a kernel");
}

absl::Status Launcher::Hash(std::span<const Span> spans, CUdeviceptr digests,
                            CUstream stream) const {
  for (auto span = spans.begin(); span != spans.end();) {
    uint64_t blocks = 0;
    if (span->contiguous()) {
      const DenseSpans all = FirstDense({span, spans.end()});
      span += all.count;
      blocks = all.blocks;
      RETURN_IF_ERROR(Launch(hash_dense_, blocks * kWarp, stream, all, secret_, digests));
    } else {
      blocks = BlockCount(span->length);
      RETURN_IF_ERROR(
          Launch(hash_strided_, blocks * kWarp, stream, Describe(*span++, 0), secret_, digests));
    }
    digests += blocks * sizeof(Digest);
  }
  return absl::OkStatus();
}

absl::Status Launcher::Gather(std::span<const Span> spans, std::span<const uint64_t> offsets,
                              CUdeviceptr dense, CUstream stream) const {
  std::vector<Contiguous> copies;
  for (size_t at = 0; at < spans.size(); ++at) {
    if (spans[at].contiguous()) {
      copies.push_back({AsDevice(spans[at].bytes().data()), dense + offsets[at], spans[at].length});
    } else {
      RETURN_IF_ERROR(Copy(spans[at], dense + offsets[at], true, stream));
    }
  }
  return Copy(copies, stream);
}

absl::Status Launcher::Copy(std::span<const Contiguous> copies, CUstream stream) const {
  for (auto copy = copies.begin(); copy != copies.end();) {
    DenseSpans all{};
    for (; copy != copies.end() && all.count < DenseSpans::kMax; ++copy) {
      all.spans[all.count++] = {copy->from, copy->length, all.blocks, copy->to};
      all.blocks += BlockCount(copy->length);
    }
    RETURN_IF_ERROR(Launch(copy_dense_, all.blocks * kThreadsPerGroup, stream, all));
  }
  return absl::OkStatus();
}

absl::Status Launcher::Copy(const Span& span, CUdeviceptr dense, bool gather,
                            CUstream stream) const {
  const StridedSpan described = Describe(span, dense | span.length);
  return Launch(copy_strided_, span.length / described.unit, stream, described, dense, gather);
}

absl::Status Launcher::Measure(std::span<const Span> spans, CUdeviceptr forms,
                               CUstream stream) const {
  while (!spans.empty()) {
    const DenseSpans all = FirstDense(spans);
    RETURN_IF_ERROR(
        Launch<kCodecThreads>(measure_, all.blocks * kCodecThreads, stream, all, forms));
    spans = spans.subspan(all.count);
    forms += all.blocks * sizeof(BlockForm);
  }
  return absl::OkStatus();
}

absl::Status Launcher::Code(CodecDirection direction, std::span<const PlacedBlock> blocks,
                            CUdeviceptr stored, CUstream stream) const {
  CUfunction kernel = direction == CodecDirection::kEncode ? encode_ : decode_;
  PlacedBlocks some{};
  while (!blocks.empty()) {
    const size_t count = std::min<size_t>(blocks.size(), PlacedBlocks::kMax);
    std::ranges::copy(blocks.first(count), std::begin(some.blocks));
    RETURN_IF_ERROR(Launch<kCodecThreads>(kernel, count * kCodecThreads, stream, some, stored));
    blocks = blocks.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Launcher::LaunchRows(CUfunction kernel, uint64_t longest, size_t rows, void* argument,
                                  CUstream stream) const {
  return cu_.Check(cu_.cuLaunchKernel(kernel, BlockCount(longest), rows, 1, kCodecThreads, 1, 1, 0,
                                      stream, &argument, nullptr),
                   "launch a kernel");
}

absl::Status Launcher::Compare(CUfunction kernel, std::span<const SegmentPair> pairs,
                               absl::FunctionRef<uint64_t(const SegmentPair&)> entries,
                               CUstream stream) const {
  for (auto pair = pairs.begin(); pair != pairs.end();) {
    SegmentPairs some{};
    size_t count = 0;
    uint64_t longest = 0;
    for (; pair != pairs.end() && count < SegmentPairs::kMax; ++pair) {
      some.pairs[count++] = {AsDevice(pair->now), AsDevice(pair->before), entries(*pair),
                             pair->length};
      longest = std::max(longest, pair->length);
    }
    RETURN_IF_ERROR(LaunchRows(kernel, longest, count, &some, stream));
  }
  return absl::OkStatus();
}

absl::Status Launcher::CountChanges(std::span<const SegmentPair> pairs, CUdeviceptr entries,
                                    CUstream stream) const {
  const auto next = [&](const SegmentPair& pair) {
    return std::exchange(entries, entries + BlockCount(pair.length) * sizeof(RecordEntry));
  };
  return Compare(count_changes_, pairs, next, stream);
}

absl::Status Launcher::EncodeChanges(std::span<const SegmentPair> pairs, uint64_t shift,
                                     CUstream stream) const {
  const auto stored = [&](const SegmentPair& pair) { return AsDevice(pair.stored) + shift; };
  return Compare(encode_changes_, pairs, stored, stream);
}

absl::Status Launcher::ApplyPatches(std::span<const Patch> patches, uint64_t shift,
                                    CUstream stream) const {
  for (auto patch = patches.begin(); patch != patches.end();) {
    PatchList some{};
    size_t count = 0;
    uint16_t axes = 0;
    uint64_t longest = 0;
    for (; patch != patches.end() && count < PatchList::kMax; ++patch) {
      const Pattern& from = *patch->from;
      const Pattern& to = patch->to->pattern;
      if (axes + from.axes.size() + to.axes.size() > std::size(some.axes)) break;
      some.patches[count++] = {.stored = AsDevice(patch->stored.data()) + shift,
                               .offset = patch->offset,
                               .size = static_cast<uint32_t>(patch->stored.size()),
                               .length = static_cast<uint32_t>(patch->length),
                               .from = {static_cast<uint64_t>(from.start), from.run},
                               .to = {AsDevice(patch->to->At(0)), to.run},
                               .first_axis = axes,
                               .from_axes = static_cast<uint16_t>(from.axes.size()),
                               .to_axes = static_cast<uint16_t>(to.axes.size())};
      for (const Pattern* pattern : {&from, &to}) {
        for (const Pattern::Axis& axis : pattern->axes)
          some.axes[axes++] = {axis.count, axis.stride};
      }
      longest = std::max(longest, patch->length);
    }
    RETURN_IF_ERROR(LaunchRows(apply_patches_, longest, count, &some, stream));
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
