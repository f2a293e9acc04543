/* Reads a REMOTE as people type it, and keeps its credentials out of what is printed. */
#pragma once

#include <stdbool.h>

#define REMOTE_MARKER_NAME "gpusnap-remote" /* the file that each one has */

/* Start from {0}, and free it whatever the result. */
struct address {
    char *target; /* for rclone; it may hold credentials */
    char *name;   /* for people */
    bool is_folder;
};

/* For s3://, this passes AWS's variables on to rclone's. Call it before any thread starts. */
int address_parse(const char *text, struct address *address);
void address_free(struct address *address);

/* A copy of rclone's words without the secrets of the address or of the environment. */
char *address_censor(const struct address *address, const char *text);
