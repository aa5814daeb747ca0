// What the stand-ins for CUDA's libraries share.
#pragma once
#include <cstdlib>

#include "driver_types.h"

#define API extern "C" int
#define DOES_NOTHING(name) API name() { return cudaSuccess; }
#define ANSWERS(name, value) API name(int* answer) { *answer = value; return cudaSuccess; }
#define MAKES_A_HANDLE(name) API name(long* handle) { *handle = new_handle(); return cudaSuccess; }

inline long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

long new_handle();
// Add one call, and its amount, to the tally that `runtime.tally` reads.
void note(const char* kind, const char* name, long amount = 0);
// A kernel or a library's call, which would have given the device work.
int launch(const char* name);
