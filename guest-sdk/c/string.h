// The subset of <string.h> available to plugins.
#pragma once
#include <stddef.h>

#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
#define memset __builtin_memset

size_t strlen(const char *text);
int memcmp(const void *left, const void *right, size_t length);
