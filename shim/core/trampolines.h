/* Shared by passthrough_wrappers.c and trampolines.S. */
#pragma once

#define OPAQUE_STUB_COUNT 4096
#define OPAQUE_STUB_SIZE 16
