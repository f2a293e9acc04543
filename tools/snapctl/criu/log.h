/* What criu has printed, into a file. */
#pragma once

/* How much criu is to say: everything, with GPUSNAP_LOG=debug. */
unsigned criu_log_level(void);

/* Returns a failure that quotes the log's telling lines after `summary`. */
int criu_log_explain(int log, const char *summary);

/* With GPUSNAP_LOG=debug, copies all of it to stderr. */
void criu_log_show(int log);
