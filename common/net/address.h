// IPv4 and IPv6 socket addresses.
#ifndef CKPTD_COMMON_NET_ADDRESS_H_
#define CKPTD_COMMON_NET_ADDRESS_H_

#include <sys/socket.h>

#include <string>
#include <vector>

#include "common/names.h"
#include "common/status.h"

namespace ckptd {

class Address {
 public:
  // `address` must be of the family AF_INET or AF_INET6.
  explicit Address(const sockaddr* address);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage_); }
  socklen_t length() const;

  bool IsLoopback() const;
  bool IsWildcard() const;
  HostPort Numeric() const;
  // Whether both are of one family, and agree wherever `mask` has a bit set.
  bool SharesSubnet(const Address& other, const Address& mask) const;

 private:
  sockaddr_storage storage_{};
};

// Never empty. An unknown name is Unavailable.
absl::StatusOr<std::vector<Address>> Resolve(const HostPort& where);

// Of a name such as localhost, the address that clients are most likely to have.
absl::StatusOr<Address> ResolveToListen(const HostPort& where);

struct InterfaceAddress {
  Address address;
  Address mask;
  std::string name{};  // Of the interface.
};

// Of this host's interfaces that are up, less loopback and link-local ones.
std::vector<InterfaceAddress> InterfaceAddresses();

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_ADDRESS_H_
