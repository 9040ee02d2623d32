# Clang's sanitizers, as `./dev sanitize` and `./dev soak` add them to a quick build.

if(TENSORLEASE_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(TENSORLEASE_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
  # With this macro, protobuf's headers give maps two fields that its compiled library lacks.
  add_compile_options(-U__SANITIZE_THREAD__)
else()
  message(FATAL_ERROR "TENSORLEASE_SANITIZE is address or thread, not '${TENSORLEASE_SANITIZE}'.")
endif()

add_compile_options(${sanitizers})
add_link_options(${sanitizers})
