// The subset of <stdlib.h> available to plugins. Memory allocated during rm_apply is freed when it returns.
#pragma once
#include <stddef.h>

void *malloc(size_t size);
void *realloc(void *old_block, size_t size);
void free(void *block);
_Noreturn void abort(void);

// Makes all current allocations permanent.
void rm_keep_memory(void);
// Frees all allocations made since the last rm_keep_memory call.
void rm_release_memory(void);
