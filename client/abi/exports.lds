CKPT_0.1 {
  global: ckpt_*;
  local: *;
};
