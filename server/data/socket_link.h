// The server's end of links whose messages come by a socket.
#ifndef CKPTD_SERVER_DATA_SOCKET_LINK_H_
#define CKPTD_SERVER_DATA_SOCKET_LINK_H_

#include <memory>

#include "common/net/socket.h"
#include "server/data/link.h"

namespace ckptd::server {

// The bytes of a put follow its request, and those of a get its reply.
std::unique_ptr<Link> NewTcpLink(Socket socket);

// The slots are the memfd that came with the hello. A mapping cannot be revoked, so they are the
// client's own: one that wakes from a pause can write to nobody else's.
std::unique_ptr<Link> NewLocalLink(Socket socket, const v1::Hello& hello);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_SOCKET_LINK_H_
