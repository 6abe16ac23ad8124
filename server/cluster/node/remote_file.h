// Another node's file, to read as if it were here.
#ifndef CKPTD_SERVER_CLUSTER_NODE_REMOTE_FILE_H_
#define CKPTD_SERVER_CLUSTER_NODE_REMOTE_FILE_H_

#include <memory>
#include <string>

#include "server/cluster/node/peers.h"
#include "server/store/disk/disk.h"

namespace ckptd::server {

// Nothing is asked of the node until the file is used.
std::shared_ptr<File> OpenRemoteFile(Peers& peers, std::string node, cluster::ReadRequest which);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_REMOTE_FILE_H_
