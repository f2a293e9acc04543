/* A store that lasts for one test. */
#pragma once

#include <criterion/criterion.h>
#include <stdio.h>

#include "common/base/failure.h"
#include "common/store/writer.h"

#define ASSERT_DONE(call) cr_assert_eq(call, 0, "%s", failure_text())

extern char scratch_path[];
extern struct store *scratch_store;

void scratch_store_open(void);
void scratch_remove(void);

struct store_writer *scratch_writer(void);

/* Also frees the writer. */
struct snapshot_info scratch_publish(struct store_writer *writer, const void *log, size_t size);
