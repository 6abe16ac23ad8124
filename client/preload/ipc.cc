#include "client/preload/ipc.h"

#include <unistd.h>

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <string>

#include "client/preload/local_socket.h"
#include "client/preload/memory_hooks.h"
#include "client/preload/process.h"

namespace ckptd::preload {
namespace {

struct IpcHandle {
  static constexpr std::array<char, 8> kMark = {'c', 'k', 'p', 't', '-', 'r', 'u', 'n'};

  std::array<char, 8> mark = kMark;
  uint64_t listener = 0;
  Secret secret{};
  uint64_t bytes = 0;
  uint64_t mapped_bytes = 0;
  std::array<uint64_t, 2> unused{};
};

int FetchDescriptor(const IpcHandle& handle) {
  const int socket = ConnectTo(handle.listener);
  if (socket < 0) return -1;
  SendMessage(socket,
              static_cast<char>(Ask::kMemory) +
                  std::string(reinterpret_cast<const char*>(&handle.secret), sizeof(Secret)));
  int memory = -1;
  ReceiveMessage(socket, &memory);
  close(socket);
  return memory;
}

// With the lock.
CUresult Import(int memory, const IpcHandle& handle, const Owner& owner, CUdeviceptr* address) {
  Process& process = ThisProcess();
  if (Allocation* open = process.allocations.Find(handle.secret, owner.context)) {
    ++open->opens;
    *address = open->address;
    return CUDA_SUCCESS;
  }
  Blocks::Handle real = 0;
  RETURN_IF_CUDA_FAILS(cuMemImportFromShareableHandle(&real, std::bit_cast<void*>(intptr_t{memory}),
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  Allocation allocation{.bytes = handle.bytes,
                        .mapped_bytes = handle.mapped_bytes,
                        .context = owner.context,
                        .block = process.blocks.Adopt(real, kImportsMemory),
                        .secret = handle.secret,
                        .opens = 1};
  process.allocations.UseGpu(owner.gpu);
  RETURN_IF_CUDA_FAILS(process.allocations.Place(allocation));
  *address = allocation.address;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult GetIpcHandle(Call& call, CUipcMemHandle* handle, CUdeviceptr address) {
  Process& process = ThisProcess();
  const std::lock_guard lock(process.mutex);
  Allocation* allocation = process.allocations.Find(address);
  if (allocation == nullptr || allocation->opens > 0 || handle == nullptr) {
    RETURN_IF_CUDA_FAILS(call.Proceed());
    size_t bytes = 0;
    cuMemGetAddressRange(&address, &bytes, address);
    process.sharing.Begin(address, kExportsMemory);
    return CUDA_SUCCESS;
  }
  if (process.listener.id() == 0) return CUDA_ERROR_OPERATING_SYSTEM;
  if (allocation->secret == Secret()) allocation->secret = {RandomWord(), RandomWord()};
  process.blocks.Share(allocation->block, kExportsMemory);
  *handle = std::bit_cast<CUipcMemHandle>(IpcHandle{.listener = process.listener.id(),
                                                    .secret = allocation->secret,
                                                    .bytes = allocation->bytes,
                                                    .mapped_bytes = allocation->mapped_bytes});
  return CUDA_SUCCESS;
}

int ExportForIpc(std::string_view secret_bytes) {
  Secret secret{};
  secret_bytes.copy(reinterpret_cast<char*>(&secret), sizeof(secret));
  Process& process = ThisProcess();
  const Gate::Pass pass(process.gate, CallKind::kMayTouchMemory);
  const std::shared_lock contexts_lock(process.contexts_mutex);
  const std::lock_guard lock(process.mutex);
  int memory = -1;
  if (const Allocation* allocation = process.allocations.Find(secret, nullptr)) {
    const PushedContext pushed(allocation->context);
    cuMemExportToShareableHandle(&memory, process.blocks.Real(allocation->block),
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  }
  return memory;
}

CUresult OpenIpcHandle(Call& call, CUdeviceptr* address) {
  Process& process = ThisProcess();
  IpcHandle handle;  // It is passed by value.
  std::memcpy(static_cast<void*>(&handle), &call.stack, sizeof(handle));
  if (handle.mark != IpcHandle::kMark) {
    RETURN_IF_CUDA_FAILS(call.Proceed());
    process.sharing.Begin(*address, kImportsMemory);
    return CUDA_SUCCESS;
  }
  if (address == nullptr) return CUDA_ERROR_INVALID_VALUE;
  const std::optional<Owner> owner = CurrentOwner();
  // The driver does not open a process's own handles either.
  if (!owner || handle.listener == process.listener.id()) return CUDA_ERROR_INVALID_CONTEXT;
  const int memory = FetchDescriptor(handle);
  if (memory < 0) return CUDA_ERROR_INVALID_HANDLE;
  const std::lock_guard lock(process.mutex);
  const CUresult result = Import(memory, handle, *owner, address);
  close(memory);
  return result;
}

CUresult CloseIpcHandle(Call& call, CUdeviceptr address) {
  Process& process = ThisProcess();
  std::unique_lock lock(process.mutex);
  Allocation* allocation = process.allocations.Find(address);
  if (allocation == nullptr) {
    lock.unlock();
    RETURN_IF_CUDA_FAILS(call.Proceed());
    // The driver counts how often it is open.
    size_t bytes = 0;
    if (cuMemGetAddressRange(nullptr, &bytes, address) != CUDA_SUCCESS)
      process.sharing.End(address);
    return CUDA_SUCCESS;
  }
  if (allocation->opens == 0 || allocation->address != address) return CUDA_ERROR_INVALID_VALUE;
  if (--allocation->opens > 0) return CUDA_SUCCESS;
  process.allocations.Free(address);
  lock.unlock();
  return process.UnmapFreed();
}

}  // namespace ckptd::preload
