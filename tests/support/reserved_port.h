// A port of loopback that the kernel gives to nobody else, also while its server is stopped.
#ifndef CKPTD_TESTS_SUPPORT_RESERVED_PORT_H_
#define CKPTD_TESTS_SUPPORT_RESERVED_PORT_H_

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>
#include <stdexcept>

#include "common/fd.h"

namespace ckptd::test {

// Its socket never listens, so a server that sets SO_REUSEADDR may.
class ReservedPort {
 public:
  ReservedPort() {
    const int on = 1;
    socklen_t length = sizeof(address_);
    if (setsockopt(fd_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
        bind(fd_.get(), reinterpret_cast<sockaddr*>(&address_), length) != 0 ||
        getsockname(fd_.get(), reinterpret_cast<sockaddr*>(&address_), &length) != 0) {
      throw std::runtime_error("no port is free");
    }
  }

  uint16_t number() const { return ntohs(address_.sin_port); }

 private:
  Fd fd_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_RESERVED_PORT_H_
