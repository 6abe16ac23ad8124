#include "client/preload/hooks.h"

#include <algorithm>
#include <array>

#include "client/preload/block_hooks.h"
#include "client/preload/context_hooks.h"
#include "client/preload/functions.h"
#include "client/preload/ipc.h"
#include "client/preload/memory_hooks.h"
#include "client/preload/process.h"

namespace ckptd::preload {
namespace {

constexpr char kSharesPool[] = "it shares a CUDA memory pool with another process";
// NVIDIA says that a checkpoint of such a process fails, and may leave it broken.
constexpr char kHasManaged[] = "it has managed memory, which the driver cannot checkpoint";
constexpr char kSharesEvent[] = "it shares a CUDA event with another process";

constexpr auto kUngatedPrefixes =
    std::to_array<std::string_view>({"cuCheckpoint", "cuGetProcAddress", "cuInit"});
constexpr auto kMemoryPrefixes = std::to_array<std::string_view>(
    {"cuCtxDestroy", "cuCtxDetach", "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset",
     "cuGraphLaunch", "cuIpc", "cuLaunch", "cuMem", "cuMulticast", "cuStreamBatch", "cuStreamBegin",
     "cuStreamWrite"});

CallKind KindOf(std::string_view name) {
  const auto starts = [&](std::string_view prefix) { return name.starts_with(prefix); };
  if (std::ranges::any_of(kUngatedPrefixes, starts)) return CallKind::kUngated;
  return std::ranges::any_of(kMemoryPrefixes, starts) ? CallKind::kMayTouchMemory
                                                      : CallKind::kLeavesMemoryAlone;
}

CUresult StartDriver(Call& call) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  FindExportedFunctions();
  ThisProcess().listener.Start();
  return CUDA_SUCCESS;
}

CUresult GetProcAddress(Call& call, const char* name, void** function, int version);

CUresult UnknownVersion(Call& call) {
  ThisProcess().sharing.RefuseForGood("it uses a CUDA function that is newer than `ckpt run`");
  return call.Proceed();
}

template <size_t kArgument, const char* kObstacle>
CUresult ShareArgument(Call& call) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  ThisProcess().sharing.Begin(call.words[kArgument], kObstacle);
  return CUDA_SUCCESS;
}

template <const char* kObstacle>
CUresult ShareResult(Call& call, const uint64_t* made) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  ThisProcess().sharing.Begin(*made, kObstacle);
  return CUDA_SUCCESS;
}

CUresult EndSharing(Call& call, uint64_t thing) {
  ThisProcess().sharing.End(thing);
  return call.Proceed();
}

CUresult ExportRange(Call& call, const int* dma_buf) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  ThisProcess().sharing.WatchDmaBuf(*dma_buf);
  return CUDA_SUCCESS;
}

template <auto kHook>
CUresult Adapted(Call& call) {
  return CallHook(kHook, call);
}

struct Followed {
  static constexpr int kAny = 99;

  std::string_view name;
  Hook* hook;
  // The symbols that the hook suits, by their suffix. No suffix is 1.
  int newest = 1;
  int oldest = 1;  // Where it is 2, the first version has pointers of 32 bits.
};

