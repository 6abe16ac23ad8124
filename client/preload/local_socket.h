// The blocking sockets of interface.h. common/net would bring its libraries into the program.
#ifndef CKPTD_CLIENT_PRELOAD_LOCAL_SOCKET_H_
#define CKPTD_CLIENT_PRELOAD_LOCAL_SOCKET_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace ckptd::preload {

uint64_t RandomWord();

// These return -1 if they fail.
int ListenAs(uint64_t id);
int ConnectTo(uint64_t id);

void SendMessage(int socket, std::string_view message, int fd = -1);
// Of a short message. Empty if it fails. `fd` gets the descriptor that came with it, if any.
std::string ReceiveMessage(int socket, int* fd = nullptr);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_LOCAL_SOCKET_H_
