"""The API's black-box suite: written from the .proto, with generated stubs and mmap alone."""
