/* What a program was started from: its arguments, variables, working directory, inputs and image,
 * as names and hashes. `snapctl run` leaves this with the program, a dump stores it, and `run
 * --restore` compares it with its own command.
 *
 * The metadata's "start" is a blob of JSON. "arguments", "variables", "folder" and "image" are
 * hashes. "ignored" has patterns, "programs" what PATH led to, "started_ns" the time, and "inputs"
 * is as in input_files.h. With "pid", it counts only for a tree that has that process. A job has
 * "job", with the "obstacle" to its dumps that `run` saw, or null. */
#pragma once

#include <jansson.h>

#include "common/store/writer.h"
#include "tools/snapctl/process/tree.h"

/* The record of a command that would start now, all but its files, which it does not touch.
 * `ignored` is a list of patterns, with commas between them, or NULL. */
json_t *start_record_new(char *const *words, const char *ignored);

/* Adds the files, and leaves the record for the program that this process is about to become.
 * Unless `covers_children`, it does not count for a dump of only a part of that program's tree. */
int start_record_leave(json_t *record, char *const *words, bool covers_children);

/* A live process's, or NULL. */
json_t *start_record_of(pid_t pid);

/* Adds "start" to the metadata if the tree has a record, and "holds_progress". */
int start_record_dump(const struct tree *tree, bool by_signal, struct store_writer *writer,
                      json_t *metadata);

/* Gives NULL for a dump that has none. */
int start_record_load(struct snapshot *snapshot, const json_t *metadata, json_t **ret_record);

/* Refuses if anything differs, and names it. */
int start_record_compare(const json_t *dumped, const json_t *present);

/* Whether it is the dump of a job that dumps on a signal. */
bool dump_holds_progress(const json_t *metadata);
