#include "common/net/address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <string>

namespace ckptd {
namespace {

socklen_t LengthOf(const sockaddr* address) {
  return address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

const sockaddr_in& V4(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in*>(address);
}

const sockaddr_in6& V6(const sockaddr* address) {
  return *reinterpret_cast<const sockaddr_in6*>(address);
}

}  // namespace

Address::Address(const sockaddr* address) { std::memcpy(&storage_, address, LengthOf(address)); }

socklen_t Address::length() const { return LengthOf(get()); }

bool Address::IsLoopback() const {
  if (storage_.ss_family == AF_INET) return ntohl(V4(get()).sin_addr.s_addr) >> 24 == 127;
  return IN6_IS_ADDR_LOOPBACK(&V6(get()).sin6_addr);
}

bool Address::IsWildcard() const {
  if (storage_.ss_family == AF_INET) return V4(get()).sin_addr.s_addr == INADDR_ANY;
  return IN6_IS_ADDR_UNSPECIFIED(&V6(get()).sin6_addr);
}

bool Address::SharesSubnet(const Address& other, const Address& mask) const {
  if (storage_.ss_family != other.storage_.ss_family) return false;
  const auto bytes = [](const sockaddr* address) -> std::span<const std::byte> {
    if (address->sa_family == AF_INET) return std::as_bytes(std::span(&V4(address).sin_addr, 1));
    return std::as_bytes(std::span(&V6(address).sin6_addr, 1));
  };
  const std::span<const std::byte> bits = bytes(mask.get());
  for (size_t at = 0; at < bits.size(); ++at) {
    if (((bytes(get())[at] ^ bytes(other.get())[at]) & bits[at]) != std::byte{0}) return false;
  }
  return true;
}

HostPort Address::Numeric() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), length(), host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  const in_port_t port = storage_.ss_family == AF_INET ? V4(get()).sin_port : V6(get()).sin6_port;
  return {.host = host.data(), .port = ntohs(port)};
}

absl::StatusOr<std::vector<Address>> Resolve(const HostPort& where) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const std::string port = std::to_string(where.port);
  if (const int error = getaddrinfo(where.host.c_str(), port.c_str(), &hints, &list)) {
    return Error(Code::kUnavailable, "cannot resolve ", where.host, ": ", gai_strerror(error));
  }
  std::vector<Address> addresses;
  for (const addrinfo* at = list; at != nullptr; at = at->ai_next) {
    addresses.emplace_back(at->ai_addr);
  }
  freeaddrinfo(list);
  return addresses;
}

absl::StatusOr<Address> ResolveToListen(const HostPort& where) {
  ASSIGN_OR_RETURN(const std::vector<Address> addresses, Resolve(where));
  return *std::ranges::min_element(
      addresses, {}, [](const Address& address) { return address.get()->sa_family != AF_INET; });
}

std::vector<InterfaceAddress> InterfaceAddresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  std::vector<InterfaceAddress> addresses;
  for (const ifaddrs* at = list; at != nullptr; at = at->ifa_next) {
    const sockaddr* address = at->ifa_addr;
    if (address == nullptr || (at->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    if (address->sa_family == AF_INET ||
        (address->sa_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&V6(address).sin6_addr))) {
      addresses.push_back({Address(address), Address(at->ifa_netmask), at->ifa_name});
    }
  }
  freeifaddrs(list);
  return addresses;
}

}  // namespace ckptd
