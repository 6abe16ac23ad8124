{
  global: cu[A-Z]*; dlsym;
  local: *;
};
