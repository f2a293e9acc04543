/* What criu has printed, into a file. */
#pragma once

/* How much criu is to say: everything, with GPUSNAP_LOG=debug. */
unsigned criu_log_level(void);

/* Returns a failure that says what went wrong, and quotes the log's telling lines after `summary`.
 */
int criu_log_explain(int log, const char *summary);

/* With GPUSNAP_LOG=debug, copies all of it to stderr. */
void criu_log_show(int log);

#define CRIU_WATCH_PROBLEM                                                                         \
    "the program has an inotify watch on a file whose name cannot be found, as on a container's "  \
    "overlay file system; watch only files on a volume, or poll"
