// A user's program that has a gRPC of its own, in use before and after a save.
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <ckpt/ckpt.hpp>
#include <cstdio>
#include <string>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string address = argv[1];
  const auto connects = [&] {
    return grpc::CreateChannel(address, grpc::InsecureChannelCredentials())
        ->WaitForConnected(std::chrono::system_clock::now() + std::chrono::minutes(1));
  };
  if (!connects()) return 1;

  std::string bytes = "saved beside another gRPC";
  ckpt::State state;
  state.AddBlob("note", &bytes);
  ckpt::Result<ckpt::Run> run = ckpt::Run::Open("ckpt://" + address + "/" + argv[2]);
  const ckpt::Result<ckpt::Report> saved = run->StartSave(7, state)->WaitDurable();
  std::printf("step %d is durable\n", static_cast<int>(saved->step));
  return connects() ? 0 : 1;
}
