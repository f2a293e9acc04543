/* Finds the criu program, and judges whether it can be used. */
#pragma once

#include <stdbool.h>

#define INSTALLED_CRIU_FOLDER "/opt/gpusnap/criu" /* as in tools/get-criu */

/* Where sudo and systemd look for programs. */
#define SYSTEM_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/* Refuses a caller without the privilege to use CRIU, and then a criu that is missing or too old,
 * each with the remedy. Gives the version even then, or "" if there is none. */
int criu_probe(char ret_version[32]);

/* The halves of that. The first starts no process. */
int criu_check_privilege(void);
int criu_check_program(char ret_version[32]);

/* Says that this process dumps and restores through an agent, and so needs no CRIU of its own. */
void criu_leave_to_agent(void);
bool criu_is_agents(void);

/* What a restore takes beside that. */
int criu_check_restoring(bool has_other_users);

bool criu_has_capability(unsigned number);

/* The path of GPUSNAP_CRIU, or else of the criu that get-criu installed, or else of one in PATH.
 * The caller frees it. */
int criu_find(char **ret_path);
