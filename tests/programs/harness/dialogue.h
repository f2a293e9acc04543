/* How a test program talks to its test. It prints one JSON object when it is ready, then one in
 * reply to each line on stdin, until stdin ends. A broken expectation ends it with status 1. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/base/util.h"

struct command {
    const char *name;
    void (*run)(void);
};

#define COMMANDS(...) ((const struct command[]){__VA_ARGS__, {0}})

/* Answers the commands of both tables; the second may be NULL. Returns main's status. */
int serve(const struct command *commands, const struct command *more);

/* The words after the command's name, in order. */
const char *next_word(void);
uint64_t next_number(void);
const char *remaining_words(void);

/* Add a field to the reply under way. */
__attribute__((format(printf, 2, 3))) void report(uint64_t value, const char *name_format, ...);
__attribute__((format(printf, 2, 3))) void report_text(const char *text, const char *name_format,
                                                       ...);

/* Adds every field of another program's reply. */
void report_fields_of(const char *reply);

/* Adds a field that is named by its order and its line, and returns its value. */
#define SAY(value) say((uint64_t)(value), __FILE__, __LINE__)
uint64_t say(uint64_t value, const char *file, int line);

_Noreturn void give_up(const char *file, int line, const char *what, int status);

#define EXPECT(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, #condition, 0))

/* A path from the program's own folder; valid until the thread's next call. */
const char *beside_program(const char *folder, const char *name);
