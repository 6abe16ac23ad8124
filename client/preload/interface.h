// What the library of `ckpt run` offers to libckpt in its own process, and to others over its
// socket.
#ifndef CKPTD_CLIENT_PRELOAD_INTERFACE_H_
#define CKPTD_CLIENT_PRELOAD_INTERFACE_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ckptd::preload {

inline constexpr char kLibraryName[] = "libckpt_run.so";

// The socket is in the abstract namespace, and the rest of its name is random. A message is its
// length, as four bytes, and then its bytes. The first of each side starts with one of these.
inline constexpr char kSocketPrefix[] = "ckpt-run-";
enum class Ask : char {
  kSuspend = 's',  // After kYes, libckpt takes the connection over.
  kResume = 'r',   // The same, but it is kNeverSuspended if libckpt would have to be loaded.
  kMemory = 'm',   // With a secret. The answer has the descriptor of the allocation that has it.
};
enum class Answer : char {
  kYes = 'y',
  kNeverSuspended = 'n',
  kBusy = 'b',
  kFinishing = 'f',  // What a command asked for that has gone.
  kNo = '!',         // The reason follows.
};

// The memory that lies behind some of the program's addresses.
struct Contents {
  uint64_t number;  // The same for as long as the program has it.
  std::byte* data;
  uint64_t bytes;
};

// The program's use of CUDA. The two libraries each have a standard library of their own, so only
// plain values pass here. A span lasts until the next call, and an int is a CUresult.
class Program {
 public:
  static constexpr int kVersion = 1;
  enum class Stopped : int { kYes, kCapturing, kInCall };

  // Why it cannot be suspended, or null.
  virtual const char* Obstacle() = 0;
  // Why its ordinary allocations are left to the driver, or null.
  virtual const char* WhyLeftToDriver() = 0;

  // After kYes, the only calls that reach the driver are those of this thread, and of the threads
  // that it starts. All that follows needs that.
  virtual Stopped Stop(std::chrono::milliseconds limit) = 0;
  virtual void Go() = 0;

  virtual std::span<void* const> Contexts() = 0;
  // Gives all that can be released an address at which its GPU can read and write it.
  virtual int Expose(std::span<const Contents>& contents) = 0;
  virtual void EndExposure() = 0;
  // False if a call that may have touched memory had to be let through since Stop.
  virtual bool MayRelease() = 0;
  // The addresses stay reserved. Either may be repeated, or follow the other, after a failure.
  virtual int Release() = 0;
  virtual int Recreate() = 0;

 protected:
  ~Program() = default;
};

// libckpt's. It returns at the end of the connection, which it does not close, or at once and with
// false if the version is not its own. With a null program it only checks the version.
inline constexpr char kServeName[] = "ckpt_private_serve";
using Serve = bool(int version, Program* program, int connection);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_INTERFACE_H_
