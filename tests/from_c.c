/* Uses the ABI from plain C. */
#include <stdint.h>

#include "ckpt/ckpt.h"

/* Returns "", or what went wrong. */
const char* RoundTripFromC(const char* url) {
  int32_t values[2] = {7, 8};
  const int64_t shape[1] = {2};
  const ckpt_view view = {.struct_size = sizeof(view),
                          .name = "w",
                          .name_length = 1,
                          .data = values,
                          .dtype = CKPT_DTYPE_I32,
                          .ndim = 1,
                          .shape = shape};
  ckpt_state* state = ckpt_state_new();
  ckpt_run* run = NULL;
  ckpt_save* save = NULL;
  ckpt_checkpoint* found = NULL;
  ckpt_error* error = ckpt_state_add(state, &view);
  if (!error) error = ckpt_run_open(url, NULL, &run);
  if (!error) error = ckpt_save_start(run, 3, state, NULL, &save);
  if (!error) error = ckpt_save_wait_durable(save, -1, NULL);
  values[1] = 0;
  if (!error) error = ckpt_find(run, CKPT_STEP_LATEST, &found);
  ckpt_run_free(run); /* Handles may be freed in any order. */
  if (!error) error = ckpt_checkpoint_restore(found, state, NULL, NULL);
  ckpt_checkpoint_free(found);
  ckpt_save_free(save);
  ckpt_state_free(state);
  if (error) return ckpt_error_message(error);
  return values[1] == 8 ? "" : "the value was not restored";
}
