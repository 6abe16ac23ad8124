#include "client/preload/blocks.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "client/preload/call.h"

namespace ckptd::preload {
namespace {

bool IsSamePlace(const CUmemLocation& a, const CUmemLocation& b) {
  return a.type == b.type && a.id == b.id;
}

}  // namespace

Blocks::Handle Blocks::Add(Block block) {
  block.number = ++count_;
  // After a resume, the driver may use a handle again that is still some block's name.
  const Handle name = blocks_.contains(block.real) ? ~block.number : block.real;
  blocks_.emplace(name, block);
  return name;
}

CUresult Blocks::Create(Handle* name, size_t bytes, const CUmemAllocationProp* kind,
                        uint64_t flags) {
  RETURN_IF_CUDA_FAILS(cuMemCreate(name, bytes, kind, flags));
  const bool movable = kind->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                       kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                       kind->allocFlags.usage == 0 && flags == 0;
  *name = Add({*name, movable, bytes, *kind});
  return CUDA_SUCCESS;
}

Blocks::Handle Blocks::Adopt(Handle real, const char* obstacle) {
  return Add({.real = real, .obstacle = obstacle});
}

Blocks::Handle Blocks::Real(Handle name) const {
  const auto found = blocks_.find(name);
  return found == blocks_.end() ? name : found->second.real;
}

void Blocks::Share(Handle name, const char* obstacle) {
  if (const auto found = blocks_.find(name); found != blocks_.end())
    found->second.obstacle = obstacle;
}

CUresult Blocks::Map(CUdeviceptr address, size_t bytes, size_t offset, Handle name,
                     uint64_t flags) {
  RETURN_IF_CUDA_FAILS(cuMemMap(address, bytes, offset, Real(name), flags));
  if (const auto found = blocks_.find(name); found != blocks_.end()) {
    ++found->second.mappings;
    mappings_.emplace(address, Mapping{bytes, offset, name});
  }
  return CUDA_SUCCESS;
}

CUresult Blocks::SetAccess(CUdeviceptr address, size_t bytes,
                           std::span<const CUmemAccessDesc> access) {
  RETURN_IF_CUDA_FAILS(cuMemSetAccess(address, bytes, access.data(), access.size()));
  const auto end = mappings_.lower_bound(address + bytes);
  for (auto mapping = mappings_.lower_bound(address); mapping != end; ++mapping) {
    std::vector<CUmemAccessDesc>& known = mapping->second.access;
    for (const CUmemAccessDesc& given : access) {
      std::erase_if(known, [&](const CUmemAccessDesc& old) {
        return IsSamePlace(old.location, given.location);
      });
      if (given.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) known.push_back(given);
    }
  }
  return CUDA_SUCCESS;
}

CUresult Blocks::Unmap(CUdeviceptr address, size_t bytes) {
  RETURN_IF_CUDA_FAILS(cuMemUnmap(address, bytes));
  const auto end = mappings_.lower_bound(address + bytes);
  for (auto mapping = mappings_.lower_bound(address); mapping != end;
       mapping = mappings_.erase(mapping)) {
    --blocks_.at(mapping->second.name).mappings;
    DropIfUnused(mapping->second.name);
  }
  return CUDA_SUCCESS;
}

CUresult Blocks::Retain(Handle* name, CUdeviceptr address) {
  const auto after = mappings_.upper_bound(address);
  if (name == nullptr || after == mappings_.begin() ||
      address - std::prev(after)->first >= std::prev(after)->second.bytes) {
    return cuMemRetainAllocationHandle(name, std::bit_cast<void*>(address));
  }
  *name = std::prev(after)->second.name;
  ++blocks_.at(*name).references;
  return CUDA_SUCCESS;
}

CUresult Blocks::Unretain(Handle name) {
  const auto found = blocks_.find(name);
  if (found == blocks_.end()) return cuMemRelease(name);
  if (found->second.references == 0) return CUDA_ERROR_INVALID_VALUE;
  --found->second.references;
  return DropIfUnused(name);
}

CUresult Blocks::DropIfUnused(Handle name) {
  const Block& block = blocks_.at(name);
  if (block.references > 0 || block.mappings > 0) return CUDA_SUCCESS;
  return cuMemRelease(blocks_.extract(name).mapped().real);
}

const char* Blocks::Obstacle() const {
  for (const auto& [name, block] : blocks_) {
    if (block.obstacle != nullptr) return block.obstacle;
  }
  return nullptr;
}

bool Blocks::Exposes(const Mapping& mapping) const {
  const Block& block = blocks_.at(mapping.name);
  return mapping.bytes == block.bytes &&
         std::ranges::any_of(mapping.access, [&](const CUmemAccessDesc& access) {
           return IsSamePlace(access.location, block.kind.location) &&
                  access.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
         });
}

CUresult Blocks::MapForAWhile(const Block& block, CUdeviceptr& address) {
  RETURN_IF_CUDA_FAILS(cuMemAddressReserve(&address, block.bytes, 0, 0, 0));
  for_a_while_[address] = block.bytes;
  RETURN_IF_CUDA_FAILS(cuMemMap(address, block.bytes, 0, block.real, 0));
  const CUmemAccessDesc access{block.kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return cuMemSetAccess(address, block.bytes, &access, 1);
}

CUresult Blocks::Expose(std::span<const Contents>& contents) {
  std::map<Handle, CUdeviceptr> addresses;
  for (const auto& [address, mapping] : mappings_) {
    if (Exposes(mapping)) addresses.emplace(mapping.name, address);
  }
  contents_.clear();
  for (const auto& [name, block] : blocks_) {
    if (!block.movable) continue;
    CUdeviceptr& address = addresses[name];
    if (address == 0) RETURN_IF_CUDA_FAILS(MapForAWhile(block, address));
    contents_.push_back({block.number, std::bit_cast<std::byte*>(address), block.bytes});
  }
  std::ranges::sort(contents_, {}, &Contents::number);
  contents = contents_;
  return CUDA_SUCCESS;
}

void Blocks::EndExposure() {
  for (const auto& [address, bytes] : std::exchange(for_a_while_, {})) {
    cuMemUnmap(address, bytes);
    cuMemAddressFree(address, bytes);
  }
}

CUresult Blocks::Release() {
  for (auto& [address, mapping] : mappings_) {
    if (mapping.released || !blocks_.at(mapping.name).movable) continue;
    RETURN_IF_CUDA_FAILS(cuMemUnmap(address, mapping.bytes));
    mapping.released = true;
  }
  for (auto& [name, block] : blocks_) {
    if (block.released || !block.movable) continue;
    RETURN_IF_CUDA_FAILS(cuMemRelease(block.real));
    block.released = true;
  }
  return CUDA_SUCCESS;
}

CUresult Blocks::Recreate() {
  for (auto& [name, block] : blocks_) {
    if (!block.released) continue;
    RETURN_IF_CUDA_FAILS(cuMemCreate(&block.real, block.bytes, &block.kind, 0));
    block.released = false;
  }
  for (auto& [address, mapping] : mappings_) {
    const Block& block = blocks_.at(mapping.name);
    if (!block.movable) continue;
    if (mapping.released)
      RETURN_IF_CUDA_FAILS(cuMemMap(address, mapping.bytes, mapping.offset, block.real, 0));
    mapping.released = false;
    if (mapping.access.empty()) continue;
    RETURN_IF_CUDA_FAILS(
        cuMemSetAccess(address, mapping.bytes, mapping.access.data(), mapping.access.size()));
  }
  return CUDA_SUCCESS;
}

}  // namespace ckptd::preload
