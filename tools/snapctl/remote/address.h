/* Reads a REMOTE as people type it, and keeps its credentials out of what is printed. */
#pragma once

#include <stdbool.h>

#define REMOTE_MARKER_NAME "gpusnap-remote" /* the file that each one has */

/* Start from {0}, and free it whatever the result. */
struct remote_address {
    char *target; /* for rclone; it may hold credentials */
    char *name;   /* for people */
    bool is_folder;
};

/* For s3://, this passes AWS's variables on to rclone's. Call it before any thread starts. */
int remote_address_parse(const char *text, struct remote_address *address);
void remote_address_free(struct remote_address *address);

/* A copy of rclone's words without the secrets of the address or of the environment. */
char *remote_address_censor(const struct remote_address *address, const char *text);
