// Reading tensors as another dtype than they were stored in, through a buffer of bounded size.
#ifndef CKPTD_CLIENT_CLI_CONVERTER_H_
#define CKPTD_CLIENT_CLI_CONVERTER_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "ckpt/ckpt.hpp"
#include "client/formats/layout.h"
#include "common/layout/box.h"

namespace ckptd::cli {

class Converter {
 public:
  void Add(const client::Item& stored, const std::string& dtype, std::byte* to);
  // As they are stored.
  uint64_t bytes() const { return bytes_; }
  // Adds its reads to the report. Throws a Failure, also if a finite value would become infinite.
  void Run(const ckpt::Checkpoint& checkpoint, const ckpt::Progress& progress,
           ckpt::Report& report) const;

 private:
  struct Chunk {
    client::Item stored;
    Box box;
    uint64_t bytes;
    std::string dtype;
    std::byte* to;
  };

  std::vector<Chunk> chunks_;
  uint64_t bytes_ = 0;
};

}  // namespace ckptd::cli

#endif  // CKPTD_CLIENT_CLI_CONVERTER_H_
