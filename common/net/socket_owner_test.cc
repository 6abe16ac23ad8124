#include "common/net/socket_owner.h"

#include <netinet/in.h>
#include <sys/fsuid.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/fd.h"
#include "gtest/gtest.h"

namespace ckptd {
namespace {

struct Hosts {
  const char* server;
  const char* client;  // What it connects to.
};

class SocketOwner : public testing::TestWithParam<Hosts> {};

TEST_P(SocketOwner, IsFoundBothWaysAndNotOnceItHasClosed) {
  const Address any_port = *ResolveToListen({GetParam().server, 0});
  const Fd listener(socket(any_port.get()->sa_family, SOCK_STREAM, 0));
  if (bind(listener.get(), any_port.get(), any_port.length()) != 0) GTEST_SKIP() << "no IPv6";
  ASSERT_EQ(listen(listener.get(), 1), 0);
  const Address server =
      *ResolveToListen({GetParam().client, LocalEndOf(listener.get())->Numeric().port});

  setfsuid(4242);  // It takes only for root.
  const uid_t owner = setfsuid(-1);
  Fd client(socket(server.get()->sa_family, SOCK_STREAM, 0));
  setfsuid(geteuid());
  if (!client.valid()) GTEST_SKIP() << "no IPv6";
  ASSERT_EQ(connect(client.get(), server.get(), server.length()), 0);
  const Fd accepted(accept(listener.get(), nullptr, nullptr));
  const Ends ends = *EndsOf(client.get());

  EXPECT_EQ(OwnerOfPeer(accepted.get()).value_or(-1), owner);
  EXPECT_EQ(OwnerByProc(ends).value_or(-1), owner);
  EXPECT_EQ(OwnerBySockDiag(ends).value_or(owner), owner);  // A kernel may lack it.

  client = Fd();  // The kernel may now list it as root's.
  EXPECT_FALSE(OwnerOfPeer(accepted.get()).ok());
  EXPECT_FALSE(OwnerByProc(ends).ok());
  EXPECT_FALSE(OwnerBySockDiag(ends).ok());
}

TEST_P(SocketOwner, OfAListenerIsFoundBothWaysWhileItListens) {
  const Address any_port = *ResolveToListen({GetParam().server, 0});
  setfsuid(4242);
  const uid_t owner = setfsuid(-1);
  const Fd listener(socket(any_port.get()->sa_family, SOCK_STREAM, 0));
  setfsuid(geteuid());
  if (bind(listener.get(), any_port.get(), any_port.length()) != 0) GTEST_SKIP() << "no IPv6";
  const Address bound = *LocalEndOf(listener.get());
  const Address server = *ResolveToListen({GetParam().client, bound.Numeric().port});
  EXPECT_TRUE(absl::IsNotFound(OwnerOfListener(server).status()));

  ASSERT_EQ(listen(listener.get(), 1), 0);
  EXPECT_EQ(OwnerOfListener(server).value_or(-1), owner);
  EXPECT_EQ(OwnerByProc({bound, any_port}).value_or(-1), owner);
}

INSTANTIATE_TEST_SUITE_P(OnLoopback, SocketOwner,
                         testing::Values(Hosts{"127.0.0.1", "127.0.0.1"},
                                         Hosts{"127.0.0.1", "::ffff:127.0.0.1"},
                                         Hosts{"::1", "::1"}));

}  // namespace
}  // namespace ckptd
