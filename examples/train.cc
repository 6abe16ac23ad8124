// A training loop that checkpoints to ckptd, on the GPU if there is one.
//
//   train run   URL [MIB [TRANSPORT]]   resumes from the latest checkpoint, and trains
//   train check URL [MIB [TRANSPORT]]   restores it, and compares it with a run from step 0

#include <cstdint>
#include <cstdio>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "ckpt/ckpt.hpp"
#include "examples/model.h"

namespace {

constexpr int64_t kSteps = 1000;
constexpr int64_t kSaveEvery = 5;

void Check(const ckpt::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

void Print(const std::string& what, const ckpt::Report& report) {
  std::printf("%s: %.0f MiB over %s at %.3g GB/s, %.0f MiB staged in host memory\n", what.c_str(),
              static_cast<double>(report.bytes) / (1 << 20), report.transport.c_str(),
              static_cast<double>(report.bytes) / report.seconds / 1e9,
              static_cast<double>(report.bytes_staged) / (1 << 20));
  std::fflush(stdout);
}

// Views of the model's own memory, made once.
ckpt::State StateOf(example::Model& model, std::string& data_position) {
  ckpt::State state;
  state.Add("model/weights",
            {.data = model.weights(), .dtype = ckpt::DType::kF32, .shape = {model.size()}});
  state.Add("optimizer/momentum",
            {.data = model.momentum(), .dtype = ckpt::DType::kF32, .shape = {model.size()}});
  state.AddBlob("data_position", &data_position);
  return state;
}

// Returns the step, which is 0 in a new run. Any other failure must not look like a new run.
int64_t Resume(ckpt::Run& run, const ckpt::State& state, void* stream) {
  const ckpt::Result<ckpt::Checkpoint> found = run.Find(ckpt::kLatest);
  if (found.status().code() == ckpt::Code::kNotFound) return 0;
  Check(found.status());
  const ckpt::Result<ckpt::Report> report = found->Restore(state, {.stream = stream});
  Check(report.status());
  Print("restored step " + std::to_string(found->step()), *report);
  return found->step();
}

void Train(ckpt::Run& run, int64_t size) {
  const std::unique_ptr<example::Model> model = example::NewModel({size});
  std::string data_position = "0";
  const ckpt::State state = StateOf(*model, data_position);
  std::printf("training on the %s\n", model->device());
  std::optional<ckpt::Save> save;
  const auto finish_save = [&] {
    if (!save) return;
    const ckpt::Result<ckpt::Report> report = save->WaitDurable();
    Check(report.status());
    Print("step " + std::to_string(report->step) + " is durable", *report);
  };

  for (int64_t step = Resume(run, state, model->stream()) + 1; step <= kSteps; ++step) {
    const int64_t batch = std::stoll(data_position);
    model->ComputeGradients(batch);  // Only reads the state, so it overlaps the save.
    if (save) Check(save->WaitCaptured());
    model->Update();
    data_position = std::to_string(batch + 1);

    if (step % kSaveEvery == 0) {
      finish_save();
      ckpt::Result<ckpt::Save> started = run.StartSave(step, state, {.stream = model->stream()});
      Check(started.status());
      save = *std::move(started);
    }
  }
  finish_save();
}

void CheckLatest(ckpt::Run& run, int64_t size) {
  const std::unique_ptr<example::Model> restored = example::NewModel({size});
  std::string data_position;
  const int64_t step = Resume(run, StateOf(*restored, data_position), restored->stream());
  if (step == 0) throw std::runtime_error("the run has no checkpoint");

  const std::unique_ptr<example::Model> replayed = example::NewModel({size});
  for (int64_t batch = 0; batch < step; ++batch) {
    replayed->ComputeGradients(batch);
    replayed->Update();
  }
  if (restored->Bits() != replayed->Bits() || data_position != std::to_string(step)) {
    throw std::runtime_error("the restored state differs from an uninterrupted run");
  }
  std::printf("on the %s, it equals an uninterrupted run bit for bit\n", restored->device());
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  if (argc < 3 || (words[1] != "run" && words[1] != "check")) {
    std::fputs("usage: train run|check URL [MIB [TRANSPORT]]\n", stderr);
    return 2;
  }
  const int64_t size = (argc > 3 ? std::stoll(words[3]) : 256) * (1 << 20) / 8;
  ckpt::Result<ckpt::Run> run =
      ckpt::Run::Open(words[2], {.keep_last = 3, .transport = argc > 4 ? words[4] : "auto"});
  Check(run.status());
  (words[1] == "run" ? Train : CheckLatest)(*run, size);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "train: %s\n", error.what());
  return 1;
}
