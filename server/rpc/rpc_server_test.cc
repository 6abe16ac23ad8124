#include "server/rpc/rpc_server.h"

#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/net/rpc.h"
#include "google/protobuf/wrappers.pb.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/grpcpp.h"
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

TEST(RpcServerTest, StopsWhileCallsWaitForTheirRequests) {
  const Address address = *ResolveToListen({"127.0.0.1", 0});
  Fd fd(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  ASSERT_EQ(bind(fd.get(), address.get(), address.length()) | listen(fd.get(), 1), 0);
  const auto answer = [](Call& call) {
    call.Answer(absl::OkStatus(), google::protobuf::StringValue());
  };
  auto server =
      RpcServer::Start(std::move(fd), NameByAddress, nullptr,
                       {{"/test/Name", Method::Pool::kGeneral, answer}}, 0, Events::None());
  ASSERT_TRUE(server.ok());
  grpc::GenericStub stub(grpc::CreateChannel(absl::StrCat("127.0.0.1:", (*server)->port()),
                                             grpc::InsecureChannelCredentials()));
  grpc::CompletionQueue queue;
  const auto await = [&] {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  };
  const auto start = [&](grpc::ClientContext& context, const char* method) {
    auto call = stub.PrepareCall(&context, method, &queue);
    call->StartCall(&context);
    EXPECT_TRUE(await());
    return call;
  };
  grpc::ClientContext silent_context;
  grpc::ClientContext unknown_context;
  const auto silent = start(silent_context, "/test/Name");
  const auto unknown = start(unknown_context, "/test/Other");
  grpc::Status status;
  unknown->Finish(&status, &status);
  ASSERT_TRUE(await());
  EXPECT_EQ(status.error_code(), grpc::UNIMPLEMENTED);  // So the first has arrived too.
  server->reset();
  silent->Finish(&status, &status);
  ASSERT_TRUE(await());
  EXPECT_EQ(status.error_code(), grpc::UNAVAILABLE);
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
