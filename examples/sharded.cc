// Several ranks that each train some rows of a matrix, on the GPUs if there are any.
//
//   sharded URL RANKS STEPS   resumes, however many ranks saved, and trains up to STEPS
//
// Each thread stands for a process. What they share here, a real job would broadcast.

#include <cstdint>
#include <cstdio>
#include <exception>
#include <future>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "ckpt/ckpt.hpp"
#include "examples/model.h"

namespace {

constexpr int64_t kRows = 1000;
constexpr int64_t kColumns = 4096;

void Must(const ckpt::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <typename T>
T Must(ckpt::Result<T> result) {
  Must(result.status());
  return *std::move(result);
}

struct Job {
  std::string url;
  int ranks;
  int64_t steps;
  ckpt::Id attempt = ckpt::NewAttempt();
  std::optional<ckpt::Id> latest;
};

void RunRank(const Job& job, int rank) {
  const int64_t first_row = kRows * rank / job.ranks;
  const int64_t rows = kRows * (rank + 1) / job.ranks - first_row;
  const example::Part part{rows * kColumns, first_row * kColumns, rank};
  const std::unique_ptr<example::Model> model = example::NewModel(part);

  ckpt::State state;
  for (const auto& [name, data] : {std::pair("model/weights", model->weights()),
                                   std::pair("optimizer/momentum", model->momentum())}) {
    state.Add(name, {.data = data,
                     .dtype = ckpt::DType::kF32,
                     .shape = {rows, kColumns},
                     .global_shape = {kRows, kColumns},
                     .offset = {first_row, 0}});
  }
  std::string batch = "0";  // The same on every rank, so it is stored once.
  state.AddBlob("batch", &batch);

  ckpt::Run run = Must(ckpt::Run::Open(
      job.url, {.rank = rank, .world_size = job.ranks, .attempt = job.attempt, .keep_last = 2}));
  int64_t step = 0;
  if (job.latest) {
    const ckpt::Report report =
        Must(Must(run.Find(*job.latest)).Restore(state, {.stream = model->stream()}));
    step = report.step;
    std::printf("rank %d resumed from step %ld, and received %lu bytes\n", rank, step,
                report.bytes_sent);
  }

  std::optional<ckpt::Save> save;
  while (++step <= job.steps) {
    model->ComputeGradients(std::stoll(batch));
    if (save) Must(save->WaitCaptured());
    model->Update();
    batch = std::to_string(std::stoll(batch) + 1);
    if (step % 5 == 0) save = Must(run.StartSave(step, state, {.stream = model->stream()}));
  }
  Must(run.Wait());

  const std::unique_ptr<example::Model> replayed = example::NewModel(part);
  for (int64_t done = 0; done < std::stoll(batch); ++done) {
    replayed->ComputeGradients(done);
    replayed->Update();
  }
  if (replayed->Bits() != model->Bits()) throw std::runtime_error("the weights went astray");
  std::printf("rank %d equals an uninterrupted run on the %s\n", rank, model->device());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fputs("usage: sharded URL RANKS STEPS\n", stderr);
    return 2;
  }
  Job job{.url = argv[1], .ranks = std::stoi(argv[2]), .steps = std::stoll(argv[3])};
  // One look-up for all, since a commit could land between several.
  const ckpt::Result<ckpt::Checkpoint> latest = Must(ckpt::Run::Open(job.url)).Find(ckpt::kLatest);
  if (latest.status().code() != ckpt::Code::kNotFound) {
    Must(latest.status());
    job.latest = latest->id();
  }
  std::vector<std::future<void>> ranks(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) {
    ranks[rank] = std::async(std::launch::async, RunRank, job, rank);
  }
  for (std::future<void>& rank : ranks) rank.get();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "sharded: %s\n", error.what());
  return 1;
}
