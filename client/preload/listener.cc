#include "client/preload/listener.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <string>
#include <string_view>
#include <thread>

#include "client/preload/ipc.h"
#include "client/preload/local_socket.h"
#include "client/preload/process.h"

namespace ckptd::preload {
namespace {

constexpr char kClientLibrary[] = "libckpt.so.1";

// The program's signals must reach its own threads.
bool StartThread(void* (*run)(void*), void* argument) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const bool started = pthread_create(&thread, nullptr, run, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return started && pthread_detach(thread) == 0;
}

bool IsOwnUserOrRoot(int connection) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         (peer.uid == 0 || peer.uid == geteuid());
}

void Tell(int connection, Answer answer, std::string_view why = "") {
  SendMessage(connection, static_cast<char>(answer) + std::string(why));
}

// A process can have only one copy. So it is the program's own, or else the one beside this
// library, or else the system's.
void* LoadClientLibrary() {
  if (void* loaded = dlopen(kClientLibrary, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  Dl_info own{};
  dladdr(kClientLibrary, &own);
  const std::string_view path = own.dli_fname;
  const std::string folder(path.substr(0, path.rfind('/') + 1));
  if (access((folder + kClientLibrary).c_str(), F_OK) != 0) return dlopen(kClientLibrary, RTLD_NOW);
  // The wheel has spare copies, for a machine without rdma-core.
  for (const char* name : {"libnl-3.so.200", "libnl-route-3.so.200", "libibverbs.so.1"}) {
    if (dlopen(name, RTLD_NOW) == nullptr) dlopen((folder + "../spare/" + name).c_str(), RTLD_NOW);
  }
  return dlopen((folder + kClientLibrary).c_str(), RTLD_NOW);
}

}  // namespace

void Listener::Start() {
  if (started_.exchange(true)) return;
  const uint64_t id = RandomWord() | 1;
  socket_ = ListenAs(id);
  const auto run = [](void* self) -> void* {
    static_cast<Listener*>(self)->Accept();
    return nullptr;
  };
  if (socket_ < 0) return;
  if (StartThread(run, this)) {
    id_ = id;
  } else {
    close(socket_.exchange(-1));
  }
}

void Listener::CloseInChild() {
  if (socket_ >= 0) close(socket_.exchange(-1));
}

void Listener::Accept() {
  prctl(PR_SET_NAME, "ckpt-run");
  const auto run = [](void* connection) -> void* {
    ThisProcess().listener.Converse(static_cast<int>(std::bit_cast<intptr_t>(connection)));
    return nullptr;
  };
  while (true) {
    const int connection = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC);
    if (connection < 0) {
      if (errno == EBADF || errno == ENOTSOCK) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    } else if (!IsOwnUserOrRoot(connection)) {
      Tell(connection, Answer::kNo, "only its own user, or root, may ask it");
      close(connection);
    } else if (!StartThread(run, std::bit_cast<void*>(intptr_t{connection}))) {
      close(connection);
    }
  }
}

void Listener::Converse(int connection) {
  const std::string message = ReceiveMessage(connection);
  const auto ask = static_cast<Ask>(message[0]);
  if (ask == Ask::kSuspend || ask == Ask::kResume) HandOver(connection, ask);
  if (ask == Ask::kMemory) {
    const int memory = ExportForIpc(std::string_view(message).substr(1));
    SendMessage(connection,
                std::string(1, static_cast<char>(memory < 0 ? Answer::kNo : Answer::kYes)), memory);
    if (memory >= 0) close(memory);
  }
  close(connection);
}

void Listener::HandOver(int connection, Ask ask) {
  const std::unique_lock lock(command_mutex_, std::try_to_lock);
  if (!lock.owns_lock()) {
    pollfd other{command_, POLLRDHUP};
    return Tell(connection, poll(&other, 1, 0) > 0 ? Answer::kFinishing : Answer::kBusy);
  }
  command_ = connection;
  if (serve_ == nullptr) {
    if (ask == Ask::kResume) return Tell(connection, Answer::kNeverSuspended);
    void* library = LoadClientLibrary();
    if (library == nullptr) return Tell(connection, Answer::kNo, dlerror());
    auto* serve = reinterpret_cast<Serve*>(dlsym(library, kServeName));
    if (serve == nullptr || !serve(Program::kVersion, nullptr, -1)) {
      return Tell(connection, Answer::kNo,
                  "its libckpt is of another version than the `ckpt run` that started it");
    }
    serve_ = serve;
  }
  Gate::ExemptThisThread();
  Tell(connection, Answer::kYes);
  serve_(Program::kVersion, &ThisProcess(), connection);
}

}  // namespace ckptd::preload
