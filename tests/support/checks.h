// Assertions on absl's and the public API's statuses, and small helpers for all tests.
#ifndef CKPTD_TESTS_SUPPORT_CHECKS_H_
#define CKPTD_TESTS_SUPPORT_CHECKS_H_

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ckptd::test {

template <typename T>
auto StatusOf(const T& result) {
  if constexpr (requires { result.status(); }) {
    return result.status();
  } else {
    return result;
  }
}

template <typename T>
testing::AssertionResult IsOk(const T& result) {
  return result.ok() ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << StatusOf(result).message();
}

// Failed with this code, and a message that contains `text`.
template <typename T, typename Code>
testing::AssertionResult Fails(const T& result, Code code, const std::string& text) {
  const auto status = StatusOf(result);
  if (status.code() == code && std::string(status.message()).find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "code " << static_cast<int>(status.code()) << ": " << status.message();
}

#define ASSERT_OK(...) ASSERT_TRUE(::ckptd::test::IsOk(__VA_ARGS__))
#define EXPECT_OK(...) EXPECT_TRUE(::ckptd::test::IsOk(__VA_ARGS__))
#define EXPECT_FAILS(...) EXPECT_TRUE(::ckptd::test::Fails(__VA_ARGS__))

// The value. A failure ends the test.
template <template <typename> typename Result, typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
  return *std::move(result);
}

std::string RandomBytes(size_t size, uint64_t seed);
std::string ReadFile(const std::filesystem::path& path);
// Makes the folders above it too.
void WriteFile(const std::filesystem::path& path, const std::string& bytes);
void FlipByte(const std::filesystem::path& path, uint64_t offset);

// For what a background thread will do. Gives up after a minute.
bool Eventually(const std::function<bool()>& condition);

// Sets a variable of the environment while it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* const name_;
  std::optional<std::string> before_;
};

// Removed by the destructor.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_CHECKS_H_
