// A ckptd that a client has started, for a folder that it was given as a URL.
#ifndef CKPTD_SERVER_FOLDER_SERVER_H_
#define CKPTD_SERVER_FOLDER_SERVER_H_

#include "absl/status/status.h"
#include "server/flags.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Before any thread starts. Only a child returns, so that the client is not the server's parent.
absl::Status DetachFromClient();

// Serves until it has had no client for a moment, or the folder is moved or emptied. It returns at
// once if another ckptd has the folder's socket.
//
// When the socket can be used, or cannot, it prints a line for the client: a status's code, as a
// number, and its message or a warning.
void ServeFolder(Disk& disk, const Flags& flags);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_FOLDER_SERVER_H_
