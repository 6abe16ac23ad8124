#include "client/preload/local_socket.h"

#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "client/preload/interface.h"

namespace ckptd::preload {
namespace {

struct alignas(cmsghdr) OneDescriptor {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

int OpenSocket(uint64_t id, int (*call)(int, const sockaddr*, socklen_t)) {
  const std::string name = kSocketPrefix + std::to_string(id);
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], name.size());
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (fd < 0 || TEMP_FAILURE_RETRY(call(fd, reinterpret_cast<sockaddr*>(&address), length)) == 0)
    return fd;
  close(fd);
  return -1;
}

}  // namespace

uint64_t RandomWord() {
  uint64_t word = 0;
  TEMP_FAILURE_RETRY(getrandom(&word, sizeof(word), 0));
  return word;
}

int ListenAs(uint64_t id) {
  return OpenSocket(id, [](int fd, const sockaddr* address, socklen_t length) {
    return bind(fd, address, length) != 0 ? -1 : listen(fd, SOMAXCONN);
  });
}

int ConnectTo(uint64_t id) { return OpenSocket(id, connect); }

void SendMessage(int socket, std::string_view message, int fd) {
  auto length = static_cast<uint32_t>(message.size());
  std::array<iovec, 2> parts = {
      {{&length, sizeof(length)}, {const_cast<char*>(message.data()), message.size()}}};
  msghdr header{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  OneDescriptor control;
  if (fd >= 0) {
    header.msg_control = &control;
    header.msg_controllen = sizeof(control);
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    *rights = {CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  }
  TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL));
}

std::string ReceiveMessage(int socket, int* fd) {
  constexpr uint32_t kLongest = 256;
  uint32_t length = 0;
  iovec part{&length, sizeof(length)};
  OneDescriptor control;
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = &control,
                .msg_controllen = fd != nullptr ? CMSG_LEN(sizeof(int)) : 0};
  if (TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_WAITALL | MSG_CMSG_CLOEXEC)) !=
      sizeof(length))
    return "";
  if (cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && fd != nullptr)
    std::memcpy(fd, CMSG_DATA(rights), sizeof(*fd));
  if (length == 0 || length > kLongest) return "";
  std::string message(length, '\0');
  return TEMP_FAILURE_RETRY(recv(socket, message.data(), length, MSG_WAITALL)) == length ? message
                                                                                         : "";
}

}  // namespace ckptd::preload
