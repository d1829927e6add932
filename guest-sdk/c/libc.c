// The subset of libc that the bindings need, with a bump allocator. clang includes no libc for WebAssembly.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PAGE_BYTES = 65536, HEADER_BYTES = 16 };

extern unsigned char __heap_base;  // NOLINT(bugprone-reserved-identifier): defined by the linker
static unsigned char *persistent_end = &__heap_base, *heap_end = &__heap_base;

_Noreturn void abort(void) { __builtin_trap(); }

void *malloc(size_t size) {
  unsigned char *block = heap_end + HEADER_BYTES;
  uint64_t end = ((uint64_t)(uintptr_t)block + size + HEADER_BYTES - 1) / HEADER_BYTES * HEADER_BYTES;
  uint64_t memory_size = (uint64_t)__builtin_wasm_memory_size(0) * PAGE_BYTES;
  if (end > memory_size && __builtin_wasm_memory_grow(0, (end - memory_size) / PAGE_BYTES + 1) == SIZE_MAX) abort();
  *(size_t *)heap_end = size;
  heap_end = block + (end - (uintptr_t)block);
  return block;
}

void *realloc(void *old_block, size_t size) {
  void *block = malloc(size);
  if (old_block) {
    size_t old_size = *(size_t *)((unsigned char *)old_block - HEADER_BYTES);
    memcpy(block, old_block, old_size < size ? old_size : size);
  }
  return block;
}

void free(void *block) { (void)block; }

void rm_keep_memory(void) { persistent_end = heap_end; }

void rm_release_memory(void) { heap_end = persistent_end; }

size_t strlen(const char *text) {
  size_t length = 0;
  while (text[length]) length++;
  return length;
}

int memcmp(const void *left, const void *right, size_t length) {
  const unsigned char *left_bytes = left, *right_bytes = right;
  for (size_t index = 0; index < length; index++) {
    if (left_bytes[index] != right_bytes[index]) return left_bytes[index] - right_bytes[index];
  }
  return 0;
}
