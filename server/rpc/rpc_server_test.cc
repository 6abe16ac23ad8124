#include "server/rpc/rpc_server.h"

#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/net/rpc.h"
#include "google/protobuf/wrappers.pb.h"
#include "gtest/gtest.h"
#include "server/rpc/admission.h"

namespace ckptd::server {
namespace {

// What a call from this process is named, or its failure. Nothing if the host lacks the address.
std::optional<std::string> NameOnServer(const char* host, const Admission& admission) {
  const Address address = *ResolveToListen({host, 0});
  Fd fd(socket(address.get()->sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0));
  if (bind(fd.get(), address.get(), address.length()) != 0 || listen(fd.get(), 1) != 0) return {};
  const auto answer_name = [](Call& call) {
    google::protobuf::StringValue name;
    name.set_value(call.peer());
    call.Answer(absl::OkStatus(), name);
  };
  const auto server =
      RpcServer::Start(std::move(fd), admission, nullptr,
                       {{"/test/Name", Method::Pool::kGeneral, answer_name}}, 0, Events::None());
  if (!server.ok()) return server.status().ToString();
  google::protobuf::StringValue name;
  const absl::Status status = RpcChannel("test", {host, (*server)->port()}, nullptr)
                                  .Call("/test/Name", {}, name, name, absl::Minutes(1), {})
                                  .status;
  return status.ok() ? name.value() : status.ToString();
}

class Admissions : public testing::TestWithParam<const char*> {};

TEST_P(Admissions, NameEachCallOrRefuseIt) {
  const char* host = GetParam();
  const std::optional<std::string> address = NameOnServer(host, NameByAddress);
  if (!address) GTEST_SKIP() << "no IPv6";
  EXPECT_EQ(address, host);
  const passwd* entry = getpwuid(geteuid());
  const std::string user = entry != nullptr ? entry->pw_name : absl::StrCat("uid:", geteuid());
  EXPECT_EQ(NameOnServer(host, NameByUserOrAddress), user);
  EXPECT_EQ(NameOnServer(host, *AdmitOwnUsers(*ResolveToListen({host, 0}))), user);
  EXPECT_EQ(NameOnServer(host, [](int) { return absl::PermissionDeniedError("not you"); }),
            "PERMISSION_DENIED: not you");
}

INSTANTIATE_TEST_SUITE_P(OnLoopback, Admissions, testing::Values("127.0.0.1", "::1"));

}  // namespace
}  // namespace ckptd::server