constexpr auto kFollowed = std::to_array<Followed>({
    {"cuInit", StartDriver},
    {"cuGetProcAddress", Adapted<GetProcAddress>, 2},

    {"cuMemAlloc", Adapted<AllocateMemory>, 2, 2},
    {"cuMemFree", Adapted<FreeMemory>, 2, 2},
    {"cuMemFreeAsync", Adapted<FreeMemory>},
    {"cuMemGetAddressRange", Adapted<GetAddressRange>, 2, 2},
    {"cuPointerGetAttribute", Adapted<GetAttribute>},
    {"cuPointerGetAttributes", Adapted<GetAttributes>},
    {"cuPointerSetAttribute", Adapted<SetAttribute>},
    {"cuIpcGetMemHandle", Adapted<GetIpcHandle>},
    {"cuIpcOpenMemHandle", Adapted<OpenIpcHandle>, 2},
    {"cuIpcCloseMemHandle", Adapted<CloseIpcHandle>},

    {"cuMemCreate", Adapted<CreateBlock>},
    {"cuMemMap", Adapted<MapBlock>},
    {"cuMemSetAccess", Adapted<SetBlockAccess>},
    {"cuMemUnmap", Adapted<UnmapBlock>},
    {"cuMemRetainAllocationHandle", Adapted<RetainBlock>},
    {"cuMemRelease", Adapted<ReleaseBlock>},
    {"cuMemExportToShareableHandle", ExportBlock},
    {"cuMemImportFromShareableHandle", Adapted<AdoptBlock>},
    {"cuMemGetAllocationPropertiesFromHandle", [](Call& call) { return WithHandles(call, {1}); }},
    {"cuMemMapArrayAsync", Adapted<MapArrays>},
    {"cuMulticastCreate", Adapted<AdoptBlock>},
    {"cuMulticastAddDevice", [](Call& call) { return WithHandles(call, {0}); }},
    {"cuMulticastBindAddr", [](Call& call) { return WithHandles(call, {0}); }, Followed::kAny},
    {"cuMulticastBindMem", [](Call& call) { return WithHandles(call, {0, 2}); }},
    {"cuMulticastUnbind", [](Call& call) { return WithHandles(call, {0}); }},

    {"cuCtxCreate", Adapted<CreateContext>, Followed::kAny},
    {"cuCtxDestroy", Adapted<DestroyContext>, 2},
    {"cuCtxDetach", Adapted<DetachContext>},
    {"cuCtxEnablePeerAccess", EnablePeerAccess},
    {"cuDevicePrimaryCtxRetain", Adapted<RetainPrimaryContext>},
    {"cuDevicePrimaryCtxRelease", Adapted<EndPrimaryContext>, 2},
    {"cuDevicePrimaryCtxReset", Adapted<EndPrimaryContext>, 2},
    {"cuStreamBeginCapture", Adapted<BeginCapture>, Followed::kAny},
    {"cuStreamBeginCaptureToGraph", Adapted<BeginCapture>, Followed::kAny},
    {"cuStreamEndCapture", Adapted<EndCapture>, Followed::kAny},
    {"cuStreamDestroy", Adapted<DestroyStream>, Followed::kAny},

    {"cuMemAllocManaged", Adapted<ShareResult<kHasManaged>>},
    {"cuMemGetHandleForAddressRange", Adapted<ExportRange>},
    {"cuMemPoolExportToShareableHandle", ShareArgument<1, kSharesPool>},
    {"cuMemPoolImportFromShareableHandle", Adapted<ShareResult<kSharesPool>>},
    {"cuMemPoolDestroy", Adapted<EndSharing>},
    {"cuIpcGetEventHandle", ShareArgument<1, kSharesEvent>},
    {"cuIpcOpenEventHandle", Adapted<ShareResult<kSharesEvent>>},
    {"cuEventDestroy", Adapted<EndSharing>, 2},
});

const Followed* FindFollowed(std::string_view name) {
  const auto* found = std::ranges::find(kFollowed, name, &Followed::name);
  return found != kFollowed.end() ? found : nullptr;
}

Treatment TreatmentOf(std::string_view name, int suffix) {
  Treatment treatment{.kind = KindOf(name)};
  if (const Followed* followed = FindFollowed(name);
      followed != nullptr && suffix >= followed->oldest)
    treatment.hook = suffix <= followed->newest ? followed->hook : UnknownVersion;
  return treatment;
}

// It takes a name without a suffix, and the version of CUDA whose function is meant.
CUresult GetProcAddress(Call& call, const char* name, void** function, int version) {
  constexpr int kFirstWithWidePointers = 3020;
  constexpr int kNewestKnown = 13000;  // The hooks suit the functions up to that.
  RETURN_IF_CUDA_FAILS(call.Proceed());
  void* const real = *function;
  if (real == nullptr) return CUDA_SUCCESS;
  const Followed* followed = FindFollowed(name);
  int suffix = followed != nullptr && version >= kFirstWithWidePointers ? followed->newest : 1;
  if (followed != nullptr && version > kNewestKnown && suffix != Followed::kAny) {
    call.words[2] = kNewestKnown;
    if (call.Proceed() != CUDA_SUCCESS || *function != real) ++suffix;
  }
  *function = EntryFor(real, TreatmentOf(name, suffix));
  return CUDA_SUCCESS;
}

}  // namespace

Treatment TreatmentOfSymbol(std::string_view symbol) {
  const size_t version = symbol.find("_v");
  const bool numbered = version != std::string_view::npos && version + 2 < symbol.size();
  return TreatmentOf(symbol.substr(0, symbol.find('_')), numbered ? symbol[version + 2] - '0' : 1);
}

}  // namespace ckptd::preload
