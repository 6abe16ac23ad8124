#include "client/memory/cuda/direct_storage.h"

#if __has_include(<cufile.h>)

#include <cufile.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

constexpr char kCompatible[] = "cuFile runs in compatibility mode";

struct CuFile {
  decltype(&cuFileHandleRegister) register_handle;
  decltype(&cuFileHandleDeregister) deregister_handle;
  decltype(&cuFileRead) read;
  decltype(&cuFileWrite) write;
  bool native;  // Its driver says that it reaches NVMe drives itself.
};

absl::Status CheckCuFile(CUfileError_t result, absl::string_view doing) {
  if (result.err == CU_FILE_SUCCESS) return absl::OkStatus();
  return Error(Code::kUnavailable, "cuFile cannot ", doing, ": ", CUFILE_ERRSTR(result.err), " (",
               result.err, ")");
}

// The driver is never closed, since others in the process may use it too.
absl::StatusOr<CuFile> LoadCuFile() {
  void* library = dlopen("libcufile.so.0", RTLD_LAZY);
  if (library == nullptr) library = dlopen("/usr/local/cuda/lib64/libcufile.so.0", RTLD_LAZY);
  if (library == nullptr) {
    return absl::UnavailableError(
        "there is no libcufile.so.0; install it, or add its folder to LD_LIBRARY_PATH");
  }
#define CKPTD_FIND(name) reinterpret_cast<decltype(&(name))>(dlsym(library, #name))
  CuFile cufile{CKPTD_FIND(cuFileHandleRegister), CKPTD_FIND(cuFileHandleDeregister),
                CKPTD_FIND(cuFileRead), CKPTD_FIND(cuFileWrite)};
  const auto open_driver = CKPTD_FIND(cuFileDriverOpen);
  const auto describe = CKPTD_FIND(cuFileDriverGetProperties);
#undef CKPTD_FIND
  if (!(cufile.register_handle && cufile.deregister_handle && cufile.read && cufile.write &&
        open_driver && describe)) {
    return absl::UnavailableError("libcufile.so.0 lacks some of its functions");
  }
  RETURN_IF_ERROR(CheckCuFile(open_driver(), "open its driver"));
  struct {
    CUfileDrvProps_t known;
    std::array<std::byte, 256> of_later_versions;
  } properties{};
  RETURN_IF_ERROR(CheckCuFile(describe(&properties.known), "describe its driver"));
  constexpr unsigned kNvmeByP2pDma = 11;  // Headers before CUDA 12.8 have no name for it.
  constexpr unsigned kNvme =
      1U << CU_FILE_NVME_SUPPORTED | 1U << CU_FILE_NVMEOF_SUPPORTED | 1U << kNvmeByP2pDma;
  cufile.native = (properties.known.nvfs.dstatusflags & kNvme) != 0;
  return cufile;
}

absl::StatusOr<const CuFile*> TheCuFile(const Gpu& gpu) {
  const CurrentContext current(gpu);
  static const auto* cufile = new absl::StatusOr<CuFile>(LoadCuFile());
  RETURN_IF_ERROR(cufile->status());
  return &**cufile;
}

// cuFile goes through host memory for any other file, and does not say so.
bool IsDirectOnNvme(int fd) {
  struct stat file{};
  struct statfs system{};
  if (fstat(fd, &file) != 0 || fstatfs(fd, &system) != 0 || (fcntl(fd, F_GETFL) & O_DIRECT) == 0 ||
      (system.f_type != EXT4_SUPER_MAGIC && system.f_type != XFS_SUPER_MAGIC)) {
    return false;
  }
  std::error_code absent;
  std::filesystem::path device = std::filesystem::canonical(
      absl::StrCat("/sys/dev/block/", major(file.st_dev), ":", minor(file.st_dev)), absent);
  if (device.filename().string().starts_with("md")) {
    const std::filesystem::directory_iterator members(device / "slaves", absent);
    if (members != end(members)) device = members->path();
  }
  return device.filename().string().starts_with("nvme");
}

// The memory is not registered with cuFile, which needs cudaMalloc's for that. So it goes through
// cuFile's own buffers on the GPU.
class CudaFile final : public DeviceFile {
 public:
  CudaFile(const Gpu& gpu, const CuFile& cufile, Fd fd, CUfileHandle_t handle)
      : gpu_(gpu),
        cufile_(cufile),
        fd_(std::move(fd)),
        handle_(handle),
        on_nvme_(IsDirectOnNvme(fd_.get())) {}
  ~CudaFile() override { cufile_.deregister_handle(handle_); }

  absl::Status Move(bool write, uint64_t offset, std::span<std::byte> bytes) override {
    const CurrentContext current(gpu_);
    const char* doing = write ? "write a pack" : "read a pack";
    for (size_t done = 0; done < bytes.size();) {
      const auto at = static_cast<off_t>(offset + done);
      const ssize_t moved = write ? cufile_.write(handle_, &bytes[done], bytes.size() - done, at, 0)
                                  : cufile_.read(handle_, &bytes[done], bytes.size() - done, at, 0);
      if (moved < -1) return CheckCuFile({static_cast<CUfileOpError>(-moved)}, doing);
      if (moved <= 0)
        return ErrnoError(moved == 0 ? EIO : errno, absl::StrCat("cuFile cannot ", doing));
      done += moved;
    }
    return absl::OkStatus();
  }

  std::string why_staged() const override {
    if (!cufile_.native) return kCompatible;
    return on_nvme_ ? ""
                    : absl::StrCat(kCompatible, ", since the store is not ext4 or XFS on NVMe");
  }

 private:
  const Gpu gpu_;
  const CuFile& cufile_;
  const Fd fd_;
  CUfileHandle_t handle_;
  const bool on_nvme_;
};

}  // namespace

absl::Status CheckDirectStorage(const Gpu& gpu, bool natively) {
  // Opening cuFile's driver is slow, so it is not done just to find that out.
  if (natively && access("/proc/driver/nvidia-fs", F_OK) != 0) {
    return absl::UnavailableError("nvidia-fs is not loaded");
  }
  ASSIGN_OR_RETURN(const CuFile* cufile, TheCuFile(gpu));
  return natively && !cufile->native ? absl::UnavailableError(kCompatible) : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<DeviceFile>> OpenDirectStorage(const Gpu& gpu, Fd fd) {
  ASSIGN_OR_RETURN(const CuFile* cufile, TheCuFile(gpu));
  const CurrentContext current(gpu);
  CUfileDescr_t description{.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle = {.fd = fd.get()}};
  CUfileHandle_t handle = nullptr;
  RETURN_IF_ERROR(
      CheckCuFile(cufile->register_handle(&handle, &description),
                  "take a pack (it refuses tmpfs, and needs /run/udev in a container)"));
  return std::make_unique<CudaFile>(gpu, *cufile, std::move(fd), handle);
}

}  // namespace ckptd::client

#else

namespace ckptd::client {

absl::Status CheckDirectStorage(const Gpu& /*gpu*/, bool /*natively*/) {
  return absl::UnavailableError("libckpt was built without cufile.h");
}

absl::StatusOr<std::unique_ptr<DeviceFile>> OpenDirectStorage(const Gpu& gpu, Fd /*fd*/) {
  return CheckDirectStorage(gpu, false);
}

}  // namespace ckptd::client

#endif
